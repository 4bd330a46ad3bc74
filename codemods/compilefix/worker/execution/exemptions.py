"""The differences that do not count: those of a way of running, and those that a rewrite states."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from compilefix.protocol.allowances import Allowance
from compilefix.worker.execution.facts import (
    BACKWARD_RUNS,
    RANDOM_STATE,
    Behaviour,
    Fact,
    FactKind,
    Mode,
)
from compilefix.worker.execution.state import PICKLABLE
from compilefix.worker.values.snapshots import TensorSnapshot
from compilefix.worker.variation.arithmetic_changes import DivergedWeights, MetaDevice
from compilefix.worker.variation.scenario import NotApplicableError, Scenario
from compilefix.worker.variation.tensor_changes import AxisResize

ABSENT = "absent"
DEVICE_MISMATCH = re.compile(r"(same|expected) device")
META_KINDS = (FactKind.EXCEPTION, FactKind.OUTPUT, FactKind.RANDOM_STATE)
RUNNING_MORE_CODE = (
    Allowance.SKIPPED_CODE,
    Allowance.RANDOM_STREAM,
    Allowance.ALL_ROWS,
    Allowance.DROPPED_LAYERS_RUN,
)


@dataclass
class Exemptions:
    old: Behaviour
    new: Behaviour
    scenario: Scenario
    mode: Mode
    allowances: frozenset[Allowance]

    def covers_run(self) -> bool:
        """Return whether the failure of the new run says nothing about the rewrite."""
        if self.new.is_valid:
            return False
        if isinstance(self.new.error, NotApplicableError):
            return True
        if self._is_on_meta_device:  # on which no code can read a value
            return not DEVICE_MISMATCH.search(str(self.new.error))
        is_assertion = type(self.new.error) is RuntimeError and self.mode is not Mode.EAGER
        if is_assertion and self._allows(Allowance.CHECKED_ASSUMPTION):
            return not self.scenario.is_example
        # The original accepts this only as it skips the code that does not.
        is_speculative = self.mode.is_simulated and self._allows(*RUNNING_MORE_CODE)
        return is_speculative and self.scenario.may_be_malformed

    def covers_fact(self, fact: Fact, expected: Any, actual: Any) -> bool:
        return (
            self._is_unobservable(fact, expected, actual)
            or self._is_stated(fact.kind, expected, actual)
            or (self.mode is not Mode.EAGER and self._is_stated_for_capture(fact.kind, actual))
        )

    def requires_messages(self) -> bool:
        if self.mode is Mode.EAGER or self.mode.has_only_outputs or self._is_on_meta_device:
            return False  # eager runs are checked as a whole, which covers single messages too
        return self._has_values and not self._allows(Allowance.LOST_MESSAGES)

    def _is_unobservable(self, fact: Fact, expected: Any, actual: Any) -> bool:
        kind = fact.kind
        if not self.mode.preserves(kind) or (self._is_on_meta_device and kind not in META_KINDS):
            return True
        if kind is FactKind.EXCEPTION:
            is_retyped = self.mode is Mode.EXPORTED or (
                self.mode is not Mode.EAGER and self._allows(Allowance.DEVICE_ASSERTION)
            )
            return is_retyped and (expected is None) == (actual is None) and actual is not ABSENT
        if kind in (FactKind.INPUT, FactKind.GRADIENT) and "<" in fact.name and actual is ABSENT:
            return True  # a field that nothing reads is no longer passed
        if kind is FactKind.PICKLING:
            return bool(expected != PICKLABLE)
        return not self._has_values or (kind is FactKind.GRADIENT and self._has_diverged)

    def _is_stated(self, kind: FactKind, expected: Any, actual: Any) -> bool:
        if self._allows(Allowance.RANDOM_STREAM) and (self.old.is_random or self.new.is_random):
            is_drawn = kind in (FactKind.RANDOM_STATE, FactKind.HOOK_INPUT)
            if is_drawn or _has_same_form(expected, actual):
                return True
        if kind is FactKind.STATE_KEYS and actual is not ABSENT:
            has_new_keys = self._allows(Allowance.NEW_WEIGHTS, Allowance.NEW_STATE_KEYS)
            return has_new_keys and set(expected) <= set(actual)
        if kind in (FactKind.BACKWARD, FactKind.REQUIRES_GRAD):
            # Unused weights may be the reason. A result that not even the inputs reach is constant.
            by_weights = self._allows(Allowance.ZERO_GRADIENTS)
            by_weights &= not self.scenario.has_input_gradients or self._has_empty_batch
            return actual in (True, BACKWARD_RUNS) and (
                by_weights or self._allows(Allowance.NEW_WEIGHTS)
            )
        if kind is FactKind.GRADIENT and self._allows(Allowance.ZERO_GRADIENTS):
            is_zero = isinstance(actual, TensorSnapshot) and not actual.values.any()
            return expected is None and is_zero
        return kind is FactKind.ALIAS and actual is None and self._allows(Allowance.COPIED_RESULT)

    def _is_stated_for_capture(self, kind: FactKind, actual: Any) -> bool:
        is_unset = kind is FactKind.ATTRIBUTE and (actual is None or actual is ABSENT)
        if is_unset and self._allows(Allowance.REBUILT_TABLE):
            return True
        if kind is FactKind.HOOK_INPUT:
            return self._allows(*RUNNING_MORE_CODE)
        if kind is FactKind.PRINTED_TEXT:
            return self._allows(Allowance.LOST_MESSAGES, Allowance.LOST_TIMINGS)
        is_record = kind in (FactKind.ATTRIBUTE, FactKind.GLOBAL_WRITES)
        return is_record and self._allows(Allowance.LOST_TIMINGS)

    def _allows(self, *allowances: Allowance) -> bool:
        return not self.allowances.isdisjoint(allowances)

    @cached_property
    def _is_on_meta_device(self) -> bool:
        return MetaDevice() in self.scenario.changes

    @cached_property
    def _has_empty_batch(self) -> bool:
        return any(isinstance(c, AxisResize) and not c.new_size for c in self.scenario.changes)

    @cached_property
    def _has_values(self) -> bool:
        """Compilers draw random numbers in their own way, and stop at another statement."""
        if self.mode is Mode.EAGER:
            return True
        has_same_draws = self.old.facts.get(RANDOM_STATE) == self.new.facts.get(RANDOM_STATE)
        is_redrawn = self.old.is_random and not (self.mode.is_simulated and has_same_draws)
        return not (self.old.has_raised or is_redrawn)

    @cached_property
    def _has_diverged(self) -> bool:
        """Return whether gradients depend on where a zero happens to meet an infinity."""
        if any(isinstance(change, DivergedWeights) for change in self.scenario.changes):
            return True
        outputs = self.old.get_values(FactKind.OUTPUT)
        return any(isinstance(o, TensorSnapshot) and not o.values.isfinite().all() for o in outputs)


def _has_same_form(expected: Any, actual: Any) -> bool:
    """With other random numbers, values differ, but types, shapes and dtypes must not."""
    if isinstance(expected, TensorSnapshot) and isinstance(actual, TensorSnapshot):
        return expected.form == actual.form
    return type(expected) is type(actual) and type(expected) in (bool, int, float)
