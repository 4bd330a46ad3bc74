import runpy

import pytest
import torch

from harness import contains_code, create_captured_model, make_source

ONLY = {"select": ["tensor-slice"]}
GIVEN = {"params": "x, at", "inputs": "torch.randn(2, 3), torch.tensor([4])"}


def test_a_write_at_an_offset_still_converts_its_value(project):
    forward = """
    start = int(at)
    end = start + x.size(1)
    self.cache[:, start:end] = x.detach()
    return self.cache.sum() + x
    """
    init = "self.register_buffer('cache', torch.zeros(2, 9, dtype=torch.float64))"

    assert contains_code(
        project.repair(make_source(forward, init, **GIVEN), unsafe_fixes=True, **ONLY),
        ".to(self.cache.dtype)",
    )


def test_a_slice_that_may_be_cut_short_is_left(project):
    forward = """
    first = at.item()
    second = int(at)
    return x[:, first : first + 2].sum(), x[:, :1] + x.roll(second, 1)[:, second : second + 1]
    """

    why = project.get_decline_reasons(make_source(forward, **GIVEN), **ONLY)

    assert "may be cut short" in why
    assert "second is also needed as a Python number" in why


def test_bounds_become_masks(project):
    forward = """
    h = x * 2
    for i, length in enumerate(lengths):
        h[i, length:] = 0
    longest = lengths.max().item()
    steps = self.layer(x[:, :longest])
    real = torch.arange(longest, device=x.device) < lengths[:, None]
    total = (steps * real[..., None]).sum(1) / longest
    means = torch.stack([x[i, :n].mean(0) for i, n in enumerate(lengths.tolist())])
    return h, total, means, x[0, lengths[0] - 4 :].exp().sum()
    """
    inputs = "torch.randn(3, 5, 4), torch.tensor([2, 4, 3])"
    text = make_source(forward, "self.layer = nn.Linear(4, 4)", params="x, lengths", inputs=inputs)
    project.repair(text, unsafe_fixes=True, **ONLY)
    new, old = create_captured_model(), runpy.run_path("model.py")["Net"]()
    old.load_state_dict(new.state_dict())
    x = torch.randn(3, 9, 4)
    x[:, 8] = torch.nan

    for lengths in torch.tensor([[1, 8, 3], [7, 0, 2]]):
        torch.testing.assert_close(new(x, lengths), old(x, lengths), equal_nan=True)


def test_a_slice_that_sees_a_later_write_does_not_become_a_mask(project):
    forward = "h = x * 2\npart = h[:, : at.max()]\nh.add_(1)\nreturn part.sum()"

    assert "a slice is a view" in project.get_decline_reasons(make_source(forward, **GIVEN), **ONLY)


def test_an_offset_is_copied_before_its_buffer_moves_on(project):
    forward = """
    start = int(self.next)
    self.next[0] = (start + 2) % 8
    self.queue[start : start + 2] = x.detach().sum(0)
    return self.queue.sum() + x
    """
    init = """
    self.register_buffer("queue", torch.zeros(8, 4))
    self.register_buffer("next", torch.zeros(1, dtype=torch.long))
    """

    assert contains_code(
        project.repair(make_source(forward, init), unsafe_fixes=True, **ONLY), "self.next.clone()"
    )


def test_a_write_past_the_end_is_still_cut_short(project):
    forward = "self.cache[:, at : at + 1] = x.detach()[:, :1]\nreturn self.cache.sum() + x"
    project.repair(
        make_source(forward, "self.register_buffer('cache', torch.zeros(2, 9999))", **GIVEN),
        unsafe_fixes=True,
    )
    net, x = runpy.run_path("model.py")["Net"](), torch.ones(2, 3)

    assert net(x, torch.tensor([9999])).equal(x)
    assert net(x, torch.tensor([-1])).equal(x)
    with pytest.raises(RuntimeError, match="cut short"):
        torch.compile(net, backend="eager", fullgraph=True)(x, torch.tensor([-1]))


def test_a_zero_divisor_of_an_empty_slice_gets_no_nan_gradient(project):
    forward = "w = x + 7\nh = w * 2\nh[:n] /= w.sum()\nreturn h.sum()"
    text = make_source(forward, params="x, n", inputs="torch.randn(3, 4), torch.tensor(2)")
    project.repair(text, **ONLY)
    x = torch.full((3, 4), -7.0, requires_grad=True)

    [gradient] = torch.autograd.grad(create_captured_model()(x, torch.tensor(0)), x)

    assert gradient.equal(torch.full((3, 4), 2.0))
