"""Runs scenarios eagerly, with the project's functions instrumented."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator

from compilefix.protocol.blockers import Frame
from compilefix.worker.devices import is_device_usable
from compilefix.worker.examples.factory import ModelFactory
from compilefix.worker.execution.behaviour import run_scenario
from compilefix.worker.execution.facts import Behaviour
from compilefix.worker.execution.instrumentation import Instrumentation, ModeAnswers
from compilefix.worker.imports.importer import Importer
from compilefix.worker.isolation.confinement import deny_effects
from compilefix.worker.variation.parameter_changes import ParameterChange
from compilefix.worker.variation.scenario import Scenario

MAX_FALLBACK_POINTS = 4


class EagerRunner:
    def __init__(
        self, importer: Importer, report_step: Callable[[str], None], lines: set[Frame]
    ) -> None:
        """`lines` is the set that the line tracer fills."""
        self.instrumentation, self.lines = Instrumentation(importer), lines
        self._report_step = report_step

    def run_eagerly(self, factory: ModelFactory, scenario: Scenario, is_base: bool) -> Behaviour:
        """The rules observe only base scenarios, whose values have the example's kinds."""
        self._report_step(describe_step(scenario))
        return self._run(factory, scenario, is_base, None)

    def simulate_capture(
        self, factory: ModelFactory, scenario: Scenario, eager: Behaviour, is_base: bool
    ) -> Behaviour | None:
        """Repeat the last run on the other side of each `is_compiling()`, if it met one.

        Really capturing each scenario would be too slow.
        """
        # A failed check may be an assertion on the device there, which would spoil the process.
        is_unsafe = eager.error and factory.device.type != "cpu"
        if not (eager.is_valid and self.instrumentation.query_count) or is_unsafe:
            return None
        return self._run(factory, scenario, is_base, lambda _: True)

    def simulate_fallbacks(self, factory: ModelFactory, scenario: Scenario) -> Iterator[Behaviour]:
        """Repeat the last run with `is_compiling()` changing in mid-call, in both directions.

        That happens when one frame of a call is past Dynamo's recompile limit, or is skipped.
        """
        for index in range(1, self.instrumentation.query_count)[:MAX_FALLBACK_POINTS]:
            for answers in (index.__gt__, index.__le__):
                yield self._run(factory, scenario, False, answers)

    def _run(
        self,
        factory: ModelFactory,
        scenario: Scenario,
        is_reported: bool,
        answers: ModeAnswers | None,
    ) -> Behaviour:
        old_lines = set(self.lines)
        run = functools.partial(run_scenario, factory, scenario)
        sets_parameter = any(isinstance(change, ParameterChange) for change in scenario.changes)
        with deny_effects() if sets_parameter else contextlib.nullcontext():
            behaviour = self.instrumentation.run_instrumented(run, is_reported, answers)
        if not is_device_usable(factory.device):
            os._exit(1)
        if behaviour.error and not scenario.is_example:  # its frames hold the model
            behaviour.error.__traceback__ = None
        if not behaviour.is_valid:
            self.lines &= old_lines
        return behaviour


def describe_step(scenario: Scenario) -> str:
    """Return the name under which a scenario that ends the process is skipped, in both modes."""
    return ", ".join(map(str, scenario.changes))
