"""Reads signatures, and fits named arguments to one that a rewrite may have changed."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, MethodType
from typing import Any

from compilefix.worker.values.structures import iter_members


def get_signature(
    function: Callable[..., Any], with_annotations: bool = False
) -> inspect.Signature:
    """Return the signature of `function`, even if its annotations name something undefined.

    From Python 3.14 on, `inspect.signature` evaluates annotations, which also resolves the lazy
    imports in them. Only `with_annotations` does so here; an undefined name is a `ForwardRef`.
    """
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        inspected = function if with_annotations else _copy_without_annotations(function)
        return inspect.signature(inspected, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)


def _copy_without_annotations(function: Any) -> Any:
    if isinstance(function, MethodType):
        return MethodType(_copy_without_annotations(function.__func__), function.__self__)
    if isinstance(function, functools.partial):
        inner = _copy_without_annotations(function.func)
        return functools.partial(inner, *function.args, **function.keywords)
    if not isinstance(function, FunctionType) or hasattr(function, "__signature__"):
        return function
    if hasattr(function, "__wrapped__"):
        return _copy_without_annotations(function.__wrapped__)
    copy = FunctionType(function.__code__, {}, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def bind_arguments(
    function: Callable[..., Any], named: Mapping[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Positional as far as possible. A new parameter gets the field that it is named after."""
    parameters = get_signature(function).parameters
    unplaced = {name: value for name, value in named.items() if name not in parameters}
    fields = {
        key: field for name, value in unplaced.items() for key, field in _iter_fields(name, value)
    }
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    has_gap = False
    for name, parameter in parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            kwargs.update({**named.get(name, {}), **unplaced})
        elif parameter.kind is parameter.VAR_POSITIONAL:
            args += named.get(name, ())
        elif name not in named and name not in fields:
            has_gap = True
        elif has_gap or parameter.kind is parameter.KEYWORD_ONLY:
            kwargs[name] = {**fields, **named}[name]
        else:
            args.append({**fields, **named}[name])
    return tuple(args), kwargs


def _iter_fields(name: str, holder: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield each field under its names: `meta_mask` and `batch_meta_mask` for `batch.meta.mask`."""
    for step, value in iter_members(holder) if depth < 3 else ():
        key = step.strip(".[]'")
        for spelling in (key, f"{name}_{key}"):
            yield spelling, value
            inner = _iter_fields(spelling, value, depth + 1)
            yield from (found for found in inner if found[0].startswith(f"{spelling}_"))
