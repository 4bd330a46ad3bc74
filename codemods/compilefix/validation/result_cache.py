"""The results of jobs, kept while every file that they read has the same content."""

import contextlib
import dataclasses
import hashlib
import os
import pickle
from collections.abc import Iterable, Mapping, Sequence, Set
from pathlib import Path
from typing import NamedTuple

from compilefix.protocol.jobs import Job
from compilefix.source.cache_files import hash_text, read_cache_file, write_cache_file
from compilefix.validation.environment import describe_environment

MAX_HASHED_BYTES = 1 << 22


class _Entry(NamedTuple):
    result: object
    fingerprints: dict[str, object]


def compute_job_key(job: Job) -> str:
    return hash_text(ascii(_canonicalize(job)))


def _canonicalize(value: object) -> object:
    """Return `value` in a form whose `repr` does not depend on the hash seed."""
    if dataclasses.is_dataclass(value):
        fields = (field.name for field in dataclasses.fields(value) if field.compare)
        return type(value).__name__, [_canonicalize(getattr(value, name)) for name in fields]
    if isinstance(value, Mapping):
        return sorted(value.items())
    return sorted(map(repr, value)) if isinstance(value, Set) else value


class ResultCache:
    def __init__(self, path: Path | None, roots: Sequence[Path]) -> None:
        """Without a `path`, nothing is read or written."""
        self._path, self._roots = path, tuple(os.path.join(root, "") for root in roots)
        self._context = describe_environment()
        content = path and read_cache_file(path, self._context)
        self._stored: dict[str, _Entry] = pickle.loads(content) if content else {}
        self._used: dict[str, _Entry] = {}
        self._fingerprints: dict[str, object] = {}

    @property
    def is_empty(self) -> bool:
        return not self._stored

    def find_result(self, key: str) -> tuple[object, frozenset[str]] | None:
        """Return a result that a new job would repeat, with its dependencies."""
        if not (entry := self._stored.get(key)):
            return None
        for path, fingerprint in entry.fingerprints.items():
            if path not in self._fingerprints:
                self._fingerprints[path] = self._compute_fingerprint(path)
            if self._fingerprints[path] != fingerprint:
                return None
        self._used[key] = entry
        return entry.result, frozenset(entry.fingerprints)

    def add_result(self, key: str, result: object, paths: Iterable[str], start_ns: int) -> None:
        """Keep `result`, unless one of `paths` has changed since the time `start_ns`."""
        if self._path:
            fingerprints = {path: self._compute_fingerprint(path) for path in paths}
            stats = filter(None, map(_stat_file, fingerprints))
            if all(stat.st_ctime_ns < start_ns for stat in stats):
                self._used[key] = _Entry(result, fingerprints)

    def save(self) -> None:
        """Only what this command has used is kept, which bounds the file's size."""
        has_news = any(self._stored.get(key) is not entry for key, entry in self._used.items())
        if self._path and has_news:
            write_cache_file(self._path, self._context, pickle.dumps(self._used))

    def _compute_fingerprint(self, path: str) -> object:
        """Hash a project file by its content, and a library or weight file by its metadata."""
        if not (stat := _stat_file(path)):
            return None
        if path.startswith(self._roots) and stat.st_size <= MAX_HASHED_BYTES:
            with contextlib.suppress(OSError):
                if os.path.isfile(path):
                    return hashlib.sha256(Path(path).read_bytes()).digest()
        return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _stat_file(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except OSError, ValueError:
        return None
