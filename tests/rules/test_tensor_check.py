import runpy
import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from harness import compile_model, contains_code, load_module, make_source

ONLY = {"select": ["tensor-check"]}
STATIC = {**ONLY, "validate": False, "unsafe_fixes": True}
CHECKS = """
assert x.dim() == 2 and not x.isnan().any(), f"NaN in {x}"
assert mask is None or mask.any(), f"none of {len(mask)} is kept"
if not -500 < x.min().item() < 500:
    raise AssertionError
assert torch.allclose(x, x * 1, atol=1e-3, equal_nan=True)
if x.dim() == 5:
    x = x[0]
elif self.strict and (any(x[0] == 7) or 8 in x):
    raise ValueError("unlucky: {}".format(x))
if (x == 9).any() or not torch.equal(mask, mask):
    raise KeyError
else:
    x = x + 1
return x
"""


def get_failure(net, *arguments):
    with pytest.raises((AssertionError, KeyError, ValueError)) as caught:
        net(*arguments)
    return caught.type, str(caught.value)


def test_each_form_of_check_raises_the_same_in_a_compiled_run(project):
    inputs = "torch.randn(2, 4), torch.ones(2, dtype=torch.bool)"
    project.repair(
        make_source(CHECKS, "self.strict = True", params="x, mask", inputs=inputs), **ONLY
    )
    net, (x, mask), _ = runpy.run_path("model.py")["example"]()
    compiled = torch.compile(net, backend="eager", fullgraph=True)

    assert not project.check(**ONLY).findings
    for invalid in [
        (x * torch.nan, mask),
        (x, ~mask),
        (x - 600, mask),
        (x * 0 + 7, mask),
        (x * 0 + 9, mask),
    ]:
        assert get_failure(compiled, *invalid) == get_failure(net, *invalid)


def test_without_a_run_only_unsafe_fixes_write_an_assertion(project):
    text = make_source("if torch.isnan(x).any():  # why\n    raise ValueError('NaN')\nreturn x")

    assert "only after a run" in project.get_decline_reasons(text, validate=False, **ONLY)
    new = project.rewrite(text, **STATIC)
    assert contains_code(new, "_assert_async(~torch.isnan(x).any(), ")
    assert contains_code(new, "elif torch.isnan(x).any(): # why")


def test_a_check_of_python_values_is_no_finding(project):
    text = make_source("assert x.dim() == 2 and self.ready\nassert torch.is_tensor(x)\nreturn x")

    assert not project.check(text, **ONLY).findings


@pytest.mark.parametrize("caught", ["Invalid", "(KeyError, ValueError)", "Exception"])
def test_a_check_that_a_caller_may_catch_is_declined(project, caught):
    project.write(
        f"def step(net, x):\n    try:\n        net(x)\n    except {caught}:\n        pass\n", "a.py"
    )
    top = "class Invalid(ValueError): ..."
    text = make_source("if torch.isnan(x).any():\n    raise Invalid()\nreturn x", top=top)

    assert "a.py:4:5 may catch its Invalid" in project.get_decline_reasons(
        text, validate=False, **ONLY
    )


def test_a_handler_around_other_code_does_not_matter(project):
    top = "try:\n    SIZE = int('4')\nexcept ValueError:\n    SIZE = 1"
    text = make_source("if torch.isnan(x).any():\n    raise ValueError()\nreturn x", top=top)

    assert "_assert_async" in project.rewrite(text, **STATIC)


@pytest.mark.parametrize(
    "handled",
    [
        "try:\n        net(text)\n    except RuntimeError:\n        pass",
        "try:\n        return kind(text)\n    except ValueError:\n        return None",
        "try:\n        net(text)\n    except ValueError:\n        raise OSError()",
    ],
)
def test_a_handler_that_cannot_suppress_the_failure_does_not_matter(project, handled):
    project.write(f"def parse(net, kind, text):\n    {handled}\n", "options.py")
    text = make_source("if torch.isnan(x).any():\n    raise ValueError()\nreturn x")

    assert "_assert_async" in project.rewrite(text, **STATIC)


def test_any_variable_may_hold_the_model_where_its_class_is_known(project):
    caller = "from model import Net\nm = Net()\ntry:\n    m(1)\nexcept ValueError:\n    pass\n"
    project.write(caller, "a.py")
    text = make_source("if torch.isnan(x).any():\n    raise ValueError()\nreturn x")

    assert "a.py:5:1 may catch" in project.get_decline_reasons(text, validate=False, **ONLY)


