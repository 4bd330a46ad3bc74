"""Finds where a version's behaviour departs from the recorded original."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from compilefix.protocol.allowances import Allowance
from compilefix.protocol.results import Difference, DifferenceKey
from compilefix.worker.execution.exemptions import ABSENT, Exemptions
from compilefix.worker.execution.facts import Behaviour, Fact, FactKind, Mode
from compilefix.worker.execution.messages import shown_warnings
from compilefix.worker.execution.records import Record
from compilefix.worker.values.distance import Distance, describe_change, measure_distance
from compilefix.worker.values.snapshots import TensorSnapshot, Uncomparable
from compilefix.worker.values.text import is_same_text
from compilefix.worker.variation.scenario import Scenario

NOISE_MARGIN = 4
TEXT_KINDS = (FactKind.EXCEPTION, FactKind.PRINTED_TEXT)


def measure_noise(first: Behaviour, second: Behaviour) -> Iterator[tuple[Fact, float]]:
    """Yield the facts that differ between two runs of the original, with their distance."""
    for fact, value in first.facts.items():
        if gap := measure_distance(value, second.facts.get(fact, ABSENT)).relative:
            # A float that differs at all is a timing or the like, and may differ by any amount.
            yield fact, math.inf if isinstance(value, float) else gap


def create_difference(mode: Mode, scenario: Scenario, subject: str, text: str) -> Difference:
    key = DifferenceKey(mode.name.lower(), scenario.key, subject)
    return Difference(key, f"{mode.value}in {scenario}: {text}", scenario.is_example)


class Comparison:
    def __init__(self, record: Record, allowances: frozenset[Allowance]) -> None:
        self.record, self.allowances = record, allowances
        self.largest_difference = 0.0
        """Of the eager runs in full precision."""

    def find_differences(self, scenario: Scenario, new: Behaviour, mode: Mode) -> list[Difference]:
        """Return each fact that `new` changes. One with a sample may be only rounding."""
        old = self.record.load_behaviour(scenario)
        exemptions = Exemptions(old, new, scenario, mode, self.allowances)
        if exemptions.covers_run():
            return []
        mismatches = list(self._find_mismatches(exemptions))
        # All else follows from another exception.
        exceptions = [entry for entry in mismatches if entry[0].kind is FactKind.EXCEPTION]
        differences, uncertain = [], {}
        for fact, value, distance in exceptions or mismatches:
            text = self._name_inputs(f"{fact} {distance.mismatch}")
            differences.append(self._create_difference(mode, scenario, str(fact), text))
            if math.isfinite(distance.relative):
                uncertain[str(fact)] = fact, value
        if uncertain:
            sample = self.record.save_sample(scenario, uncertain)
            differences = [
                replace(d, sample=sample) if d.key.fact in uncertain else d for d in differences
            ]
        if not exceptions and exemptions.requires_messages():
            for message in self._find_lost_messages(exemptions):
                text = f"the message {message!r} is lost"
                differences.append(self._create_difference(mode, scenario, message, text))
        return differences

    def _find_mismatches(self, exemptions: Exemptions) -> Iterator[tuple[Fact, Any, Distance]]:
        old, new, scenario = exemptions.old, exemptions.new, exemptions.scenario
        for fact, expected in old.facts.items():
            actual = _get_counterpart(new, fact, expected)
            if exemptions.covers_fact(fact, expected, actual):
                continue
            distance = self._measure_fact(fact, expected, actual, scenario.epsilon)
            noise = NOISE_MARGIN * self.record.noise.get(fact, 0.0)
            if distance.mismatch and distance.relative > noise:
                yield fact, actual, distance
            elif exemptions.mode is Mode.EAGER and not (noise or scenario.epsilon):
                self.largest_difference = max(self.largest_difference, distance.relative)

    def _measure_fact(self, fact: Fact, expected: Any, actual: Any, epsilon: float) -> Distance:
        is_result = fact.kind is FactKind.OUTPUT and not self.record.submodule
        if isinstance(expected, Uncomparable) and is_result:
            return Distance(math.inf, f"is {expected}, which cannot be compared")
        if fact.kind in TEXT_KINDS and isinstance(expected, str) and actual is not ABSENT:
            if isinstance(actual, str) and is_same_text(expected, actual, epsilon):
                return Distance(0.0)
            return Distance(math.inf, describe_change(expected, actual))
        return measure_distance(expected, actual, finite_only=fact.kind is FactKind.GRADIENT)

    def _find_lost_messages(self, exemptions: Exemptions) -> list[str]:
        """A message that is written once in a process may have gone to another run."""
        written, epsilon = exemptions.new.messages, exemptions.scenario.epsilon
        if exemptions.mode is Mode.COMPILED:
            # Python shows a warning once, so it is enough to give it while the code is traced.
            written = written | shown_warnings
        expected = (m for m in exemptions.old.messages if self.record.message_counts[m] > 1)
        return sorted(
            message
            for message in expected
            if not any(is_same_text(message, other, epsilon) for other in written)
        )

    def _create_difference(
        self, mode: Mode, scenario: Scenario, subject: str, text: str
    ) -> Difference:
        difference = create_difference(mode, scenario, subject, text)
        if not (submodule := self.record.submodule):
            return difference
        key = difference.key._replace(scenario=f"{submodule}, {scenario.key}")
        return Difference(key, f"calling its submodule {submodule}, {difference.text}")

    def _name_inputs(self, text: str) -> str:
        names = self.record.input_names
        return re.sub(r"<(\w+)>", lambda match: names.get(match[1], match[0]), text)


def _get_counterpart(new: Behaviour, fact: Fact, expected: Any) -> Any:
    """A Python counter may become a tensor that holds the same count."""
    actual = new.facts.get(fact, ABSENT)
    if fact.kind is FactKind.ATTRIBUTE and type(expected) in (bool, int, float):
        actual = new.facts.get(Fact(FactKind.STATE, fact.name), actual)
        if isinstance(actual, TensorSnapshot) and actual.shape == ():
            return actual.values.item()
    return actual
