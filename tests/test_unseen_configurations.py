"""What only another configuration or another size does must not make a default rewrite wrong."""

import pytest
import torch
from torch import nn

from harness import (
    assert_same_results,
    compile_model,
    contains_code,
    force_captured_side,
    load_module,
    make_source,
)

IMPORTS = "import numpy as np\nimport torch.nn.functional as F\nfrom torch.autograd import Variable"
MASK = "torch.tensor([True, False, True, False])"
TWO_OF_FOUR = torch.tensor([True, False, True, False])


def build_model(forward, params, inputs, init="", top=""):
    return make_source(forward, init, top=f"{IMPORTS}\n{top}", params=params, inputs=inputs)


def make_values(*shape, dtype=torch.float32):
    return torch.linspace(-1, 2, torch.Size(shape).numel()).reshape(shape).to(dtype)


OTHER_ARGUMENTS = {
    "slices of differently padded tensors": (
        "return (x[:, :length] - y[:, :length]).abs().mean()",
        "x, y, length",
        "torch.randn(2, 8), torch.randn(2, 8), torch.tensor(5)",
        (make_values(2, 10), make_values(2, 8), torch.tensor(5)),
    ),
    "an operand without dimensions": (
        "return x + 0.1 * penalty.item()",
        "x, penalty",
        "torch.randn(3), torch.tensor(2.0)",
        (torch.tensor(1.0), torch.tensor(2.0)),
    ),
    "a skipped fill that float16 cannot hold": (
        "h = x * 2\nif padding.any():\n    h = h.masked_fill(padding, -1e9)\nreturn h + 1",
        "x, padding",
        f"torch.randn(4), {MASK}",
        (make_values(4, dtype=torch.float16), torch.zeros(4, dtype=torch.bool)),
    ),
    "a skipped bound that float16 cannot hold": (
        "h = x * 2\nif h.isinf().any():\n    h = h.clamp(min=-1e6, max=1e6)\nreturn h + 1",
        "x",
        "torch.randn(4)",
        (make_values(4, dtype=torch.float16),),
    ),
    "one selected row that was taken for a broadcast": (
        "return (x[mask] - boxes).abs().sum()",
        "x, mask, boxes",
        "torch.randn(4, 3), torch.arange(4) == 1, torch.randn(1, 3)",
        (make_values(4, 3), TWO_OF_FOUR, make_values(2, 3)),
    ),
    "an axis that is not squeezed": (
        "return (x.squeeze(1)[mask] - y[mask]).abs().sum(-1).mean()",
        "x, y, mask",
        f"torch.randn(4, 1, 3), torch.randn(4, 3), {MASK}",
        (make_values(4, 2, 3), make_values(4, 3), TWO_OF_FOUR),
    ),
    "an empty list of scores": (
        "scores = []\nfor y in extras:\n    scores.append(y.mean())\n"
        "return x + torch.FloatTensor(scores).sum()",
        "x, extras",
        "torch.randn(3), [torch.randn(2), torch.randn(2)]",
        (make_values(3), []),
    ),
    "None in a variable with the name of a method": (
        "return x + Variable(mean).numel()",
        "x, mean",
        "torch.randn(3), torch.randn(3)",
        (make_values(3), None),
    ),
}


@pytest.mark.parametrize("case", OTHER_ARGUMENTS)
def test_a_rewrite_is_right_for_other_arguments(project, case):
    *parts, arguments = OTHER_ARGUMENTS[case]
    text = build_model(*parts)

    assert_same_results(text, project.rewrite(text), arguments)


def test_a_tensor_that_is_added_at_an_index_takes_the_original_code(project):
    forward = "x = x.clone()\nx[:, x.sum(0).argmax()] += bonus\nreturn x"
    text = build_model(forward, "x, bonus", "torch.randn(3, 5), 0.5")
    captured = force_captured_side(project.rewrite(text))
    arguments = make_values(3, 5), make_values(3)

    result = load_module(captured).Net()(*arguments)

    assert torch.equal(result, load_module(text).Net()(*arguments))


def test_an_attribute_named_shape_may_be_an_int(project):
    forward = "return x.reshape(-1, torch.tensor(self.shape).prod().item())"
    text = build_model(forward, "x", "torch.randn(2, 4)", "self.shape = (2, 2)")
    project.apply(text)

    assert_same_results(
        text, project.read(), (make_values(2, 4),), lambda net: setattr(net, "shape", 4)
    )


