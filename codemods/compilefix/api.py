"""The commands, as functions. Without `settings`, each reads the project's pyproject.toml."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path

from compilefix.configuration import load_settings
from compilefix.engine import checking
from compilefix.engine.request import Lines, Request
from compilefix.errors import CompilefixError
from compilefix.report import Report, Rewrite
from compilefix.settings import Settings

AnyPath = str | PathLike[str]
Progress = Callable[[str], None]


def check(
    paths: Sequence[AnyPath],
    settings: Settings | None = None,
    *,
    buffers: Mapping[Path, bytes] | None = None,
) -> Report:
    """Return the static findings in `paths`.

    Runs no user code and imports neither torch nor libcst. `buffers` maps paths to unsaved content
    that overrides the files on disk.
    """
    request = Request(
        list(map(Path, paths)), settings or _load_nearest_settings(paths), buffers or {}
    )
    return checking.run_check(request)


def apply(
    paths: Sequence[AnyPath],
    settings: Settings | None = None,
    *,
    write: bool = True,
    buffers: Mapping[Path, bytes] | None = None,
    lines: Lines | None = None,
    review: Callable[[Rewrite], bool] | None = None,
    progress: Progress = lambda _: None,
) -> Report:
    """Rewrite, validate and, unless `write` is false, write.

    `lines` limits the rewrites to those that start in a selection. `review` is called with each
    validated rewrite, and `progress` with a description of each step.
    """
    from compilefix.engine.repair import run_repair  # it imports libcst
    from compilefix.source.writing import recover_interrupted_writes
    from compilefix.validation.examples import parse_example

    if write and buffers:
        raise CompilefixError(
            "`buffers` cannot be written; pass write=False and use Report.changes"
        )
    if write:
        recover_interrupted_writes(list(map(Path, paths)))
    settings = settings or _load_nearest_settings(paths)
    examples = list(dict.fromkeys(map(parse_example, settings.examples)))
    extra_paths = [Path(example.path) for example in examples]
    request = Request(list(map(Path, paths)), settings, buffers or {}, lines, extra_paths)
    return run_repair(request, examples, write, review, progress)


def verify(
    old: AnyPath,
    new: AnyPath | None = None,
    settings: Settings | None = None,
    *,
    against: str | None = None,
    progress: Progress = lambda _: None,
) -> Report:
    """Validate an external edit: `new` against `old`, or one path against a git revision."""
    from compilefix.engine.verification import verify_against, verify_paths

    settings = settings or _load_nearest_settings([old])
    if new is not None and against is None:
        return verify_paths(Path(old), Path(new), settings, progress)
    if new is None and against is not None:
        return verify_against(Path(old), against, settings, progress)
    raise CompilefixError("verify takes either OLD NEW, or PATH --against REVISION")


def _load_nearest_settings(paths: Sequence[AnyPath]) -> Settings:
    return load_settings(Path(next(iter(paths), ".")))
