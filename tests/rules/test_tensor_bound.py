import pytest
import torch

from harness import assert_same_results, create_captured_model, load_module, make_source


@pytest.mark.parametrize("bounds", ["0.0, limit", "-limit, 1.0"])
def test_values_and_gradients_are_the_same_at_the_bounds(project, bounds):
    text = make_source(
        f"return x.clamp({bounds})", params="x, limit", inputs="torch.randn(9), torch.ones(())"
    )
    project.repair(text)
    x = torch.tensor([-3, -2, 0, 0.5, 1, 2, 3, torch.nan], requires_grad=True)

    for limit in torch.tensor([2.0, -2.0, torch.nan]):
        expected, actual = (
            net(x, limit) for net in (load_module(text).Net(), create_captured_model())
        )
        torch.testing.assert_close(actual, expected, equal_nan=True)
        if not limit.isnan():
            gradients = [torch.autograd.grad(y.sum(), x)[0][:-1] for y in (actual, expected)]
            torch.testing.assert_close(*gradients)


def test_the_bound_does_not_promote_a_tensor_without_dimensions(project):
    inputs = "torch.tensor(0.5), torch.ones(())"
    text = make_source("return x.clamp(0, limit)", params="x, limit", inputs=inputs)

    assert_same_results(text, project.repair(text), (torch.tensor(3.0).half(), torch.tensor(2.0)))