def test_a_loss_layer_may_get_another_reduction_or_class(project):
    inputs = f"torch.randn(4, 3), torch.randn(4, 3), {MASK}"
    forward = "return self.loss(x[mask], y[mask])"
    text = build_model(forward, "x, y, mask", inputs, "self.loss = nn.L1Loss()")
    new, arguments = project.repair(text), (make_values(4, 3), torch.ones(4, 3), TWO_OF_FOUR)

    assert_same_results(text, new, arguments, lambda net: setattr(net.loss, "reduction", "sum"))
    assert_same_results(
        text, new, arguments, lambda net: setattr(net, "loss", nn.BCEWithLogitsLoss())
    )


def test_a_buffer_that_may_be_a_parameter_gets_its_gradient(project):
    init = """
    if LEARNABLE:
        self.scale = nn.Parameter(torch.tensor(2.0))
    else:
        self.register_buffer("scale", torch.tensor(2.0))
    """
    forward = "return (self.scale * torch.log(1 - x[mask])).mean()"
    text = build_model(forward, "x, mask", f"torch.rand(4), {MASK}", init, "LEARNABLE = False")
    net = load_module(project.repair(text).replace("LEARNABLE = False", "LEARNABLE = True")).Net()

    compile_model(net)(torch.full([4], 0.5), TWO_OF_FOUR).backward()

    torch.testing.assert_close(net.scale.grad, torch.tensor(0.5).log())


def test_nan_in_an_unused_earlier_step_stays_out_of_the_gradient(project):
    forward = """
    loss = x.square().mean()
    supervised = F.mse_loss(x, y.detach())
    if mask.any():
        loss = loss + supervised
    return loss * 2
    """
    text = build_model(forward, "x, y, mask", f"torch.randn(4), torch.randn(4), {MASK}")
    net, x = load_module(project.repair(text)).Net(), torch.ones(4, requires_grad=True)

    compile_model(net)(x, torch.full([4], torch.nan), torch.zeros(4, dtype=torch.bool)).backward()

    assert x.grad.tolist() == [1.0] * 4


def test_a_mask_that_a_callee_may_change_is_copied(project):
    top = "STRICT = False\ndef refine(mask, x):\n    if STRICT:\n        mask &= x > 0"
    forward = "mask = x < 1.5\nkept = x[mask]\nrefine(mask, x)\nreturn kept.mean()"
    text = build_model(forward, "x", "torch.randn(4)", top=top)
    old, new = (t.replace("STRICT = False", "STRICT = True") for t in (text, project.repair(text)))

    assert_same_results(old, new, (make_values(4),))


def test_a_softmax_over_a_vocabulary_is_computed_for_the_selected_rows_alone(project):
    forward = "return F.cross_entropy(x[mask], y[mask])"
    text = build_model(forward, "x, y, mask", f"torch.randn(4, 2000), torch.arange(4), {MASK}")

    assert "may be slower" in project.get_decline_reasons(text)
    assert contains_code(project.repair(text.replace("2000", "5")), "x.shape[-1] <= 1024")


def test_a_printed_float_of_an_integer_tensor_keeps_its_text(project, capfd):
    forward = "print('kept', float(mask.sum()))\nreturn x * mask"
    new = project.repair(build_model(forward, "x, mask", "torch.randn(2), torch.ones(2)"))
    capfd.readouterr()

    compile_model(load_module(new).Net())(torch.ones(2), torch.tensor([1, 1]))

    assert capfd.readouterr().out == "kept 2.0\n"


def test_data_is_kept_where_a_layer_may_overwrite_the_tensor(project):
    forward = "y = x * self.gate\nside = self.gate * y.data\nreturn self.act(y) + side"
    init = "self.gate = nn.Parameter(torch.ones(2))\nself.act = nn.ReLU(inplace=bool(0))"
    net = load_module(project.repair(build_model(forward, "x", "torch.rand(2)", init))).Net()
    net.act.inplace = True

    net(torch.ones(2)).sum().backward()

    assert net.gate.grad.tolist() == [2.0, 2.0]


def test_export_refuses_to_broadcast_an_assignment_to_data(project):
    forward = "self.memory.data = x.tanh()\nreturn self.memory.sum(0) + self.memory.data.mean()"
    init = "self.register_buffer('memory', torch.zeros(2, 3))"
    net = load_module(project.repair(build_model(forward, "x", "torch.rand(2, 3)", init))).Net()

    with pytest.raises(ValueError, match="cannot change a shape"):
        torch.export.export(net, (torch.ones(1, 3),))


def test_the_data_of_another_class_is_detached(project):
    top = "class Batch:\n    def __init__(self, data):\n        self.data = data"
    forward = "batch = Batch(x * 2)\nreturn Variable(batch.data)"
    net = load_module(project.rewrite(build_model(forward, "x", "torch.rand(2)", top=top))).Net()

    assert not net(torch.ones(2, requires_grad=True)).requires_grad


