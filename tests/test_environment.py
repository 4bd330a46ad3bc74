"""Environment variables select the interpreter, and do not affect results."""

import os
import shlex
import sys
import venv
from pathlib import Path

import pytest
import torch

from compilefix import Settings
from compilefix.validation.process import find_interpreter
from harness import make_source

VARIABLES = {
    "PYTHONINSPECT": "1",
    "PYTHONOPTIMIZE": "2",
    "PYTHONWARNINGS": "error",
    "PYTHON_LAZY_IMPORTS": "all",
    "TORCHDYNAMO_CAPTURE_SCALAR_OUTPUTS": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "TORCHDYNAMO_SUPPRESS_ERRORS": "1",
    "TORCHDYNAMO_VERBOSE": "1",
    "TORCHINDUCTOR_CACHE_DIR": "inductor-cache",
    "TORCH_COMPILE_DEBUG": "1",
    "TORCH_COMPILE_DISABLE": "1",
    "TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1",
    "TORCH_LOGS": "recompiles",
    "TORCH_LOGS_OUT": "torch.log",
    "TORCH_TRACE": "trace",
}


def test_variables_change_no_result_and_write_no_file(project):
    forward = "assert x.sum() != 7, f'{x}'\nreturn nn.Tanh()(x) * x.max().item()"
    top = "import os\nos.environ['TORCH_PROJECT_SETTING']"
    project.write(make_source(forward, top=top) + "\n\nNet()(torch.ones(2))\n")
    environment = os.environ | {"TORCH_PROJECT_SETTING": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    arguments = "apply", "--dry-run", "--select=module-in-forward", "--target=compile"
    command = f"--run={shlex.quote(sys.executable)} model.py"
    expected = project.run(*arguments, command, env=environment)
    actual = project.run(*arguments, command, env=environment | VARIABLES, input="")

    assert "self.tanh" in expected.stdout
    assert "graph breaks" in expected.stderr
    assert (actual.stdout, actual.stderr) == (expected.stdout, expected.stderr)
    assert os.listdir() == ["model.py"]


@pytest.fixture
def environments(tmp_path_factory, monkeypatch):
    """One environment without torch, and one that has it through a `.pth` file."""
    monkeypatch.delenv("VIRTUAL_ENV", raising=False)
    monkeypatch.delenv("CONDA_PREFIX", raising=False)
    empty, linked = tmp_path_factory.mktemp("empty"), tmp_path_factory.mktemp("linked")
    for prefix in (empty, linked):
        venv.create(prefix, symlinks=True)
    [packages] = linked.glob("lib/*/site-packages")
    (packages / "linked.pth").write_text(str(Path(torch.__file__).parents[1]))
    return empty, linked


def test_the_first_active_environment_with_torch_is_used(environments, monkeypatch):
    empty, linked = environments
    monkeypatch.setenv("VIRTUAL_ENV", str(empty))
    assert find_interpreter(Settings()) == sys.executable

    monkeypatch.setenv("CONDA_PREFIX", str(linked))
    assert find_interpreter(Settings()) == str(linked / "bin" / "python")


def test_the_command_and_the_worker_run_in_the_active_environment(
    project, environments, monkeypatch
):
    _, linked = environments
    monkeypatch.setenv("VIRTUAL_ENV", str(linked))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)  # as uvx does
    init = f"assert sys.prefix == {str(linked)!r}"
    text = make_source("return nn.Tanh()(x)", init, top="import sys") + "\n\nNet()(torch.ones(2))\n"

    assert "self.tanh" in project.rewrite(text, run="python model.py", targets=["export"])
