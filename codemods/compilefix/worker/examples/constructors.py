"""Observes or changes the arguments with which the project's modules are constructed."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from compilefix.worker.examples.signatures import get_signature


@contextlib.contextmanager
def intercept_constructor(
    cls: Any, callback: Callable[[nn.Module, inspect.BoundArguments], None]
) -> Iterator[None]:
    """Pass the arguments of each `cls.__init__` to `callback`, which may change them."""
    constructor = vars(cls)["__init__"]
    signature = get_signature(constructor)

    @functools.wraps(constructor)
    def construct(*args: Any, **kwargs: Any) -> None:
        bound = signature.bind(*args, **kwargs)
        callback(args[0], bound)
        constructor(*bound.args, **bound.kwargs)

    cls.__init__ = construct
    try:
        yield
    finally:
        cls.__init__ = constructor
