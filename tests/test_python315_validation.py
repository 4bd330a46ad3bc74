"""Lazy imports and the other syntax of Python 3.15, in validated runs."""

import subprocess
import sys

import pytest

from harness import make_source

pytestmark = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")

QUICK = {"targets": ["export"], "select": ["module-in-forward"]}
LAZY_FUNCTIONAL = "lazy import torch.nn.functional as F"


def can_compile_in_new_process():
    code = "import model, torch; net, args, _ = model.example()\n"
    code += "torch.compile(net, backend='eager', fullgraph=True)(*args)"
    return subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


@pytest.mark.parametrize("has_command", [False, True])
@pytest.mark.parametrize(
    "top",
    [
        "lazy import json, missing\nif torch:\n    lazy from missing import Options",
        "__lazy_modules__ = ['missing']\nimport missing\nfrom missing import Options",
    ],
)
def test_an_unused_lazy_import_does_not_stop_validation(project, top, has_command):
    forward = "x = torch.stack([*row for row in [x]])\nreturn nn.ReLU()(x)"
    text = make_source(forward, top=top, params="x, options: Options = None")
    text = text.partition("def example")[0] + "Net()(torch.ones(2))\n"
    settings = {"run": f"{sys.executable} model.py"} if has_command else {}

    assert "self.relu(x)" in project.rewrite(text, **QUICK, **settings)


@pytest.mark.parametrize(
    "top",
    [
        LAZY_FUNCTIONAL,
        "__lazy_modules__ = ['torch.nn.functional']\nimport torch.nn.functional as F",
    ],
)
def test_the_measured_capture_is_that_of_a_first_call(project, top):
    text = make_source("return F.relu(x)", top=top, params="x: F.Tensor")
    [report] = project.apply(text, ignore=["lazy-import"]).models

    assert report.after.works == {"compile": False, "fullgraph": False, "export": True}


def test_a_lazy_import_is_resolved_in_the_constructor(project):
    project.write("import torch\n\n\ndef double(x):\n    return torch.mul(x, 2)\n", "ops.py")
    top = f"{LAZY_FUNCTIONAL}\nlazy from math import sqrt\nlazy from ops import double"
    text = project.repair(make_source("x = double(x)\nreturn F.relu(x) / sqrt(2)", None, top=top))

    assert top in text
    assert can_compile_in_new_process()
    assert not project.check().findings


@pytest.mark.parametrize(
    "top",
    [
        "lazy from numpy import sqrt",
        "lazy from torch.utils.tensorboard import sqrt",
        "lazy from ops import sqrt",
        "lazy from seeded import sqrt",
        "if torch.cuda.is_available():\n    lazy from math import sqrt",
    ],
)
def test_a_lazy_import_that_may_be_optional_is_reported(project, top):
    project.write("from numpy import sqrt", "ops.py")
    project.write("import torch\nfrom math import sqrt\ntorch.manual_seed(0)", "seeded.py")
    text = make_source("return x * sqrt(2)", top=top)

    assert "lazy import of sqrt" in project.get_decline_reasons(text, validate=False)


@pytest.mark.parametrize(
    "parts",
    [
        {"init": "self.activation = F.relu", "top": LAZY_FUNCTIONAL},
        {"top": f"{LAZY_FUNCTIONAL}\nACTIVATION = F.relu"},
        {"params": "x, F", "top": LAZY_FUNCTIONAL},
    ],
)
def test_a_resolved_or_shadowed_import_is_no_finding(project, parts):
    assert not project.check(make_source("return F.relu(x)", **parts)).findings


@pytest.mark.parametrize(
    ("top", "forward"),
    [
        ("lazy from easydict import EasyDict", "return EasyDict(logits=x)"),
        ("__lazy_modules__ = ['easydict']\nimport easydict", "return easydict.EasyDict(logits=x)"),
        ("", "from easydict import EasyDict\nreturn EasyDict(logits=x)"),
        ("lazy from einops import rearrange", "return rearrange(x, 'a b -> b a')"),
    ],
)
def test_an_optional_dependency_stays_optional(project, top, forward):
    reasons = project.get_decline_reasons(make_source(forward, top=top), targets=["export"])

    assert "lazy import" in reasons or "can be imported without" in reasons
