"""Which top-level statements of a script run when the worker imports it."""

import ast
import textwrap

import pytest

from compilefix.worker.imports.slicing import slice_script
from harness import make_source

PRELUDE = """
import contextlib, os, sys, torch
from external import events
from helpers import register_layers, register_result, run_with_seed

def experiment(*_):
    events.report("work")
    return 1

def train(model=None):
    events.report("work")
    torch.ones(1, requires_grad=True).backward()
    return model
"""
HELPERS = """
from external import events

def register_layers():
    events.report("registered")

def register_result():
    events.report("work")
    torch.save({}, "result.pt")

def run_with_seed(seed):
    torch.manual_seed(seed)
    events.report("work")
"""


@pytest.fixture
def run_slice(project, monkeypatch):
    """Return a function that executes a script's slice for `VALUE`, and returns it with events."""
    external = """
    reported = []
    class events:
        report = reported.append
    """
    project.write(external, "external.py")
    project.write(f"import torch\n{HELPERS}", "helpers.py")
    monkeypatch.syspath_prepend(project.root)
    functions = ast.parse(HELPERS).body[1:]

    def run(script):
        tree = ast.parse(PRELUDE + textwrap.dedent(script))
        sliced = slice_script(
            tree, {"VALUE"}, lambda name: [f for f in functions if f.name == name]
        )
        namespace = {"__name__": "script"}
        exec(compile(sliced, "script.py", "exec"), namespace)
        modules = namespace["sys"].modules
        del modules["helpers"]
        return namespace.get("VALUE"), modules.pop("external").reported

    return run


@pytest.mark.parametrize(
    "work",
    [
        "for seed in (0, 1):\n    torch.manual_seed(seed)\n    experiment()",
        "for seed in (0, 1):\n    run_with_seed(seed)",
        "def run_seed(seed):\n    torch.manual_seed(seed)\n    experiment()\nrun_seed(0)",
        "while True:\n    torch.manual_seed(0)\n    if experiment():\n        break",
        "while True:\n    VALUE += 1\n    if not train():\n        break",
        "with open('log', 'w') as log:\n    import json\n    experiment()",
        "with open('log', 'w') as log:\n    VALUE = 8\n    log.write('started')",
        "try:\n    import json\n    experiment()\nexcept ImportError:\n    pass",
        "if experiment():\n    import json\n    torch.manual_seed(0)",
        "if True:\n    def helper(): ...\n    experiment()",
        "match 1:\n    case 1:\n        VALUE = 8\n        experiment()",
        "torch.manual_seed(experiment())",
        "seed = 0\nseed = experiment()\ntorch.manual_seed(seed)",
        "os.environ['COMPILEFIX_RESULT'] = str(experiment())",
        "register_result()",
        "log = open('log', 'w')\nclass Logger:\n    write = lambda _: log",
        "class Runner:\n    def run(self, value):\n        self.score = experiment()\n"
        "runner = Runner()\nrunner.run(VALUE)",
        "results = [experiment() for VALUE in range(2)]",
        "VALUE = train(VALUE) + 1",
        "VALUE = experiment()\nVALUE = 8",
        "size = 8\nVALUE = size\nsize = experiment()",
        "best = experiment()\ndef report(score=best): ...",
        "data = experiment()\nclass Trainer:\n    def run(self):\n        return data",
        "def run():\n    torch.backends.cudnn.benchmark = False\n    experiment()\nrun()",
        "def main():\n    global VALUE\n    VALUE = 9\n    train()\nmain()",
        "if __name__ == '__main__':\n    VALUE = experiment()",
    ],
)
def test_unneeded_statements_are_skipped(run_slice, project, work):
    assert run_slice(f"VALUE = 8\n{work}") == (8, [])
    assert not (project.root / "log").exists()


@pytest.mark.parametrize(
    "script",
    [
        "def compute():\n    return WIDTH * 2\nWIDTH = 4\nVALUE = compute()\nWIDTH = 1",
        "VALUE = 0\nfor n in range(9):\n    if n % 2 == 0:\n        continue\n    VALUE += n\n"
        "    experiment()\n    if n == 3:\n        break\nVALUE *= 2",
        "VALUE = 1\nwhile VALUE < 8:\n    VALUE *= 2\n    print(VALUE)",
        "while True:\n    VALUE = 8\n    train()",
        "try:\n    import missing\n    VALUE = 0\nexcept ImportError:\n    VALUE = 8",
        "try:\n    torch.missing\n    VALUE = 0\nexcept AttributeError:\n    VALUE = 8",
        "VALUE = 8\nwith contextlib.suppress(ImportError):\n    import missing\n    VALUE = 0",
        "with open(os.devnull) as stream:\n    VALUE = len(stream.read()) + 8",
        "match (1, 8):\n    case (0, _):\n        pass\n    case (1, VALUE):\n        experiment()",
        "def initialize():\n    global VALUE\n    VALUE = 8\ninitialize()",
        "SIZES = {}\ndef add(name):\n    SIZES[name] = 8\nadd('a')\nVALUE = SIZES['a']",
        "def fill(sizes):\n    sizes.append(8)\nsizes = []\nfill(sizes)\nVALUE = sizes[0]",
        "class Config: ...\nsetattr(Config, 'width', 8)\nVALUE = Config.width",
        "import argparse\nparser = argparse.ArgumentParser()\n"
        "parser.add_argument('--width', default=8)\nVALUE = parser.parse_args([]).width",
        "if __name__ == '__main__':\n    experiment()\nelse:\n    VALUE = 8",
        "def get_root():\n    return os.path.join('a', str(8))\nsys.path.append(get_root())\n"
        "VALUE = int(sys.path.pop()[-1])",
        "for seed in [8]:\n    torch.manual_seed(seed)\nVALUE = torch.initial_seed()",
    ],
)
def test_dependencies_of_a_needed_name_are_kept(run_slice, script):
    assert run_slice(script) == (8, [])


def test_registration_in_another_file_is_kept(run_slice):
    assert run_slice("register_layers()") == (None, ["registered"])


def test_a_training_script_in_a_package_does_not_train(project):
    script = """
    import torch
    WIDTH = 4
    def train():
        torch.ones(1, requires_grad=True).backward()
        raise RuntimeError("the training has started")
    for seed in (0, 1):
        torch.manual_seed(seed)
        train()
    """
    project.write("", "package/__init__.py")
    project.write(script, "package/script.py")
    text = make_source("return nn.ReLU()(x) * WIDTH", top="from package.script import WIDTH")

    assert "self.relu" in project.rewrite(text, targets=["export"])
