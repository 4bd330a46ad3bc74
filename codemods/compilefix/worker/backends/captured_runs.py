"""Runs a captured model in the recorded scenarios that fit its graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator

import torch

from compilefix.protocol.results import Difference
from compilefix.worker.examples.factory import ModelFactory
from compilefix.worker.execution.behaviour import Wrapper, run_scenario
from compilefix.worker.execution.comparison import Comparison, create_difference
from compilefix.worker.execution.facts import Mode
from compilefix.worker.execution.records import Record
from compilefix.worker.variation.scenario import Scenario

RECOMPILE_LIMIT = 32


class CapturedRuns:
    def __init__(
        self,
        factory: ModelFactory,
        comparison: Comparison,
        report_step: Callable[[str], None],
        skip: frozenset[str],
    ) -> None:
        self._factory, self._comparison = factory, comparison
        self._report_step, self._skip = report_step, skip

    def find_differences(
        self, mode: Mode, wrap: Wrapper, scenarios: Iterable[Scenario]
    ) -> Iterator[Difference]:
        record = self._comparison.record
        for scenario in scenarios:
            step = f"{mode.value}in {scenario}"
            if step in self._skip:
                yield create_difference(mode, scenario, "the process", "the process crashed")
                continue
            if self._factory.device.type != "cpu" and record.load_behaviour(scenario).has_raised:
                continue  # a failed assertion on the device would spoil the process
            self._report_step(step)
            with torch.no_grad() if mode.has_only_outputs else contextlib.nullcontext():
                behaviour = run_scenario(self._factory, scenario, wrap, mode.has_only_outputs)
            yield from self._comparison.find_differences(scenario, behaviour, mode)


def select_same_graph(record: Record, example: Scenario) -> list[Scenario]:
    """Return the scenarios that differ from `example` only in the values of the inputs."""

    def get_signature(scenario: Scenario) -> tuple[object, ...]:
        flags = scenario.training, scenario.has_input_gradients, scenario.is_full_size
        return *flags, scenario.warm_up_calls, scenario.configuration

    return [s for s in record.scenarios if get_signature(s) == get_signature(example)]


def configure_compiler(factory: ModelFactory) -> None:
    torch._dynamo.reset()
    torch._dynamo.config.cache_size_limit = RECOMPILE_LIMIT
    if factory.is_huge:  # its backward passes keep their graph
        from torch._functorch import config

        with contextlib.suppress(AttributeError):
            config.donated_buffer = False


def skip_guard_timing() -> None:
    """To log what its guards cost, Dynamo flushes the processor's caches after each graph."""
    from torch._dynamo import guards

    vars(guards)["profile_guard_manager"] = lambda *_: 0.0
