"""Path patterns in gitignore syntax: `.gitignore` files, `exclude` and `per-file-ignores`."""

import functools
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from compilefix.errors import CompilefixError

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

type Gitignore = tuple[str, GitIgnoreSpec]
"""A directory with a trailing separator, and the patterns of its `.gitignore`."""


def read_gitignore(directory: Path) -> Gitignore:
    """Like git, skip an unreadable file and each invalid pattern."""
    try:
        lines = (directory / ".gitignore").read_text("utf-8-sig", errors="replace").splitlines()
    except OSError:
        lines = []
    return os.path.join(directory, ""), _compile_patterns(tuple(filter(_is_valid, lines)))


def is_ignored(path: str, gitignores: Sequence[Gitignore]) -> bool:
    """`gitignores` is ordered outermost first. The innermost one that matches `path` decides."""
    results = (spec.check_file(path.removeprefix(base)) for base, spec in reversed(gitignores))
    return next((result.include for result in results if result.include is not None), False)


def anchor_patterns(patterns: Iterable[str], directory: Path) -> list[str]:
    """Return `patterns`, with those that start with `./` or `../` made absolute in `directory`."""
    return [
        re.sub(r"^(!?)(?=\.\.?(/|$))", lambda prefix: f"{prefix[1]}{directory}/", pattern)
        for pattern in patterns
    ]


@functools.cache
def compile_setting(patterns: tuple[str, ...], root: Path) -> GitIgnoreSpec:
    """Compile the `patterns` of a setting for paths relative to `root`."""
    for pattern in patterns:
        if not _is_valid(pattern):
            raise CompilefixError(f"'{pattern}' is not a valid gitignore pattern")
    anchored = anchor_patterns(patterns, root)
    return _compile_patterns(tuple(_make_relative(pattern, root) for pattern in anchored))


def _make_relative(pattern: str, root: Path) -> str:
    """Turn an absolute path inside `root` into a pattern that is anchored at `root`."""
    negation, path = ("!", pattern[1:]) if pattern.startswith("!") else ("", pattern)
    if not os.path.isabs(path) or not (resolved := Path(path).resolve()).is_relative_to(root):
        return pattern
    return f"{negation}/{'*' if resolved == root else resolved.relative_to(root).as_posix()}"


def _is_valid(pattern: str) -> bool:
    try:
        _compile_patterns((pattern,))
    except ValueError, re.PatternError:
        return False
    return True


@functools.cache
def _compile_patterns(patterns: tuple[str, ...]) -> GitIgnoreSpec:
    from pathspec import GitIgnoreSpec  # slow to import, and often not needed

    return GitIgnoreSpec.from_lines(patterns)
