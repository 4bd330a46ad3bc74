"""Gets examples from every source, and runs the original on them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from compilefix.project.classes import Class
from compilefix.project.scope import Scope
from compilefix.protocol.examples import Example
from compilefix.protocol.results import Failure
from compilefix.report import Problem
from compilefix.settings import Settings
from compilefix.source.file import Place, Span
from compilefix.validation.examples import describe_example, find_default_examples, locate_example
from compilefix.validation.guessing import collect_hints, get_entry_point
from compilefix.validation.recording import record_command
from compilefix.validation.validator import Validator
from compilefix.validation.verdicts import Trial


@dataclass
class Baseline:
    trials: dict[Example, Trial] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    unguessed: list[Problem] = field(default_factory=list)
    """The models that no guess could run."""


def establish_baseline(
    validator: Validator,
    given: Sequence[Example],
    settings: Settings,
    to_guess: Callable[[], Sequence[Class | Scope]],
) -> Baseline:
    """With `given` or a command, only those; else each `example()`, and guesses for the rest."""
    project, baseline = validator.original, Baseline()
    examples = list(given)
    if settings.run:
        validator.progress(f"Running {settings.run}")
        for note in record_command(settings, project.files.python_paths, validator.runner.scratch):
            if isinstance(note, Failure):
                baseline.problems.append(
                    Problem(Place(project.files.input_paths[0]), note.cause, True)
                )
            else:
                examples.append(note)
    elif not given:
        examples = find_default_examples(project)
    for example, result in validator.run_baseline(examples).items():
        if isinstance(result, Trial):
            baseline.trials[example] = result
        else:
            cause = f"{describe_example(example)} fails: {result.cause}"
            baseline.problems.append(
                Problem(locate_example(example, project), cause, is_fatal=True)
            )
    if not (given or settings.run):
        # A guess does not overrule an example that the user wrote and that fails.
        failed = {problem.place.path for problem in baseline.problems}
        rest = (subject for subject in to_guess() if subject.module.path not in failed)
        _add_guessed_examples(
            validator,
            [subject for subject in rest if not _has_run(subject, baseline.trials)],
            baseline,
        )
    return baseline


def _has_run(subject: Class | Scope, trials: Mapping[Example, Trial]) -> bool:
    path, span = str(subject.module.path), Span.from_node(get_entry_point(subject).node)
    return any(span in trial.run.observed.get(path, ()) for trial in trials.values())


def _add_guessed_examples(
    validator: Validator, subjects: Sequence[Class | Scope], baseline: Baseline
) -> None:
    hints = {Example(str(s.module.path), s.name): collect_hints(s) for s in subjects}
    guesses = validator.guess_examples(hints)
    found = [e for some in guesses.values() if not isinstance(some, Failure) for e in some]
    results = validator.run_baseline(found)
    baseline.trials |= {e: trial for e, trial in results.items() if isinstance(trial, Trial)}
    for subject, some in guesses.items():
        outcomes = [some] if isinstance(some, Failure) else [results[example] for example in some]
        if isinstance(first := outcomes[0], Failure) and not any(
            isinstance(o, Trial) for o in outcomes
        ):
            location = locate_example(subject, validator.original)
            baseline.unguessed.append(
                Problem(location, f"{subject.name} was not run: {first.cause}")
            )
