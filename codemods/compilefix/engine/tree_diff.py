"""Which files an edit has modified, added, deleted or moved."""

import difflib
import filecmp
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from compilefix.project.module import Module
from compilefix.project.project import Project
from compilefix.source.discover import walk_files
from compilefix.source.inventory import PYTHON_SUFFIXES

MIN_MOVE_SIMILARITY = 0.5
DOCUMENT_SUFFIXES = (".md", ".rst", ".txt", ".png", ".jpg", ".svg", ".gif", ".pdf", ".html", ".pyc")
"""No model's behaviour is expected to depend on these. If one does, its runs still show that."""


@dataclass(frozen=True)
class FileEdit:
    """One side is None for a file that was added or deleted."""

    old: Module | None
    new: Module | None


@dataclass(frozen=True)
class TreeDiff:
    moved_paths: dict[Path, Path]
    """The new path of each Python file of the old tree, whether it exists or not."""
    edits: list[FileEdit]
    resources: list[tuple[Path, Path]]
    """The old and the new path of each other file that differs, such as a configuration."""


def compare_trees(
    old: Project, new: Project, roots: tuple[Path, Path], candidates: Iterable[Path] | None
) -> TreeDiff:
    """`roots` are two files or two directories. `candidates` are all that may differ in the new."""
    old_root, new_root = roots
    old_files, new_files = (
        {path for path in project.files.python_paths if path.is_relative_to(root)}
        for project, root in zip((old, new), roots, strict=True)
    )
    moved = {path: new_root / path.relative_to(old_root) for path in sorted(old_files)}
    added = sorted(new_files - set(moved.values()))
    for path in [path for path in moved if moved[path] not in new_files]:
        if target := _find_move_target(old, new, path, moved[path], added):
            added.remove(target)
            moved[path] = target
    edits = [FileEdit(None, _parse_file(new, path)) for path in added]
    for path, target in moved.items():
        if target not in new_files:
            edits.append(FileEdit(_parse_file(old, path), None))
        elif _read_text(old, path) != _read_text(new, target):
            edits.append(FileEdit(_parse_file(old, path), _parse_file(new, target)))
    return TreeDiff(moved, edits, list(_find_changed_resources(roots, candidates)))


def _find_move_target(
    old: Project, new: Project, path: Path, expected: Path, added: list[Path]
) -> Path | None:
    def get_module_path(file: Path) -> Path:
        return file.parent if file.stem == "__init__" else file.with_suffix("")

    def measure_similarity(file: Path) -> float:
        if get_module_path(file) == get_module_path(expected):
            return 1.0
        before, after = _read_text(old, path).splitlines(), _read_text(new, file).splitlines()
        return difflib.SequenceMatcher(None, before, after).quick_ratio()

    best = max(added, key=measure_similarity, default=None)
    return best if best and measure_similarity(best) >= MIN_MOVE_SIMILARITY else None


def _find_changed_resources(
    roots: tuple[Path, Path], candidates: Iterable[Path] | None
) -> Iterator[tuple[Path, Path]]:
    if candidates is None:
        names = {path.relative_to(root) for root in roots for path in walk_files(root, ("",))}
    else:
        names = {path.relative_to(roots[1]) for path in candidates if path.is_relative_to(roots[1])}
    for name in sorted(names):
        old, new = (root / name for root in roots)
        is_hidden = any(part.startswith(".") for part in name.parts)
        if is_hidden or name.suffix in ("", *PYTHON_SUFFIXES, *DOCUMENT_SUFFIXES):
            continue
        if not (old.is_file() and new.is_file() and filecmp.cmp(old, new, shallow=False)):
            yield old, new


def _read_text(project: Project, path: Path) -> str:
    source = project.get_source(path)
    return source.text if source else path.read_bytes().decode("latin-1")


def _parse_file(project: Project, path: Path) -> Module:
    if not (module := project.get_module(path)):
        raise project.files.unreadable[path]
    return module
