"""`--interactive`: shows each validated rewrite and asks."""

import click

from compilefix import Rewrite, Settings
from compilefix_cli.formats.entries import convert_rewrite, format_report_path
from compilefix_cli.formats.text import TextRenderer, colour_diff, escape_control_characters
from compilefix_cli.progress import Spinner

HELP = "y: apply it, n: skip it, a: apply it and all later ones, q: skip it and all later ones"


class Reviewer:
    def __init__(self, settings: Settings, spinner: Spinner) -> None:
        self._settings, self._spinner = settings, spinner
        self._answer = ""

    def __call__(self, rewrite: Rewrite) -> bool:
        if self._answer not in ("a", "q"):
            self._spinner.pause()
            self._show_rewrite(rewrite)
            self._answer = self._prompt_answer()
        return self._answer in ("y", "a")

    def _show_rewrite(self, rewrite: Rewrite) -> None:
        click.echo(f"\n{TextRenderer(Settings()).render_entry(convert_rewrite(rewrite))}", err=True)
        click.echo(f"    because {escape_control_characters(rewrite.reason)}", err=True)
        for change in rewrite.changes:
            click.secho(
                escape_control_characters(format_report_path(change.path, self._settings)),
                bold=True,
                err=True,
            )
            click.echo(colour_diff(change.format_diff()), err=True)

    def _prompt_answer(self) -> str:
        while True:
            answer = str(click.prompt("Make this rewrite [y,n,a,q,?]", err=True)).strip().lower()
            if answer in ("y", "n", "a", "q"):
                return answer
            click.echo(HELP, err=True)
