import torch

from harness import (
    assert_same_results,
    contains_code,
    force_captured_side,
    load_module,
    make_source,
)

ONLY = {"select": ["tensor-deepcopy"]}
TOP = "import copy"


def test_a_tensor_without_gradients_is_cloned_on_one_code_path(project):
    text = make_source("return x * copy.deepcopy(torch.relu(x) > 1)", top=TOP)
    new = project.repair(text, **ONLY)

    assert contains_code(new, "return x * (torch.relu(x) > 1).clone()")
    assert "is_compiling" not in new
    assert_same_results(text, new, (torch.randn(3, 5),))


def test_the_copy_of_a_tensor_that_requires_gradients_stays_a_leaf(project):
    text = make_source("y = copy.deepcopy(x)\nreturn y * 2", top=TOP)
    new = project.repair(text, **ONLY)
    x = torch.randn(2, 4, requires_grad=True)

    assert contains_code(new, "not x.requires_grad")
    assert_same_results(text, new, (x.detach(),))
    assert_same_results(text, new, (x,))
    load_module(force_captured_side(new)).Net()(x).sum().backward()
    assert x.grad is None


def test_a_copy_that_is_stored_on_the_module_is_declined(project):
    text = make_source("self.last = copy.deepcopy(x)\nreturn x + 1", top=TOP)

    assert "registered on the module" in project.get_decline_reasons(text, **ONLY)


def test_an_argument_with_a_call_is_not_evaluated_twice(project):
    text = make_source("return x + copy.deepcopy(torch.rand_like(x) * x)", top=TOP)

    assert "evaluated twice" in project.get_decline_reasons(text, **ONLY)
