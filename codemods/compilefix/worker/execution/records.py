"""The original's behaviour. It stays on disk, one scenario to a file."""

from __future__ import annotations

import os
import pickle
import tempfile
from dataclasses import dataclass, field
from typing import Any

from compilefix.protocol.results import Sample, ScenarioSummary
from compilefix.worker.execution.facts import Behaviour, Fact
from compilefix.worker.variation.scenario import Scenario

INDEX_FILE = "index"


@dataclass
class Record:
    scratch: str
    name: str
    submodule: str
    """The part of the example's model that the scenarios call. Empty for the whole."""
    input_names: dict[str, str]
    scenarios: list[Scenario] = field(default_factory=list)
    branching_scenarios: list[Scenario] = field(default_factory=list)
    """The configurations that run code which the example's does not."""
    noise: dict[Fact, float] = field(default_factory=dict)
    """How far two runs of the original are apart."""
    message_counts: dict[str, int] = field(default_factory=dict)
    """In how many runs each warning and log record appeared."""
    errors: list[str] = field(default_factory=list)
    uncompared: set[str] = field(default_factory=set)

    @classmethod
    def load(cls, scratch: str, name: str) -> Record:
        record: Record = _load_file(os.path.join(scratch, name, INDEX_FILE))
        return record

    @property
    def example(self) -> Scenario:
        """The example as it is given."""
        return next(scenario for scenario in self.scenarios if scenario.is_example)

    @property
    def varied_example(self) -> Scenario:
        """The one that the changed scenarios derive from: with input gradients, if it runs so.

        It does not if the model writes to an input, or sets the `requires_grad` of a view.
        """
        return [s for s in self.scenarios if s.is_example and s.training == self.example.training][
            -1
        ]

    def save(self) -> None:
        self._save_file(INDEX_FILE, self)

    def add_behaviour(self, scenario: Scenario, behaviour: Behaviour) -> None:
        self._save_file(str(len(self.scenarios)), behaviour)
        self.scenarios.append(scenario)

    def load_behaviour(self, scenario: Scenario) -> Behaviour:
        behaviour: Behaviour = _load_file(self._get_path(str(self.scenarios.index(scenario))))
        return behaviour

    def save_sample(self, scenario: Scenario, facts: dict[str, tuple[Fact, Any]]) -> Sample:
        """Keep another version's `facts` for a job that runs the original."""
        with tempfile.NamedTemporaryFile(dir=self._get_path(""), delete=False) as stream:
            pickle.dump((scenario, facts), stream)
        return Sample(self.name, os.path.basename(stream.name))

    def load_sample(self, sample: Sample) -> tuple[Scenario, dict[str, tuple[Fact, Any]]]:
        scenario, facts = _load_file(self._get_path(sample.file))
        return scenario, facts

    def _get_path(self, file: str) -> str:
        return os.path.join(self.scratch, self.name, file)

    def _save_file(self, file: str, value: object) -> None:
        os.makedirs(self._get_path(""), exist_ok=True)
        with open(self._get_path(file), "wb") as stream:
            pickle.dump(value, stream)


def summarize_records(records: list[Record]) -> ScenarioSummary:
    return ScenarioSummary(
        sum(len(record.scenarios) for record in records),
        tuple(error for record in records for error in record.errors),
        frozenset(name for record in records for name in record.uncompared),
    )


def _load_file(path: str) -> Any:
    with open(path, "rb") as stream:
        return pickle.load(stream)
