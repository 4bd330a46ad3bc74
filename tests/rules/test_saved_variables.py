import torch

from harness import assert_same_results, compile_model, load_module, make_source

ONLY = {"select": ["saved-variables"]}
FUNCTION = """
class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        (x,) = {owner}.saved_variables
        return 2 * x * grad
"""


def test_the_backward_pass_reads_the_same_tensors(project):
    text = make_source("return Square.apply(x)", top=FUNCTION.format(owner="ctx"))
    new = project.rewrite(text, validate=False, **ONLY)
    x = torch.randn(2, 4, requires_grad=True)

    assert new == text.replace("saved_variables", "saved_tensors")
    assert_same_results(text, new, (x,))
    compile_model(load_module().Net(), fullgraph=True)(x).sum().backward()
    torch.testing.assert_close(x.grad, 2 * x)


def test_the_attribute_of_another_object_is_no_finding(project):
    text = make_source("return Square.apply(x)", top=FUNCTION.format(owner="ctx.cache"))

    assert not project.check(text, **ONLY).findings
