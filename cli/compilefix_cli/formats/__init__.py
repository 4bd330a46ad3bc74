"""Reports in each output format."""

from compilefix import Report, Settings
from compilefix_cli.formats import github, json, sarif, text


def render_report(report: Report, command: str, settings: Settings) -> str:
    if settings.output_format in ("text", "concise"):
        return text.TextRenderer(settings).render_report(report, command)
    formats = {
        "json": json.render_document,
        "sarif": sarif.render_log,
        "github": github.render_annotations,
    }
    return formats[settings.output_format](report, settings)
