"""The rewrites of `tensor-branch` for a test of `torch.rand([]) < rate`."""

import runpy

import pytest
import torch

from harness import contains_code, create_captured_model, make_source

ONLY = {"select": ["tensor-branch"]}
SKIPS = """
for layer in self.layers:
    if self.training:
        chance = torch.rand([])
        if chance < self.rate:
            continue
    outputs = layer(x), None
    x = outputs[0]
return x
"""
MARKS = """
for layer in self.layers:
    chance = torch.rand([])
    skip = self.training and chance < self.rate
    if not skip:
        x = layer(x)
return x
"""
INLINE = """
for layer in self.layers:
    if torch.rand(1) < self.rate:
        continue
    x = layer(x)
return x
"""


def make_layer_drop_source(forward, rate, layer="nn.Linear(4, 4), nn.Dropout(0.5)"):
    init = f"""
    self.rate = {rate}
    self.layers = nn.ModuleList(nn.Sequential({layer}) for _ in range(3))
    """
    return make_source(forward, init)


def run_seeded(net, x):
    torch.manual_seed(3)
    return [net(x) for _ in range(8)]


def build_net(make=lambda: runpy.run_path("model.py")["Net"]()):
    torch.manual_seed(0)
    return make()


@pytest.mark.parametrize("forward", [SKIPS, MARKS, INLINE])
def test_a_rate_of_zero_needs_no_break_and_another_drops_as_before(project, forward):
    project.write(make_layer_drop_source(forward, 0.0))
    original = build_net()

    assert contains_code(project.repair(project.read(), **ONLY), "self.rate > 0 and")

    rewritten, x = build_net(), torch.randn(2, 4)
    for original.rate in (0.0, 0.5):
        rewritten.rate = original.rate
        torch.testing.assert_close(run_seeded(rewritten, x), run_seeded(original, x))


def test_a_draw_that_was_changed_may_be_below_zero(project):
    forward = SKIPS.replace("if chance", "chance -= 0.5\n        if chance")

    assert project.get_decline_reasons(make_layer_drop_source(forward, 0.0), **ONLY)


def test_a_dropped_layer_leaves_its_input_as_it_was(project):
    layer = "nn.ReLU(inplace=True), nn.Linear(4, 4)"
    text = make_layer_drop_source(f"x = x * 2{SKIPS}", 0.5, layer)

    assert "a dropped layer still runs" in project.get_decline_reasons(text, **ONLY)
    original, x = build_net(), torch.randn(2, 4)
    project.repair(text, unsafe_fixes=True, **ONLY)

    torch.testing.assert_close(
        run_seeded(build_net(create_captured_model), x), run_seeded(original, x)
    )


def test_a_round_that_does_more_than_set_variables_is_left(project):
    forward = SKIPS.replace("    x = outputs[0]", "    x = outputs[0]\n    self.last = x")

    why = project.get_decline_reasons(
        make_layer_drop_source(forward, 0.5), unsafe_fixes=True, **ONLY
    )

    assert "do more than set variables" in why
