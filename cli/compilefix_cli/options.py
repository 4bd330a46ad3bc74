"""The options that several commands share."""

import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

import compilefix
from compilefix.rules import list_rule_names
from compilefix.settings import BACKENDS, OUTPUT_FORMATS, TARGETS

Command = TypeVar("Command", bound=Callable[..., None])


def build_settings(paths: Sequence[str], options: dict[str, Any]) -> compilefix.Settings:
    overrides = {name: value for name, value in options.items() if value not in (None, [], ())}
    return compilefix.load_settings(paths[0], **overrides)


def create_completer(choices: Callable[[], Sequence[str]]) -> Callable[..., list[str]]:
    return lambda _context, _option, prefix: [name for name in choices() if name.startswith(prefix)]


def parse_line_range(_context: object, _option: object, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d+)-(\d+)", text)) or not 0 < int(match[1]) <= int(match[2]):
        raise click.BadParameter("give the first and the last line, such as 10-25")
    return int(match[1]), int(match[2])


def _split_names(_context: object, _option: object, values: tuple[str, ...]) -> list[str]:
    return [name.strip() for value in values for name in value.split(",") if name.strip()]


def _create_list_option(
    *names: str, choices: Callable[[], Sequence[str]], metavar: str, help: str
) -> Any:
    complete = create_completer(choices)
    return click.option(
        *names,
        multiple=True,
        callback=_split_names,
        shell_complete=complete,
        metavar=metavar,
        help=help,
    )


def _combine_options(*options: Any) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


jobs_option = click.option("--jobs", type=int, help="The number of parallel processes.")
source_options = _combine_options(
    click.argument("paths", nargs=-1, type=click.Path(allow_dash=True), metavar="[PATH]..."),
    click.option("--stdin-filename", metavar="PATH", help="The path of the buffer on stdin."),
    _create_list_option(
        "--select", choices=list_rule_names, metavar="RULES", help="Use only these rules."
    ),
    _create_list_option(
        "--ignore", choices=list_rule_names, metavar="RULES", help="Disable these rules."
    ),
    click.option("--exclude", multiple=True, metavar="PATTERN", help="Skip files that match."),
)
validation_options = _combine_options(
    click.option(
        "--example",
        "examples",
        multiple=True,
        metavar="FILE:FUNC",
        help="A function that returns (model, args, kwargs). Repeatable.",
    ),
    click.option("--run", metavar="COMMAND", help="Record real calls from your own command."),
    click.option("--device", help="cpu, cuda[:N], mps, ... Default: where the model is."),
    click.option("--python", metavar="PATH", help="The interpreter that has your torch."),
    _create_list_option(
        "--target",
        "targets",
        choices=lambda: TARGETS,
        metavar="TARGETS",
        help="Any of compile, export, onnx. Default: compile,export.",
    ),
    click.option(
        "--backend", type=click.Choice(BACKENDS), help="For the final result. Default: inductor."
    ),
    jobs_option,
    click.option("--timeout", type=float, metavar="SECONDS", help="For one step of your code."),
)
output_options = _combine_options(
    click.option("--cache/--no-cache", default=None, help="Reuse cached results."),
    click.option("--output-format", type=click.Choice(OUTPUT_FORMATS), help="Default: text."),
    click.option("--absolute-paths/--relative-paths", default=None, help="How to show files."),
)
