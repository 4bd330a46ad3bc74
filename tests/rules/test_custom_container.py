import pytest

from harness import contains_code, make_source

TOP = """
from dataclasses import dataclass


@dataclass
class Inner:
    x: torch.Tensor


@dataclass
class Batch:
    inner: Inner


class Result:
    def __init__(self, y):
        self.y = y
"""
INPUTS = "Batch(Inner(torch.randn(4)))"


def test_nested_dataclasses_and_plain_classes_are_registered(project):
    text = project.repair(make_source("return Result(x.inner.x * 2)", top=TOP, inputs=INPUTS))

    assert text.count("register_dataclass") == 2
    assert contains_code(text, "register_pytree_node(Result")


def test_an_input_that_is_written_is_left(project):
    text = make_source("x.x = x.x * 2\nreturn x.x", top=TOP, inputs="Inner(torch.randn(4))")
    assert "would lose that" in project.get_decline_reasons(text)


def test_a_constructor_that_computes_is_left(project):
    text = make_source("return Result(x)", top=TOP.replace("self.y = y", "self.y = y * 2"))
    assert "does more than store" in project.get_decline_reasons(text)


def test_a_write_in_a_branch_that_did_not_run_counts(project):
    forward = "if x.x.ndim == 2:\n    x.x = x.x * 2\nreturn x.x + 1"
    text = make_source(forward, top=TOP, inputs="Inner(torch.randn(4))")

    assert "would lose that" in project.get_decline_reasons(text)


def test_a_field_that_is_added_in_a_branch_that_did_not_run_counts(project):
    forward = (
        "out = Inner(x * 2)\nif self.training and x.ndim == 3:\n    out.loss = x.sum()\nreturn out"
    )

    assert "adds loss" in project.get_decline_reasons(make_source(forward, top=TOP))


@pytest.mark.parametrize(
    "declaration", ["n: int = field(default=0, init=False)", "n: InitVar[int] = 0"]
)
def test_a_dataclass_whose_parameters_differ_from_its_fields_is_left(project, declaration):
    top = TOP.replace("import dataclass", "import InitVar, dataclass, field")
    top = top.replace("x: torch.Tensor", f"x: torch.Tensor\n    {declaration}")
    text = make_source("return Inner(x * 2)", top=top)

    assert "cannot be built from its fields" in project.get_decline_reasons(
        text, targets=["export"]
    )
