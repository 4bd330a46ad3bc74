"""What the host asks the worker to do."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from compilefix.protocol.allowances import Allowance
from compilefix.protocol.blockers import Frame
from compilefix.protocol.examples import Example, GuessedExample
from compilefix.protocol.results import Difference, InputShapes


def get_job_directory(scratch: str, process_id: int) -> str:
    """Return the directory for files that are removed when the job ends."""
    return os.path.join(scratch, f"job-{process_id}")


@dataclass(frozen=True)
class WorkerOptions:
    device: str | None
    processes: int
    timeout: float
    may_fork: bool
    exports_onnx: bool


class JobReply(NamedTuple):
    job_index: int
    result: object
    dependencies: frozenset[str]
    """The files and import directories that the result depends on."""


@dataclass(frozen=True)
class Subject:
    """One version of the project, and how to get a model out of it."""

    example: Example
    working_directory: str
    module: str
    search_path: tuple[str, ...]
    files: frozenset[str]
    edited: dict[str, str]
    device: str | None
    allowances: frozenset[Allowance] = frozenset()
    watched: frozenset[str] = frozenset()
    """Files that are edited on disk, or in the other version."""
    roots: tuple[str, ...] = ()
    """The root directories of the project, which no job may write to."""
    input_shapes: InputShapes | None = None
    """None until the example has been recorded."""
    scratch: str = field(default="", compare=False)


@dataclass(frozen=True)
class Footprint:
    """What an edit touches in the original. It selects the variations of the example."""

    functions: frozenset[Frame]
    """The first line of each edited function."""
    names: frozenset[str]
    """The variables and attributes that those functions mention."""
    values: Mapping[str, Sequence[str]]
    """The literals that the project passes to, or compares with, a parameter of each name."""
    thresholds: tuple[float, ...]
    """The numbers that those functions compare with."""
    has_hooks: bool
    """Whether the project registers forward hooks."""


@dataclass(frozen=True)
class Job:
    subject: Subject

    @property
    def is_guess(self) -> bool:
        return isinstance(self, GuessJob) or isinstance(self.subject.example, GuessedExample)

    @property
    def required_records(self) -> tuple[str, ...]:
        """The names of the records of the original that the job reads."""
        return ()


@dataclass(frozen=True)
class GuessJob(Job):
    """Guess examples for the class or function that the subject's example names."""

    hints: Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class RecordJob(Job):
    """Run the original in the base scenarios, or in the variations that `footprint` selects."""

    footprint: Footprint | None = None
    skip: frozenset[str] = frozenset()
    """The steps that are known to end the process."""
    record: str = field(default="", compare=False)
    """The directory in `scratch` that receives the behaviour of each scenario."""


@dataclass(frozen=True)
class ComparingJob(Job):
    records: tuple[str, ...] = ()
    """The base scenarios come first."""

    @property
    def required_records(self) -> tuple[str, ...]:
        return self.records


@dataclass(frozen=True)
class CompareJob(ComparingJob):
    """Run a version eagerly against the records."""


@dataclass(frozen=True)
class MeasureJob(ComparingJob):
    """Capture the model, and run what was captured against the records, if there are any."""

    targets: tuple[str, ...] = ()
    skip: frozenset[str] = frozenset()


@dataclass(frozen=True)
class InductorJob(ComparingJob):
    """Compile the model with the default backend, on its first call."""

    fullgraph: bool = False
    is_first_call_only: bool = False
    with_configurations: bool = False
    """Whether to compile the configurations that reach other code, too."""
    skip: frozenset[str] = frozenset()


@dataclass(frozen=True)
class RoundingJob(Job):
    """Return the differences that the original's own rounding error does not explain."""

    differences: tuple[Difference, ...]


@dataclass(frozen=True)
class SaveExportJob(Job):
    """Export the model, and return the saved program's file."""


@dataclass(frozen=True)
class LoadExportJob(Job):
    """Load and call a saved program without importing the project."""

    file: str


@dataclass(frozen=True)
class TimingJob(Job):
    """Time `subject` against `original`."""

    original: Subject
