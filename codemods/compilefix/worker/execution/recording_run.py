"""Runs the original in each planned scenario, and keeps its behaviour as a record."""

from __future__ import annotations

from dataclasses import replace

from compilefix.protocol.jobs import RecordJob
from compilefix.worker.examples.factory import BadExampleError, ModelFactory
from compilefix.worker.execution.comparison import measure_noise
from compilefix.worker.execution.facts import Behaviour, FactKind
from compilefix.worker.execution.records import Record
from compilefix.worker.execution.runner import EagerRunner, describe_step
from compilefix.worker.values.snapshots import Uncomparable
from compilefix.worker.variation import planning
from compilefix.worker.variation.parameter_changes import ParameterChange
from compilefix.worker.variation.scenario import Scenario

MAX_NOISE = 1e-2
"""Past this, two runs of the original are too far apart for a comparison to mean anything."""
MAX_BRANCHING_SCENARIOS = 4
MAX_ERROR_LENGTH = 120


class RecordingRun:
    def __init__(self, job: RecordJob, factory: ModelFactory, runner: EagerRunner) -> None:
        self._job, self._factory, self._runner = job, factory, runner
        self._is_base = job.footprint is None
        self._has_reached_new_code = False
        self._record = Record(
            job.subject.scratch, job.record, factory.submodule, factory.input_names
        )

    def create_record(self) -> Record:
        factory, record, footprint = self._factory, self._record, self._job.footprint
        example = self._add_examples()
        if footprint:
            for scenario in planning.plan_variations(factory, example, footprint):
                self._add_variation(scenario)
        else:
            for scenario in planning.plan_base(factory, example):
                self._add_scenario(scenario)
        record.save()
        return record

    def _add_examples(self) -> Scenario:
        """Add the unchanged scenarios, and return the one that the others derive from."""
        first, *others = planning.plan_examples(self._factory)
        if self._factory.input_shapes and self._is_base:
            # The first run instruments the code, and the rules observe the shapes of the second.
            self._runner.run_eagerly(self._factory, first, is_base=False)
            self._add_scenario(replace(first, is_full_size=True))
        if (behaviour := self._add_scenario(first)) and behaviour.error:
            raise behaviour.error
        for scenario in others:
            self._add_scenario(scenario)
        noise = self._record.noise.items()
        if any(fact.kind is FactKind.OUTPUT and gap > MAX_NOISE for fact, gap in noise):
            raise BadExampleError(
                "the original gives other outputs on each run, with the same seeds"
            )
        return replace(self._record.varied_example, is_stepwise=False)

    def _add_variation(self, scenario: Scenario) -> None:
        behaviour, branching = self._add_scenario(scenario), self._record.branching_scenarios
        is_configuration = [isinstance(c, ParameterChange) for c in scenario.changes] == [True]
        is_branching = behaviour and is_configuration and self._has_reached_new_code
        if is_branching and len(branching) < MAX_BRANCHING_SCENARIOS:
            branching.append(scenario)
            for follow_up in planning.plan_follow_ups(self._factory, scenario):
                self._add_scenario(follow_up)

    def _add_scenario(self, scenario: Scenario) -> Behaviour | None:
        record, runner, factory = self._record, self._runner, self._factory
        self._has_reached_new_code = False
        if describe_step(scenario) in self._job.skip:
            record.errors.append("the process crashed or hung")
            return None
        behaviour = runner.run_eagerly(factory, scenario, self._is_base)
        self._has_reached_new_code = runner.instrumentation.has_reached_new_code
        if behaviour.fails_backward:
            scenario = replace(scenario, is_stepwise=True)
            behaviour = runner.run_eagerly(factory, scenario, self._is_base)
        if not behaviour.is_valid:
            message = str(behaviour.error).strip().partition("\n")[0][:MAX_ERROR_LENGTH]
            record.errors.append(f"{type(behaviour.error).__name__}: {message}")
            return behaviour
        if self._is_base:  # for the rules, which also rewrite the captured side of a fork
            runner.simulate_capture(factory, scenario, behaviour, is_base=True)
        record.add_behaviour(scenario, behaviour)
        for message in behaviour.messages:
            record.message_counts[message] = record.message_counts.get(message, 0) + 1
        if scenario.is_example:
            self._add_noise(scenario, behaviour)
        return behaviour

    def _add_noise(self, scenario: Scenario, behaviour: Behaviour) -> None:
        record = self._record
        repeated = self._runner.run_eagerly(self._factory, scenario, self._is_base)
        for fact, gap in measure_noise(behaviour, repeated):
            record.noise[fact] = max(gap, record.noise.get(fact, 0.0))
        for fact, value in behaviour.facts.items():
            if isinstance(value, Uncomparable) and fact.kind is FactKind.ATTRIBUTE:
                record.uncompared.add(f"{fact.name} ({value})")
