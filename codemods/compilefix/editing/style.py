"""Infers a file's formatting style, and formats new code with black to match it."""

import io
import re
import tokenize
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import black

from compilefix.editing.transformers import get_added_indent, get_parse_context
from compilefix.source.file import SourceFile, Span

LINE_LENGTHS = (88, 100, 120)


@dataclass(frozen=True)
class LogicalLine:
    first: int
    last: int
    opens_block: bool
    start: tuple[int, int]
    end: tuple[int, int]
    """The end of the last code token, in `tokenize` coordinates."""


class Style:
    def __init__(self, source: SourceFile) -> None:
        self.source = source
        token_list = tokenize_code(source.text)
        self.logical_lines = _index_logical_lines(token_list)
        """Keyed by the number of each physical line."""
        strings = (t.string.lstrip("rbuRBU") for t in token_list if t.type == tokenize.STRING)
        quotes = Counter(text[0] for text in strings if text[:3] not in ('"""', "'''"))
        self.quote = "'" if quotes["'"] > quotes['"'] else '"'
        indents = (token.string for token in token_list if token.type == tokenize.INDENT)
        self.indent_step = next(indents, "    ").lstrip("\f")

    def is_line_shared(self, statement: Span) -> bool:
        line, characters = self.logical_lines[statement.line], self.source.get_character_column
        start = statement.line, characters(*statement[:2])
        end = statement.end_line, characters(*statement[2:])
        return start > line.start or end < line.end

    @cached_property
    def line_length(self) -> int:
        """The smallest of `LINE_LENGTHS` that 99% of the file's lines fit."""
        lengths = sorted(len(line.rstrip()) for line in self.source.lines)
        longest = lengths[len(lengths) * 99 // 100]
        return next((limit for limit in LINE_LENGTHS if longest <= limit), LINE_LENGTHS[-1])

    def get_newline(self, line: int) -> str:
        """Return the line ending of `line`, or of the nearest earlier line that has one."""
        lines = self.source.lines
        previous_lines = (lines[number] for number in reversed(range(min(line, len(lines)))))
        endings = (text[len(text.rstrip("\r\n")) :] for text in previous_lines)
        return next(filter(None, endings), "\n")

    def is_too_long(self, text: str) -> bool:
        return any(len(line.expandtabs(4)) > self.line_length for line in text.split("\n"))

    def format_code(self, code: str, indent: str, opens_block: bool = False) -> str:
        """Format the unindented `code` with black, and indent it by `indent`."""
        if any(
            t.type != tokenize.NEWLINE and t.type != tokenize.NL and "\n" in t.string
            for t in tokenize_code(code)
        ):
            return indent + code  # indenting would change a string that spans lines
        before, after = (
            get_parse_context(code, opens_block) if not code.startswith("#") else ("", "")
        )
        width = max(self.line_length - len(indent.expandtabs(4)), 40)
        margin = "    " if get_added_indent(before) else ""
        mode = black.Mode(line_length=width + len(margin), string_normalization=False)
        lines = black.format_str(before + code + after, mode=mode).splitlines(keepends=True)
        extra = [part.count("\n") + part.count(": pass") for part in (before, after)]
        own_lines = lines[extra[0] : len(lines) - extra[1]]
        return "".join(self._indent_line(line.removeprefix(margin), indent) for line in own_lines)

    def _indent_line(self, line: str, indent: str) -> str:
        reindented = re.sub(
            r"^( {4})+", lambda match: self.indent_step * (len(match[0]) // 4), line
        )
        return indent + reindented if line.strip() else line


def _index_logical_lines(token_list: list[tokenize.TokenInfo]) -> dict[int, LogicalLine]:
    lines: dict[int, LogicalLine] = {}
    code: list[tokenize.TokenInfo] = []
    for token in token_list:
        if token.type == tokenize.NEWLINE and code:
            first, last = code[0], code[-1]
            line = LogicalLine(
                first.start[0], token.start[0], last.string == ":", first.start, last.end
            )
            lines |= dict.fromkeys(range(line.first, line.last + 1), line)
            code = []
        elif token.string.strip() not in ("", ";") and token.type != tokenize.COMMENT:
            code.append(token)
    return lines


def tokenize_code(code: str) -> list[tokenize.TokenInfo]:
    return list(tokenize.generate_tokens(io.StringIO(code, newline=None).readline))
