"""Runs versions of the project against the original."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from compilefix.project.project import Project
from compilefix.protocol.examples import Example, GuessedExample
from compilefix.protocol.jobs import CompareJob, GuessJob, Job, MeasureJob, Subject, TimingJob
from compilefix.protocol.results import Capture, EagerResult, Failure, ShapesRequired, Timing
from compilefix.settings import Settings
from compilefix.validation.deployment import DeploymentCheck
from compilefix.validation.examples import describe_example
from compilefix.validation.job_runner import JobRunner, Progress, open_job_runner
from compilefix.validation.subjects import Edit, Subjects
from compilefix.validation.verdicts import Rejection, RejectionKind, Trial, find_new_difference


@contextmanager
def open_validator(
    original: Project, settings: Settings, progress: Progress
) -> Iterator[Validator]:
    with open_job_runner(original.files, settings, progress) as runner:
        if settings.run:  # an absent device is an error before the command starts
            runner.start_worker().wait_until_ready()
        yield Validator(original, runner, settings, progress)


class Validator:
    def __init__(
        self, original: Project, runner: JobRunner, settings: Settings, progress: Progress
    ) -> None:
        self.original, self.runner, self.progress = original, runner, progress
        self.subjects, self._settings = Subjects(original, settings, runner), settings

    def guess_examples(
        self, hints: Mapping[Example, Mapping[str, Sequence[str]]]
    ) -> dict[Example, list[GuessedExample] | Failure]:
        """Return examples for each class or function that is named."""
        jobs = [GuessJob(self.subjects.create_original(named), hints[named]) for named in hints]
        return dict(zip(hints, self.runner.run_jobs("Guessing inputs", jobs), strict=True))

    def run_baseline(self, examples: Sequence[Example]) -> dict[Example, Trial | Failure]:
        """Record and measure the original."""
        records = {example: self.subjects.create_base_job(example) for example in examples}
        jobs = [job for r in records.values() for job in (r, self._create_measure_job(r.subject))]
        results = self.runner.run_jobs("Running the original", jobs)
        trials: dict[Example, Trial | Failure] = {}
        for example, run, capture in zip(records, results[::2], results[1::2], strict=True):
            if isinstance(run, EagerResult):
                self.subjects.recorded[example] = run
                if isinstance(capture, ShapesRequired):
                    job = self._create_measure_job(self.subjects.create_original(example))
                    [capture] = self.runner.run_jobs("Running the original", [job])
            failures = [result for result in (run, capture) if isinstance(result, Failure)]
            trials[example] = failures[0] if failures else Trial(run, capture)
        return trials

    def run_trials(
        self, edit: Edit, earlier: Mapping[Example, Trial], is_eager: bool = False
    ) -> dict[Example, Trial | Rejection]:
        """Run `edit` on the examples in `earlier`.

        With `is_eager`, nothing is captured, and each trial keeps its earlier capture.
        """
        trials: dict[Example, Trial | Rejection] = {}
        jobs: dict[Example, tuple[CompareJob, MeasureJob]] = {}
        for example, records in self.subjects.record_original(earlier, edit).items():
            if isinstance(records, Failure):
                trials[example] = Rejection(
                    RejectionKind.DIFFERENCE, f"the original fails: {records.cause}", is_eager=True
                )
            else:
                subject = self.subjects.create_subject(example, edit)
                measure = self._create_measure_job(subject, records[:1])
                jobs[example] = CompareJob(subject, records), measure
        flat: list[Job] = [job for pair in jobs.values() for job in pair[: 1 if is_eager else 2]]
        results = iter(self.runner.run_jobs("Validating", flat))
        for example, (compare, measure) in jobs.items():
            before, original = earlier[example].capture, self._create_control(example, edit)
            run, capture = next(results), before if is_eager else next(results)
            reason = eager_reason = self._explain_eager(compare, original, run)
            kind = RejectionKind.DIFFERENCE
            if not reason and (target := _find_lost_target(before, capture)):
                kind, reason = RejectionKind.LOST_TARGET, f"{target} stops working"
            elif not (reason or is_eager):
                reason = self._explain_captured(measure, original, capture)
            if reason:
                text = f"with {describe_example(edit.move_example(example))}, {reason}"
                trials[example] = Rejection(kind, text, bool(eager_reason))
            else:
                trials[example] = Trial(run, capture)
        return trials

    def check_deployment(
        self,
        edit: Edit,
        trials: Mapping[Example, tuple[Trial, Trial]],
        edited_examples: Collection[Example],
    ) -> dict[Example, Capture | Rejection]:
        """Run the checks that are too slow for each version. `trials` are before and after."""
        records = self.subjects.record_original(edited_examples, edit)
        checks = {}
        for example, (before, after) in trials.items():
            if isinstance(names := records.get(example), tuple):
                subject = self.subjects.create_subject(example, edit)
                original = self.subjects.create_original(example, edit.allowances)
            else:
                subject = original = self.subjects.create_original(example)
                names = (self.runner.name_record(self.subjects.create_base_job(example)),)
            uses_inductor = self._settings.backend == "inductor"
            checks[example] = DeploymentCheck(
                subject, original, names, before.capture, after.capture, uses_inductor
            )
        jobs = [job for check in checks.values() for job in check.create_jobs()]
        self.runner.run_jobs("Compiling with Inductor", jobs)  # all at once, on every core
        return {example: check.decide_verdict(self.runner) for example, check in checks.items()}

    def time_edit(self, edit: Edit, example: Example) -> Sequence[Timing] | Failure:
        """Run the timing jobs sequentially, so that they do not compete for the processor."""
        subjects = (
            self.subjects.create_subject(example, edit),
            self.subjects.create_original(example),
        )
        job = TimingJob(*(replace(subject, input_shapes={}) for subject in subjects))
        [result] = self.runner.run_jobs(f"Timing {describe_example(example)}", [job])
        timings: Sequence[Timing] | Failure = result
        return timings

    def _create_control(self, example: Example, edit: Edit) -> Subject:
        """Return the original, with the same files' `is_compiling()` simulated as in `edit`."""
        subject = self.subjects.create_original(example, edit.allowances)
        return replace(subject, watched=subject.watched.union(map(str, edit.project.edited)))

    def _create_measure_job(self, subject: Subject, records: tuple[str, ...] = ()) -> MeasureJob:
        return MeasureJob(subject, records, tuple(self._settings.targets))

    def _explain_eager(
        self, job: CompareJob, original: Subject, run: EagerResult | Failure
    ) -> str | None:
        if isinstance(run, Failure):
            return f"the rewritten model fails: {run.cause}"
        difference = next(
            (difference for difference in run.differences if difference.is_eager), None
        )
        if run.differences and not difference:
            # The original may have its own code for captured runs, which is not the edit's fault.
            [control] = self.runner.run_jobs(
                "Checking the original", [replace(job, subject=original)]
            )
            difference = find_new_difference(run.differences, control)
        return difference.text if difference else None

    def _explain_captured(
        self, job: MeasureJob, original: Subject, after: Capture | Failure
    ) -> str | None:
        if isinstance(after, Failure):
            return f"capturing the rewritten model fails: {after.cause}"
        if not after.differences:
            return None
        # Where torch already changes the original, that is not the edit's fault.
        control_job = replace(job, subject=replace(original, watched=self.subjects.watched))
        [control] = self.runner.run_jobs("Checking the compiled original", [control_job])
        difference = find_new_difference(after.differences, control)
        return difference.text if difference else None


def _find_lost_target(before: Capture, after: Capture | Failure) -> str | None:
    worked = (target for target, works in before.works.items() if works)
    return next((t for t in worked if isinstance(after, Capture) and not after.works[t]), None)
