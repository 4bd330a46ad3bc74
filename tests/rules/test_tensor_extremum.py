import runpy

import torch

from harness import contains_code, make_source

ONLY = {"select": ["tensor-extremum"]}


def test_a_nan_loses_a_comparison_as_it_does_in_python(project):
    forward = "h = x.detach()\nscale = max(0.5, h[0, 0], h.mean())\nreturn x[1] / scale"
    project.repair(make_source(forward), **ONLY)
    x = torch.tensor([[torch.nan, 1.0], [1.0, 1.0]])

    assert runpy.run_path("model.py")["Net"]()(x).tolist() == [2, 2]


def test_only_a_tensor_of_integers_uses_its_own_method(project):
    text = make_source("a = max(x)\nb = min(x / 2)\nreturn a * b", inputs="torch.tensor([3, 1])")

    report = project.apply(text, **ONLY)

    assert contains_code(project.read(), "a = x.max() else: a = max(x) b = min(x / 2)")
    assert "NaNs and ties" in report.findings[0].why_left


def test_a_tiny_floor_does_not_underflow_in_half_precision(project):
    project.repair(make_source("h = x.detach()\nreturn x / max(1e-9, h.max(), h.min())"), **ONLY)

    assert not runpy.run_path("model.py")["Net"]()(torch.zeros(2, 4).half()).any()
