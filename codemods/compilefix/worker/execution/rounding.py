"""Tells rounding from a real difference, by how much the original itself rounds."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable

from compilefix.protocol.results import Difference, Sample
from compilefix.worker.examples.factory import ModelFactory
from compilefix.worker.execution.behaviour import run_scenario
from compilefix.worker.execution.facts import FactKind
from compilefix.worker.execution.records import Record
from compilefix.worker.values.distance import (
    MIN_SCALE,
    RoundingNoise,
    get_largest_magnitude,
    measure_distance,
)
from compilefix.worker.variation.arithmetic_changes import Perturbation

PERTURBATION_COUNT = 2
MAX_NOISE = 1e-3
MAX_HALF_PRECISION_NOISE = 0.25
"""Both are relative to the largest value among the facts of one kind."""


def confirm_differences(
    factory: ModelFactory,
    differences: Iterable[Difference],
    scratch: str,
    report_step: Callable[[str], None],
) -> list[Difference]:
    """Return those of `differences` that rounding does not explain. `factory` is the original's."""
    confirmed = []
    for sample, group in itertools.groupby(differences, lambda difference: difference.sample):
        assert sample
        report_step("")
        record = Record.load(scratch, sample.record)
        facts = _find_unexplained_facts(factory.focus_submodule(record.submodule), record, sample)
        confirmed += [difference for difference in group if difference.key.fact in facts]
        if confirmed and confirmed[-1].is_eager:  # nothing excuses it
            break
    return confirmed


def _find_unexplained_facts(factory: ModelFactory, record: Record, sample: Sample) -> set[str]:
    scenario, facts = record.load_sample(sample)
    original = record.load_behaviour(scenario)
    changes = (Perturbation(seed, scenario.epsilon) for seed in range(PERTURBATION_COUNT))
    runs = [run_scenario(factory, scenario.add_change(c), lambda model: model) for c in changes]
    scales = {
        kind: max(MIN_SCALE, *map(get_largest_magnitude, original.get_values(kind)))
        for kind in {fact.kind for fact, _ in facts.values()}
    }
    unexplained = set()
    for name, (fact, actual) in facts.items():
        expected = original.facts[fact]
        is_half = max(scenario.epsilon, getattr(expected, "epsilon", 0)) > 1e-4
        limit = scales[fact.kind] * (MAX_HALF_PRECISION_NOISE if is_half else MAX_NOISE)
        noise = RoundingNoise([run.facts.get(fact) for run in runs], limit)
        finite_only = fact.kind is FactKind.GRADIENT
        if measure_distance(expected, actual, finite_only=finite_only, noise=noise).mismatch:
            unexplained.add(name)
    return unexplained
