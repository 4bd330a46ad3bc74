import runpy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from harness import contains_code, make_source

INIT = "self.steps = 0\nself.warmup = 7"


def new_net(name="model.py"):
    return runpy.run_path(name)["Net"]()


def graphs_for_the_same_results(project, text, backend="aot_eager"):
    """Compares the compiled rewrite with the eager original, in training and in evaluation."""
    torch._dynamo.reset()
    old, new = new_net(str(project.write(text, "old.txt"))), new_net()
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(new, backend=counter, fullgraph=True)
    for call in range(30):
        old.train(call % 3 < 2), new.train(call % 3 < 2)
        x = torch.randn(2, 4, requires_grad=True)
        results = [(y := net(x), torch.autograd.grad(y.sum(), x)) for net in (compiled, old)]
        torch.testing.assert_close(*results)
    assert repr(new.steps) == repr(old.steps)
    return counter.frame_count


def test_the_counter_stays_an_int_and_the_code_as_it_is(project):
    forward = (
        "if self.training:\n    self.steps += 1\nreturn x * min(1.0, self.steps / self.warmup)"
    )
    project.write("def log(net):\n    return {'step': net.steps}\n", "train.py")
    text = make_source(forward, INIT)

    assert contains_code(project.repair(text), f"isinstance(self.steps, int) {forward}")
    assert graphs_for_the_same_results(project, text, "inductor") == 3
    assert not torch._dynamo.config.allow_unspec_int_on_nn_module
    assert not project.apply().rewrites


def test_a_cursor(project):
    init = "self.steps = 0\nself.register_buffer('bank', torch.zeros(64, 4))"
    forward = """
    self.bank[self.steps] = x.detach().mean(0)
    self.steps = (self.steps + 1) % 8
    return x + self.bank.sum(0)
    """
    text = make_source(forward, init)
    project.repair(text)

    assert graphs_for_the_same_results(project, text) == 2


def test_a_schedule_that_python_could_fail_on_needs_unsafe_fixes(project):
    forward = "self.steps += x.size(0)\nreturn x * max(0.5, math.exp(-0.01 * self.steps))"
    text = make_source(forward, INIT, top="import math")

    assert "_assert_async" in project.get_decline_reasons(text)
    assert "torch.full((), self.steps)" in project.repair(text, unsafe_fixes=True)
    assert graphs_for_the_same_results(project, text) == 2


def test_a_branch_on_the_count(project):
    text = make_source(
        "self.steps += 1\nif self.steps % 3 == 0:\n    x = x * 2\nreturn x + 1", INIT
    )
    project.repair(text)

    assert graphs_for_the_same_results(project, text) == 2


def test_a_counter_that_another_configuration_lacks(project):
    init = "self.counts = COUNTS\nif COUNTS:\n    self.steps = 0"
    forward = "if self.counts:\n    self.steps += 1\nreturn x + 1"
    project.write(
        project.repair(make_source(forward, init, top="COUNTS = 1")).replace("S = 1", "S = 0")
    )

    assert torch.compile(new_net(), backend="eager", fullgraph=True)(torch.ones(1)) == 2


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        ("share = self.steps / 10 + 0.1\nreturn x * int(share * 10)", "round"),
        ("self.steps = self.steps * 6364136223846793005 % 101\nreturn x + 1", "round"),
        ("self.steps *= 3\nreturn x + 1", "than to count"),
    ],
)
def test_arithmetic_that_a_compiler_does_otherwise_is_left(project, forward, reason):
    assert reason in project.get_decline_reasons(make_source(f"self.steps += 1\n{forward}", INIT))


def test_a_count_that_is_handed_on_needs_the_global_setting(project):
    top = "def scale(x, count):\n    return x * count"
    text = make_source("self.steps += 1\nreturn scale(x, self.steps)", INIT, top=top)

    assert "passes the count" in project.get_decline_reasons(text)
    assert "config.allow_unspec_int_on_nn_module" in project.repair(text, unsafe_fixes=True)


def test_a_project_that_records_cuda_graphs_is_left(project):
    project.write("MODE = 'reduce-overhead'\n", "train.py")

    assert "CUDA graphs" in project.get_decline_reasons(
        make_source("self.steps += 1\nreturn x + 1", INIT)
    )


def test_the_counters_of_several_modules(project):
    top = """
    class Ramp(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls = 0
        def forward(self, x):
            self.calls += 1
            return x / self.calls
    """
    forward = "self.steps += 1\nreturn self.ramp(x) * self.steps"
    text = make_source(forward, f"{INIT}\nself.ramp = Ramp()", top=top)
    project.repair(text)

    assert graphs_for_the_same_results(project, text) == 2
