"""A Jupyter notebook as one Python text. Only the source of the cells that change is written."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from compilefix.source.file import OUT_OF_MEMORY, Place, SourceFile, UnreadableError, split_lines
from compilefix.source.magics import convert_to_ipython, convert_to_python, list_python_magics

MARKER = "# compilefix cell {}\n\n"
CELL = re.compile(r"^# compilefix cell (\d+)\n\n", re.MULTILINE)
SOURCE_KEY = re.compile(r'(?<!\\)"source"\s*:\s*')


@dataclass(frozen=True)
class Notebook(SourceFile):
    raw: str = ""
    MAX_SIZE = 200_000_000  # nearly all of it is output

    @classmethod
    def decode(cls, path: Path, data: bytes) -> Notebook:
        try:
            raw = data.decode()
            cells = enumerate(_parse_cells(raw), 1)
            text = "".join(
                MARKER.format(n) + code for n, cell in cells if (code := _convert_cell(cell))
            )
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise UnreadableError(Place(path), f"is not a notebook: {error}") from None
        except MemoryError:
            raise UnreadableError(Place(path), OUT_OF_MEMORY) from None
        return cls(path, text, raw=raw)

    def encode(self) -> bytes:
        parts = CELL.split(self.text)
        texts = dict(zip(map(int, parts[1::2]), parts[2::2], strict=True))
        pieces, offset = [], 0
        for number, cell in enumerate(_parse_cells(self.raw), 1):
            start, end = self._find_source_span(cell, offset)
            old = self.raw[start:end]
            is_edited = number in texts and texts[number] != _convert_cell(cell)
            pieces += [
                self.raw[offset:start],
                _serialize_source(texts[number], old) if is_edited else old,
            ]
            offset = end
        return "".join([*pieces, self.raw[offset:]]).encode()

    @cached_property
    def unparsed_code(self) -> str:
        """Line magics such as `%timeit`, and cells that start with `%%`."""
        sources = ("".join(c["source"]) for c in _parse_cells(self.raw) if c["cell_type"] == "code")
        return "\n".join([*filter(_is_cell_magic, sources), *list_python_magics(self.text)])

    def create_location(self, line: int, column: int) -> Place:
        start, number = max(
            (cell_start for cell_start in self._cell_starts if cell_start[0] <= line),
            default=(1, 1),
        )
        return Place(self.path, line, column, (number, line - start + 1))

    @cached_property
    def _cell_starts(self) -> list[tuple[int, int]]:
        cells = {match.end(): int(match[1]) for match in CELL.finditer(self.text)}
        return list(zip(self.get_line_numbers(cells), cells.values(), strict=True))

    def _find_source_span(self, cell: Any, start: int) -> tuple[int, int]:
        for key in SOURCE_KEY.finditer(self.raw, start):
            value, end = json.JSONDecoder().raw_decode(self.raw, key.end())
            if value == cell["source"]:
                return key.end(), end
        raise UnreadableError(Place(self.path), "is not a notebook: a cell has no source")


def _parse_cells(raw: str) -> Any:
    return json.loads(raw.removeprefix("\ufeff"))["cells"]


def _convert_cell(cell: Any) -> str:
    """Return the Python code of `cell`, with magics as `pass`, or "" if it has none."""
    code = "".join(cell["source"])
    if cell["cell_type"] != "code" or _is_cell_magic(code):
        return ""
    return f"{convert_to_python(code)}\n\n\n"


def _is_cell_magic(cell_source: str) -> bool:
    return cell_source.lstrip().startswith("%%")


def _serialize_source(text: str, old: str) -> str:
    """Serialize the cell source `text` with the layout of the JSON value `old`."""
    code = convert_to_ipython(text.removesuffix("\n\n\n"), "".join(json.loads(old)))
    is_ascii = "\\u" in old
    if not (layout := re.fullmatch(r"\[(\s*).*?(\s*)\]", old, re.DOTALL)):
        return json.dumps(code, ensure_ascii=is_ascii)
    lines = (json.dumps(line, ensure_ascii=is_ascii) for line in split_lines(code))
    return f"[{layout[1]}{f',{layout[1]}'.join(lines)}{layout[2]}]"
