"""Which paths the code of a job may write to."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path


class WritePolicy:
    """The nearest enclosing directory that is listed decides, and `protected` wins a tie."""

    def __init__(self, writable: Iterable[str], protected: Iterable[str]) -> None:
        self._protected = {Path(os.path.realpath(path)) for path in protected}
        self._writable = {Path(os.path.realpath(path)) for path in writable} - self._protected
        self._ancestors = {ancestor for path in self._protected for ancestor in path.parents}

    def allows_write(self, path: Path) -> bool:
        """Return whether the resolved `path` may be created, changed, renamed or removed."""
        return path not in self._ancestors and self._is_in_writable_tree(path)

    def allows_subtree(self, directory: str) -> bool:
        """Return whether `directory` lies in a subtree that `find_writable_paths` yields."""
        path = Path(os.path.realpath(directory))
        return self.allows_write(path) and path.exists()

    def has_partly_writable_directory(self) -> bool:
        """Return whether a writable directory contains a protected one."""
        return any(map(self._is_in_writable_tree, self._ancestors))

    def find_writable_paths(self) -> Iterator[str]:
        """Yield the existing files and directories beneath which everything is writable."""
        yield from map(str, self._writable - self._ancestors)
        for directory in filter(self._is_in_writable_tree, self._ancestors):
            with contextlib.suppress(OSError), os.scandir(directory) as entries:
                for entry in entries:
                    path = directory / entry.name
                    is_excluded = path in self._ancestors or path in self._protected
                    if not (is_excluded or entry.is_symlink()):
                        yield entry.path

    def _is_in_writable_tree(self, path: Path) -> bool:
        listed = (p for p in (path, *path.parents) if p in self._writable or p in self._protected)
        return next(listed, None) in self._writable
