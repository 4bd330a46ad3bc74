"""Rules apply to other spellings of the code that they match."""

import pytest
import torch

from harness import assert_same_results, compile_model, contains_code, load_module, make_source

LAYER = "self.layer = nn.Linear(4, 4)"
MASKED_MEAN = "h = self.layer(x)\nmask = h > 0\nreturn self.select_rows(h, mask).mean()"
BASE_CLASS = """
class Base(nn.Module):
    def select_rows(self, h, mask):
        return h[mask]
"""
SUBCLASS = """

class Inverted(Net):
    def select_rows(self, h, mask):
        return h[~mask]
"""


def make_source_with_method(init=LAYER):
    return make_source(MASKED_MEAN, init, top=BASE_CLASS, base="Base")


def test_a_temporary_is_inlined(project):
    text = make_source("h = self.layer(x)\nfound = (h > 0).nonzero()\nreturn h * len(found)", LAYER)

    new = project.repair(text)

    assert contains_code(new, "h * (h > 0).count_nonzero()")
    assert_same_results(text, new, (torch.randn(3, 4),))


def test_a_temporary_with_an_effect_stays_before_a_read_of_an_attribute(project):
    top = """
    def find_hits(net, h):
        net.total = net.total + net.step
        return h > 0
    """
    init = "self.register_buffer('total', torch.zeros(()))\nself.step = 0"
    forward = "found = find_hits(self, x).nonzero()\nreturn self.total.add(len(found))"
    text = make_source(forward, init, top=top)

    project.apply(text)

    assert "found = " in project.read()
    net = load_module().Net()
    net.step = 100
    assert net(torch.ones(2, 4)) == 108


def test_a_function_form_becomes_a_method(project):
    forward = "h = self.layer(x)\nfound = torch.nonzero(h > 0)\nreturn h * found.size(0)"
    text = make_source(forward, LAYER)

    new = project.repair(text)

    assert contains_code(new, "(h > 0).nonzero().size(0)")
    assert_same_results(text, new, (torch.randn(3, 4),))


def test_a_negated_test_is_swapped(project):
    forward = """
    h = self.layer(x)
    if not h.isnan().any():
        h = h * 2
    else:
        raise ValueError("h has a NaN")
    return h
    """
    text = make_source(forward, LAYER)

    new = project.repair(text)

    assert_same_results(text, new, (torch.randn(3, 4),))
    with pytest.raises(ValueError, match="h has a NaN"):
        load_module(new).Net()(torch.full((2, 4), torch.nan))


def test_a_one_line_method_is_inlined(project):
    text = make_source_with_method()

    new = project.repair(text)

    assert contains_code(new, "return _masked_mean(h, mask)")
    assert_same_results(text, new, (torch.randn(3, 4),))


def test_a_one_line_function_in_a_test_is_inlined(project):
    top = "def is_positive(h):\n    return h.mean().item() > 0"
    forward = "h = self.layer(x)\nif is_positive(h):\n    h = h * 2\nreturn h"
    text = make_source(forward, LAYER, top=top)

    new = project.repair(text)

    assert contains_code(new, "h = torch.where(h.mean() > 0, h * 2, h)")
    for x in (torch.full((2, 4), 9.0), torch.full((2, 4), -9.0)):
        assert_same_results(text, new, (x,))


def test_an_overridden_method_is_not_inlined(project):
    project.apply(make_source_with_method() + SUBCLASS)

    net, x = load_module().Inverted(), torch.randn(8, 4)
    assert "self.select_rows(h, mask)" in project.read()
    assert net(x) < 0
    assert compile_model(net)(x) < 0


def test_a_method_that_an_instance_may_replace_is_not_inlined(project):
    init = f"{LAYER}\nif torch.is_autocast_enabled():\n    self.select_rows = torch.mul"

    assert project.get_decline_reasons(make_source_with_method(init))


def test_a_published_method_is_not_inlined(project):
    project.write('[project]\nname = "library"\n', "pyproject.toml")

    assert project.get_decline_reasons(make_source_with_method())


def test_a_raise_in_the_else_branch_is_a_check(project):
    forward = """
        h = self.layer(x)
        if h.abs().max() < 1e4:
            h = h * 2
        else:
            raise ValueError("too large")
        return h
    """
    text = make_source(forward, LAYER)

    new = project.repair(text)

    assert_same_results(text, new, (torch.randn(3, 4),))
    with pytest.raises(ValueError, match="too large"):
        compile_model(load_module(new).Net(), fullgraph=True)(torch.full((3, 4), 1e9))
