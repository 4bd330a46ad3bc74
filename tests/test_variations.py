"""Edits that differ only in a configuration or for an argument kind that the example lacks."""

import pytest

from harness import HEADER, make_source

COMPILING = "torch.compiler.is_compiling()"
MASKED = "torch.randn(3, 4), torch.tensor([True, False, True])"

ARGUMENTS = {
    "None": (
        "return x if y is None else x + y",
        "return x + y",
        "torch.randn(2), torch.randn(2)",
        "replaced by None",
    ),
    "None, among equal tensors": (
        "return x * 2 if y is None else x + y",
        "return x + y",
        "torch.ones(2), torch.ones(2)",
        "args[1] replaced by None",
    ),
    "number for a tensor": (
        "return x * y",
        "return x * y.clone()",
        "torch.randn(2), torch.tensor(2.0)",
        "replaced by a number",
    ),
    "tensor for a number": (
        "return x * y",
        "return x * (y if type(y) is float else 1)",
        "torch.randn(2), 2.0",
        "y = torch.tensor(2.0",
    ),
    "list for a batch": (
        "return y * len(x)",
        "return y * x.shape[0]",
        "torch.randn(2, 4), torch.randn(3)",
        "as a list of rows",
    ),
    "indices for a mask": (
        "return x[y].sum()",
        "return x[y.bool() if torch.is_tensor(y) else y].sum()",
        MASKED,
        "as indices",
    ),
    "weights for a mask": (
        "return x.sum(1) * y.sum()",
        "return x.sum(1) * y.sum().long()",
        MASKED,
        "as weights",
    ),
    "empty batch": (
        "return x.sum(0)",
        "return x.mean(0) * len(x)",
        "torch.ones(3, 4), None",
        "resized to 0",
    ),
    "selection of one": (
        "return x[y > 0].sum(0)",
        "return x[y > 0].squeeze(0).sum(0) if (y > 0).sum() == 1 else x[y > 0].sum(0)",
        "torch.randn(9, 4), torch.ones(9)",
        "was a tensor ((4,)",
    ),
    "threshold": (
        "return x * (x < 7)",
        "return x * (x <= 7)",
        "torch.randn(2), None",
        "the inputs set to 7",
    ),
    "flag": (
        "return x + 1 if y else x * 2",
        "return x - 1 if y else x * 2",
        "torch.randn(2), False",
        "the argument y = True",
    ),
    "large offset": (
        "return x + torch.arange(y, y + 64).double().mul(0.37).sin().to(x)",
        "return x + torch.arange(y, y + 64).to(x).mul(0.37).sin()",
        "torch.randn(64), 0",
        "the argument y = 10007",
    ),
}


def create_model(parameters, init, forward, arguments="", top=""):
    return f"""{HEADER}{top}
class Net(nn.Module):
    def __init__(self, {parameters}):
        super().__init__()
        {init}

    def forward(self, x):
        {forward}

def example():
    return Net({arguments}), (torch.randn(3, 4),), {{}}
"""


@pytest.mark.parametrize(("old", "new", "inputs", "expected"), ARGUMENTS.values(), ids=ARGUMENTS)
def test_another_kind_of_argument_shows_the_difference(project, old, new, inputs, expected):
    report = project.verify(
        *(make_source(code, params="x, y", inputs=inputs) for code in (old, new))
    )

    assert expected in report.findings[0].message


def test_a_constructor_flag_is_flipped(project):
    init = "self.norm = nn.BatchNorm1d(4) if normalize else nn.Identity()"
    forwards = "return self.norm(x)[:2] * 2", "return self.norm(x[:2]) * 2"
    report = project.verify(*(create_model("normalize=False", init, code) for code in forwards))

    assert "Net built with normalize = True" in report.findings[0].message


@pytest.mark.parametrize("source", ["call site", "configuration file", "comparison"])
def test_a_constructor_gets_the_values_that_the_project_uses(project, source):
    init = "self.act = getattr(torch, kind)"
    top = "def build():\n    return Net('sigmoid')\n" if source == "call site" else ""
    if source == "comparison":
        init += "; assert kind in ('relu', 'sigmoid')"
    if source == "configuration file":
        for side in ("old", "new"):
            project.write("kind: sigmoid\n", f"{side}/config.yaml")
    forwards = "return self.act(x * 2)", "return self.act(x) * 2"
    report = project.verify(*(create_model("kind='relu'", init, f, top=top) for f in forwards))

    assert "Net built with kind = 'sigmoid'" in report.findings[0].message


@pytest.mark.parametrize(
    ("parameters", "init", "arguments"),
    [("head", "self.head = head", "nn.Tanh()"), ("head=nn.Tanh", "self.head = head()", "")],
    ids=["instance", "class"],
)
def test_a_submodule_that_is_passed_in_gets_state(project, parameters, init, arguments):
    forwards = "return self.head(x)[:2] * 2", "return self.head(x[:2]) * 2"
    report = project.verify(*(create_model(parameters, init, f, arguments) for f in forwards))

    assert "followed by batch statistics" in report.findings[0].message


