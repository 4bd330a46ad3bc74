"""The oldest torch that a project declares in its packaging and environment files."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

DECLARATION_FILES = (
    "pyproject.toml",
    "setup.py",
    "setup.cfg",
    "Pipfile",
    "pixi.toml",
    "*requirements*.txt",
    "*requirements*.in",
    "requirements/*.txt",
    "environment*.yml",
    "environment*.yaml",
)
REQUIREMENT = re.compile(
    r"""(?<![\w./-])(?:py)?torch(?![\w./-])(?:\[[\w, -]*\])?[ \t]*
    (?:=[ \t]*(?:\{[^}]*?version[ \t]*=[ \t]*)?["']|\()?  # a TOML value, as in Poetry
    (?P<specifiers>[\d<>=!~^][\w<>=!~^.*+, \t]*)""",
    re.VERBOSE | re.IGNORECASE,
)
LOWER_BOUND = re.compile(r"\s*(?:>=?|={1,3}|~=?|\^)?\s*(\d+)(?:\.(\d+))?")
COMMENT = re.compile(r"(^|\s)#.*")


def find_declared_torch(roots: Iterable[Path]) -> tuple[int, int] | None:
    """Return the lowest major and minor version that any declaration under `roots` allows."""
    paths = (path for root in roots for pattern in DECLARATION_FILES for path in root.glob(pattern))
    return min(
        (bound for path in paths if path.is_file() for bound in _read_bounds(path)), default=None
    )


def _read_bounds(path: Path) -> Iterator[tuple[int, int]]:
    # PowerShell writes `pip freeze > requirements.txt` in UTF-16, where ASCII text has NUL bytes.
    text = path.read_text("ascii", errors="ignore").replace("\0", "")
    for requirement in REQUIREMENT.finditer(COMMENT.sub("", text)):
        for specifier in requirement["specifiers"].split(","):
            if bound := LOWER_BOUND.match(specifier):
                yield int(bound[1]), int(bound[2] or 0)
