"""SARIF 2.1.0, for code scanning."""

import functools
import json
import os
import re
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import quote

import compilefix
from compilefix import Place, Report, Settings
from compilefix_cli.formats.entries import Entry, format_report_path, list_entries
from compilefix_cli.formats.notebook_regions import NotebookText

SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
MAX_DESCRIPTION_LENGTH = 1000
"""GitHub accepts 1,024 characters, and escapes add a few."""
BUILTIN_RULES = {
    "blocker": (
        "A run showed a graph break or an export failure that no rule rewrites.",
        "The message gives the cause, and what to change at this line.",
    ),
    "difference": (
        "The edited model behaves differently from the original.",
        "The message names the scenario and the difference. Undo or correct the edit.",
    ),
    "error": (
        "A file could not be read, or an example failed.",
        "The message gives the cause. Correct it, or exclude the file, and run compilefix again.",
    ),
    "hazard": (
        "The edit can break code that no validation run executes.",
        "The message names the callers, pickled models or scripted code that need an update.",
    ),
    "not-run": (
        "This code did not run, so it is not validated.",
        "Pass --example or --run with inputs that reach it.",
    ),
}
"""The description and the help of each `ruleId` that is not a rewrite rule."""


def render_log(report: Report, settings: Settings) -> str:
    from importlib.metadata import version

    report_entries, read_notebook = list(list_entries(report)), functools.cache(NotebookText)
    driver = {
        "name": "compilefix",
        "version": version("compilefix"),
        "rules": [
            _describe_rule(name) for name in sorted({entry.rule for entry in report_entries})
        ],
    }
    run = {
        "tool": {"driver": driver},
        "columnKind": "unicodeCodePoints",
        "results": [_create_result(entry, settings, read_notebook) for entry in report_entries],
    }
    return json.dumps({"$schema": SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2)


def _describe_rule(name: str) -> dict[str, Any]:
    if rule := compilefix.all_rules().get(name):
        summary, description = rule.summary, rule.documentation
        help_text = f"{description}\n\nExample:\n\n{textwrap.indent(rule.example.rstrip(), '    ')}"
    else:
        summary, help_text = BUILTIN_RULES.get(name, (f"{name}.", "See the result's message."))
        description = f"{summary} {help_text}"
    texts = {
        "shortDescription": summary,
        "fullDescription": textwrap.shorten(description, MAX_DESCRIPTION_LENGTH),
        "help": help_text,
    }
    return {"id": name, **{key: _create_message(text) for key, text in texts.items()}}


def _create_result(
    entry: Entry, settings: Settings, read_notebook: Callable[[Path], NotebookText]
) -> dict[str, Any]:
    source_location, path = entry.place, Path(format_report_path(entry.place.path, settings))
    uri = path.as_uri() if path.is_absolute() else quote(os.fsencode(path.as_posix()))
    location = {
        "artifactLocation": {"uri": uri},
        "region": _get_region(source_location, read_notebook),
    }
    return {
        "ruleId": entry.rule,
        "level": entry.level,
        "message": _create_message(
            f"{source_location.position}: {entry.text}" if source_location.cell else entry.text
        ),
        "locations": [{"physicalLocation": location}],
    }


def _get_region(location: Place, read_notebook: Callable[[Path], NotebookText]) -> dict[str, int]:
    if not location.cell:
        return {"startLine": location.line, "startColumn": location.column}
    try:
        line, column, end_column = read_notebook(location.path).find_region(
            *location.cell, location.column
        )
    except OSError, ValueError, LookupError:  # a buffer from stdin is not the file on disk
        return {"startLine": 1, "startColumn": 1}
    return {"startLine": line, "startColumn": column, "endLine": line, "endColumn": end_column}


def _create_message(text: str) -> dict[str, str]:
    """Escape `text`: in SARIF, braces are placeholders and `[text](target)` is a link."""
    unlinked = re.sub(r"[\[\]\\]", r"\\\g<0>", text) if "](" in text else text
    return {"text": unlinked.replace("{", "{{").replace("}", "}}")}
