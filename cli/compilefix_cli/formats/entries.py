"""A report as a flat list, which is what editors and CI systems take."""

from collections.abc import Iterator, Sized
from dataclasses import dataclass
from pathlib import Path

from compilefix import Evidence, Finding, Place, Report, Rewrite, Settings
from compilefix.source.file import format_path


@dataclass(frozen=True)
class Entry:
    place: Place
    level: str
    """`error`, `warning` or `note`."""
    rule: str
    message: str
    details: tuple[str, ...] = ()

    @property
    def text(self) -> str:
        return "\n".join((self.message, *self.details))


def list_entries(report: Report) -> Iterator[Entry]:
    yield from (
        Entry(problem.place, "error", "error", problem.cause) for problem in report.problems
    )
    yield from (convert_rewrite(rewrite) for rewrite in report.rewrites)
    yield from (convert_finding(finding) for finding in report.findings)
    yield from (
        Entry(problem.place, "note", "not-run", problem.cause) for problem in report.unguessed
    )
    for location in report.unrun:
        yield Entry(location, "note", "not-run", "this edited line never ran, so it is unvalidated")


def convert_finding(finding: Finding) -> Entry:
    reasons = [f"not rewritten: {finding.why_left}"] if finding.why_left else []
    details = (*reasons, f"to fix: {finding.advice}")
    return Entry(finding.place, "warning", finding.rule, finding.message, details)


def convert_rewrite(rewrite: Rewrite) -> Entry:
    shown_evidence, remaining = rewrite.evidence[:3], rewrite.evidence[3:]
    details = [describe_evidence(evidence) for evidence in shown_evidence] or ["not validated"]
    if remaining:
        details.append(f"and with {format_count(remaining, 'more example')}")
    if rewrite.trade_off:
        details.append(f"differs on purpose: {rewrite.trade_off}")
    return Entry(rewrite.place, "note", rewrite.rule, rewrite.summary, tuple(details))


def describe_evidence(evidence: Evidence) -> str:
    text = (
        f"validated on {evidence.device} with {evidence.example}: {evidence.scenarios} scenarios"
        f"{' on shrunk inputs' if evidence.is_shrunk else ''}, "
        f"largest difference {evidence.largest_difference:.2g}"
    )
    if evidence.lost_scenarios:
        text += f"; the original fails in {evidence.lost_scenarios} more"
        text += f", most often with {evidence.loss_cause}"
    if evidence.uncompared:
        text += f"; not compared: {', '.join(evidence.uncompared)}"
    return text


def format_report_path(path: Path, settings: Settings) -> str:
    return str(path) if settings.absolute_paths else format_path(path)


def format_count(items: Sized, noun: str) -> str:
    return f"{len(items)} {noun}{'' if len(items) == 1 else 's'}"