def test_a_subclass_of_a_recurrent_layer_is_not_bypassed(project):
    forward = """
    packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    _, last = self.rnn(packed)
    return last[0]
    """
    inputs, init = (
        "torch.randn(2, 3, 2), torch.tensor([2, 3])",
        "self.rnn = nn.GRU(2, 2, batch_first=True)",
    )

    new = project.rewrite(build_model(forward, "x, lengths", inputs, init))

    assert contains_code(new, "type(self.rnn) is nn.GRU")


IN_PLACE_LAYER = "self.act = nn.ReLU(inplace=bool(0))"
DECLINED = {
    "an indexed row under a layer that may work in place": (
        "h = x * 2\nrow = h[h.sum(1).argmax()]\nh = self.act(h)\nreturn h + row",
        IN_PLACE_LAYER,
        "",
        "a copy would miss",
    ),
    "a slice under a layer that may work in place": (
        "h = x * 2\nhead = h[:length]\nh = self.act(h)\nreturn h + head.mean(0)",
        IN_PLACE_LAYER,
        "",
        "a copy would miss",
    ),
    "a row of a buffer that a function may update": (
        "row = self.centers[x.sum(0).argmax()]\nupdate(self)\nreturn x - row",
        "self.register_buffer('centers', torch.randn(4, 4))",
        "def update(net, is_enabled=False):\n    if is_enabled:\n        net.centers.mul_(0.9)",
        "a copy would miss",
    ),
    "a conditional write to a parameter": (
        "if x.abs().max() > 2:\n    self.scale.data.mul_(0.9)\nreturn self.scale + x",
        "self.scale = nn.Parameter(torch.ones(4))",
        "",
        "pending backward pass",
    ),
    "an argument that dropout passes on": (
        "h = self.dropout(x)\nif h.abs().max() > 2:\n    h = h / 2\nreturn h",
        "self.dropout = nn.Dropout(0.0)",
        "",
        "is a copy",
    ),
    "a numpy constant that may set a dtype": (
        "return x * self.gain if self.gain != 1 else x",
        "self.gain = np.sqrt(2)\nself.scale = torch.tensor([self.gain])",
        "",
        "may decide the dtype",
    ),
}


@pytest.mark.parametrize("case", DECLINED)
def test_what_another_configuration_could_observe_is_left(project, case):
    forward, init, top, reason = DECLINED[case]
    text = build_model(forward, "x, length", "torch.randn(3, 4), torch.tensor(2)", init, top)

    assert reason in project.get_decline_reasons(text, targets=["compile"])


CHECK = "if x.isnan().any():\n    raise ValueError('NaN')\n"
CHECKING_BLOCK = """
class Block(nn.Module):
    def forward(self, x):
        if x.isnan().any():
            raise ValueError("NaN")
        return x * 2
"""
STEPS = "self.register_buffer('steps', torch.zeros(()))"


@pytest.mark.parametrize(
    ("forward", "init", "top"),
    [
        (f"{CHECK}self.steps += x.sum().detach()\nreturn x + 1", STEPS, ""),
        (f"{CHECK}return self.norm(x)", "self.norm = nn.BatchNorm1d(4)", ""),
        ("self.steps += 1\nreturn self.block(x)", f"{STEPS}\nself.block = Block()", CHECKING_BLOCK),
        (f"index = x.sigmoid().to(torch.long)\n{CHECK}return x.gather(1, index)", "", ""),
    ],
)
def test_a_check_stays_in_python_where_the_order_of_effects_matters(project, forward, init, top):
    text = build_model(forward, "x", "torch.randn(3, 4)", init, top)

    assert "_raise_if" not in project.rewrite(text)


def test_a_list_of_sizes_that_a_callee_may_change_is_not_passed(project):
    top = """
def get_centres(shapes):
    return torch.cat([torch.linspace(0.5, rows - 0.5, rows) for rows, _ in shapes])
def add_level(sizes, is_enabled=False):
    if is_enabled:
        sizes.append((1, 1))
"""
    forward = """
    sizes = [x.shape]
    shapes = torch.tensor(sizes)
    add_level(sizes)
    return get_centres(shapes)
    """

    project.apply(build_model(forward, "x", "torch.randn(3, 4)", top=top))

    assert contains_code(project.read(), "return get_centres(shapes)")


def test_a_scripted_model_gets_no_guard_that_torchscript_cannot_compile(project):
    top = "def deploy(net):\n    return torch.jit.script(net)"
    forward = "if x.abs().max() > 1:\n    y = x * 0.5\nelse:\n    y = x * 2.0\nreturn y"

    assert "TorchScript" in project.get_decline_reasons(
        build_model(forward, "x", "torch.randn(8)", top=top)
    )
