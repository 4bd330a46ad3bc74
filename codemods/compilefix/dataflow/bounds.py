"""Slice bounds that are read from a tensor."""

import ast

from compilefix.dataflow.definitions import get_variable_value
from compilefix.dataflow.observations import (
    get_observed_rank,
    has_observed_dtype,
    is_observed_integer,
)
from compilefix.dataflow.operations import is_observed_tensor
from compilefix.dataflow.scalars import get_scalar_conversion
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import get_method_name, is_name, is_store, split_method_call


def find_integer_conversions(scope: Scope, bound: ast.expr) -> list[ast.Call] | None:
    """Return the calls that read `bound` from a tensor; None if it has no tensor source."""
    if is_observed_tensor(scope, bound):
        return []
    if isinstance(bound, ast.Call) and (tensor := get_integer_source(scope, bound)):
        return [bound] if has_observed_dtype(scope, tensor, "int") else None
    match bound:
        case ast.Name() if scope.get_observations(bound) and (
            value := get_number_origin(scope, bound)
        ):
            return find_integer_conversions(scope, value)
        case ast.BinOp(left, ast.Add() | ast.Sub(), right) if is_observed_integer(scope, right):
            return (
                None
                if find_integer_conversions(scope, right) is not None
                else find_integer_conversions(scope, left)
            )
    return None


def get_integer_source(scope: Scope, call: ast.expr) -> ast.expr | None:
    """Return the `t` of `t.item()`, `int(t)`, `int(t.item())` and, at rank 1, `t.tolist()`."""
    if found := get_scalar_conversion(scope, call):
        return found.tensor if found.method in ("item", "int") else None
    match call:
        case ast.Call(function, [given], []) if (
            scope.get_qualified_name(function) == "builtins.int"
        ):
            return get_integer_source(scope, given)
    receiver, method = split_method_call(call) or (call, "")
    return receiver if method == "tolist" and get_observed_rank(scope, receiver) == 1 else None


def get_number_origin(scope: Scope, read: ast.Name) -> ast.expr | None:
    """Return the value assigned to `read`, or the `t.tolist()` that its loop iterates over."""
    if value := get_variable_value(scope, read):
        return value
    if len(scope.bindings.get(read.id, ())) != 1:
        return None
    for outer in scope.get_ancestors(read):
        for loop in getattr(outer, "generators", [outer]):
            if isinstance(loop, ast.For | ast.comprehension):
                items = _find_iterable(scope, read.id, loop.target, loop.iter)
                if items and get_method_name(items) == "tolist":
                    return items
    return None


def find_number_reads(scope: Scope, origin: ast.expr) -> list[ast.Name]:
    """Return the reads of the variables whose `get_number_origin` is `origin`."""
    reads = (name for name in scope.find_nodes(ast.Name) if not is_store(name))
    return [read for read in reads if get_number_origin(scope, read) is origin]


def _find_iterable(scope: Scope, name: str, target: ast.expr, items: ast.expr) -> ast.expr | None:
    match target, items:
        case ast.Tuple([_, inner]), ast.Call(f, [given]) if (
            scope.get_qualified_name(f) == "builtins.enumerate"
        ):
            return _find_iterable(scope, name, inner, given)
        case ast.Tuple(targets), ast.Call(f, given) if (
            scope.get_qualified_name(f) == "builtins.zip"
        ):
            found = (
                _find_iterable(scope, name, *pair) for pair in zip(targets, given, strict=False)
            )
            return next(filter(None, found), None)
    return items if is_name(target, name) else None
