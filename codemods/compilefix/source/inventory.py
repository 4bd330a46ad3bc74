"""Lists the files of a project that may use its code, including those that are never edited."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from compilefix.source.discover import EXCLUDED_DIRECTORIES, is_environment
from compilefix.source.patterns import Gitignore, is_ignored, read_gitignore

CONFIGURATION_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".cfg", ".ini", ".gin")
PYTHON_SUFFIXES = (".py", ".pyw", ".ipynb")
SCRIPT_SUFFIXES = frozenset({"", ".pyx", ".ipy", ".cgi", ".sh", ".bash", ".slurm", ".sbatch"})
"""A file with one of these suffixes counts if its first `SCRIPT_PREFIX_SIZE` bytes show Python."""
SCRIPT_PREFIX_SIZE = 16_384
PYTHON_CODE = re.compile(
    rb"\A#!.*\b(python|uv run)|(^|[\"';])[ \t]*(lazy )?(import [\w.]+|from [\w.]+ c?import )", re.M
)
TOOL_DIRECTORIES = frozenset(
    {".git", ".hg", ".svn", ".jj", ".cache", ".eggs", ".history", ".ipynb_checkpoints"}
    | {".mypy_cache", ".nox", ".pixi", ".tox", ".venv"}
)


@dataclass
class Inventory:
    regular: set[Path] = field(default_factory=set)
    """Python and configuration files that are neither hidden, ignored nor linked."""
    additional: set[Path] = field(default_factory=set)
    """Every other file that contains Python code."""
    link_names: set[str] = field(default_factory=set)
    """The stems of symbolic links whose target is inside the project."""


def list_project_files(roots: Iterable[Path]) -> Inventory:
    inventory = Inventory()
    for root in roots:
        _Scanner(root, inventory).scan_root()
    inventory.additional -= inventory.regular
    return inventory


class _Scanner:
    def __init__(self, root: Path, inventory: Inventory) -> None:
        self.root, self.inventory = root, inventory
        self.followed_links: set[Path] = set()
        self.tracked = _list_tracked_files(root)

    def scan_root(self) -> None:
        self._scan_directory(self.root, (), is_regular=True)
        known = {str(path) for path in self.inventory.regular}
        for name in self.tracked or ():
            if (path := os.path.join(self.root, name)) not in known:
                is_installed = not EXCLUDED_DIRECTORIES.isdisjoint(name.split("/"))
                if not is_installed and _contains_python(path):
                    self._add_file(Path(path))

    def _scan_directory(
        self, directory: Path, gitignores: tuple[Gitignore, ...], is_regular: bool
    ) -> None:
        try:
            entries = {entry.name: entry for entry in os.scandir(directory)}
        except OSError:
            return
        if ".gitignore" in entries:
            gitignores = (*gitignores, read_gitignore(directory))
        for name, entry in entries.items():
            is_directory = entry.is_dir(follow_symlinks=False)
            is_link, suffix = entry.is_symlink(), os.path.splitext(name)[1]
            is_typical = suffix in (".py", ".ipynb", *CONFIGURATION_SUFFIXES)
            if not (is_directory or is_link or is_typical or suffix in (".pyw", *SCRIPT_SUFFIXES)):
                continue
            is_excluded = is_ignored(f"{entry.path}/" if is_directory else entry.path, gitignores)
            if is_excluded and self.tracked is not None:
                continue
            path, is_visible = directory / name, is_regular and not is_excluded
            if is_link and os.path.isdir(path):
                self._follow_directory_link(path, gitignores)
            elif is_directory:
                if self._should_scan(path):
                    self._scan_directory(path, gitignores, is_visible and name[0] != ".")
            elif is_visible and is_typical and entry.is_file(follow_symlinks=False):
                self.inventory.regular.add(path)
            elif _contains_python(entry.path):
                self._add_file(path)

    def _should_scan(self, directory: Path) -> bool:
        if directory.name in EXCLUDED_DIRECTORIES | TOOL_DIRECTORIES or is_environment(directory):
            return False
        # A hidden directory of the home directory, or a hidden checkout, is another project.
        is_foreign = self.root == Path.home() or os.path.exists(directory / ".git")
        return not (directory.name.startswith(".") and is_foreign)

    def _add_file(self, path: Path) -> None:
        target = path.resolve()
        if path.is_symlink() and target.is_relative_to(self.root):
            self.inventory.link_names.add(path.stem)
            path = target
        self.inventory.additional.add(path)

    def _follow_directory_link(self, link: Path, gitignores: tuple[Gitignore, ...]) -> None:
        """A target without a Python file at its top level is treated as a data set."""
        target = link.resolve()
        if target.is_relative_to(self.root):
            self.inventory.link_names.add(link.name)
        elif target not in self.followed_links and not self.root.is_relative_to(target):
            self.followed_links.add(target)
            if self._should_scan(link) and any(link.glob("*.py")):
                self._scan_directory(link, gitignores, is_regular=False)


def _contains_python(path: str) -> bool:
    suffix = os.path.splitext(path)[1]
    if suffix not in (*PYTHON_SUFFIXES, *SCRIPT_SUFFIXES) or not os.path.isfile(path):
        return False
    if suffix in PYTHON_SUFFIXES:
        return True
    try:
        with open(path, "rb") as stream:
            prefix = stream.read(SCRIPT_PREFIX_SIZE)
    except OSError:
        return False
    return b"\0" not in prefix and bool(PYTHON_CODE.search(prefix))


def _list_tracked_files(root: Path) -> list[str] | None:
    """Return the paths below `root` in git's index, or None if git cannot list them."""
    if not any(os.path.exists(directory / ".git") for directory in (root, *root.parents)):
        return []
    import subprocess  # slow to import, and not needed outside a repository

    # `core.fsmonitor` can name a program, and a git hook exports the location of its repository.
    command = ["git", "-c", "core.fsmonitor=false", "ls-files", "-z", "--recurse-submodules"]
    inherited = ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
    environment = {name: value for name, value in os.environ.items() if name not in inherited}
    try:
        listing = subprocess.run(
            command, cwd=root, env=environment, capture_output=True, check=True
        ).stdout
    except OSError, subprocess.CalledProcessError:
        return None
    return os.fsdecode(listing).split("\0")[:-1]
