"""A default rewrite is also right for inputs and configurations that validation never ran."""

import re
import warnings

import pytest
import torch
from torch import nn

from harness import assert_same_results, compile_model, contains_code, load_module, make_source

PAIR = {"params": "x, y", "inputs": "torch.randn(3, 4), torch.randn(3, 4)"}
FUNCTIONAL = "import torch.nn.functional as F"


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        pytest.param(
            make_source(
                "return F.cross_entropy(x[split], labels[split])",
                top=FUNCTIONAL,
                params="x, labels, split",
                inputs="torch.randn(3, 4), torch.tensor([0, 1, 2]), torch.tensor([0, 1, 1]) > 0",
            ),
            (torch.eye(3, 4), torch.tensor([0, 1, 2]), torch.tensor([2, 0, 0])),
            id="index tensor for a mask",
        ),
        pytest.param(
            make_source("return (x[y > 0] - y[y > 0]).abs().mean()", **PAIR),
            (torch.arange(3.0)[:, None], torch.tensor([1.0, -1.0, 5.0])),
            id="selections that broadcast",
        ),
        pytest.param(
            make_source(
                "return x.sum() / max((y > 0).sum().item(), 1) + y.sum().item() * x", **PAIR
            ),
            (torch.ones(3, 4, dtype=torch.long), torch.full((3, 4), 2**40 + 1)),
            id="integers for floats",
        ),
        pytest.param(
            make_source(
                "return x.sum() / max(mask.sum().item(), 1)",
                params="x, mask",
                inputs="torch.randn(4), torch.arange(4) > 1",
            ),
            (torch.ones(4), torch.tensor([0.9, 0.5, 0.5, 0.0])),
            id="soft mask",
        ),
        pytest.param(
            make_source(
                "return x + 1, copy.deepcopy(y)",
                top="import copy",
                params="x, y",
                inputs="torch.ones(2), torch.ones(2)",
            ),
            (torch.ones(2), (torch.ones(2), None)),
            id="tuple for a tensor",
        ),
        pytest.param(
            make_source(
                "return x + Variable(y).numel()", top="from torch.autograd import Variable", **PAIR
            ),
            (torch.ones(2), None),
            id="None for a tensor",
        ),
        pytest.param(
            make_source(
                "return x.reshape(-1, int(np.prod(size)))",
                top="import numpy as np",
                params="x, size",
                inputs="torch.ones(2, 4), (2, 2)",
            ),
            (torch.ones(2, 4), 4),
            id="int for a shape",
        ),
        pytest.param(
            make_source(
                "if (y > 0).any():\n    h = x.amax(dim=1)\nelse:\n    h = x.sum(dim=1)\nreturn h",
                **PAIR,
            ),
            (torch.ones(3, 0), torch.ones(0)),
            id="empty batch on the skipped side",
        ),
        pytest.param(
            make_source("h = x * y.sum()\nif y.sum() > 0:\n    h = h + y\nreturn h * 2", **PAIR),
            (torch.ones(3, 4), -torch.ones(5)),
            id="placeholder of another shape on the skipped side",
        ),
        pytest.param(
            make_source(
                "h = x * 2\nif x.sum() > 0:\n    h = h * gain\nreturn h + 1",
                params="x, gain",
                inputs="torch.randn(3, 4), 0.5",
            ),
            (-torch.ones(3, 4), None),
            id="None on the skipped side",
        ),
        pytest.param(
            make_source(
                "return x * (limit * 2 if limit > 0 else limit * 3)",
                params="x, limit",
                inputs="torch.randn(3, 4), torch.tensor(1.0)",
            ),
            (torch.ones(3, 4), 0.5),
            id="float for a tensor",
        ),
    ],
)
def test_another_kind_of_argument_takes_the_original_code(project, text, arguments):
    assert_same_results(text, project.repair(text), arguments)


