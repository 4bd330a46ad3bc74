"""Builds the report from the final state of a repair."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from compilefix.engine.blockers import explain_blockers
from compilefix.engine.candidates import Candidate
from compilefix.engine.request import Request
from compilefix.engine.snapshot import ProjectSnapshot
from compilefix.project.call_graph import find_executed_scopes
from compilefix.report import Finding, Report, Rewrite
from compilefix.rules import rule_named
from compilefix.source.change import Change
from compilefix.source.file import Place, SourceFile
from compilefix.validation.baseline import Baseline
from compilefix.validation.examples import locate_example


@dataclass(frozen=True)
class Outcome:
    request: Request
    baseline: Baseline
    first: ProjectSnapshot
    last: ProjectSnapshot
    written: ProjectSnapshot
    """`last`, with the helpers of each package in one module."""
    rewrites: Sequence[tuple[Rewrite, SourceFile]]
    """Each rewrite with the source text that its location refers to."""
    declined: Sequence[tuple[Candidate, str]]
    suppressed: Sequence[Candidate]
    static_findings: Sequence[Finding]
    """The findings of `check` in the original, if rewrites are limited to the examples."""

    def create_report(self, is_written: bool) -> Report:
        final, edited = self.last.project, self.written.edited
        on_disk = (self.written if is_written else self.first).project

        def map_location(location: Place, source: SourceFile | None) -> Place:
            current = on_disk.get_source(location.path)
            return (
                Change(source, current).map_location(location) if source and current else location
            )

        rewrites = [replace(r, place=map_location(r.place, source)) for r, source in self.rewrites]
        findings = {
            replace(f, place=map_location(f.place, final.get_source(f.place.path)))
            for f in self._collect_findings()
        }
        originals = {path: final.files.get_source(path) for path in sorted(edited)}
        return Report(
            elsewhere=self._count_elsewhere(),
            findings=sorted(findings),
            problems=sorted([*self.request.list_problems(), *self.baseline.problems]),
            rewrites=sorted(rewrites, key=lambda rewrite: rewrite.place),
            changes=[Change(old, edited[path]) for path, old in originals.items() if old],
            models=self.last.create_model_reports(self.first),
            unguessed=self.baseline.unguessed,
            is_written=is_written,
        )

    def _collect_findings(self) -> Iterator[Finding]:
        yield from (candidate.create_finding(reason) for candidate, reason in self.declined)
        project = self.last.project
        known = [*(candidate for candidate, _ in self.declined), *self.suppressed]
        explained: set[Place] = set()
        for example, trial in self.last.trials.items():
            unattributed = (
                b for b in trial.capture.blockers if not any(c.is_cause_of(b) for c in known)
            )
            for finding in explain_blockers(
                unattributed, project, locate_example(example, project)
            ):
                source = project.get_source(finding.place.path)
                is_selected = source and self.request.is_blocker_enabled(source, finding.place.line)
                if is_selected and finding.place not in explained:
                    explained.add(finding.place)
                    yield finding

    def _count_elsewhere(self) -> int:
        project = self.first.project
        executed = set(find_executed_scopes(project))

        def is_elsewhere(finding: Finding) -> bool:
            path, line = finding.place.path, finding.place.line
            module = project.get_module(path) if path in project.observed else None
            source = project.get_source(path)
            is_reached = rule_named(finding.rule).scopes or (
                module and module.get_function_at(line) in executed
            )
            return bool(source and self.request.is_selected(source, line) and not is_reached)

        return sum(map(is_elsewhere, self.static_findings))
