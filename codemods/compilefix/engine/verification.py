"""Validates an edit that a person or another tool made."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from compilefix.engine.edited_statements import Statement, find_edited_statements
from compilefix.engine.hazards import find_hazards
from compilefix.engine.snapshot import ProjectSnapshot
from compilefix.engine.tree_diff import TreeDiff, compare_trees
from compilefix.errors import CompilefixError
from compilefix.project.classes import Class
from compilefix.project.files import Files
from compilefix.project.project import Project
from compilefix.project.scope import Scope
from compilefix.protocol.examples import Example
from compilefix.protocol.results import Capture
from compilefix.report import Finding, Problem, Report
from compilefix.settings import Settings
from compilefix.source.change import Change
from compilefix.source.file import Place, format_path
from compilefix.source.revision import restore_revision
from compilefix.validation.baseline import Baseline, establish_baseline
from compilefix.validation.examples import DEFAULT_NAME, locate_example, parse_example
from compilefix.validation.guessing import find_guessable
from compilefix.validation.job_runner import Progress
from compilefix.validation.subjects import Edit
from compilefix.validation.validator import Validator, open_validator
from compilefix.validation.verdicts import Rejection, Trial

ADVICE = "give --example or --run that reaches it"


def verify_paths(old: Path, new: Path, settings: Settings, progress: Progress) -> Report:
    old, new = old.resolve(), new.resolve()
    projects = Project(Files([old])), Project(Files([new]))
    if old.is_dir() != new.is_dir():
        raise CompilefixError("OLD and NEW must both be files or both be directories")
    examples = settings.examples
    if old.is_file():  # the example's FILE may be given by either name
        examples = [text.replace(f"{new.name}:", f"{old.name}:") for text in examples]
    parsed_examples = [
        parse_example(text, old if old.is_dir() else old.parent) for text in examples
    ]
    diff = compare_trees(*projects, (old, new), candidates=None)
    return _Verification(*projects, diff, settings).create_report(parsed_examples, progress)


def verify_against(path: Path, name: str, settings: Settings, progress: Progress) -> Report:
    new, path = Project(Files([path])), path.resolve()
    parsed_examples = [
        parse_example(t, path if path.is_dir() else path.parent) for t in settings.examples
    ]

    def is_example_file(file: Path) -> bool:
        """Return whether `file` only provides an example, and so is not part of the edit."""
        is_named = str(file) in (e.path for e in parsed_examples) or file.name in (
            settings.run or ""
        )
        source = new.get_source(file)
        may_have_default = source and f"def {DEFAULT_NAME}(" in source.text
        module = new.get_module(file) if is_named or may_have_default else None
        is_example = module and (is_named or DEFAULT_NAME in module.top.bindings)
        return bool(module and is_example and not any(cls.is_module for cls in module.classes))

    with restore_revision(path, name, is_example_file) as revision:
        if not (old_path := revision.to_old_path(path)).exists():
            raise CompilefixError(f"{format_path(path)} does not exist in the revision {name}")
        old = Project(Files([old_path]))
        # What is imported from beside the given path is a part of the edit too.
        root = max(new.files.roots[0], revision.working_tree, key=lambda p: len(p.parts))
        diff = compare_trees(old, new, (revision.to_old_path(root), root), revision.changed)
        directory = (settings.working_directory or Path.cwd()).resolve()
        old_directory = revision.to_old_path(directory)
        old_directory.mkdir(parents=True, exist_ok=True)
        # The temporary paths differ in each run, so no result could be found again.
        settings = replace(settings, working_directory=old_directory, cache=False)
        parsed_examples = [
            replace(e, path=str(revision.to_old_path(Path(e.path)))) for e in parsed_examples
        ]
        return _Verification(old, new, diff, settings, directory).create_report(
            parsed_examples, progress
        )


@dataclass
class _Verification:
    old: Project
    new: Project
    diff: TreeDiff
    settings: Settings
    new_working_directory: Path | None = None

    @cached_property
    def _edit(self) -> Edit:
        return Edit(self.new, frozenset(), self.diff.moved_paths, self.new_working_directory)

    def create_report(self, parsed_examples: list[Example], progress: Progress) -> Report:
        is_moved = any(old.name != new.name for old, new in self.diff.moved_paths.items())
        if not (
            self.diff.edits
            or self.diff.resources
            or (is_moved and self.old.files.input_paths[0].is_dir())
        ):
            raise CompilefixError("the old and the new version are identical")
        pairs = [(edit.old, edit.new) for edit in self.diff.edits]
        findings = [
            hazard for old, new in pairs if old and new for hazard in find_hazards(old, new)
        ]
        with open_validator(self.old, self.settings, progress) as validator:
            modules = (module for pair in pairs for module in pair if module)
            validator.subjects.watched = frozenset(str(module.path) for module in modules)
            validator.subjects.roots.update(self.new.files.roots)
            baseline = establish_baseline(
                validator, parsed_examples, self.settings, self._list_guessable
            )
            trials, rejections = self._run_trials(validator, baseline)
        for example, rejection in rejections.items():
            location = locate_example(self._edit.move_example(example), self.new)
            findings.append(
                Finding(location, "difference", rejection.reason, "undo or correct the edit")
            )
        first, last = (
            ProjectSnapshot(
                project.files, trials={self._edit.move_example(e): t for e, t in side.items()}
            )
            for project, side in ((self.old, baseline.trials), (self.new, trials))
        )
        problems = [replace(p, place=self._move_place(p.place)) for p in baseline.problems]
        unrun = [] if findings or problems else self._find_unrun(first, last, baseline)
        problems += [
            Problem(location, f"a part of the edit never ran; {ADVICE}") for location in unrun[:1]
        ]
        return Report(
            findings=sorted(findings),
            problems=problems,
            models=last.create_model_reports(first),
            evidence=[last.create_evidence(example) for example in last.trials],
            unrun=unrun,
        )

    def _list_guessable(self) -> list[Class | Scope]:
        """Return the models in the edited files; if there are none, any may reach the edit."""
        edited, models = {edit.old for edit in self.diff.edits}, list(find_guessable(self.old))
        return [model for model in models if model.module in edited] or models

    def _run_trials(
        self, validator: Validator, baseline: Baseline
    ) -> tuple[dict[Example, Trial], dict[Example, Rejection]]:
        results = validator.run_trials(self._edit, baseline.trials)
        passed = {e: (baseline.trials[e], t) for e, t in results.items() if isinstance(t, Trial)}
        for example, verdict in validator.check_deployment(self._edit, passed, passed).items():
            trial = passed[example][1]
            results[example] = (
                replace(trial, capture=verdict) if isinstance(verdict, Capture) else verdict
            )
        return (
            {example: result for example, result in results.items() if isinstance(result, Trial)},
            {e: result for e, result in results.items() if isinstance(result, Rejection)},
        )

    def _find_unrun(
        self, first: ProjectSnapshot, last: ProjectSnapshot, baseline: Baseline
    ) -> list[Place]:
        coverage = dict(self._measure_coverage(first, last))
        trials = (*first.trials.values(), *last.trials.values())
        read_files = {Path(path) for trial in trials for path in trial.run.read_files}
        unread = [new for old, new in self.diff.resources if not {old, new} & read_files]
        has_read_any = len(unread) < len(self.diff.resources)
        if not (last.trials and (has_read_any or _has_any_run(coverage, bool(unread)))):
            cause = next((problem.cause for problem in baseline.unguessed), ADVICE)
            raise CompilefixError(f"no edited code was run: {cause}")
        statements = (statement for statement, has_run in coverage.items() if not has_run)
        locations = (self._move_place(s.module.source.get_location(s.node)) for s in statements)
        return sorted({*locations, *map(Place, unread)})

    def _measure_coverage(
        self, first: ProjectSnapshot, last: ProjectSnapshot
    ) -> Iterator[tuple[Statement, bool]]:
        for edit in self.diff.edits:
            sides = find_edited_statements(edit.old, edit.new)
            for statements, snapshot in zip(sides, (first, last), strict=True):
                yield from ((statement, statement.has_run(snapshot)) for statement in statements)

    def _move_place(self, location: Place) -> Place:
        """Return `location` in the new tree, also for a statement or a file that was deleted."""
        if not (path := self.diff.moved_paths.get(location.path)):
            return location
        old, new = self.old.get_source(location.path), self.new.get_source(path)
        return replace(
            Change(old, new).map_location(location) if old and new else location, path=path
        )


def _has_any_run(coverage: dict[Statement, bool], has_other_edits: bool) -> bool:
    """Return whether edited code ran. Imports count only if nothing else was edited."""
    others = [s for s in coverage if not isinstance(s.node, ast.Import | ast.ImportFrom)]
    return any(coverage[s] for s in others or coverage) if coverage else not has_other_edits
