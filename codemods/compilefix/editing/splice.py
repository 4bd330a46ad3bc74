"""Applies edits to a file. Only the affected logical lines are parsed and regenerated."""

import ast
import bisect
import tokenize
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import libcst as cst
from black.parsing import InvalidInput

from compilefix.editing.edits import (
    Edit,
    InlineEdit,
    InsertStatements,
    ReplaceLines,
    ReplaceStatement,
    get_edit_span,
)
from compilefix.editing.line_splitting import split_statements
from compilefix.editing.style import LogicalLine, Style, tokenize_code
from compilefix.editing.transformers import LineTransformer, SourceExpressions
from compilefix.errors import RewriteDeclinedError
from compilefix.project.project import Project, cache_per_project
from compilefix.source.file import SourceFile, Span, UnreadableError

WRITE_ERRORS = (
    UnreadableError,
    UnicodeError,
    RecursionError,
    tokenize.TokenError,
    InvalidInput,
    cst.ParserSyntaxError,
    cst.CSTValidationError,
)


@dataclass(frozen=True)
class _Chunk:
    """Replacement text, with LF newlines, for the lines in `range(start, stop)`."""

    start: int
    stop: int
    text: str


@cache_per_project
def get_editor(project: Project, path: Path) -> Editor:
    module = project.get_module(path)
    assert module
    return Editor(module.source, module.tree)


