"""Notes which lines of some files run, also on import and while a model is built."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Collection, Iterator
from types import FrameType
from typing import Any

from compilefix.protocol.blockers import Frame
from compilefix.worker.imports.importer import Importer


@contextlib.contextmanager
def trace_lines(importer: Importer, files: Collection[str]) -> Iterator[set[Frame]]:
    """Collect the lines of `files` that run."""
    lines: set[Frame] = set()

    @functools.cache
    def resolve_path(filename: str) -> str:
        path = importer.resolve_project_file(filename)
        return path if path and path in files else ""

    def note_line(frame: FrameType, event: str, _value: object) -> Any:
        if event == "line":
            lines.add(Frame(resolve_path(frame.f_code.co_filename), frame.f_lineno))
        return note_line

    previous = sys.gettrace()
    if files:
        sys.settrace(lambda f, *_: note_line if resolve_path(f.f_code.co_filename) else None)
    try:
        yield lines
    finally:
        sys.settrace(previous)
