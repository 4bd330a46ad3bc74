"""Caches the last result of `check` for given paths and settings, with its dependencies."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from compilefix.engine.request import Request
from compilefix.project.files import FileDependencies, Files, find_matching_paths
from compilefix.report import Finding, Problem
from compilefix.source.cache_files import (
    get_cache_path,
    hash_text,
    read_cache_file,
    write_cache_file,
)
from compilefix.source.file import Place


class PartitionResult(NamedTuple):
    paths: list[Path]
    findings: Sequence[Finding]
    problems: Sequence[Problem]
    dependencies: FileDependencies


class Cache:
    def __init__(self, request: Request) -> None:
        self.files = files = request.files
        settings = replace(request.settings, jobs=1, output_format="text", absolute_paths=False)
        self.path = get_cache_path((files.input_paths, Path.cwd(), settings), ".check")
        self.paths = sorted(files.searchable_paths, key=str)
        """A path is serialized as its index in this list."""
        listing = (map(str, paths) for paths in (self.paths, files.selected, files.import_roots))
        self.context = ascii((self.path.name, files.roots, *map(list, listing)))

    def load_valid_results(self) -> list[PartitionResult]:
        """Return the cached results whose dependencies are unchanged."""
        if not (text := read_cache_file(self.path, self.context)):
            return []
        contents, parts = json.loads(text)
        changed = {
            p
            for n, old in contents
            if compute_content_digest(self.files, p := self.paths[n]) != old
        }
        return [
            part
            for part in map(self._deserialize_result, parts)
            if self._is_valid(part.dependencies, changed)
        ]

    def _is_valid(self, dependencies: FileDependencies, changed: set[Path]) -> bool:
        """Test `dependencies` against the `changed` files.

        A file that matched a pattern was also read, so only new matches need a search.
        """
        sources = list(filter(None, map(self.files.get_source, changed)))
        return (
            not changed & dependencies.read
            and not any(
                any(find_matching_paths(pattern, sources)) for pattern in dependencies.patterns
            )
            and all(
                self.files.find_opaque_mention(w) == path for w, path in dependencies.words.items()
            )
        )

    def save(self, parts: Sequence[PartitionResult]) -> None:
        parts = [part for part in parts if not part.dependencies.torch]
        indexes = {path: index for index, path in enumerate(self.paths)}
        used = {path for part in parts for path in part.dependencies.read}
        has_searches = any(part.dependencies.patterns for part in parts)
        contents = [
            (indexes[p], compute_content_digest(self.files, p))
            for p in (indexes if has_searches else used)
        ]
        text = json.dumps([contents, [_serialize_result(part, indexes) for part in parts]])
        write_cache_file(self.path, self.context, text.encode())

    def _deserialize_result(self, serialized: Any) -> PartitionResult:
        part, findings, problems, read, patterns, words = serialized

        def load_location(index: int, line: int, column: int, cell: list[int] | None) -> Place:
            return Place(self.paths[index], line, column, (cell[0], cell[1]) if cell else None)

        return PartitionResult(
            [self.paths[index] for index in part],
            [Finding(load_location(*location), *rest) for location, *rest in findings],
            [Problem(load_location(*location), cause) for location, cause in problems],
            FileDependencies(
                {self.paths[index] for index in read},
                set(patterns),
                {word: path and Path(path) for word, path in words.items()},
            ),
        )


def _serialize_result(result: PartitionResult, indexes: dict[Path, int]) -> Iterable[object]:
    def serialize_location(location: Place) -> Iterable[object]:
        return indexes[location.path], location.line, location.column, location.cell

    return (
        [indexes[path] for path in result.paths],
        [(serialize_location(f.place), f.rule, f.message, f.advice) for f in result.findings],
        [(serialize_location(problem.place), problem.cause) for problem in result.problems],
        [indexes[path] for path in result.dependencies.read],
        list(result.dependencies.patterns),
        {word: path and str(path) for word, path in result.dependencies.words.items()},
    )


def compute_content_digest(files: Files, path: Path) -> str:
    """Return a digest of the text, since an edit can preserve a file's mtime and size."""
    source = files.get_source(path)
    return hash_text(source.text if source else f"\0{files.unreadable[path].cause}")
