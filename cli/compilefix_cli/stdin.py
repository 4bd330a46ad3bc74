"""An editor's unsaved buffer, given as `-`."""

import functools
import sys
from collections.abc import Sequence
from pathlib import Path

import click


@functools.cache
def read_content() -> bytes:
    return sys.stdin.buffer.read()


def resolve_inputs(paths: Sequence[str], name: str | None) -> tuple[list[str], dict[Path, bytes]]:
    if "-" not in paths and not name:
        return list(paths or ["."]), {}
    if set(paths) - {"-"}:
        raise click.UsageError("a buffer on stdin cannot be combined with other paths")
    name = name or "stdin.py"
    return [name], {Path(name): read_content()}


def echo_original_buffer(arguments: Sequence[str]) -> None:
    """Echo stdin after a failure, since an editor replaces its buffer with stdout."""
    has_buffer = any(
        argument == "-" or argument.startswith("--stdin-filename") for argument in arguments
    )
    is_filter = arguments[:1] == ["apply"] and not {"--dry-run", "--diff"} & set(arguments)
    if has_buffer and is_filter and not sys.stdin.isatty():
        click.echo(read_content(), nl=False)
