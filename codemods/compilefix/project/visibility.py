"""Whether code outside the project may use a function or class."""

import re
from pathlib import Path

from compilefix.errors import RewriteDeclinedError
from compilefix.project.classes import Class
from compilefix.project.project import Project, cache_per_project
from compilefix.project.scope import Scope
from compilefix.source.file import format_path

PACKAGING = {
    "pyproject.toml": re.compile(rb"^\[(project|build-system|tool\.poetry)\]", re.MULTILINE),
    "setup.py": re.compile(rb"\bsetup\("),
    "setup.cfg": re.compile(rb"^\[metadata\]", re.MULTILINE),
    "hubconf.py": re.compile(rb"\bdef "),
}
"""The packaging files, each with the pattern that marks the project as published."""


def require_private(subject: Scope | Class) -> None:
    """Decline if `subject` is in a library's public interface, whose callers are unknown."""
    if evidence := find_publishing_file(subject):
        owner = subject.owner if isinstance(subject, Scope) else None
        raise RewriteDeclinedError(
            f"{(owner or subject).name} is public in a package ({format_path(evidence)}), "
            "with unknown callers"
        )


def find_publishing_file(subject: Scope | Class) -> Path | None:
    """Return a file which shows that code outside the project may use `subject`."""
    owner = subject.owner if isinstance(subject, Scope) else None
    names = [subject.name, *([owner.name] if owner else [])]
    if any(name.startswith("_") and not name.endswith("__") for name in names):
        return None
    path = subject.module.path
    is_installed = {"site-packages", "dist-packages"} & {*path.parts}
    return _find_packaging_file(subject.project) or (path if is_installed else None)


@cache_per_project
def _find_packaging_file(project: Project) -> Path | None:
    paths = (
        (root / name, marker) for root in project.files.roots for name, marker in PACKAGING.items()
    )
    return next((p for p, marker in paths if p.is_file() and marker.search(p.read_bytes())), None)