@pytest.mark.parametrize("has_hooks", [False, True])
def test_hooks_see_the_same_rows_if_the_project_has_any(project, has_hooks):
    top = "def watch(net):\n    net.head.register_forward_hook(print)" * has_hooks
    forwards = "return self.head(x)[:1] * 2", "return self.head(x[:1]) * 2"
    report = project.verify(
        *(make_source(code, "self.head = nn.Tanh()", top=top) for code in forwards)
    )

    assert ["with forward hooks" in f.message for f in report.findings] == [True] * has_hooks


def test_a_flipped_flag_writes_no_file(project, tmp_path_factory):
    marker = tmp_path_factory.mktemp("elsewhere") / "weights"
    init = f"pretrained and open({str(marker)!r}, 'w').close()"
    forwards = "return x * 2", "return x + x"
    report = project.verify(*(create_model("pretrained=False", init, code) for code in forwards))

    assert report.exit_status == 0
    assert not marker.exists()


def test_forks_that_disagree_within_a_call_are_found(project):
    new = f"h = x * 2 if {COMPILING} else x\nreturn h + 0 if {COMPILING} else h * 2"
    report = project.verify(make_source("return x * 2"), make_source(new))

    assert "when a part of a compiled call runs eagerly" in report.findings[0].message


def test_a_generator_on_another_device_is_found_without_one(project):
    forwards = "torch.randn(x.shape).to(x.device)", "torch.randn(x.shape, device=x.device)"
    report = project.verify(*(make_source(f"return x + {code}") for code in forwards))

    assert "on the meta device" in report.findings[0].message


def test_a_guard_that_only_diverged_weights_reach_is_run(project):
    forwards = "return self.table(x).nan_to_num()", "return self.table(x).nan_to_num(1.0)"
    files = (
        make_source(f, "self.table = nn.Embedding(9, 4)", inputs="torch.arange(3)")
        for f in forwards
    )

    assert "with some weights nan" in project.verify(*files).findings[0].message


def test_a_counter_that_stops_in_bfloat16_is_found(project):
    old = make_source("self.steps += 1\nreturn x * (int(self.steps) > 290)", "self.steps = 0")
    init = "self.steps = 0\nself.register_buffer('count', torch.zeros(()), persistent=False)"
    new = make_source("self.steps += 1\nself.count += 1\nreturn x * (int(self.count) > 290)", init)

    assert "after 300 calls" in project.verify(old, new).findings[0].message


def test_inputs_of_the_edited_submodule_are_varied(project):
    top = "class Scale(nn.Module):\n    def forward(self, x, y):\n        return {}"
    files = (
        make_source("return self.scale(x, x.cos())", "self.scale = Scale()", top=top.format(code))
        for code in ("x if y is None else x * y", "x * y")
    )

    assert "calling its submodule scale" in project.verify(*files).findings[0].message


def test_lost_scenarios_are_counted_with_their_cause(project):
    forwards = "return x @ torch.ones(4) * 2", "return x @ torch.ones(4) / 0.5"
    [evidence] = project.verify(*map(make_source, forwards)).evidence

    assert evidence.lost_scenarios > 3
    assert evidence.loss_cause.startswith("RuntimeError")


def test_a_model_that_rejects_input_gradients_keeps_its_scenarios(project):
    forward = "y = x[:, :2]\ny.requires_grad = False\nreturn y {}"
    [evidence] = project.verify(
        *(make_source(forward.format(c)) for c in ("* 2", "/ 0.5"))
    ).evidence

    assert evidence.scenarios > 30


def test_a_large_example_is_shrunk_and_still_runs_once_at_full_size(project):
    def verify_forward(code):
        files = (
            make_source(
                forward, "self.conv = nn.Conv2d(16, 4, 3)", inputs="torch.randn(2, 16, 64, 64)"
            )
            for forward in ("return self.conv(x) * 2", code)
        )
        return project.verify(*files)

    correct = verify_forward("return self.conv(x) / 0.5")
    wrong = verify_forward("return self.conv(x) * (2 + (x.shape[-1] == 64))")

    assert correct.exit_status == 0
    assert correct.evidence[0].is_shrunk
    assert "at full size" in wrong.findings[0].message


def test_an_example_is_not_shrunk_past_a_threshold_in_its_code(project):
    forward = "if x.shape[1] > 5000:\n    x = x {}\nreturn x + 1"
    files = (
        make_source(forward.format(c), inputs="torch.randn(4, 9000)") for c in ("* 2", "* 2.0")
    )
    report = project.verify(*files)

    assert report.exit_status == 0
    assert not report.evidence[0].is_shrunk
