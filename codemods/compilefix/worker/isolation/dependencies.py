"""Notes the files that a job reads, so that the host knows when a cached result is outdated."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

import torch

from compilefix.protocol.jobs import Subject
from compilefix.worker.isolation.confinement import (
    COMPILER_CACHES,
    WRITE_FLAGS,
    get_inductor_directory,
)

HANDLE_FLAGS = getattr(os, "O_PATH", 0) | getattr(os, "O_DIRECTORY", 0)
"""A descriptor with these reads no content."""
VOLATILE_DIRECTORIES = ("/dev", "/proc", "/sys")

_read_paths: set[str] = set()
_written_paths: set[str] = set()
_preloaded_modules: set[str] = set()


def track_dependencies() -> None:
    """Begin the list for a job."""
    if not _preloaded_modules:
        _preloaded_modules.update(sys.modules)
        sys.addaudithook(_note_open)
    _read_paths.clear()
    _written_paths.clear()


def list_dependencies(subject: Subject) -> frozenset[str]:
    """A directory on `sys.path` stands for the packages in it, as installing one changes it."""
    modules = (sys.modules[name] for name in sys.modules.keys() - _preloaded_modules)
    imported = (getattr(module, "__dict__", {}).get("__file__") for module in modules)
    paths = {torch.__file__, *(path for path in imported if isinstance(path, str))}
    paths |= {path for path in _read_paths - _written_paths if not path.endswith(".pyc")}
    paths |= {entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))}
    caches = (get_inductor_directory(), *filter(None, map(os.environ.get, COMPILER_CACHES)))
    excluded = tuple(
        os.path.join(directory, "")
        for directory in (subject.scratch, *caches, *VOLATILE_DIRECTORIES)
    )
    return frozenset(os.path.abspath(path) for path in paths if not path.startswith(excluded))


def _note_open(event: str, details: tuple[Any, ...]) -> None:
    if event == "open" and not (isinstance(details[0], int) or details[2] & HANDLE_FLAGS):
        with contextlib.suppress(OSError):  # the working directory may be gone
            path = os.path.abspath(os.fsdecode(details[0]))
            (_written_paths if details[2] & WRITE_FLAGS else _read_paths).add(path)
