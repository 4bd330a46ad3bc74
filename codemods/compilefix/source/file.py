"""A Python file as text, and positions in it."""

import ast
import codecs
import contextlib
import io
import itertools
import os
import tokenize
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from compilefix.errors import CompilefixError
from compilefix.source.diagnosis import explain_syntax_error

OUT_OF_MEMORY = "cannot be parsed: the process ran out of memory"


class Span(NamedTuple):
    """A source range in `ast` coordinates: lines from 1, columns in UTF-8 bytes from 0."""

    line: int
    column: int
    end_line: int
    end_column: int

    @classmethod
    def from_node(cls, node: Any) -> Span:
        return cls(node.lineno, node.col_offset, node.end_lineno, node.end_col_offset)

    def contains(self, other: Span) -> bool:
        return self[:2] <= other[:2] and other[2:] <= self[2:]


@dataclass(frozen=True, order=True)
class Place:
    """A source location in editor coordinates: lines and characters from 1."""

    path: Path
    line: int = 1
    column: int = 1
    cell: tuple[int, int] | None = field(default=None, compare=False)
    """In a notebook, the number of the cell and the line in it. `line` then counts all cells."""

    def __str__(self) -> str:
        return f"{format_path(self.path)}:{self.position}"

    @property
    def position(self) -> str:
        line = "cell {}:{}".format(*self.cell) if self.cell else self.line
        return f"{line}:{self.column}"


class UnreadableError(CompilefixError):
    """A file is not Python that this interpreter can read."""

    def __init__(self, location: Place, cause: str) -> None:
        super().__init__(f"{location}: {cause}")
        self.location, self.cause = location, cause


@dataclass(frozen=True)
class SourceFile:
    path: Path
    text: str
    encoding: str = "utf-8"
    MAX_SIZE: ClassVar[int] = 10_000_000
    """In bytes. The syntax tree of such a file takes 500 MB."""

    @classmethod
    def read(cls, path: Path) -> SourceFile:
        try:
            with path.open("rb") as stream:
                is_too_large = os.fstat(stream.fileno()).st_size > cls.MAX_SIZE
                data = b"" if is_too_large else stream.read()
        except OSError as error:
            raise UnreadableError(Place(path), f"cannot be read: {error.strerror}") from None
        if is_too_large:
            raise UnreadableError(Place(path), f"is larger than {cls.MAX_SIZE // 10**6} MB")
        return cls.decode(path, data)

    @classmethod
    def decode(cls, path: Path, data: bytes) -> SourceFile:
        if b"\0" in data:
            is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            cause = (
                "is saved as UTF-16, which Python cannot read" if is_utf16 else "is a binary file"
            )
            raise UnreadableError(Place(path), cause)
        try:
            encoding, _ = tokenize.detect_encoding(io.BytesIO(data).readline)
            source = cls(path, data.decode(encoding), encoding)
            is_round_trip = encoding.startswith("utf-8") or source.encode() == data
        except (SyntaxError, UnicodeError, LookupError) as error:
            raise UnreadableError(Place(path), f"cannot be decoded: {error}") from None
        if not is_round_trip:
            raise UnreadableError(Place(path), f"would change if it were saved again in {encoding}")
        return source

    @staticmethod
    def encode_buffer(text: str) -> bytes:
        """Return an editor's `text` in the encoding that its coding comment declares."""
        head = io.BytesIO(text[:400].encode(errors="replace"))
        with contextlib.suppress(SyntaxError, UnicodeError):
            return text.encode(tokenize.detect_encoding(head.readline)[0].removesuffix("-sig"))
        return text.encode(errors="replace")

    def encode(self) -> bytes:
        return self.text.encode(self.encoding)

    def parse(self) -> ast.Module:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # invalid escapes are not our finding
                return ast.parse(self.text)
        except SyntaxError as error:
            location = self.create_location(error.lineno or 1, error.offset or 1)
            raise UnreadableError(location, explain_syntax_error(error, self.text)) from None
        except (RecursionError, MemoryError) as error:
            # The parser also raises MemoryError, with this message, when its stack overflows.
            is_too_deep = isinstance(error, RecursionError) or "too complex" in str(error)
            cause = "nests too deeply to be parsed" if is_too_deep else OUT_OF_MEMORY
            raise UnreadableError(Place(self.path), cause) from None
        except ValueError as error:
            raise UnreadableError(Place(self.path), f"cannot be parsed: {error}") from None

    @cached_property
    def unparsed_code(self) -> str:
        """Code that the file runs, but that is not in its syntax tree."""
        return ""

    @cached_property
    def lines(self) -> list[str]:
        return split_lines(self.text)

    def drop_lines(self) -> None:
        vars(self).pop("lines", None)

    def get_line_numbers(self, offsets: Iterable[int]) -> Iterator[int]:
        """Yield the line number of each character offset in `offsets`, which must be sorted."""
        line, count = 1, self.text.count
        for part in itertools.pairwise([0, *offsets]):
            carriage_returns = count("\r", *part)
            line += count("\n", *part) + (
                carriage_returns and carriage_returns - count("\r\n", *part)
            )
            yield line

    def get_character_column(self, line: int, column: int) -> int:
        """Convert the UTF-8 byte offset `column` on `line` to a character offset."""
        return len(self.lines[line - 1].encode()[:column].decode())

    def create_location(self, line: int, column: int) -> Place:
        return Place(self.path, line, column)

    def get_location(self, node: ast.AST) -> Place:
        line, column, *_ = Span.from_node(node)
        return self.create_location(line, self.get_character_column(line, column) + 1)

    def get_line_start(self, line: int) -> Place:
        """Return the location of the first non-blank character on `line`."""
        text = "".join(self.lines[line - 1 : line])
        return self.create_location(line, len(text) - len(text.lstrip(" \t")) + 1)

    def get_segment(self, span: Span) -> str:
        lines = self.lines[span.line - 1 : span.end_line]
        lines[-1] = lines[-1][: self.get_character_column(span.end_line, span.end_column)]
        lines[0] = lines[0][self.get_character_column(span.line, span.column) :]
        return "".join(lines)

    def get_trailing_text(self, inner: ast.AST, outer: ast.AST) -> str:
        """Return the text of `outer` that follows `inner`."""
        return self.get_segment(Span(*Span.from_node(inner)[2:], *Span.from_node(outer)[2:]))


@dataclass(frozen=True)
class AbsentFile(SourceFile):
    """The old version of a file that a change creates."""

    text: str = ""


def split_lines(text: str) -> list[str]:
    """Split `text` into lines with their endings. Unlike `str.splitlines`, ignore form feeds."""
    return io.StringIO(text, newline="").readlines()


def format_path(path: Path) -> str:
    """Return `path` relative to the current directory if it is inside it."""
    working_directory = Path.cwd()
    return (
        path.relative_to(working_directory) if path.is_relative_to(working_directory) else path
    ).as_posix()