class Editor:
    def __init__(self, source: SourceFile, tree: ast.Module) -> None:
        self.source, self.style = source, Style(source)
        self._line_cache: dict[Hashable, str] = {}
        """Each edit is applied several times: alone, with the others, and for the report."""
        outermost = (statement for statement in tree.body if statement.col_offset == 0)
        starts = (min(n.lineno for n in (s, *getattr(s, "decorator_list", ()))) for s in outermost)
        logical = self.style.logical_lines
        self._split_points = [1, *(logical[line].first for line in starts), len(source.lines) + 1]
        """The lines at which the file can be split into independently parsable pieces."""

    def apply(self, edits: Sequence[Edit]) -> SourceFile:
        try:
            chunks = sorted(
                self._create_chunks(edits), key=lambda c: (c.start, c.stop, not c.text.strip())
            )
            chunks = list(self._collapse_blank_lines(list(self._preserve_comments(chunks))))
            for start, stop, inside in self._group_chunks(chunks):
                piece = self._splice_chunks(inside, start, stop)
                piece.encode(self.source.encoding)
                SourceFile(self.source.path, piece).parse()
        except WRITE_ERRORS as error:
            cause = str(error).partition("\n")[0]
            raise RewriteDeclinedError(
                f"the result could not be written as valid Python ({cause})"
            ) from None
        return replace(self.source, text=self._splice_chunks(chunks, 1, self._split_points[-1]))

    def _group_chunks(self, chunks: list[_Chunk]) -> list[tuple[int, int, list[_Chunk]]]:
        """Group `chunks` by top-level statement, so that a long file is not parsed whole."""
        split_points, pieces = self._split_points, list[tuple[int, int, list[_Chunk]]]()
        for chunk in chunks:
            start = split_points[max(bisect.bisect_left(split_points, chunk.start) - 1, 0)]
            stop = split_points[
                min(bisect.bisect_right(split_points, chunk.stop), len(split_points) - 1)
            ]
            if pieces and start < pieces[-1][1]:
                start, earlier_stop, inside = pieces.pop()
                pieces.append((start, max(stop, earlier_stop), [*inside, chunk]))
            else:
                pieces.append((start, stop, [chunk]))
        return pieces

    def _create_chunks(self, edits: Sequence[Edit]) -> Iterator[_Chunk]:
        by_line: dict[LogicalLine, list[Edit]] = defaultdict(list)
        for edit in _deduplicate_edits(edits):
            span = get_edit_span(edit)
            if isinstance(edit, ReplaceLines):
                yield _Chunk(edit.span.line, edit.span.end_line + 1, edit.code)
            elif span and (isinstance(edit, InlineEdit) or self.style.is_line_shared(span)):
                by_line[self.style.logical_lines[span.line]].append(edit)
            elif isinstance(edit, InsertStatements):
                yield _Chunk(edit.line, edit.line, self._format_statements(edit.code, edit.indent))
            else:
                text = self._format_statements(edit.code, self._get_indent(edit.span.line))
                last = self.style.logical_lines[edit.span.end_line].last
                yield _Chunk(edit.span.line, last + 1, text)
        for line, line_edits in by_line.items():
            inner = [edit for edit in line_edits if isinstance(edit, InlineEdit)]
            if inner == line_edits:
                if (key := (line, *inner)) not in self._line_cache:
                    self._line_cache[key] = self._render_line(line, inner)
                text = self._line_cache[key]
            else:
                header, statements = self._split_line(line, line_edits)
                text = header + "".join(statements.values())
            yield _Chunk(line.first, line.last + 1, text)

    def render_statement(self, span: Span, edits: Sequence[Edit]) -> str:
        """Return the statement at `span`, on a line with several statements, after `edits`."""
        _, statements = self._split_line(self.style.logical_lines[span.line], edits)
        return statements[span[2:]].rstrip("\n")

    def _split_line(
        self, line: LogicalLine, edits: Sequence[Edit]
    ) -> tuple[str, dict[tuple[int, int], str]]:
        """Return the header of `line` and its edited statements, keyed by original end position."""
        indent, inner = (
            self._get_indent(line.first),
            [e for e in edits if isinstance(e, InlineEdit)],
        )
        old = split_statements(self._get_text(line.first, line.last + 1).removeprefix(indent))
        new = split_statements(self._transform_line(line, inner)) if inner else old
        body_indent = indent + (self.style.indent_step if new.header else "")
        statements = {}
        for statement, (line_offset, column) in zip(new.statements, old.ends, strict=True):
            end = line.first + line_offset, column if line_offset else column + len(indent)
            before, own_text, after = "", f"{body_indent}{statement}\n", ""
            for edit in edits:
                if isinstance(edit, ReplaceStatement) and edit.span[2:] == end:
                    own_text = self._format_statements(edit.code, body_indent)
                elif isinstance(edit, InsertStatements) and edit.anchor and edit.anchor[2:] == end:
                    code = self._format_statements(edit.code, body_indent)
                    if edit.line <= end[0]:
                        before += code
                    else:
                        after += code
            statements[end] = before + own_text + after
        return f"{indent}{new.header}\n" if new.header else "", statements

    def _format_statements(self, code: str, indent: str) -> str:
        """Format `code` at `indent`, preserving leading and trailing blank lines."""
        if not code.strip():
            return code
        stripped = code.strip("\n")
        text = self.style.format_code(
            SourceExpressions(self.source, self.style.quote).render_statements(stripped), indent
        )
        return code[: code.index(stripped)] + text + code[code.index(stripped) + len(stripped) :]

    def _transform_line(self, line: LogicalLine, edits: Sequence[InlineEdit]) -> str:
        indent, old = self._get_indent(line.first), self._get_text(line.first, line.last + 1)
        editor = LineTransformer(SourceExpressions(self.source, self.style.quote), edits)
        return editor.apply(old.removeprefix(indent), line.first, indent, line.opens_block)

    def _render_line(self, line: LogicalLine, edits: Sequence[InlineEdit]) -> str:
        indent, old = self._get_indent(line.first), self._get_text(line.first, line.last + 1)
        new = self._transform_line(line, edits)
        if line.first == line.last:
            reflow = self.style.is_too_long(indent + new) and len(indent + new) > len(old)
        else:  # reformat only if the original already had black's layout
            was_black = (
                self.style.format_code(old.removeprefix(indent), indent, line.opens_block) == old
            )
            reflow = was_black or (
                self.style.is_too_long(indent + new) and not self.style.is_too_long(old)
            )
        return self.style.format_code(new, indent, line.opens_block) if reflow else indent + new

    def _preserve_comments(self, chunks: list[_Chunk]) -> Iterator[_Chunk]:
        """Yield `chunks`, each preceded by the comments that its edit would delete."""
        preserved = Counter(comment for chunk in chunks for comment in _list_comments(chunk.text))
        for chunk in chunks:
            old = Counter(_list_comments(self._get_text(chunk.start, chunk.stop)))
            lost = old - Counter({text: preserved[text] for text in old})
            preserved.subtract(old - lost)
            above = "".join(f"{self._get_indent(chunk.start)}{text}\n" for text in lost.elements())
            yield replace(chunk, text=above + chunk.text)

    def _collapse_blank_lines(self, chunks: list[_Chunk]) -> Iterator[_Chunk]:
        """Yield `chunks`, with each top-level deletion extended over redundant blank lines.

        Of the gaps above and below it, the larger remains. None remains at the start of the file.
        """
        lines, deleted = self.source.lines, set[int]()
        insertions = [chunk.start for chunk in chunks if chunk.start == chunk.stop]
        for chunk in chunks:
            if chunk.text or chunk.start == chunk.stop or self._get_indent(chunk.start):
                yield chunk
                continue
            first, stop = chunk.start, chunk.stop
            while first > 1 and (first - 1 in deleted or not lines[first - 2].strip()):
                first -= 1
            while stop <= len(lines) and not lines[stop - 1].strip():
                stop += 1
            if any(first <= line <= stop for line in insertions):
                stop = chunk.stop
            elif first > 1:
                stop = min(stop, chunk.stop + len(set(range(first, chunk.start)) - deleted))
            deleted.update(range(chunk.start, stop))
            yield replace(chunk, stop=stop)

    def _splice_chunks(self, chunks: Iterable[_Chunk], start: int, stop: int) -> str:
        """Return the lines in `range(start, stop)` with `chunks` applied."""
        lines, pieces = self.source.lines, []
        lacks_final_newline = stop > len(lines) and not lines[-1].endswith(("\n", "\r"))
        if lacks_final_newline:
            lines = [*lines[:-1], lines[-1] + self.style.get_newline(len(lines))]
        for chunk in chunks:
            if chunk.start < min(start, chunk.stop):
                raise RewriteDeclinedError("two edits of the rewrite overlap")
            pieces += lines[start - 1 : chunk.start - 1]
            pieces.append(chunk.text.replace("\n", self.style.get_newline(chunk.start)))
            start = max(start, chunk.stop)
        text = "".join(pieces + lines[start - 1 : stop - 1])
        return text.rstrip("\r\n") if lacks_final_newline else text

    def _get_text(self, start: int, stop: int) -> str:
        return "".join(
            line.rstrip("\r\n") + "\n" for line in self.source.lines[start - 1 : stop - 1]
        )

    def _get_indent(self, line: int) -> str:
        text = self.source.lines[line - 1]
        return text[: len(text) - len(text.lstrip(" \t\f"))]


def _deduplicate_edits(edits: Sequence[Edit]) -> Iterator[Edit]:
    seen: set[Edit] = set()
    for edit in edits:
        if (isinstance(edit, InsertStatements) and not edit.is_shared) or edit not in seen:
            seen.add(edit)
            yield edit


def _list_comments(text: str) -> list[str]:
    if "#" not in text:
        return []
    # The tokenizer ignores indentation inside brackets.
    token_list = tokenize_code(f"(\n{text})")
    return [token.string.rstrip() for token in token_list if token.type == tokenize.COMMENT]
