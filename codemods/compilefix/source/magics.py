"""Converts the IPython syntax of a notebook cell to Python, and back."""

import re
from pathlib import Path

from compilefix.source.file import SourceFile, UnreadableError, split_lines

AUTOMAGICS = (
    "cat|cd|conda|cp|env|ll|load_ext|ls|mamba|matplotlib|micromamba|mkdir|mv|pip|pwd|reload_ext"
    "|rm|rmdir|run|set_env|time|timeit|uv"
)
"""The usual magics that IPython accepts without `%`."""
MAGIC = re.compile(
    rf"([ \t]*)((?:[\w.,\[\]() ]+= *)?[%!].*|\?.*|[\w.*%]+\?\??\s*|(?:{AUTOMAGICS}) +[^=\s].*)",
    re.DOTALL,
)
MAGIC_PREFIX = "pass  # compilefix magic: "
CONTINUATION_PREFIX = "# compilefix magic continued: "


def convert_to_python(cell_source: str) -> str:
    """Remove the cell's indentation, and turn each magic into `pass`. Line numbers stay.

    Only a line that the parser rejects is a magic: `% 2` may continue an expression.
    """
    indent = _get_indent(cell_source)
    lines = [line.removeprefix(indent) for line in split_lines(cell_source)]
    while (index := _find_syntax_error(lines)) is not None:
        if not (magic := MAGIC.fullmatch(lines[index])):
            break
        lines[index] = magic[1] + MAGIC_PREFIX + magic[2]
        while lines[index].rstrip("\r\n").endswith("\\") and index + 1 < len(lines):
            index += 1
            lines[index] = CONTINUATION_PREFIX + lines[index]
    return "".join(lines)


def convert_to_ipython(code: str, old_cell_source: str) -> str:
    """Invert `convert_to_python` for `code`, an edited conversion of `old_cell_source`."""
    indent = _get_indent(old_cell_source)
    old_lines = {line.removeprefix(indent): line for line in split_lines(old_cell_source)}
    lines = split_lines(code.replace(MAGIC_PREFIX, "").replace(CONTINUATION_PREFIX, ""))
    return "".join(old_lines.get(line, indent + line if line.strip() else line) for line in lines)


def list_python_magics(code: str) -> list[str]:
    """Return the magics in converted `code` that may run Python, such as `%timeit model(x)`."""
    magics = re.findall(
        rf"{MAGIC_PREFIX}(.*(?:\n{CONTINUATION_PREFIX}.*)*)",
        code,
    )
    return [magic for magic in magics if not magic.startswith("!")]


def _get_indent(cell_source: str) -> str:
    """Return the indentation of the first line that is not blank."""
    first_line = next((line for line in split_lines(cell_source) if line.strip()), "")
    return first_line[: len(first_line) - len(first_line.lstrip(" \t"))]


def _find_syntax_error(lines: list[str]) -> int | None:
    """Return the index of the line that the parser rejects."""
    try:
        SourceFile(Path(), "".join(lines)).parse()
    except UnreadableError as error:
        return min(error.location.line, len(lines)) - 1
    return None
