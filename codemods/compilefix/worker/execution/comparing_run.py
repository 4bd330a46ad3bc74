"""Runs a version eagerly in the scenarios of a record."""

from __future__ import annotations

from collections.abc import Iterator

from compilefix.protocol.results import Difference, DifferenceKey
from compilefix.worker.examples.factory import ModelFactory
from compilefix.worker.execution.comparison import Comparison
from compilefix.worker.execution.facts import Behaviour, Mode
from compilefix.worker.execution.runner import EagerRunner
from compilefix.worker.values.text import is_same_text
from compilefix.worker.variation.planning import NEGATION
from compilefix.worker.variation.scenario import Scenario


class ComparingRun:
    def __init__(self, runner: EagerRunner, factory: ModelFactory) -> None:
        self._runner, self._factory = runner, factory
        self._messages: set[str] = set()

    def find_differences(self, comparisons: list[Comparison]) -> list[Difference]:
        """Stop at the first eager difference that neither rounding nor a control can excuse."""
        differences: list[Difference] = []
        for comparison in comparisons:
            factory = self._factory.focus_submodule(comparison.record.submodule)
            is_base = comparison is comparisons[0]
            if factory.input_shapes and is_base:  # instruments the code at the reduced size
                self._run_eagerly(factory, comparison.record.example, is_base=False)
            for scenario in comparison.record.scenarios:
                for difference in self._compare_scenario(factory, comparison, scenario, is_base):
                    if difference.is_eager and not difference.sample:
                        return [*differences, difference]
                    differences.append(difference)
        return differences + list(self._find_lost_messages(comparisons))

    def _compare_scenario(
        self, factory: ModelFactory, comparison: Comparison, scenario: Scenario, is_base: bool
    ) -> Iterator[Difference]:
        eager = self._run_eagerly(factory, scenario, is_base)
        yield from comparison.find_differences(scenario, eager, Mode.EAGER)
        if captured := self._runner.simulate_capture(factory, scenario, eager, is_base):
            yield from comparison.find_differences(scenario, captured, Mode.SIMULATED)
            if scenario.is_example or scenario.changes == (NEGATION,):
                for mixed in self._runner.simulate_fallbacks(factory, scenario):
                    yield from comparison.find_differences(scenario, mixed, Mode.FALLBACK)

    def _run_eagerly(self, factory: ModelFactory, scenario: Scenario, is_base: bool) -> Behaviour:
        behaviour = self._runner.run_eagerly(factory, scenario, is_base)
        self._messages |= behaviour.messages
        return behaviour

    def _find_lost_messages(self, comparisons: list[Comparison]) -> Iterator[Difference]:
        expected = {m for comparison in comparisons for m in comparison.record.message_counts}
        for message in sorted(expected - self._messages):
            if not any(is_same_text(message, other, 0) for other in self._messages):
                key = DifferenceKey(Mode.EAGER.name.lower(), "", message)
                yield Difference(key, f"the message {message!r} is lost")
