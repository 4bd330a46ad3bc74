"""`--run`: real calls from the user's unmodified command."""

import shlex
import sys

import pytest

import compilefix
from harness import HEADER, contains_code

PYTHON = shlex.quote(sys.executable)
QUICK = {"targets": ["export"], "select": ["module-in-forward"]}
NET = f"""{HEADER}import threading


class Net(nn.Module):
    def __init__(self, width, squash):
        super().__init__()
        self.lock, self.squash = threading.Lock(), squash
        self.head = nn.Linear(width, 2)

    def forward(self, x, *, mask=None):
        return nn.Tanh()(self.squash(self.head(x))) * mask * SCALE

    def embed(self, x):
        return nn.Sigmoid()(x)
"""
TRAINING = """

if __name__ == "__main__":
    open("runs", "a").write("x")
    SCALE = 2
    net = Net(5, lambda x: x / 2)
    net.head = nn.Linear(7, 3)
    net.embed(torch.ones(2))
    model = torch.compile(net)
    while True:
        model(torch.randn(4, 7), mask=torch.ones(3)).sum().backward()
"""


def test_a_training_script_is_run_once_and_stopped(project):
    report = project.apply(NET + TRAINING, run=f"{PYTHON} model.py", **QUICK)

    assert not report.problems
    assert {rewrite.evidence[0].example for rewrite in report.rewrites} == {
        "the recorded call of Net.forward",
        "the recorded call of Net.embed",
    }
    assert contains_code(project.read(), "self.tanh = nn.Tanh()\nself.sigmoid = nn.Sigmoid()")
    assert project.read("runs") == "x"


def test_pytest(project):
    test = "from model import *\ndef test():\n    Net(2, abs)(torch.ones(2), mask=1)\n"
    project.write(test, "test_net.py")
    report = project.apply(NET + "SCALE = 1\n", run=f"{PYTHON} -m pytest -q", **QUICK)

    assert contains_code(project.read(), "self.tanh(")
    assert report.elsewhere == 0


def test_torchrun_with_two_ranks(project):
    project.write(
        """
        import torch
        from model import Net

        torch.distributed.init_process_group("gloo")
        net = torch.nn.parallel.DistributedDataParallel(Net(2, abs))
        while True:
            net(torch.ones(2), mask=1).sum().backward()
        """,
        "train.py",
    )
    options = "--standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    command = f"{PYTHON} -m torch.distributed.run {options} train.py"

    assert contains_code(project.rewrite(NET + "SCALE = 1\n", run=command, **QUICK), "self.tanh(")


def test_a_class_of_the_script_in_a_forkserver_process(project):
    script = """
SCALE = 1


def train():
    Net(2, lambda x: x * SCALE)(torch.ones(2), mask=1)


if __name__ == "__main__":
    torch.multiprocessing.get_context("forkserver").Process(target=train).start()
"""

    assert contains_code(
        project.rewrite(NET + script, run=f"{PYTHON} model.py", **QUICK), "self.tanh("
    )


def test_a_command_that_calls_no_model_is_an_error(project):
    with pytest.raises(compilefix.CompilefixError, match=r"status 1 .* ZeroDivisionError"):
        project.apply(NET, run=f"{PYTHON} -c 1/0")