def test_an_attribute_that_only_the_skipped_side_reads_may_be_missing(project):
    forward = "h = x * 2\nif x.sum() > 0:\n    h = h * self.gain\nreturn h + 1"
    text = make_source(forward, "if True:\n    self.gain = 0.5")

    new = project.repair(text)

    assert_same_results(text, new, (-torch.ones(2),), lambda net: delattr(net, "gain"))


def test_a_skipped_attribute_that_is_trained_keeps_a_gradient_of_none(project):
    forward = "h = x * 2\nif x.sum() > 0:\n    h = h * self.gain\nreturn h + 1"
    net = load_module(project.repair(make_source(forward, "self.gain = torch.tensor(2.0)"))).Net()
    net.gain = nn.Parameter(torch.tensor(2.0))

    compile_model(net)(-torch.ones(2, 4, requires_grad=True)).sum().backward()

    assert net.gain.grad is None


def test_a_check_of_a_parameter_takes_a_float(project):
    forward = "if self.scale <= 0:\n    raise ValueError('not positive')\nreturn x / self.scale"
    text = make_source(forward, "self.scale = torch.tensor(2.0)")

    new = project.repair(text)

    assert_same_results(text, new, (torch.ones(2),), lambda net: setattr(net, "scale", 0.5))


def test_a_logged_argument_may_be_none(project, caplog):
    text = make_source(
        "logger.warning('top_k=%s', top_k)\nreturn x + 1",
        top="import logging\nlogger = logging.getLogger('net')",
        params="x, top_k",
        inputs="torch.ones(2), 3",
    )
    net = compile_model(load_module(project.repair(text)).Net())

    for top_k in (2, None, 0.5):
        net(torch.ones(2), top_k)

    assert [text for name, _, text in caplog.record_tuples if name == "net"] == [
        "top_k=2",
        "top_k=None",
        "top_k=0.5",
    ]


def test_one_computation_has_one_fork_and_survives_the_recompile_limit(project):
    forward = """
    error = (x - y)[y > 0]
    log(y)
    return (self.epoch + 1) * error.abs().mean()
    """
    top = "def log(y):\n    return f'{float(y.mean()):.3f}'"
    text = make_source(forward, "self.epoch = 0", top=top, **PAIR)
    new = project.rewrite(text, select=["boolean-mask"])
    net, original, (x, y) = load_module(new).Net(), load_module(text).Net(), torch.randn(2, 3, 4)
    compiled = compile_model(net)

    assert new.count("compiling()") == 1
    with torch._dynamo.config.patch(recompile_limit=2):
        for epoch in range(5):
            net.epoch = original.epoch = epoch
            torch.testing.assert_close(compiled(x, y), original(x, y))


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        ("if y.sum() > 0:\n    h = h @ self.layer.weight.detach()\nreturn h + 1", "may be slow"),
        ("if y.sum() > 0:\n    h = (h[:, None] - h[None]).sum(0)\nreturn h + 1", "may be slow"),
        ("h = self.layer(x) if y.sum() > 0 else self.layer(-x)\nreturn h + 1", "may be slow"),
        ("if y.sum() > 0:\n    h = h + h[:, 3:].sum() + h[2]\nreturn h + 1", "may fail"),
        ("if y.sum() > 0:\n    h = h * (1 / self.count)\nreturn h + 1", "`1 / self.count`"),
        ("return self.layer(x[y[:, 0] > -9]).sum()", "every row through the layer"),
    ],
)
def test_skipped_code_that_is_expensive_or_may_fail_needs_unsafe_fixes(project, forward, cause):
    init = "self.layer = nn.Linear(4, 4)\nself.count = 2"

    assert cause in project.get_decline_reasons(make_source(f"h = x * 2\n{forward}", init, **PAIR))


