import pytest

from harness import contains_code, make_source

ONLY = {"select": ["tensor-logic"]}


def test_nested_operators_keep_their_grouping(project):
    forward = "return x * (not (x.sum() > 0 or x.min() > -9) or x.isnan().any())"

    new = project.repair(make_source(forward), **ONLY)

    assert contains_code(new, "~((x.sum() > 0) | (x.min() > -9)) | x.isnan().any()")


def test_results_that_are_not_one_boolean_tensor_are_left(project):
    forward = "a = x.sum() or x.mean()\nb = not x.any()\nreturn a, b"

    why = project.get_decline_reasons(make_source(forward), **ONLY)

    assert "`x.sum()` was not seen to be one boolean" in why
    assert "needed as a Python bool" in why


def test_torchscript_does_not_read_the_captured_side(project):
    text = make_source("fits = not (x > 0).any()\nreturn x * fits", params="x: torch.Tensor")
    text += "\n\ndef deploy(net):\n    return torch.jit.script(net)\n"

    assert contains_code(project.repair(text, **ONLY), "not torch.jit.is_scripting() and")


@pytest.mark.parametrize(
    "use",
    [
        "return x * (is_small + self.flag)",
        "if self.flag and is_small is True:\n    x = x + 1\nreturn x * is_small",
    ],
    ids=["sum of bools", "identity"],
)
def test_a_negation_that_python_computes_with_is_left(project, use):
    text = make_source(f"is_small = not (x > 50).any()\n{use}", "self.flag = False")

    assert "needed as a Python bool" in project.get_decline_reasons(text, **ONLY)
