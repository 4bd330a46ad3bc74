"""`apply`: runs the original, the loop and the timings, and writes the result."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from compilefix.engine.checking import start_check
from compilefix.engine.helper_sharing import share_helpers
from compilefix.engine.outcome import Outcome
from compilefix.engine.request import Request
from compilefix.engine.search import Review, Search
from compilefix.engine.snapshot import ProjectSnapshot
from compilefix.engine.staleness import ProjectBaseline
from compilefix.errors import CompilefixError
from compilefix.project.call_graph import find_reachable_scopes
from compilefix.project.classes import Class
from compilefix.project.scope import Scope
from compilefix.protocol.examples import Example
from compilefix.protocol.results import Failure
from compilefix.report import Problem, Report
from compilefix.source.file import Span
from compilefix.source.writing import write_all
from compilefix.validation.baseline import Baseline, establish_baseline
from compilefix.validation.examples import locate_example
from compilefix.validation.guessing import find_guessable, get_entry_point
from compilefix.validation.subjects import Edit
from compilefix.validation.validator import Validator, open_validator


def run_repair(
    request: Request,
    examples: Sequence[Example],
    write: bool,
    review: Review | None,
    progress: Callable[[str], None],
) -> Report:
    settings, first = request.settings, ProjectSnapshot(request.files)
    on_disk = ProjectBaseline(request.files, settings.root) if write else None
    with ExitStack() as stack:
        validator, baseline = None, Baseline()
        wait_for_check: Callable[[], Report] = Report
        if settings.validate:
            validator = stack.enter_context(open_validator(first.project, settings, progress))
            if settings.is_limited_to_examples:  # now, while the worker imports torch
                progress("Reading the source")
                wait_for_check = stack.enter_context(start_check(request, niceness=10))
            baseline = establish_baseline(
                validator, examples, settings, lambda: _list_guessable(request, first)
            )
            first = replace(first, trials=baseline.trials)
        state, plan = Search(request, first, validator, review, progress).find_final_state()
        last, static_findings = state.snapshot, wait_for_check().findings
        if validator and settings.benchmark:
            last = _measure_timings(last, validator, baseline.problems)
        # Rewrites that the user picked are written as they were shown, and create no file.
        written = last if review or request.lines else share_helpers(last, validator)
    progress("Writing the report")
    rewrites = [(step.rewrite, step.proposal.candidate.scope.module.source) for step in state.steps]
    outcome = Outcome(
        request,
        baseline,
        first,
        last,
        written,
        rewrites,
        plan.declined,
        plan.suppressed,
        static_findings,
    )
    report = outcome.create_report(write)
    if on_disk:
        executed = {*first.project.observed, *last.project.observed}
        executed |= {Path(example.path) for example in last.trials}
        write_all(report.changes, lambda: on_disk.require_current(report.changes, executed))
    return report


def _measure_timings(
    snapshot: ProjectSnapshot, validator: Validator, problems: list[Problem]
) -> ProjectSnapshot:
    timings, project = {}, snapshot.project
    for example, trial in snapshot.trials.items():
        if not any(str(path) in trial.run.observed for path in snapshot.edited):
            continue
        location, result = (
            locate_example(example, validator.original),
            validator.time_edit(Edit(project), example),
        )
        if isinstance(result, Failure):
            problems.append(Problem(location, f"the benchmark failed:{result.cause}"))
            continue
        timings[example] = result
        for timing in result:
            if difference := timing.difference:
                raise CompilefixError(
                    f"{location}: nothing was written, as in the mode {timing.mode} {difference}"
                )
    return replace(snapshot, timings=timings)


def _list_guessable(request: Request, snapshot: ProjectSnapshot) -> list[Class | Scope]:
    """Return the models to guess examples for; with a line selection, only those that reach it."""
    lines = request.lines

    def can_reach_selection(subject: Class | Scope) -> bool:
        reached = find_reachable_scopes([get_entry_point(subject)])
        spans = (
            (f.module.path, range(f.first_line, Span.from_node(f.node).end_line + 1))
            for f in reached
        )
        return not lines or any(lines.overlaps(*span) for span in spans)

    return [
        subject
        for subject in find_guessable(snapshot.project)
        if not lines or can_reach_selection(subject)
    ]
