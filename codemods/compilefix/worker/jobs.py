"""Performs one job in the current process."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace

import torch

from compilefix.protocol import jobs
from compilefix.protocol.examples import RecordedExample
from compilefix.protocol.results import Difference, EagerResult, Failure, ShapesRequired
from compilefix.worker.backends.breaks import BlockerParser
from compilefix.worker.backends.inductor import check_with_inductor
from compilefix.worker.backends.measurement import Measurement
from compilefix.worker.backends.saved_export import call_saved_export, save_export
from compilefix.worker.devices import find_accelerator
from compilefix.worker.examples.builders import create_example_builder
from compilefix.worker.examples.factory import BadExampleError, ModelFactory, seed_generators
from compilefix.worker.examples.shrinking import has_large_inputs, shrink_inputs
from compilefix.worker.examples.submodules import find_enclosing_submodule
from compilefix.worker.execution.comparing_run import ComparingRun
from compilefix.worker.execution.comparison import Comparison
from compilefix.worker.execution.coverage import trace_lines
from compilefix.worker.execution.messages import shown_warnings
from compilefix.worker.execution.recording_run import RecordingRun
from compilefix.worker.execution.records import Record, summarize_records
from compilefix.worker.execution.rounding import confirm_differences
from compilefix.worker.execution.runner import EagerRunner
from compilefix.worker.guessing.search import guess_examples
from compilefix.worker.imports.importer import Importer
from compilefix.worker.isolation.confinement import confine, explain_denial
from compilefix.worker.isolation.dependencies import list_dependencies


class JobExecution:
    def __init__(
        self, job: jobs.Job, report_step: Callable[[str], None], acquire_memory: Callable[[], None]
    ) -> None:
        """`report_step` gets the name of what is tried next, in case that ends the process.

        `acquire_memory` returns once no other job has a huge model in memory.
        """
        self._job, self._report_step, self._acquire_memory = job, report_step, acquire_memory
        self._is_guess = job.is_guess
        self._importer = self._create_importer(job.subject)

    def perform_job(self) -> object:
        try:
            os.chdir(self._job.subject.working_directory)  # the worker's own may be gone by now
            shown_warnings.clear()
            return self._dispatch_job(self._job)
        except BadExampleError as error:
            return Failure(str(error))
        except BaseException as error:  # SystemExit from the user's code, too
            return Failure(self._describe_error(error))

    def _dispatch_job(self, job: jobs.Job) -> object:
        importer = self._importer
        if isinstance(job, jobs.TimingJob):
            from compilefix.worker.backends.timing import time_versions

            versions = (
                self._create_importer(replace(job.original, scratch=job.subject.scratch)),
                importer,
            )
            old, new = (functools.partial(_load_factory, v, self._is_guess) for v in versions)
            return time_versions(old, new, self._report_step, job.subject.scratch)
        confine(job.subject, self._is_guess)
        if isinstance(job, jobs.GuessJob):
            definition = importer.get_example_member(importer.load())
            return guess_examples(definition, replace(job, subject=importer.subject))
        if isinstance(job, jobs.LoadExportJob):
            call_saved_export(job.file)
            return None
        if isinstance(job, (jobs.RecordJob, jobs.CompareJob)):
            return self._run_eager_job(job)
        preloaded_modules = set(sys.modules)
        factory = _load_factory(importer, self._is_guess, self._acquire_memory)
        factory.preserve_lazy_imports(sys.modules.keys() - preloaded_modules)
        if job.subject.input_shapes is None and has_large_inputs(factory):
            return ShapesRequired()
        if isinstance(job, jobs.SaveExportJob):
            return save_export(factory, job.subject.scratch)
        if isinstance(job, jobs.RoundingJob):
            scratch = job.subject.scratch
            return confirm_differences(factory, job.differences, scratch, self._report_step)
        comparisons = self._load_comparisons()
        if isinstance(job, jobs.InductorJob):
            parser = BlockerParser(factory, importer)
            return check_with_inductor(job, factory, parser, comparisons, self._report_step)
        assert isinstance(job, jobs.MeasureJob)
        comparison = comparisons[0] if comparisons else None
        return Measurement(job, factory, importer, comparison, self._report_step).measure_capture()

    def _run_eager_job(self, job: jobs.RecordJob | jobs.CompareJob) -> EagerResult:
        importer, comparisons = self._importer, self._load_comparisons()
        differences: list[Difference] = []
        with trace_lines(importer, job.subject.watched) as lines:
            factory = _load_factory(importer, self._is_guess, self._acquire_memory)
            runner = EagerRunner(importer, self._report_step, lines)
            if isinstance(job, jobs.RecordJob):
                records = [self._record_original(job, factory, runner)]
            else:
                differences = ComparingRun(runner, factory).find_differences(comparisons)
                records = [comparison.record for comparison in comparisons]
        roots = tuple(os.path.join(root, "") for root in job.subject.roots)
        return EagerResult(
            factory.name,
            str(torch.__version__),
            str(factory.device),
            summarize_records(records),
            frozenset(lines),
            frozenset(path for path in list_dependencies(job.subject) if path.startswith(roots)),
            runner.instrumentation.get_observations(),
            factory.input_shapes,
            tuple(differences),
            max((comparison.largest_difference for comparison in comparisons), default=0.0),
        )

    def _record_original(
        self, job: jobs.RecordJob, factory: ModelFactory, runner: EagerRunner
    ) -> Record:
        if job.subject.input_shapes is None and has_large_inputs(factory):
            shrink_inputs(factory, self._importer)
        if job.footprint:
            name = find_enclosing_submodule(factory, self._importer, job.footprint.functions)
            # A submodule may not run alone, as when its inputs cannot be copied.
            with contextlib.suppress(Exception):
                if name:
                    return RecordingRun(job, factory.focus_submodule(name), runner).create_record()
        return RecordingRun(job, factory, runner).create_record()

    def _load_comparisons(self) -> list[Comparison]:
        subject = self._job.subject
        records = (Record.load(subject.scratch, name) for name in self._job.required_records)
        return [Comparison(record, subject.allowances) for record in records]

    def _create_importer(self, subject: jobs.Subject) -> Importer:
        device = subject.device or (find_accelerator() if self._is_guess else None)
        is_lenient = self._is_guess or isinstance(subject.example, RecordedExample)
        return Importer(replace(subject, device=device), is_lenient)

    def _describe_error(self, error: BaseException) -> str:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if self._importer.resolve_project_file(frame.filename)]
        location = f" ({os.path.relpath(own[-1].filename)}:{own[-1].lineno})" if own else ""
        message = next(iter(str(error).strip().splitlines()), "")
        return f"{type(error).__name__}: {message}{location}{explain_denial(error)}"


def _load_factory(
    importer: Importer, is_guess: bool, acquire_memory: Callable[[], None] = lambda: None
) -> ModelFactory:
    example = importer.subject.example
    confine(importer.subject, is_guess)
    seed_generators(0)  # for the constants of a script whose own seed is left out with its work
    module = importer.load()
    is_recorded = isinstance(example, RecordedExample)
    definition = module if is_recorded else importer.get_example_member(module)
    torch.seed = torch.random.seed = _draw_seed
    return ModelFactory(create_example_builder(example, definition), importer, acquire_memory)


def _draw_seed() -> int:
    """Replaces `torch.seed`, with which no two runs could be compared."""
    torch.manual_seed(seed := int(torch.randint(1 << 62, (), device="cpu")))
    return seed
