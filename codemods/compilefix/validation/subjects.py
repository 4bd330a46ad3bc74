"""Describes each version of the project to the worker, and has the original recorded."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from compilefix.project.project import Project
from compilefix.project.scope import Scope
from compilefix.protocol.allowances import Allowance
from compilefix.protocol.examples import Example
from compilefix.protocol.jobs import RecordJob, Subject
from compilefix.protocol.results import EagerResult, Failure
from compilefix.settings import Settings
from compilefix.source.file import Span
from compilefix.validation.examples import resolve_import
from compilefix.validation.footprint import create_footprint, find_edited_functions
from compilefix.validation.job_runner import JobRunner

Allowances = frozenset[Allowance]


@dataclass(frozen=True)
class Edit:
    """A version of the project, in relation to the original."""

    project: Project
    allowances: Allowances = frozenset()
    moved_paths: dict[Path, Path] = field(default_factory=dict)
    """Where each file of the original is, for a version that has a directory of its own."""
    working_directory: Path | None = None

    def move_example(self, example: Example) -> Example:
        return replace(example, path=str(self.moved_paths.get(Path(example.path), example.path)))


class Subjects:
    def __init__(self, original: Project, settings: Settings, runner: JobRunner) -> None:
        self.original, self._settings, self._runner = original, settings, runner
        self.watched: frozenset[str] = frozenset()
        """Files that differ on disk between the versions. Their runs note each line."""
        self.roots = set(original.files.roots)
        """Those of every version, since one may hold links into another."""
        self.recorded: dict[Example, EagerResult] = {}
        self._variations: dict[tuple[Example, Allowances], tuple[set[Scope], RecordJob]] = {}

    def create_subject(self, example: Example, edit: Edit) -> Subject:
        project, moved = edit.project, edit.move_example(example)
        recorded = self.recorded.get(example)
        directory = edit.working_directory or self._settings.working_directory or Path.cwd()
        module, search_path = resolve_import(moved, project, directory)
        return Subject(
            example=moved,
            working_directory=str(directory),
            module=module,
            search_path=search_path,
            files=project.files.python_names.union(map(str, project.edited)),
            edited={str(path): source.text for path, source in project.overlay.items()},
            device=self._settings.device,
            allowances=edit.allowances,
            watched=self.watched,
            roots=tuple(map(str, sorted(self.roots))),
            input_shapes=recorded.input_shapes if recorded else None,
        )

    def create_original(self, example: Example, allowances: Allowances = frozenset()) -> Subject:
        return self.create_subject(example, Edit(self.original, allowances))

    def create_base_job(self, example: Example, allowances: Allowances = frozenset()) -> RecordJob:
        # Only new weights change how the original is built.
        subject = self.create_original(example, allowances & {Allowance.NEW_WEIGHTS})
        return RecordJob(subject if subject.allowances else replace(subject, input_shapes=None))

    def record_original(
        self, examples: Iterable[Example], edit: Edit
    ) -> dict[Example, tuple[str, ...] | Failure]:
        """Return the names of the records that `edit` is compared with, for each example."""
        functions = self._find_edited_functions(edit)
        jobs = {
            example: (
                self.create_base_job(example, edit.allowances),
                self._create_variation_job(example, edit.allowances, functions),
            )
            for example in examples
        }
        flat = [job for pair in jobs.values() for job in pair]
        results = iter(self._runner.run_jobs("Varying the original", flat))
        records: dict[Example, tuple[str, ...] | Failure] = {}
        for example, pair in jobs.items():
            failures = [r for r in (next(results), next(results)) if isinstance(r, Failure)]
            records[example] = failures[0] if failures else (*map(self._runner.name_record, pair),)
        return records

    def _find_edited_functions(self, edit: Edit) -> set[Scope]:
        watched = {Path(path) for path in self.watched} & self.original.files.python_paths
        return {
            function
            for path in watched | edit.project.edited.keys()
            if (old := self.original.get_module(path))
            for function in find_edited_functions(
                old, edit.project.get_module(edit.moved_paths.get(path, path))
            )
        }

    def _create_variation_job(
        self, example: Example, allowances: Allowances, functions: set[Scope]
    ) -> RecordJob:
        """The variations for some edited functions also serve for any part of those."""
        recorded, key = self.recorded[example], (example, allowances & {Allowance.NEW_WEIGHTS})
        reached = {
            function
            for function in functions
            if Span.from_node(function.node) in recorded.observed.get(str(function.module.path), ())
        }
        known, job = self._variations.get(key, (set(), None))
        if not job or not reached <= known:
            footprint = create_footprint(self.original, reached | known, recorded.model)
            job = RecordJob(self.create_original(*key), footprint)
            self._variations[key] = reached | known, job
        return job
