"""Maps a location in a notebook cell to the JSON text of the `.ipynb` file."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from compilefix.source.file import split_lines

SEPARATORS = re.compile(r"[\s,:]*")
STRING = re.compile(r'"((?:[^"\\]+|\\.)*+)"')
CHARACTER = re.compile(r"\\ud[89ab]..\\ud[c-f]..|\\u....|\\.|.", re.IGNORECASE)
"""One code point of a JSON string, which may be an escaped surrogate pair."""


class Region(NamedTuple):
    """Lines and code points count from 1, and `end_column` is exclusive."""

    line: int
    column: int
    end_column: int


class NotebookText:
    def __init__(self, path: Path) -> None:
        self._text = path.read_bytes().decode("utf-8-sig")
        cells = dict(self._iterate_members(self._skip_separators(0)))["cells"]
        self._cell_offsets = [start for start, _ in self._iterate_values(cells)]

    def find_region(self, cell: int, line: int, column: int) -> Region:
        """Return the region from a location to the end of its line. All three count from 1."""
        start = dict(self._iterate_members(self._cell_offsets[cell - 1]))["source"]
        source, end = json.JSONDecoder().raw_decode(self._text, start)
        spans = [
            character.span()
            for string in STRING.finditer(self._text, start, end)
            for character in CHARACTER.finditer(self._text, *string.span(1))
        ]
        lines = split_lines("".join(source))
        line_start = sum(map(len, lines[: line - 1]))
        last = line_start + max(len(lines[line - 1].rstrip()) - 1, 0)
        first_offset, end_offset = spans[min(line_start + column - 1, last)][0], spans[last][1]
        if (newline := self._text.find("\n", first_offset, end_offset)) >= 0:
            end_offset = self._text.rindex('"', first_offset, newline)  # the line is in two strings
        json_line_start = self._text.rfind("\n", 0, first_offset)
        json_line = self._text.count("\n", 0, first_offset) + 1
        return Region(json_line, first_offset - json_line_start, end_offset - json_line_start)

    def _iterate_members(self, offset: int) -> Iterator[tuple[object, int]]:
        """Yield each key of the object at `offset`, with the offset of its value."""
        values = self._iterate_values(offset)
        for (_, key), (start, _) in zip(values, values, strict=True):
            yield key, start

    def _iterate_values(self, offset: int) -> Iterator[tuple[int, object]]:
        """Yield each value or key in the array or object at `offset`, after its own offset."""
        start = self._skip_separators(offset + 1)
        while self._text[start] not in "]}":
            value, end = json.JSONDecoder().raw_decode(self._text, start)
            yield start, value
            start = self._skip_separators(end)

    def _skip_separators(self, offset: int) -> int:
        separators = SEPARATORS.match(self._text, offset)
        assert separators
        return separators.end()
