"""One self-contained page, to attach to a pull request."""

from pathlib import Path

import jinja2

from compilefix import Report
from compilefix.source.file import format_path
from compilefix_cli.formats import entries
from compilefix_cli.formats.text import MODE_LABELS, escape_control_characters


def render_page(report: Report) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.filters.update(
        shown=format_path, count=entries.format_count, printable=escape_control_characters
    )
    captures = [capture for model in report.models for capture in (model.before, model.after)]
    return environment.get_template("report.html").render(
        report=report,
        rewrites=[(rewrite, entries.convert_rewrite(rewrite)) for rewrite in report.rewrites],
        remaining=[
            e for e in entries.list_entries(report) if e.level != "note" or e.rule == "not-run"
        ],
        most_breaks=max([1, *(capture.graph_breaks or 0 for capture in captures)]),
        modes=MODE_LABELS,
    )
