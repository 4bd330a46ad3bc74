"""What validation observed of an expression. An observation holds only for the inputs that ran.

A rewrite may depend on one only behind a guard: see `Draft.assume`. `facts` has what is proven.
"""

import ast

from compilefix.dataflow.definitions import resolve_value
from compilefix.project.scope import Scope
from compilefix.protocol.observations import Value
from compilefix.syntax.nodes import (
    get_arguments,
    get_last_name,
    get_method_name,
    get_string,
    is_literal,
    is_same_code,
)
from compilefix.torch_model.types import NUMBERS, TENSOR


def is_observed_as(scope: Scope, node: ast.AST, *types: str) -> bool:
    """Return whether `node` ran, and always had one of `types`."""
    observed = scope.get_observations(node)
    return bool(observed) and all(value.type in types for value in observed)


def has_observed_dtype(scope: Scope, node: ast.AST, *fragments: str) -> bool:
    """Return whether `node` ran, and the name of its dtype always had one of `fragments`."""
    dtypes = [value.dtype or "" for value in scope.get_observations(node)]
    return bool(dtypes) and all(any(part in dtype for part in fragments) for dtype in dtypes)


def is_observed_floating(scope: Scope, node: ast.AST) -> bool:
    return has_observed_dtype(scope, node, "float")


def get_observed_dtypes(scope: Scope, node: ast.AST) -> set[str]:
    """Return names such as `int64`; none unless `node` was always a tensor."""
    observed = scope.get_observations(node) if is_observed_as(scope, node, TENSOR) else ()
    return {str(value.dtype).removeprefix("torch.") for value in observed}


def get_observed_shapes(scope: Scope, node: ast.AST) -> set[tuple[int, ...] | None]:
    return {value.shape for value in scope.get_observations(node)}


def get_observed_rank(scope: Scope, node: ast.AST) -> int | None:
    """Return the number of dimensions, if it was always the same. A Python value has 0."""
    ranks = {len(value.shape or ()) for value in scope.get_observations(node)}
    return 0 if isinstance(node, ast.Constant) else ranks.pop() if len(ranks) == 1 else None


def find_observations(scope: Scope, node: ast.expr) -> tuple[Value, ...]:
    """Return the observations of `node` or, if it never ran, of another read with the same code."""
    reads = (
        n for n in scope.nodes_by_name.get(get_last_name(node) or "", ()) if is_same_code(n, node)
    )
    return next(filter(None, map(scope.get_observations, (node, *reads))), ())


def is_observed_number(scope: Scope, node: ast.expr) -> bool:
    is_constant = is_literal(node) and isinstance(ast.literal_eval(node), int | float)
    return is_constant or is_observed_as(scope, node, *NUMBERS, "builtins.bool")


def is_observed_integer(scope: Scope, node: ast.expr) -> bool:
    """For code that never ran, the syntax decides."""
    if scope.get_observations(node):
        return is_observed_as(scope, node, "builtins.int")
    match resolve_value(scope, node):
        case ast.Constant(value):
            return type(value) is int
        case ast.UnaryOp(ast.USub(), operand):
            return is_observed_integer(scope, operand)
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.FloorDiv(), right):
            return is_observed_integer(scope, left) and is_observed_integer(scope, right)
        case ast.Subscript(sizes, index):
            return is_shape_query(sizes) and not isinstance(index, ast.Slice)
        case ast.Call(ast.Attribute(attr="size"), [_]):
            return True
        case ast.Call(function):
            return scope.get_qualified_name(function) in ("builtins.len", "builtins.int")
    return False


def is_observed_device(scope: Scope, node: ast.expr) -> bool:
    if scope.get_observations(node):
        return is_observed_as(scope, node, "torch.device", "builtins.str")
    return is_device_by_source(scope, node)


def is_device_by_source(scope: Scope, node: ast.expr) -> bool:
    value = resolve_value(scope, node)
    name = get_last_name(value.func if isinstance(value, ast.Call) else value) or ""
    return name.lower() == "device" or get_string(value) is not None


def is_shape_query(node: ast.expr) -> bool:
    """Return whether `node` is `x.shape` or `x.size()`."""
    if isinstance(node, ast.Call):
        return get_method_name(node) == "size" and not get_arguments(node)
    return isinstance(node, ast.Attribute) and node.attr == "shape"