@pytest.mark.parametrize(
    "later",
    [
        "if bump:\n    base.narrow(0, 0, 1).add_(1)",
        "if bump:\n    self.callback(base)",
        "if bump:\n    self.activation(out)\n    return base + 1",
    ],
)
def test_a_copy_is_not_made_where_a_later_write_could_miss_it(project, later):
    forward = f"base = x * 3\nout = base * 2 if y.mean() > 0 else base\n{later}\nreturn out + 1"
    text = make_source(forward, params="x, y, bump=False", inputs=PAIR["inputs"])

    assert re.search("is a copy|base is changed in place later", project.get_decline_reasons(text))


def test_a_layer_whose_class_is_an_argument_is_never_speculated(project):
    forward = "h = self.teacher(x / 255) if x.max() > 10 else self.teacher(x)\nreturn h + 1"
    text = make_source(
        forward, "self.teacher = nn.Sequential(NORM(4))", top="NORM = [nn.LayerNorm][0]"
    )

    assert "may not be safe to run" in project.get_decline_reasons(text, unsafe_fixes=True)


def test_a_users_function_is_not_taken_for_the_helper_of_its_name(project):
    top = "CALLS = []\ndef _mask_rows(t):\n    CALLS.append(1)\n    return t * 2"
    text = make_source("h = x + 1\nif x.sum() > 0:\n    h = _mask_rows(h)\nreturn h * 2", top=top)

    assert "`_mask_rows(h)` may not be safe" in project.get_decline_reasons(text)


def test_len_stays_where_one_path_takes_a_list(project):
    forward = """
    zeros = torch.zeros(len(x), 4)
    if isinstance(x, list):
        return zeros + torch.stack([row.mean(0) for row in x])
    return zeros + x.reshape(x.shape[0], -1)
    """

    assert not project.apply(make_source(forward)).changes


def test_an_export_that_worked_keeps_its_graph(project):
    text = make_source("return (x - y)[y > 0].abs().mean()", **PAIR)

    def export_code(source):
        net, arguments, _ = load_module(source).example()
        return [node.target for node in torch.export.export(net, arguments).graph.nodes]

    assert export_code(project.repair(text)) == export_code(text)


def test_a_masked_mean_runs_in_onnxruntime(project):
    pytest.importorskip("onnxruntime")
    forward = "h = x * 2\nif x.sum() > 0:\n    h = h + 1\nreturn (h - y)[y > 0].abs().mean()"

    assert contains_code(
        project.repair(make_source(forward, **PAIR), targets=["compile", "onnx"]), "_masked_mean"
    )


@pytest.mark.parametrize(
    "forward",
    [
        "logger.warning('mean %s', x.mean().item())\nreturn x + 1",
        "if x.isnan().any():\n    raise ValueError('NaN')\nreturn x + 1",
        "if x.isnan().any():\n    raise ValueError(f'NaN in {x.shape}')\nreturn x + 1",
    ],
)
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_has_no_custom_operator(project, forward, strict):
    top = "import logging\nlogger = logging.getLogger('net')"
    net, arguments, _ = load_module(project.repair(make_source(forward, top=top))).example()

    with warnings.catch_warnings(action="ignore"):
        graph = torch.export.export(net, arguments, strict=strict).graph

    assert {getattr(node.target, "namespace", "aten") for node in graph.nodes} == {"aten"}


def test_copies_of_a_file_keep_their_own_operators(project):
    forward = """
    numbers = torch.zeros_like(x)
    for row, column in torch.nonzero(x == 0):
        numbers[row, column:] += 1
    return numbers
    """
    student = project.rewrite(make_source(forward, inputs="torch.tensor([[1, 0, 2], [0, 3, 4]])"))
    teacher = student.replace("column:] += 1", "column:] += 2")
    nets = [load_module(student, "student.model").Net(), load_module(teacher, "tea-cher").Net()]

    results = [compile_model(net, fullgraph=True)(torch.tensor([[1, 0]])).tolist() for net in nets]

    assert results == [[[0, 1]], [[0, 2]]]
