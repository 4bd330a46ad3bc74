"""Lets a file be imported without the packages that its models do not use."""

from __future__ import annotations

import ast
import builtins
import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any


class _MissingModule(types.ModuleType):
    """Stands for a package that is not installed, and fails when a model uses it."""

    is_loading = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__version__":
            raise AttributeError(name)
        return self._use()

    def _use(self, *_: Any, **__: Any) -> Any:
        if not _MissingModule.is_loading:
            raise ModuleNotFoundError(f"No module named {self.__name__!r}")
        return self

    __call__ = __getitem__ = __or__ = __ror__ = _use

    def __mro_entries__(self, _bases: object) -> tuple[type]:
        return (type("Missing", (), {"__new__": self._use}),)


@contextlib.contextmanager
def tolerate_missing_packages(parse_file: Callable[[str], ast.Module | None]) -> Iterator[None]:
    """`tree_of` parses a file if it is the project's. An import in a `try` still fails."""
    real = builtins.__import__

    def import_leniently(name: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return real(name, *args, **kwargs)
        except ModuleNotFoundError as error:
            frame = sys._getframe(1)
            tree = parse_file(frame.f_code.co_filename)
            imports = (
                s
                for s in (tree.body if tree else ())
                if isinstance(s, (ast.Import, ast.ImportFrom))
            )
            if not any(s.lineno <= frame.f_lineno <= (s.end_lineno or 0) for s in imports):
                raise
            return _MissingModule(error.name or name)

    builtins.__import__, _MissingModule.is_loading = import_leniently, True
    try:
        yield
    finally:
        _MissingModule.is_loading = False
        if builtins.__import__ is import_leniently:
            builtins.__import__ = real
