"""Splits a line with several statements, such as `if ready: a = 1; b = 2`."""

import ast
from dataclasses import dataclass
from pathlib import Path

from compilefix.editing.transformers import get_added_indent, get_parse_context
from compilefix.source.file import SourceFile, Span


@dataclass(frozen=True)
class SplitLine:
    header: str
    """Up to the colon, if the statements are the body of a clause."""
    statements: list[str]
    """The last one has the line's comment."""
    ends: list[tuple[int, int]]
    """The end of each statement, as a line offset and a column in UTF-8 bytes."""


def split_statements(line: str) -> SplitLine:
    """Split `line`, an unindented logical line, into its header and statements."""
    before, after = get_parse_context(line, opens_block=False)
    source, first = SourceFile(Path(), before + line + after), before.count("\n") + 1
    last = first + line.count("\n") - 1
    simple = (
        n for n in ast.walk(source.parse()) if isinstance(n, ast.stmt) and "body" not in n._fields
    )
    spans = sorted(span for span in map(Span.from_node, simple) if first <= span.line <= last)
    statements = list(map(source.get_segment, spans))
    end_line, end_column = spans[-1][2:]
    rest = source.lines[end_line - 1][source.get_character_column(end_line, end_column) :]
    statements[-1] += f"  {rest[rest.index('#') :].rstrip()}" if "#" in rest else ""
    added_indent = get_added_indent(before)
    header = source.get_segment(Span(first, added_indent, *spans[0][:2])).rstrip("\\\n \t")
    ends = [
        (span.end_line - first, span.end_column - (added_indent if span.end_line == first else 0))
        for span in spans
    ]
    return SplitLine(header, statements, ends)
