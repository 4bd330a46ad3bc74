"""The edits that a rule can request. Their code may contain tokens for original expressions."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from compilefix.source.file import SourceFile, Span

SOURCE_TOKEN = re.compile(r"_kept_(\d+)_(\d+)_(\d+)_(\d+)_")


def create_source_token(span: Span) -> str:
    """Return a placeholder identifier for the original expression at `span`."""
    return "_kept_{}_{}_{}_{}_".format(*span)


def find_source_spans(code: str) -> list[Span]:
    return [Span(*map(int, numbers)) for numbers in SOURCE_TOKEN.findall(code)]


def expand_source_tokens(code: str, source: SourceFile) -> str:
    return SOURCE_TOKEN.sub(
        lambda token: f"({source.get_segment(Span(*map(int, token.groups())))})", code
    )


@dataclass(frozen=True)
class ReplaceExpression:
    """Replace the expression at `span`."""

    path: Path
    span: Span
    code: str


@dataclass(frozen=True)
class ReplaceItem:
    """Replace one argument, parameter, element or dict value with any number of items."""

    path: Path
    span: Span
    code: str


@dataclass(frozen=True)
class AppendArguments:
    """Add arguments to a call."""

    path: Path
    span: Span
    code: str


@dataclass(frozen=True)
class ReplaceStatement:
    """Replace the statement at `span` with any number of statements."""

    path: Path
    span: Span
    code: str


@dataclass(frozen=True)
class ReplaceLines(ReplaceStatement):
    """Replace the whole lines of `span` with text that is indented and formatted already."""


@dataclass(frozen=True)
class InsertStatements:
    """Add statements before a line."""

    path: Path
    line: int
    indent: str
    code: str
    is_shared: bool = False
    """Whether equal insertions of several rewrites are merged, as for an import."""
    anchor: Span | None = field(default=None, compare=False)
    """The adjacent statement, which is needed if it shares its line with others."""


InlineEdit = ReplaceExpression | ReplaceItem | AppendArguments
Edit = InlineEdit | ReplaceStatement | InsertStatements


def get_edit_span(edit: Edit) -> Span | None:
    return edit.anchor if isinstance(edit, InsertStatements) else edit.span


def get_edit_lines(edit: Edit) -> set[int]:
    """Return the lines that `edit` reads or writes. Only edits that share one can conflict."""
    spans = filter(None, (get_edit_span(edit), *find_source_spans(edit.code)))
    lines = {line for span in spans for line in range(span.line, span.end_line + 1)}
    return lines | {edit.line} if isinstance(edit, InsertStatements) else lines


def has_conflict(first: Edit, second: Edit) -> bool:
    """Return whether either edit changes or removes code that the other uses."""
    if first.path != second.path or first == second:
        return False
    return _may_invalidate(first, second) or _may_invalidate(second, first)


def _may_invalidate(outer: Edit, inner: Edit) -> bool:
    if isinstance(inner, InsertStatements):
        if not isinstance(outer, ReplaceStatement):
            return False
        is_inside = (
            inner.anchor and inner.anchor != outer.span and outer.span.contains(inner.anchor)
        )
        return bool(is_inside) or outer.span.line < inner.line <= outer.span.end_line
    copied_spans = [span for span in find_source_spans(outer.code) if span.contains(inner.span)]
    if isinstance(outer, InsertStatements | AppendArguments) or not outer.span.contains(inner.span):
        return bool(copied_spans)  # the copy would be of the code as it was
    return isinstance(outer, ReplaceStatement) or not copied_spans
