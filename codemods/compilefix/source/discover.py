"""Finds the source files under the input paths, and their project and import roots."""

import os
from collections.abc import Container, Iterable, Iterator
from pathlib import Path

from compilefix.errors import CompilefixError
from compilefix.source.formats import SUFFIXES
from compilefix.source.patterns import Gitignore, is_ignored, read_gitignore

PROJECT_MARKERS = ("pyproject.toml", "setup.py", "setup.cfg", ".git")
ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")
EXCLUDED_DIRECTORIES = frozenset({"__pycache__", "node_modules", "site-packages", "dist-packages"})

Ignores = tuple[Gitignore, ...]


def find_python_files(paths: Iterable[Path], buffer_paths: Container[Path] = ()) -> list[Path]:
    """Return the source files under `paths`. An explicitly named file may have any suffix."""
    files: set[Path] = set()
    for input_path in paths:
        path = input_path.resolve()
        if path.is_dir():
            files.update(walk_files(path, SUFFIXES, _find_parent_gitignores(path)))
        elif path.exists() or path in buffer_paths:
            files.add(path)
        else:
            raise CompilefixError(f"{input_path}: no such file or directory")
    return sorted(files, key=lambda file: file.parts)


def find_import_root(path: Path) -> Path:
    """Return the directory that must be on `sys.path` to import `path`."""
    directory = path if path.is_dir() else path.parent
    while (directory / "__init__.py").exists() and directory != directory.parent:
        directory = directory.parent
    return directory


def get_dotted_name(path: Path) -> str:
    parts = path.relative_to(find_import_root(path)).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


def find_project_root(path: Path) -> Path:
    """Return the directory whose files may use the code at `path`."""
    start = find_import_root(path)
    for directory in (start, *start.parents):
        if directory.name in EXCLUDED_DIRECTORIES:  # an installed package is a project of its own
            return (
                start if directory != start else start.joinpath(*path.relative_to(start).parts[:1])
            )
        if directory != Path.home() and any(
            (directory / name).exists() for name in PROJECT_MARKERS
        ):
            return directory
    return start


def walk_files(directory: Path, suffixes: tuple[str, ...], ignores: Ignores = ()) -> Iterator[Path]:
    """Yield the files under `directory`.

    Links, hidden directories, environments and paths that git ignores are skipped.
    """
    try:
        entries = {entry.name: entry for entry in os.scandir(directory)}
    except OSError:
        return
    if ".gitignore" in entries:
        ignores = (*ignores, read_gitignore(directory))
    for name, entry in entries.items():
        is_directory = entry.is_dir(follow_symlinks=False)
        if not (is_directory or name.endswith(suffixes)):
            continue
        if is_ignored(f"{entry.path}/" if is_directory else entry.path, ignores):
            continue
        if entry.is_file(follow_symlinks=False):
            yield directory / name
        elif is_directory and _may_contain_source(directory / name):
            yield from walk_files(directory / name, suffixes, ignores)


def is_environment(directory: Path) -> bool:
    return any(os.path.exists(directory / marker) for marker in ENVIRONMENT_MARKERS)


def _find_parent_gitignores(directory: Path) -> Ignores:
    """Return the repository's gitignores above `directory`, except those that match it."""
    repository_root = next(
        (parent for parent in (directory, *directory.parents) if (parent / ".git").exists()),
        directory,
    )
    parents = (
        parent for parent in reversed(directory.parents) if parent.is_relative_to(repository_root)
    )
    gitignores = (read_gitignore(parent) for parent in parents if (parent / ".gitignore").is_file())
    return tuple(
        (base, spec)
        for base, spec in gitignores
        if not spec.match_file(f"{directory}/".removeprefix(base))
    )


def _may_contain_source(directory: Path) -> bool:
    if directory.name.startswith(".") or directory.name in EXCLUDED_DIRECTORIES:
        return False
    return not is_environment(directory)
