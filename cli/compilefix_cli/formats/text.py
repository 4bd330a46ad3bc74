"""Reports as text. Click drops the colours unless the output is a terminal."""

from collections.abc import Iterable, Iterator

import click

from compilefix import ModelReport, Report, Settings
from compilefix.source.file import format_path
from compilefix_cli.formats.entries import (
    Entry,
    describe_evidence,
    format_count,
    format_report_path,
    list_entries,
)

COLOURS = {"error": "red", "warning": "yellow", "note": "green"}
DIFF_COLOURS = {"+": "green", "-": "red", "@": "cyan"}
MODE_LABELS = {"compile": "one graph"}


def escape_control_characters(text: str) -> str:
    """Escape control characters in `text`, so that user content cannot control the terminal."""
    return "".join(c if c.isprintable() or c == "\t" else ascii(c)[1:-1] for c in text)


def colour_diff(lines: Iterable[str]) -> str:
    return "\n".join(
        click.style(escape_control_characters(line), fg=DIFF_COLOURS.get(line[:1]))
        for line in lines
    )


def join_sections(*parts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, map("\n".join, parts)))


class TextRenderer:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.is_concise = settings, settings.output_format == "concise"

    def render_report(self, report: Report, command: str) -> str:
        lines = [self.render_entry(entry) for entry in list_entries(report)]
        totals = {
            "check": _format_check_totals,
            "apply": _format_apply_totals,
            "verify": _format_verify_totals,
        }[command]
        if self.is_concise:
            return "\n".join([*lines, *totals(report)])
        tables = (
            _format_capture_table(model)
            for model in report.models
            if command == "verify" or _should_show_table(model)
        )
        evidence = (
            escape_control_characters(describe_evidence(evidence)) for evidence in report.evidence
        )
        return join_sections(lines, evidence, *tables, totals(report))

    def render_entry(self, entry: Entry) -> str:
        location = escape_control_characters(
            f"{format_report_path(entry.place.path, self.settings)}:{entry.place.position}"
        )
        rule = click.style(entry.rule, fg=COLOURS[entry.level])
        head = (
            f"{click.style(location, bold=True)}: {rule} {escape_control_characters(entry.message)}"
        )
        return "\n    ".join(
            [head, *map(escape_control_characters, () if self.is_concise else entry.details)]
        )


def _should_show_table(model: ModelReport) -> bool:
    """Return False for a guessed model with an unchanged capture, and no timings or advice."""
    before, after = ((c.works, c.graph_breaks) for c in (model.before, model.after))
    return not model.is_guessed or before != after or bool(model.timings or model.advice)


def _format_capture_table(model: ModelReport) -> Iterator[str]:
    name_width, value_width = (18, 24) if model.timings else (14, 8)

    def format_row(name: str, before: object, after: object) -> str:
        return f"    {name:{name_width}}{before!s:{value_width - 1}} {after}"

    yield click.style(
        escape_control_characters(f"{model.name} ({model.example}, {model.device})"), bold=True
    )
    yield format_row("", "before", "after")
    if model.before.graph_breaks is not None:
        yield format_row("graph breaks", model.before.graph_breaks, model.after.graph_breaks)
    for mode, worked in model.before.works.items():
        answers = ("yes" if works else "no" for works in (worked, model.after.works[mode]))
        yield format_row(MODE_LABELS.get(mode, mode), *answers)
    if model.after.backend:
        yield format_row("backend", model.before.backend, model.after.backend)
    for timing in model.timings:
        sides = timing.before, timing.after
        yield format_row(
            timing.mode,
            *(f"{s.latency * 1e3:.3g} ± {s.spread * 1e3:.3g} ms" if s else "fails" for s in sides),
        )
        if timing.mode != "eager":
            yield format_row(
                "  compiling",
                *(
                    f"{s.warm_up:.1f} s, {format_count(range(s.graphs), 'graph')}" if s else ""
                    for s in sides
                ),
            )
    if model.advice:
        yield f"    {model.advice}"


def _format_check_totals(report: Report) -> Iterator[str]:
    yield (
        f"Found {format_count(report.findings, 'finding')}." if report.findings else "No findings."
    )


def _format_verify_totals(report: Report) -> Iterator[str]:
    yield "The edit is not validated." if report.exit_status else "No difference was found."


def _format_apply_totals(report: Report) -> Iterator[str]:
    if guessed := [model for model in report.models if model.is_guessed]:
        before = sum(all(model.before.works.values()) for model in guessed)
        after = sum(all(model.after.works.values()) for model in guessed)
        total = format_count(guessed, "guessed call")
        yield f"Captured whole: {before} of {total} before, {after} after."
    if report.rewrites:
        verb = "Wrote" if report.is_written else "Would write"
        files = format_count(report.changes, "file")
        yield f"{verb} {format_count(report.rewrites, 'rewrite')} in {files}."
        for change in report.changes:
            if change.is_creation:
                yield f"{format_path(change.path)} is a new file; add it to version control."
    else:
        yield "Nothing was rewritten."
    if report.findings:
        yield f"Left: {format_count(report.findings, 'finding')}."
    if report.elsewhere:
        more = format_count(range(report.elsewhere), "finding")
        yield f"{more} in code that the examples do not reach; `compilefix check` lists them."
