import pytest
import torch

from harness import compile_model, load_module, make_source

ONLY = {"select": ["library-check"]}
SIGNATURE = {"params": "x, var", "inputs": "torch.randn(3, 2), torch.rand(3)"}
LAYER = "self.loss = nn.GaussianNLLLoss(full=True, eps=0.5, reduction='sum')"
CALL = "return self.loss(x, x * 2, var)"


def get_outcome(net, x, var):
    """Return the loss and its gradients, or else the message of the ValueError."""
    arguments = [a.clone().requires_grad_() if torch.is_tensor(a) else a for a in (x, var)]
    try:
        loss = net(*arguments)
    except ValueError as error:
        return str(error)
    return loss, torch.autograd.grad(loss.sum(), list(filter(torch.is_tensor, arguments)))


def test_a_loss_that_a_setting_chooses_is_declined(project):
    init = "self.loss = nn.GaussianNLLLoss() if self.training else nn.TripletMarginLoss()"
    text = make_source("return self.loss(x, x * 2, x.exp())", init)

    assert "may be another loss" in project.get_decline_reasons(text, **ONLY)


def test_a_loss_layer_keeps_its_options_gradients_and_exceptions(project):
    text = make_source(CALL, LAYER, **SIGNATURE)
    project.repair(text, **ONLY)
    original, rewritten, x = load_module(text).Net(), load_module().Net(), torch.randn(3, 2)
    valid = [torch.rand(3), torch.zeros(3, 2), torch.rand(1, 2), 0.7]
    invalid = [-torch.ones(3), torch.rand(1, 1), -torch.ones(5)]

    for net in (rewritten, compile_model(rewritten)):
        for var in valid:
            torch.testing.assert_close(get_outcome(net, x, var), get_outcome(original, x, var))
        for var in invalid:
            assert get_outcome(net, x, var) == get_outcome(original, x, var)
    with pytest.raises(ValueError, match="var has negative entry/entries"):
        compile_model(rewritten, fullgraph=True)(x, -torch.ones(3))


def test_a_model_that_writes_state_needs_unsafe_fixes(project):
    init = "self.register_buffer('calls', torch.zeros(()))"
    forward = "self.calls.add_(1)\nreturn nn.functional.gaussian_nll_loss(x, x * 2, var)"
    text = make_source(forward, init, **SIGNATURE)

    assert project.get_decline_reasons(text, **ONLY)
    project.repair(text, unsafe_fixes=True, **ONLY)
    net, (x, var), _ = load_module().example()
    with pytest.raises(RuntimeError, match="var has negative"):
        compile_model(net, "eager", fullgraph=True)(x, -var)


def test_a_loss_layer_that_may_have_a_hook_is_declined(project):
    project.write("def watch(net):\n    net.loss.register_forward_hook(print)\n", "watch.py")

    assert "may register a hook" in project.get_decline_reasons(
        make_source(CALL, LAYER, **SIGNATURE), **ONLY
    )
