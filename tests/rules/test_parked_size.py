import pytest
import torch

from harness import create_captured_model, make_source

ONLY_THIS_RULE = {"select": ["parked-size"]}


def test_sizes_are_read_from_python_and_a_changed_tensor_stops_captured_runs(project):
    init = """
    self.heads = torch.tensor(2)
    self.register_buffer("sizes", torch.LongTensor([1, 3]), persistent=False)
    """
    forward = """
    h = x.view(-1, int(self.heads), 2).sum(1)
    if self.heads > 1:
        h = h[:, : self.sizes[0].item()]
    return h, x.split(self.sizes.tolist(), 1)[1] * 2
    """
    project.repair(make_source(forward, init), unsafe_fixes=True, **ONLY_THIS_RULE)
    net = create_captured_model()
    net.heads = torch.tensor(1)

    with pytest.raises(RuntimeError, match="a size has changed"):
        net(torch.ones(2, 4))
    with torch.device("meta"):
        assert create_captured_model().heads.is_meta


def test_a_saved_buffer_needs_unsafe_fixes_and_a_counter_is_left(project):
    init = "self.register_buffer('width', torch.tensor(2))\nself.calls = torch.tensor(1)"
    forward = """
    h = x[:, : int(self.width)]
    h = h.repeat(int(self.calls), 1)
    self.calls.mul_(1)
    return h
    """

    reasons = project.get_decline_reasons(make_source(forward, init), **ONLY_THIS_RULE)

    assert "a checkpoint" in reasons
    assert "may change calls" in reasons
