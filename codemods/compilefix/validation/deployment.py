"""The costly checks of a final result: Inductor, and a saved export in a new process."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from compilefix.protocol.allowances import Allowance
from compilefix.protocol.jobs import InductorJob, Job, SaveExportJob, Subject
from compilefix.protocol.results import Capture, Failure, InductorResult
from compilefix.validation.job_runner import JobRunner
from compilefix.validation.verdicts import Rejection, RejectionKind, find_new_difference


@dataclass(frozen=True)
class DeploymentCheck:
    """Of one example. `subject` is `original` where nothing that it runs was edited."""

    subject: Subject
    original: Subject
    records: tuple[str, ...]
    before: Capture
    after: Capture
    uses_inductor: bool

    def create_jobs(self) -> list[Job]:
        """Return the jobs that `decide_verdict` needs in any case."""
        return [*self._create_inductor_jobs(), *self._create_export_jobs()]

    def decide_verdict(self, runner: JobRunner) -> Capture | Rejection:
        """Return `after` as it holds under Inductor, unless the edit has broken something."""
        for export in self._create_export_jobs():
            [failure] = runner.run_jobs("Loading the saved export", [export])
            control = [SaveExportJob(self.original)]
            if failure and not runner.run_jobs("Checking the original", control)[0]:
                return Rejection(
                    RejectionKind.DIFFERENCE,
                    f"a saved export fails in a new process: {failure.cause}",
                )
        capture = self.after
        for job in self._create_inductor_jobs():
            [result] = runner.run_jobs("Compiling with Inductor", [job])
            if isinstance(result, Failure) or not result.is_available:
                return self._handle_missing_result(result) or self.after
            if self._is_edited and (reason := self._find_regression(runner, job, result)):
                return Rejection(RejectionKind.DIFFERENCE, f"with Inductor, {reason}")
            capture = replace(capture, backend="inductor")
            if result.blocker:
                modes = ["fullgraph", *["compile"] * self._is_default_graph(job)]
                works = capture.works | dict.fromkeys(modes, False)
                blockers = dict.fromkeys((*capture.blockers, result.blocker))
                capture = replace(capture, works=works, blockers=(*blockers,))
        return capture

    @property
    def _is_edited(self) -> bool:
        return self.subject != self.original

    @property
    def _assumes_sizes(self) -> bool:
        """Inductor alone fails on some sizes from the data, so such a rewrite needs its word."""
        return self._is_edited and Allowance.ASSUMED_SIZES in self.subject.allowances

    def _create_export_jobs(self) -> Iterator[Job]:
        if self._is_edited and self.before.works.get("export"):
            yield SaveExportJob(self.subject)

    def _create_inductor_jobs(self) -> Iterator[InductorJob]:
        works = self.after.works
        if "compile" not in works or not (self.uses_inductor or self._assumes_sizes):
            return
        job = InductorJob(self.subject, self.records)
        job = replace(job, with_configurations=self.after.has_data_dependent_sizes)
        # `fullgraph=True` takes sizes from the data, on which Inductor may fail.
        if works["fullgraph"] and (self._is_edited or not works["compile"]):
            # If the default mode has the same graph, it also takes the inputs that fail a guard.
            fullgraph = not works["compile"] or self.before.works["fullgraph"]
            yield replace(job, fullgraph=fullgraph, is_first_call_only=not self._is_edited)
        if self._is_edited and not works["compile"]:
            yield job

    def _is_default_graph(self, job: InductorJob) -> bool:
        return not job.fullgraph or self.after.works["compile"]

    def _handle_missing_result(self, result: InductorResult | Failure) -> Rejection | None:
        if isinstance(result, Failure) and self._is_edited:
            return Rejection(
                RejectionKind.DIFFERENCE,
                f"with Inductor, {result.cause}; --backend aot_eager leaves it out",
            )
        if self._assumes_sizes:
            return Rejection(
                RejectionKind.DIFFERENCE,
                "it has to be checked with Inductor, which cannot compile here",
            )
        return None

    def _find_regression(
        self, runner: JobRunner, job: InductorJob, result: InductorResult
    ) -> str | None:
        is_default_graph, had_fullgraph = (
            self._is_default_graph(job),
            self.before.works["fullgraph"],
        )
        if result.blocker and not (is_default_graph or had_fullgraph):
            return None  # `fullgraph=True` fails, as it did before
        if not (result.blocker or result.differences):
            return None
        if self._assumes_sizes and (on_example := _describe_example_failure(result)):
            return on_example
        fullgraph = had_fullgraph and not is_default_graph
        original = replace(job, subject=self.original, fullgraph=fullgraph)
        [control] = runner.run_jobs("Compiling the original with Inductor", [original])
        if result.blocker:
            return None if getattr(control, "blocker", None) else _describe_example_failure(result)
        difference = find_new_difference(result.differences, control)
        return difference.text if difference else None


def _describe_example_failure(result: InductorResult) -> str | None:
    if result.blocker:
        return f"the first call fails: {result.blocker.cause}"
    return next((d.text for d in result.differences if d.is_on_example), None)
