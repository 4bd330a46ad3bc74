"""Annotations for GitHub Actions."""

from compilefix import Report, Settings
from compilefix_cli.formats.entries import Entry, format_report_path, list_entries

COMMANDS = {"error": "error", "warning": "warning", "note": "notice"}
MESSAGE_ESCAPES = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
PROPERTY_ESCAPES = MESSAGE_ESCAPES | str.maketrans({":": "%3A", ",": "%2C"})


def render_annotations(report: Report, settings: Settings) -> str:
    return "\n".join(_format_annotation(entry, settings) for entry in list_entries(report))


def _format_annotation(entry: Entry, settings: Settings) -> str:
    location = entry.place
    properties = {
        "title": f"compilefix ({entry.rule})",
        "file": format_report_path(location.path, settings),
    }
    if not location.cell:
        properties |= {"line": str(location.line), "col": str(location.column)}
    listed = ",".join(
        f"{key}={value.translate(PROPERTY_ESCAPES)}" for key, value in properties.items()
    )
    message = f"{properties['file']}:{location.position}: {entry.text}"
    return f"::{COMMANDS[entry.level]} {listed}::{message.translate(MESSAGE_ESCAPES)}"
