"""Each kind of difference that validation has to see, in edits made by someone else."""

import pytest

import compilefix
from harness import make_source

LINEAR = "self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)"

WRONG = {
    "output": ("return x.std()", "return x.std(unbiased=False)", "the output"),
    "eval mode": (
        "return nn.Dropout()(x)",
        "return torch.dropout(x, 0.5, self.training)",
        "eval mode",
    ),
    "gradient": ("return x * x.sum().item()", "return x * x.sum()", "the gradient"),
    "gradient that the next call spoils": (
        "return x * x * self.a.bias.detach().add_(1)",
        "return x * x.detach() * self.a.bias.detach().add_(1)",
        "the gradient",
    ),
    "no gradient": ("return self.a(x)", "return self.a(x) + 0 * self.b.bias", "was None"),
    "random stream": ("return -x", "torch.rand(1)\nreturn -x", "random state"),
    "input write": ("return x.relu_() * 2", "return x.relu() * 2", "the input args[0]"),
    "aliasing": ("return x", "return x.clone()", "memory shared"),
    "attribute": ("self.last = x.sum()\nreturn -x", "return -x", "the attribute last"),
    "values": ("return x.where(x < 9, 0)", "return x * (x < 9)", "with infinities"),
    "shapes": ("return x.sum(0) / len(x)", "return x.sum(0) / 2", "cut to one row"),
    "dtypes": ("return -x", "return -x.float()", "bfloat16"),
    "settings": ("return x[: self.n] * 2", "return x[: max(self.n, 0)] * 2", "n = -1"),
    "exception": ("assert x.abs().max() < 99, 'big'\nreturn -x", "return -x", "AssertionError"),
    "printed text": ("print('step')\nreturn -x", "return -x", "printed text"),
    "warning": ("warnings.warn('old')\nreturn -x", "return -x", "'old' is lost"),
    "exported": ("return -x", "return x if torch.compiler.is_exporting() else -x", "exported"),
    "autocast": ("return self.a(x) * 2", "return self.a(x).to(x.dtype) * 2", "under autocast"),
    "captured side": (
        "return x.sum(0) / len(x)",
        "return x.sum(0) / (2 if torch.compiler.is_compiling() else len(x))",
        "while captured, in train mode, the inputs cut to one row",
    ),
    "capture": ("return -x", "return -x if x.sum() > 0 else -x", "export stops working"),
}


@pytest.mark.parametrize(("old", "new", "shown"), WRONG.values(), ids=WRONG)
def test_a_difference_is_found_and_shown(project, old, new, shown):
    files = (
        make_source(code, f"{LINEAR}\nself.n = 2", top="import warnings") for code in (old, new)
    )
    report = project.verify(*files)

    assert shown in report.findings[0].message
    assert report.exit_status == 1


def test_rounding_is_no_difference_and_unreached_lines_are_named(project):
    old = make_source("if x.ndim > 5:\n    x = x + 1\nreturn self.a(x).mean(0)", LINEAR)
    new = make_source("if x.ndim > 5:\n    x = 1 + x\nreturn self.a(x).sum(0) / x.shape[0]", LINEAR)
    report = project.verify(old, new, targets=["compile", "export"])

    assert not report.findings
    assert report.exit_status == 1
    assert [new.splitlines()[location.line - 1].strip() for location in report.unrun] == [
        "x = 1 + x"
    ]


@pytest.mark.parametrize(
    ("top", "init", "params", "forward", "shown"),
    [
        (
            "def save(model):\n    torch.save(model, 'm')",
            "self.act = nn.Tanh()",
            "x",
            "return self.act(x)",
            "pickles",
        ),
        ("def run(x):\n    return Net()()", "", "y", "return y.tanh()", "signature"),
        ("ship = torch.jit.script", "", "x", "return (lambda: x.tanh())()", "TorchScript"),
    ],
)
def test_static_hazards_are_reported(project, top, init, params, forward, shown):
    report = project.verify(
        make_source("return x.tanh()", top=top), make_source(forward, init, top=top, params=params)
    )

    assert shown in report.findings[0].message


def test_an_edit_that_nothing_runs_is_not_a_success(project):
    for side, value in (("old", 1), ("new", 2)):
        project.write(f"def helper():\n    return {value}\n", f"{side}/other.py")

    with pytest.raises(compilefix.CompilefixError, match="no edited code was run"):
        project.verify(make_source("return -x"), make_source("return -x"))


@pytest.mark.parametrize(
    "edit",
    [
        {"forward": "if x.ndim > 5:\n    return None\nreturn -x"},
        {"forward": "if x.ndim > 5:\n    pass\nreturn -x"},
        {"top": "import math\ndef unused():\n    return math.pi"},
    ],
)
def test_importing_an_edited_file_does_not_validate_its_edit(project, edit):
    old = {
        "forward": "if x.ndim > 5:\n    return x\nreturn -x",
        "top": "def unused():\n    return 3",
    }

    with pytest.raises(compilefix.CompilefixError, match="no edited code was run"):
        project.verify(make_source(**old), make_source(**old | edit))


def test_an_edited_constructor_is_validated_by_building_the_model(project):
    old, new = (make_source("return x * self.n", f"self.n = {n}") for n in ("2", "1 + 1"))

    assert project.verify(old, new).exit_status == 0


def test_a_mode_fork_in_the_original_is_no_difference(project):
    fork = "if not torch.compiler.is_compiling() and len(x) == 1:\n    x = x + 1\n"
    report = project.verify(make_source(fork + "return x * 2"), make_source(fork + "return x + x"))

    assert report.exit_status == 0, report.findings


def test_a_model_without_a_backward_pass_is_validated(project):
    top = """
        class Sign(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.sign())

            @staticmethod
            def backward(ctx, slope):
                raise AssertionError("for inference only")
    """
    old, new = (make_source(f"return Sign.apply({x})", top=top) for x in ("x * 2", "x + x"))

    assert project.verify(old, new).exit_status == 0


def test_features_that_a_packed_layer_would_read_past_are_not_tried(project):
    run = "return self.rnn(nn.utils.rnn.pack_padded_sequence(x, [2, 1]))[0].data"
    init, given = "self.rnn = nn.GRU(600, 2)", "torch.randn(2, 2, 600)"
    old, new = (make_source(run + factor, init, inputs=given) for factor in (" * 2", " / 0.5"))

    assert project.verify(old, new).exit_status == 0


def test_a_numpy_attribute_may_become_the_same_float(project):
    roots = ("numpy.sqrt(2)", "2**0.5")
    files = (
        make_source("return x * self.s", f"self.s = {root}", top="import numpy") for root in roots
    )

    assert project.verify(*files).exit_status == 0
