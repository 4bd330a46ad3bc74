"""Gets the result of each job: from an earlier run if possible, and otherwise from the worker."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from compilefix.project.files import Files
from compilefix.protocol.jobs import (
    GuessJob,
    InductorJob,
    Job,
    LoadExportJob,
    MeasureJob,
    RecordJob,
    RoundingJob,
    SaveExportJob,
    TimingJob,
)
from compilefix.protocol.results import Difference, EagerResult, Failure, InductorResult
from compilefix.settings import Settings
from compilefix.source.cache_files import get_cache_path
from compilefix.validation.process import Worker, acquire_worker, find_interpreter
from compilefix.validation.result_cache import ResultCache, compute_job_key

MAX_SKIPPED_STEPS = 6

Progress = Callable[[str], None]


class _Outcome(NamedTuple):
    result: Any
    dependencies: frozenset[str]
    is_repeatable: bool = True
    """False after a crash or a timeout, which may be the machine's doing."""


@contextmanager
def open_job_runner(files: Files, settings: Settings, progress: Progress) -> Iterator[JobRunner]:
    path = None
    if settings.cache and not settings.run:  # a command's calls are recorded anew each time
        key = files.input_paths, Path.cwd(), find_interpreter(settings), settings.targets
        path = get_cache_path(key, ".results")
    cache = ResultCache(path, files.roots)
    with ExitStack() as stack:
        runner = JobRunner(settings, cache, progress, stack)
        if cache.is_empty:
            runner.start_worker()  # it imports torch while the host reads the source
        yield runner
    cache.save()


class JobRunner:
    def __init__(
        self, settings: Settings, cache: ResultCache, progress: Progress, stack: ExitStack
    ) -> None:
        self._settings, self._cache, self._progress, self._stack = settings, cache, progress, stack
        self._start_ns = time.time_ns()
        self._worker: Worker | None = None
        self._outcomes: dict[str, _Outcome] = {}
        self._record_jobs: dict[str, RecordJob] = {}
        self._written_records: set[str] = set()

    def start_worker(self) -> Worker:
        self._worker = self._worker or self._stack.enter_context(acquire_worker(self._settings))
        return self._worker

    @cached_property
    def scratch(self) -> str:
        return self._stack.enter_context(self.start_worker().create_scratch_directory())

    def name_record(self, job: RecordJob) -> str:
        """Return the name under which other jobs find what `job` records."""
        self._record_jobs[name := compute_job_key(job)] = job
        return name

    def run_jobs(self, description: str, jobs: Sequence[Job]) -> list[Any]:
        """Return the results in order. No difference in them is mere rounding."""
        keys = list(map(compute_job_key, jobs))
        for key in set(keys) - self._outcomes.keys():
            if found := self._cache.find_result(key):
                self._outcomes[key] = _Outcome(*found)
        missing = {k: job for k, job in zip(keys, jobs, strict=True) if k not in self._outcomes}
        # A record whose result came from the cache has no files yet.
        required = {name for job in missing.values() for name in job.required_records}
        self._compute_outcomes(
            description, {n: self._record_jobs[n] for n in required - self._written_records}
        )
        self._compute_outcomes(description, missing)
        return [self._outcomes[key].result for key in keys]

    def _compute_outcomes(self, description: str, jobs: dict[str, Job]) -> None:
        named = [replace(j, record=k) if isinstance(j, RecordJob) else j for k, j in jobs.items()]
        outcomes = self._confirm_differences(self._send_jobs(description, named))
        for (key, job), outcome in zip(jobs.items(), outcomes, strict=True):
            if isinstance(job, SaveExportJob) and isinstance(outcome.result, str):
                [loaded] = self._send_jobs(
                    description, [LoadExportJob(job.subject, outcome.result)]
                )
                outcome = outcome._replace(result=loaded.result)
            if isinstance(job, RecordJob):
                self._written_records.add(key)
            self._outcomes[key] = outcome
            if outcome.is_repeatable and _is_worth_keeping(job, outcome.result):
                records = (self._outcomes[name].dependencies for name in job.required_records)
                paths = outcome.dependencies.union(*records)
                self._cache.add_result(key, outcome.result, paths, self._start_ns)

    def _confirm_differences(self, outcomes: list[_Outcome]) -> list[_Outcome]:
        """Have the original tell which of the numeric differences are within its own rounding."""
        jobs = {}
        for index, outcome in enumerate(outcomes):
            differences = getattr(outcome.result, "differences", ())
            if uncertain := tuple(d for d in differences if d.sample):
                jobs[index] = self._create_rounding_job(uncertain)
        checks = self._send_jobs("Measuring the original's rounding", list(jobs.values()))
        outcomes = list(outcomes)
        for index, check in zip(jobs, checks, strict=True):
            result = outcomes[index].result
            if not isinstance(check.result, Failure):
                real = (d for d in result.differences if not d.sample or d in check.result)
                result = replace(result, differences=tuple(real))
            outcomes[index] = outcomes[index]._replace(result=result)
        return outcomes

    def _create_rounding_job(self, differences: tuple[Difference, ...]) -> RoundingJob:
        name = next(d.sample.record for d in differences if d.sample)
        recorded: EagerResult = self._outcomes[name].result
        subject = replace(self._record_jobs[name].subject, input_shapes=recorded.input_shapes)
        return RoundingJob(subject, differences)

    def _send_jobs(self, description: str, jobs: Sequence[Job]) -> list[_Outcome]:
        """A job is repeated without the scenario, or the target, that ended its process."""
        if not jobs:
            return []
        self._progress(description)
        replies = self.start_worker().run_jobs(
            [replace(job, subject=replace(job.subject, scratch=self.scratch)) for job in jobs],
            lambda count: self._progress(f"{description} ({count}/{len(jobs)})"),
        )
        # Only a process that dies lists no dependencies.
        outcomes = [_Outcome(r.result, r.dependencies, bool(r.dependencies)) for r in replies]
        retries = {
            index: retry
            for index, (job, reply) in enumerate(zip(jobs, replies, strict=True))
            if (retry := _skip_failed_step(job, reply.result))
        }
        repeated = self._send_jobs(description, list(retries.values()))
        for index, outcome in zip(retries, repeated, strict=True):
            outcomes[index] = outcome._replace(is_repeatable=False)
        return outcomes


def _skip_failed_step(job: Job, result: object) -> Job | None:
    if not (isinstance(result, Failure) and result.step):
        return None
    if isinstance(job, InductorJob) and result.is_timeout:  # it may only be slow to compile
        return None
    if isinstance(job, RecordJob | MeasureJob | InductorJob) and len(job.skip) < MAX_SKIPPED_STEPS:
        return replace(job, skip=job.skip | {result.step})
    return None


def _is_worth_keeping(job: Job, result: object) -> bool:
    """An error or a missing compiler may have a cause that no file shows. A search is too slow."""
    if isinstance(result, InductorResult):
        return result.is_available
    return isinstance(job, GuessJob) or not (
        isinstance(job, TimingJob) or isinstance(result, Failure)
    )