def test_a_check_that_does_more_than_raise_is_declined(project):
    text = make_source(
        "if torch.isnan(x).any():\n    torch.save(x, 'bad.pt')\n    raise ValueError()"
    )

    assert "more than raise" in project.get_decline_reasons(text, validate=False, **ONLY)


def test_lambdas_on_one_line_are_distinguished_while_the_original_is_observed(project):
    top = "STEPS = [lambda t: t + 1, lambda t: t * 3]"
    forward = "assert not x.isnan().any()\nreturn STEPS[1](STEPS[0](x))"

    project.repair(make_source(forward, top=top), **ONLY)


def test_fields_are_filled_without_a_recompile(project):
    forward = """
    if (x > 50).any():
        peak = x.max().item()
        raise Overflow(f"{peak:.1f} is above {self.limit} in {tuple(x.shape)}")
    if (x < -50).any():
        raise ValueError(f'{type(self).__name__} got "small"\\nvalues')
    return x + 1
    """
    project.repair(
        make_source(forward, "self.limit = 50", top="class Overflow(ValueError): ..."), **ONLY
    )
    net, counter = load_module().Net(), CompileCounter()
    compiled = compile_model(net, counter, fullgraph=True)

    for value in (60.0, 70.0, -60.0):
        x = torch.full((2, 4), value)
        assert get_failure(compiled, x) == get_failure(net, x)
    assert counter.frame_count == 1


def test_a_failed_check_stays_an_exception_under_inductor_with_two_threads(project):
    forward = """
    total = x.exp().sum(-1, keepdim=True)
    if (total == 0).any():
        raise ValueError('a "row" is empty')
    return x.exp() / total
    """
    project.repair(make_source(forward), **ONLY)
    script = """
import torch, model
torch.set_num_threads(2)
try:
    torch.compile(model.Net())(torch.full((32, 4096), -torch.inf))
except ValueError as error:
    print(error)
"""

    assert subprocess.check_output([sys.executable, "-c", script]) == b'a "row" is empty\n'


def test_a_check_that_protects_an_index_is_rewritten_for_export_only(project):
    forward = "if x.max() >= 5:\n    raise ValueError('unknown token')\nreturn self.table(x)"
    text = make_source(forward, "self.table = nn.Embedding(5, 2)", inputs="torch.tensor([1, 4])")

    report = project.apply(text, **ONLY)

    assert report.models[0].after.works == {"compile": False, "fullgraph": False, "export": True}
    assert "may protect an index" in report.findings[0].why_left


def test_a_check_after_a_write_to_state_stays_out_of_compiled_graphs(project):
    forward = "self.calls.add_(1)\nif x.isnan().any():\n    raise ValueError('NaN')\nreturn x + 1"
    text = make_source(forward, "self.register_buffer('calls', torch.zeros(()))")

    assert "lose a write to `self.calls`" in project.get_decline_reasons(
        text, targets=["compile"], **ONLY
    )


@pytest.mark.parametrize(
    ("write", "state"),
    [
        ("self.history.append(len(x))", "`self.history`"),
        ("global CALL_COUNT\nCALL_COUNT = 1", "the global variable CALL_COUNT"),
        ("x = nn.functional.batch_norm(x, self.mean, self.var, training=True)", "batch_norm"),
    ],
    ids=["list", "global", "batch-norm"],
)
def test_a_check_after_an_indirect_write_is_declined(project, write, state):
    init = """
        self.history = []
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("var", torch.ones(4))
    """
    forward = write + "\nif (x == 7).any():\n    raise ValueError\nreturn x * 2"
    text = make_source(forward, init, top="CALL_COUNT = 0")

    assert state in project.get_decline_reasons(text, targets=["compile"], **ONLY)


def test_the_operands_of_one_check_share_an_operator(project):
    forward = """
        if x.min() < -self.limit or x.max() > self.limit:
            raise ValueError(f"limit is {self.limit}")
        return x * 2
    """
    text = project.repair(make_source(forward, "self.limit = 50"), **ONLY)
    compiled = compile_model(load_module().Net(), fullgraph=True)

    assert text.count("custom_op") == 1
    for value in (-60.0, 60.0):
        with pytest.raises(ValueError, match="limit is 50"):
            compiled(torch.full((2, 4), value))
