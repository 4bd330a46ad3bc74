"""Settings from `[tool.compilefix]` in pyproject.toml."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from compilefix.errors import CompilefixError, suggest_spelling
from compilefix.settings import Settings
from compilefix.source.file import format_path
from compilefix.source.patterns import anchor_patterns


def _is_string_list(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


TYPE_CHECKS: dict[str, Callable[[Any], bool]] = {
    "a list of strings": _is_string_list,
    "a string": lambda value: isinstance(value, str),
    "true or false": lambda value: isinstance(value, bool),
    "an integer": lambda value: type(value) is int,
    "a number": lambda value: type(value) in (int, float),
    "a table of lists": lambda value: (
        isinstance(value, dict) and all(map(_is_string_list, value.values()))
    ),
}
KEY_TYPES = {
    **dict.fromkeys(("select", "ignore", "exclude", "examples", "targets"), "a list of strings"),
    **dict.fromkeys(
        ("run", "python", "device", "output-format", "min-torch", "backend"), "a string"
    ),
    **dict.fromkeys(
        ("unsafe-fixes", "validate", "benchmark", "absolute-paths", "cache"), "true or false"
    ),
    "jobs": "an integer",
    "timeout": "a number",
    "per-file-ignores": "a table of lists",
}


def load_settings(path: str | Path = ".", **overrides: Any) -> Settings:
    """Load the nearest `[tool.compilefix]` table at or above `path`, and apply `overrides`."""
    start = Path(path).resolve()
    files = (directory / "pyproject.toml" for directory in (start, *start.parents))
    tables = ((file, _read_table(file)) for file in files if file.is_file())
    file, table = next(((f, t) for f, t in tables if t is not None), (None, {}))
    if not file:
        return Settings(**overrides)
    if overrides.keys() & {"examples", "run"} or overrides.get("validate") is False:
        table = {key: value for key, value in table.items() if key not in ("examples", "run")}
    if "exclude" in overrides:
        overrides["exclude"] = anchor_patterns(overrides["exclude"], Path.cwd())
    values = {key.replace("-", "_"): value for key, value in table.items()}
    values["examples"] = [str(file.parent / example) for example in values.get("examples", ())]
    if Path(values.get("python", "")).parent != Path():
        values["python"] = str(file.parent / values["python"])
    working_directory = file.parent if values["examples"] or "run" in values else None
    return Settings(
        **{**values, "root": file.parent, "working_directory": working_directory, **overrides}
    )


def _read_table(file: Path) -> Any:
    data = file.read_bytes()
    if b"compilefix" not in data:
        return None
    import tomllib  # slow to import, and most projects have no table

    try:
        table = tomllib.loads(data.decode("utf-8-sig")).get("tool", {}).get("compilefix")
    except ValueError as error:
        raise CompilefixError(f"{format_path(file)}: {error}") from None
    for key, value in (table or {}).items():
        if key not in KEY_TYPES:
            hint = (
                suggest_spelling(key, KEY_TYPES) or f"the keys are {', '.join(sorted(KEY_TYPES))}"
            )
            raise CompilefixError(
                f"{format_path(file)}: [tool.compilefix] has no key {key!r}; {hint}"
            )
        if not TYPE_CHECKS[KEY_TYPES[key]](value):
            raise CompilefixError(f"{format_path(file)}: {key} must be {KEY_TYPES[key]}")
    return table
