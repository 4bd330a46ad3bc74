"""Compiles a model with the default backend, as its user will."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import torch

from compilefix.protocol.blockers import Blocker, BlockerKind
from compilefix.protocol.jobs import InductorJob
from compilefix.protocol.results import Difference, InductorResult
from compilefix.worker.backends.breaks import BlockerParser
from compilefix.worker.backends.captured_runs import (
    CapturedRuns,
    configure_compiler,
    select_same_graph,
    skip_guard_timing,
)
from compilefix.worker.examples.factory import ModelFactory
from compilefix.worker.execution.comparison import Comparison
from compilefix.worker.execution.facts import Mode
from compilefix.worker.execution.messages import collect_messages
from compilefix.worker.values.structures import find_tensors

THREAD_COUNT = 2
"""With one thread, Inductor generates no parallel region, in which an exception aborts."""
FIRST_CALL = "the first call under Inductor"


def is_inductor_available(device: torch.device) -> bool:
    """It needs a C++ compiler on the CPU, and Triton on a GPU."""
    try:
        from torch._inductor import config

        config.compile_threads = 1  # a pool of compile workers imports torch once more
        torch.compile(lambda x: x + 1)(torch.ones(2, device=device))
    except Exception:
        return False
    finally:
        torch._dynamo.reset()
    return True


def check_with_inductor(
    job: InductorJob,
    factory: ModelFactory,
    parser: BlockerParser,
    comparisons: list[Comparison],
    report_step: Callable[[str], None],
) -> InductorResult:
    report_step("")
    if not is_inductor_available(factory.device):
        return InductorResult(is_available=False)
    torch.set_num_threads(THREAD_COUNT)
    skip_guard_timing()
    configure_compiler(factory)
    if FIRST_CALL in job.skip:
        cause = "the process crashed"
        return InductorResult(True, parser.create_blocker("compile", BlockerKind.CRASH, cause))
    report_step(FIRST_CALL)
    blocker = _run_first_call(job, factory, parser, comparisons[0])
    if blocker or job.is_first_call_only:
        return InductorResult(True, blocker)
    differences = _compare_scenarios(job, factory, comparisons, report_step)
    return InductorResult(True, None, tuple(differences))


def _run_first_call(
    job: InductorJob, factory: ModelFactory, parser: BlockerParser, comparison: Comparison
) -> Blocker | None:
    """Nothing has called the model yet, so lazy set-up happens under the compiler."""
    scenario = comparison.record.example
    model = scenario.create_model(factory, lambda *_: None)
    args, kwargs = scenario.create_inputs(factory, model, 0, {})
    try:
        with collect_messages(set()):
            outputs = torch.compile(model, fullgraph=job.fullgraph)(*args, **kwargs)
        if not comparison.record.load_behaviour(scenario).fails_backward:
            ends = [tensor for tensor in find_tensors(outputs) if tensor.requires_grad]
            torch.autograd.backward(ends, list(map(torch.ones_like, ends)))
    except Exception as error:
        return parser.parse_error("compile", error, BlockerKind.INDUCTOR_FAILURE)
    return None


def _compare_scenarios(
    job: InductorJob,
    factory: ModelFactory,
    comparisons: list[Comparison],
    report_step: Callable[[str], None],
) -> Iterator[Difference]:
    wrap = functools.partial(torch.compile, fullgraph=job.fullgraph)
    record = comparisons[0].record
    runs = CapturedRuns(factory, comparisons[0], report_step, job.skip)
    scenarios = select_same_graph(record, record.varied_example)
    yield from runs.find_differences(Mode.COMPILED, wrap, scenarios)
    # Inductor generates other code where there is no backward pass.
    examples = (scenario for scenario in record.scenarios if scenario.is_example)
    inference = min(examples, key=lambda scenario: scenario.training)
    yield from runs.find_differences(Mode.INFERENCE, torch.compile, [inference])
    for comparison in comparisons[1:] if job.with_configurations else ():
        focused = factory.focus_submodule(comparison.record.submodule)
        runs = CapturedRuns(focused, comparison, report_step, job.skip)
        for configuration in comparison.record.branching_scenarios:
            configure_compiler(factory)
            scenarios = select_same_graph(comparison.record, configuration)
            yield from runs.find_differences(Mode.COMPILED, torch.compile, scenarios)
