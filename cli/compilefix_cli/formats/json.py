"""The whole report as JSON. docs/output.md describes it."""

import json
from dataclasses import asdict
from typing import Any

from compilefix import Place, Report, Settings
from compilefix.protocol.results import Capture
from compilefix_cli.formats.entries import format_report_path

VERSION = 1


def render_document(report: Report, settings: Settings) -> str:
    def serialize_location(location: Place) -> dict[str, Any]:
        cell, line = location.cell or (None, location.line)
        path = format_report_path(location.path, settings)
        return {"path": path, "cell": cell, "line": line, "column": location.column}

    def serialize_capture(result: Capture) -> dict[str, Any]:
        return {
            "graph_breaks": result.graph_breaks,
            "works": result.works,
            "backend": result.backend,
        }

    document = {
        "version": VERSION,
        "exit_status": report.exit_status,
        "written": report.is_written,
        "rewrites": [
            serialize_location(rewrite.place)
            | {"rule": rewrite.rule, "reason": rewrite.reason, "summary": rewrite.summary}
            | {"verdict": "validated" if rewrite.evidence else "not validated"}
            | {"trade_off": rewrite.trade_off or None}
            | {"evidence": list(map(asdict, rewrite.evidence))}
            for rewrite in report.rewrites
        ],
        "findings": [
            serialize_location(finding.place)
            | {"rule": finding.rule, "message": finding.message, "advice": finding.advice}
            | {"why_left": finding.why_left or None}
            for finding in report.findings
        ],
        "models": [
            {"name": model.name, "example": model.example, "device": model.device}
            | {"before": serialize_capture(model.before), "after": serialize_capture(model.after)}
            | {"timings": list(map(asdict, model.timings)), "advice": model.advice or None}
            for model in report.models
        ],
        "changes": [
            {
                "path": format_report_path(change.path, settings),
                "patch": change.patch().decode(errors="replace"),
            }
            for change in report.changes
        ],
        "problems": [
            serialize_location(problem.place) | {"cause": problem.cause}
            for problem in report.problems
        ],
        "unguessed": [
            serialize_location(problem.place) | {"cause": problem.cause}
            for problem in report.unguessed
        ],
        "evidence": list(map(asdict, report.evidence)),
        "unrun": list(map(serialize_location, report.unrun)),
        "elsewhere": report.elsewhere,
    }
    return json.dumps(document, indent=2)
