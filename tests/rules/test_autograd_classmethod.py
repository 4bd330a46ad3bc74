import torch

from compilefix.rules.signatures.autograd_classmethod import EXAMPLE
from harness import assert_same_results, contains_code, load_module

STATIC = {"select": ["autograd-classmethod"], "validate": False}
TEXT = EXAMPLE.replace("(nn.Linear)", "(nn.Module)").replace("super().forward(x)", "x * 2")


def test_static_methods_give_the_same_results_and_gradients(project):
    new = project.rewrite(TEXT, **STATIC)
    x = torch.ones(2, requires_grad=True)

    assert contains_code(new, "@staticmethod\ndef forward(ctx, x):")
    assert contains_code(new, "@staticmethod\ndef backward(ctx, grad):")
    assert_same_results(TEXT, new, [x])
    assert torch.autograd.grad(load_module(new).Net()(x).sum(), x)[0].tolist() == [-2, -2]


def test_a_method_that_reads_its_class_is_left(project):
    text = TEXT.replace("return -grad", "return grad * cls.sign")

    assert "Reverse.backward uses its class" in project.get_decline_reasons(text, **STATIC)
