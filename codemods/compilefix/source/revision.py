"""Restores a git revision of a directory beside its working tree."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from compilefix.errors import CompilefixError
from compilefix.source.inventory import CONFIGURATION_SUFFIXES, PYTHON_SUFFIXES

COPIED_SUFFIXES = (*PYTHON_SUFFIXES, *CONFIGURATION_SUFFIXES, ".gitignore")
"""The project's files may not be links. Data and weights may."""
GITLINK_MODE, SYMLINK_MODE = "160000", "120000"


@dataclass(frozen=True)
class Revision:
    working_tree: Path
    directory: Path
    changed: frozenset[Path]
    """The files of the working tree that were added, deleted or modified since."""

    def to_old_path(self, path: Path) -> Path:
        """A path outside the repository is the same in both."""
        is_inside = path.is_relative_to(self.working_tree)
        return self.directory / path.relative_to(self.working_tree) if is_inside else path


@contextmanager
def restore_revision(path: Path, name: str, is_kept: Callable[[Path], bool]) -> Iterator[Revision]:
    """Fill a temporary directory with the repository of `path` as it was in the revision `name`.

    What git does not track is linked, since the old code may need its data. New Python files are
    left out, unless they satisfy `is_kept`.
    """
    start = path if path.is_dir() else path.parent
    root = Path(os.fsdecode(_run_git(start, "rev-parse", "--show-toplevel")).strip()).resolve()
    output = _run_git(root, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
    commit = output.decode().strip()
    changed = _list_paths(root, "diff", "--name-only", "--no-renames", commit, "--")
    untracked = _list_paths(root, "ls-files", "--others", "--exclude-standard")
    ignored = _list_paths(
        root, "ls-files", "--others", "--ignored", "--exclude-standard", "--directory"
    )
    modes = {
        entry.partition("\t")[2]: entry.partition(" ")[0]
        for entry in _list_paths(root, "ls-tree", "-r", commit)
    }
    with tempfile.TemporaryDirectory(prefix="compilefix-") as temporary:
        directory = Path(temporary).resolve() / root.name
        (directory / ".git").mkdir(parents=True)  # it marks the root of the project
        for file, mode in modes.items():
            if file in changed and mode != GITLINK_MODE:
                content = _run_git(root, "cat-file", "--filters", f"{commit}:{file}")
                _write_entry(directory / file, content, is_link=mode == SYMLINK_MODE)
            else:
                _mirror_entry(root / file, directory / file)
        added = {f for f in (changed | untracked) - modes.keys() if f.endswith(PYTHON_SUFFIXES)}
        kept = {file for file in added if is_kept(root / file)}
        for file in sorted((untracked - added) | kept | ignored):
            if Path(file).name != "__pycache__":
                _mirror_entry(root / file, directory / file)
        yield Revision(root, directory, frozenset(root / f for f in (changed | added) - kept))


def _write_entry(path: Path, content: bytes, is_link: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_link:
        path.symlink_to(os.fsdecode(content))
    else:
        path.write_bytes(content)


def _mirror_entry(source: Path, target: Path) -> None:
    # An ignored directory is listed before its files, and a sparse checkout lacks some.
    is_covered = os.path.lexists(target) or any(map(os.path.isfile, target.parents))
    if is_covered or not os.path.lexists(source):
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_symlink() or (source.is_file() and source.name.endswith(COPIED_SUFFIXES)):
        shutil.copyfile(source, target, follow_symlinks=False)
    else:
        target.symlink_to(source, target_is_directory=source.is_dir())


def _list_paths(root: Path, command: str, *arguments: str) -> set[str]:
    output = os.fsdecode(_run_git(root, command, "-z", *arguments))
    return {name.rstrip("/") for name in output.split("\0") if name}


def _run_git(directory: Path, *arguments: str) -> bytes:
    try:
        result = subprocess.run(["git", *arguments], cwd=directory, capture_output=True)
    except OSError as error:
        raise CompilefixError(f"--against needs git: {error}") from None
    if result.returncode:
        cause = result.stderr.decode(errors="replace").strip()
        raise CompilefixError(f"git {arguments[0]}: {cause}")
    return result.stdout
