"""Turns Dynamo's log and torch's exceptions into blockers."""

from __future__ import annotations

import contextlib
import inspect
import logging
import re
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from compilefix.protocol.blockers import Blocker, BlockerKind, Frame
from compilefix.worker.backends.classification import classify_blocker, classify_guard
from compilefix.worker.examples.builders import get_entry_function
from compilefix.worker.examples.factory import ModelFactory
from compilefix.worker.imports.importer import Importer

BREAK_LOG = "torch._dynamo.symbolic_convert.__graph_breaks"
BREAK_DETAIL = re.compile(r"^ *(?:Explanation|Developer debug context): (.*)", re.MULTILINE)
FRAME = re.compile(r'File "([^"]+)", line (\d+)')


@contextlib.contextmanager
def collect_graph_breaks() -> Iterator[dict[tuple[str, str], str]]:
    """Collect the first log entry of each line. Dynamo's counters miss breaks that this names."""
    entries: dict[tuple[str, str], str] = {}

    def keep_record(record: logging.LogRecord) -> bool:
        entries.setdefault(_parse_break_location(record.getMessage()), record.getMessage())
        return False

    set_logs = getattr(getattr(torch, "_logging", None), "set_logs", dict)
    set_logs(graph_breaks=True)
    logging.getLogger(BREAK_LOG).addFilter(keep_record)
    try:
        yield entries
    finally:
        logging.getLogger(BREAK_LOG).removeFilter(keep_record)
        set_logs(graph_breaks=False)


class BlockerParser:
    def __init__(self, factory: ModelFactory, importer: Importer) -> None:
        self._factory, self._importer = factory, importer

    def parse_break(self, entry: str) -> Blocker:
        reason = entry.split("Graph Break Reason:")[-1]
        preamble = r"[Gg]raph break[^\n]*:\n\n|attempting to [^\n]*\n\n"
        cause = _get_headline(re.split(preamble, reason, maxsplit=1)[-1])
        kind = classify_blocker(cause, " ".join(BREAK_DETAIL.findall(entry)))
        frames = FRAME.findall(entry.split("User code traceback")[-1])
        return self.create_blocker("compile", kind, cause, frames or [_parse_break_location(entry)])

    def parse_error(
        self, target: str, error: BaseException, kind: BlockerKind | None = None
    ) -> Blocker:
        frames = [(f.filename, f.lineno or 0) for f in traceback.extract_tb(error.__traceback__)]
        cause = _get_headline(str(error)) or type(error).__name__
        stack = [*frames, *FRAME.findall(str(error))]
        return self.create_blocker(target, kind or classify_blocker(cause), cause, stack)

    def parse_failed_guard(self) -> Blocker:
        """Return what made Dynamo compile again the last time, such as `self.steps == 7`."""
        failures = [f for group in torch._dynamo.utils.guard_failures.values() for f in group]
        reason = str(getattr(failures[-1], "reason", failures[-1])) if failures else "a guard"
        guard = re.sub(r"^[0-9/]+: ", "", reason).split("#")[0].strip()[:200]
        cause = f"it is compiled on every call, as {guard} stops holding"
        return self.create_blocker("compile", classify_guard(guard), cause)

    def create_blocker(
        self, target: str, kind: BlockerKind, cause: str, frames: Iterable[Any] = ()
    ) -> Blocker:
        paths = ((self._importer.resolve_project_file(name), line) for name, line in frames)
        stack = tuple(Frame(path, int(line)) for path, line in paths if path)
        names = frozenset(re.findall(r"\w+", cause))
        return Blocker(target, kind, cause, stack or self._locate_entry_function(), names)

    def _locate_entry_function(self) -> tuple[Frame, ...]:
        function = inspect.unwrap(get_entry_function(self._factory.template))
        code = getattr(function, "__code__", None)
        path = code and self._importer.resolve_project_file(code.co_filename)
        return (Frame(path, code.co_firstlineno),) if code and path else ()


def _parse_break_location(entry: str) -> tuple[str, str]:
    head = re.search(r"in user code at (.+):(\d+)", entry)
    return (head[1], head[2]) if head else (FRAME.findall(entry) or [(entry, "0")])[-1]


def _get_headline(text: str) -> str:
    line = next(iter(text.strip().splitlines()), "")
    return re.split(r"(?<=[a-z>)'])\. (?=[A-Z])", line)[0][:300]
