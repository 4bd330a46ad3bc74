import torch

from harness import contains_code, load_module, make_source

TOP = "from torch.autograd import Variable"


def test_it_detaches_unless_the_tensor_is_new(project):
    forward = """
        a = Variable(x * 2)
        b = Variable(torch.zeros(4).float(), requires_grad=False)
        c = torch.autograd.Variable(x, requires_grad=self.training)
        return a + b + c
    """
    text = project.rewrite(make_source(forward, top=TOP), validate=False)

    assert contains_code(text, "a = (x * 2).detach()")
    assert contains_code(text, "b = torch.zeros(4).float() c =")
    assert contains_code(text, "if x is None else x.detach().requires_grad_(self.training)")


def test_volatile_is_declined(project):
    text = make_source("return Variable(x, volatile=True)", top=TOP)
    assert "options that a tensor lacks" in project.get_decline_reasons(text, validate=False)


def test_another_class_of_that_name_is_not_matched(project):
    assert not project.check(
        make_source("return Variable(x)", top="from sympy import Variable")
    ).findings


def test_a_slice_needs_no_fallback_for_none_but_an_item_does(project):
    text = make_source("return Variable(self.table[:2]) + Variable(self.items[0])", top=TOP)
    new = project.rewrite(text, validate=False)

    assert "Variable(self.table" not in new
    assert contains_code(new, "self.table[:2].detach()")
    assert contains_code(new, "Variable(self.items[0]) if self.items[0] is None else")


def test_enabling_gradients_does_not_change_the_wrapped_tensor(project):
    forward = "zeros = torch.zeros(4)\nreturn x + Variable(zeros, requires_grad=True), zeros"

    assert "zeros.detach().requires_grad_()" in project.rewrite(
        make_source(forward, top=TOP), validate=False
    )


def test_an_integer_flag_is_converted_to_bool(project):
    forward = "return x + Variable(torch.zeros(4), requires_grad=self.is_learned)"
    project.rewrite(make_source(forward, "self.is_learned = False", top=TOP), validate=False)
    net = load_module().Net()
    net.is_learned = 1

    assert net(torch.ones(4)).requires_grad
