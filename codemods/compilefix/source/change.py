"""The old and new version of a file, with their diff and line mapping."""

import difflib
import functools
import io
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from compilefix.source.file import AbsentFile, Place, SourceFile, format_path


@dataclass(frozen=True)
class Change:
    old: SourceFile
    new: SourceFile

    @property
    def path(self) -> Path:
        return self.old.path

    @property
    def is_creation(self) -> bool:
        return isinstance(self.old, AbsentFile)

    def patch(self) -> bytes:
        """Return a unified diff of the files' bytes, which `git apply` accepts."""
        name = os.fsencode(format_path(self.path).lstrip("/"))
        old, new = (io.BytesIO(file.encode()).readlines() for file in (self.old, self.new))
        old_name = b"/dev/null" if self.is_creation else _quote_file_name(b"a/" + name)
        new_name = _quote_file_name(b"b/" + name)
        lines = difflib.diff_bytes(difflib.unified_diff, old, new, old_name, new_name)
        no_newline_marker = b"\n\\ No newline at end of file\n"
        return b"".join(
            line if line.endswith(b"\n") else line + no_newline_marker for line in lines
        )

    def format_diff(self) -> list[str]:
        """Return the lines of a unified diff for display, without the file headers."""
        lines = difflib.unified_diff(self.old.lines, self.new.lines, n=2)
        return [line.rstrip("\r\n") for line in lines][2:]

    def map_line(self, old_line: int) -> range:
        """Return the lines of the new file that correspond to `old_line`."""
        for tag, start, end, new_start, new_end in self._opcodes if self.old != self.new else ():
            if start < old_line <= end:
                if tag == "equal":
                    new_start += old_line - start - 1
                    new_end = new_start + 1
                return range(new_start + 1, max(new_end, new_start + 1) + 1)
        return range(old_line, old_line + 1)

    def map_location(self, location: Place) -> Place:
        if self.old == self.new:
            return location
        old = self.old.lines[location.line - 1]
        lines = [n for n in self.map_line(location.line) if n <= len(self.new.lines)]

        def compute_similarity(line: int) -> float:
            return difflib.SequenceMatcher(None, old, self.new.lines[line - 1]).ratio()

        line = max(lines, key=compute_similarity, default=len(self.new.lines))
        is_prefix_unchanged = self.new.lines[line - 1].startswith(old[: location.column])
        return (
            self.new.create_location(line, location.column)
            if is_prefix_unchanged
            else self.new.get_line_start(line)
        )

    @property
    def _opcodes(self) -> Sequence[tuple[str, int, int, int, int]]:
        return _diff_lines(self.old, self.new)


@functools.lru_cache(maxsize=16)
def _diff_lines(old: SourceFile, new: SourceFile) -> Sequence[tuple[str, int, int, int, int]]:
    """Return the diff opcodes. Cached, since each finding in a file needs the same diff."""
    return difflib.SequenceMatcher(None, old.lines, new.lines).get_opcodes()


def _quote_file_name(name: bytes) -> bytes:
    """Return `name` quoted as in a git diff header."""
    special = re.compile(rb'[\x00-\x1f"\\]')
    if special.search(name):
        return b'"%s"' % special.sub(lambda match: b"\\%03o" % match[0][0], name)
    return name + b"\t" if b" " in name else name
