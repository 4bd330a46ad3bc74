import runpy

import pytest
import torch

from harness import create_captured_model, make_source

ONLY = {"select": ["overflow-guard"]}
GUARD = """
h = self.table[x]
if h.dtype == torch.float32 and not h.isfinite().all():
    top = torch.finfo(h.dtype).max - 1000
    h = h.clamp(-top, top)
"""
GIVEN = {"init": "self.table = nn.Parameter(torch.ones(3))", "inputs": "torch.tensor([0, 1])"}


def test_a_guard_that_no_run_entered_still_clamps(project):
    project.repair(make_source(GUARD + "return h * 0.5", **GIVEN), **ONLY)
    net, args, _ = runpy.run_path("model.py")["example"]()
    net.table.data[0] = torch.inf

    assert net(*args).isfinite().all()


def test_a_bound_that_is_read_later_keeps_the_guard(project):
    text = make_source("top = 1" + GUARD + "return h * top", **GIVEN)

    assert "it also sets top" in project.get_decline_reasons(text, **ONLY)


@pytest.mark.parametrize(
    "test",
    [
        "torch.isinf(x).any() or x.isnan().any()",
        "(x.isnan() | x.isinf()).any()",
        "torch.any(torch.isinf(x))",
        "(~x.isfinite()).sum() > 0",
    ],
)
def test_the_comparisons_give_the_same_values_and_gradients(project, test):
    text = make_source(f"x = x * 1\nif {test}:\n    x = x.clamp(-100, 100)\nreturn x")
    old = runpy.run_path(str(project.write(text, "old.txt")))["Net"]()

    assert "torch.finfo(x.dtype).max" in project.repair(text, **ONLY)
    for odd in (1.0, torch.inf, -torch.inf, torch.nan):
        for dtype in (torch.float16, torch.float32):
            x = torch.tensor([[1, 65504], [odd, -500]], dtype=dtype, requires_grad=True)
            outputs = (create_captured_model()(x), old(x))
            results = [(y, torch.autograd.grad(y, x, torch.ones_like(y))) for y in outputs]
            torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


def test_inductor_sees_an_overflow_of_float16_within_its_kernel(project):
    guard = "if h.isinf().any() or h.isnan().any():\n    h = h.clamp(-100, 100)"
    project.repair(make_source(f"h = x * 2\n{guard}\nreturn h"), **ONLY)
    net = runpy.run_path("model.py")["Net"]()
    compiled = torch.compile(net, fullgraph=True)

    for odd in (1, 40_000, torch.nan):
        x = torch.tensor([odd, 500], dtype=torch.float16)
        torch.testing.assert_close(compiled(x), net(x), equal_nan=True)


def test_an_earlier_value_of_the_variable_is_no_alias(project):
    forward = """
    residual = x
    x = self.block(x)
    x = self.norm(residual + x)
    if torch.isinf(x).any():
        x = torch.clamp(x, min=-1000, max=1000)
    return x
    """
    init = "self.block = nn.Sequential(nn.Identity())\nself.norm = nn.LayerNorm(4)"

    assert "torch.where(out_of_range" in project.repair(make_source(forward, init))
