"""Rewrites use no API that the oldest supported torch lacks."""

import pytest
import torch

from compilefix import CompilefixError, Settings, load_settings
from compilefix.source.requirements import find_declared_torch
from harness import load_module, make_source

BRANCH = make_source("h = x * 2\nif h.max() > 1:\n    h = h - 1\nreturn h * 2")
CHECK = make_source("if x.isnan().any():\n    raise ValueError('NaN')\nreturn x + 1")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("pyproject.toml", '[project]\ndependencies = ["numpy", "torch>=2.1,<3"]', (2, 1)),
        ("pyproject.toml", '[tool.poetry.dependencies]\ntorch = "^1.13"', (1, 13)),
        ("pyproject.toml", 'torch = { source = "cpu", version = ">=2.2" }', (2, 2)),
        ("pyproject.toml", 'dependencies = ["torch (<3, >=2.4.1)"]', (2, 4)),
        ("setup.py", "setup(install_requires=['torch ~= 2.0'])", (2, 0)),
        ("setup.cfg", "install_requires =\n    torch >= 2", (2, 0)),
        ("requirements.txt", "torchvision==0.1\nTorch[opt]==2.3.1+cu121\r\n", (2, 3)),
        ("requirements.txt", "torch==2.5.0\n".encode("utf-16"), (2, 5)),
        ("requirements/runtime.txt", "torch>1.8", (1, 8)),
        ("environment.yml", "dependencies:\n  - pytorch=1.12.1\n  - pytorch-cuda=11.8", (1, 12)),
        (
            "requirements.txt",
            "torch\npytorch-lightning>=1.5\n# torch==1.4\nlion-pytorch==0.1",
            None,
        ),
        ("requirements.txt", "torch<3\nvit_pytorch>=1.0\ntorch-geometric>=2.0", None),
    ],
)
def test_the_declared_version_is_the_lower_bound(project, name, content, expected):
    project.write(content, name)

    assert find_declared_torch([project.root]) == expected


def test_a_fork_first_tests_that_an_old_torch_has_the_probe(project, monkeypatch):
    project.write("torch>=2.0", "requirements.txt")
    net = load_module(project.repair(BRANCH)).Net()

    monkeypatch.delattr(torch, "compiler")

    assert net(torch.ones(1)) == 2


def test_the_option_overrides_the_declaration(project):
    project.write("torch>=2.0", "requirements.txt")

    assert "has to run on 2.0 (see --min-torch)" in project.get_decline_reasons(CHECK)
    assert "custom_op" in project.repair(CHECK, min_torch="2.16")


def test_the_setting_has_a_key_and_takes_only_a_version(project):
    project.write('[tool.compilefix]\nmin-torch = "2.10.1"', "pyproject.toml")

    assert load_settings().min_torch_version == (2, 10)
    with pytest.raises(CompilefixError, match="min-torch takes a version"):
        Settings(min_torch="latest")
