"""Tracks one axis through operations that compute each index along it independently."""

import ast

from compilefix.dataflow.effects import is_stateless_call
from compilefix.dataflow.observations import get_observed_rank, get_observed_shapes
from compilefix.dataflow.operations import get_operation, is_observed_tensor
from compilefix.dataflow.selections import get_selection, is_viewed_as_rows
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import (
    get_indices,
    get_keyword,
    get_number,
    get_string,
    is_ellipsis,
    is_full_slice,
    is_literal,
    is_none,
    split_method_call,
)
from compilefix.torch_model.layers import ELEMENTWISE_LAYERS, LAST_AXIS_LAYERS
from compilefix.torch_model.operators import Trait, has_trait

AXIS_COMES_THIRD = ("norm", "vector_norm", "normalize", "cosine_similarity")
INDEXING_OPERATIONS = ("gather", "scatter")


def get_row_operation(scope: Scope, node: ast.expr) -> tuple[str, list[ast.expr]]:
    """Return the name and operands of `node`. A stateless torch layer has the name `layer`."""
    operation = get_operation(scope, node)
    if operation.name in ("cat", "stack"):
        return operation.name, [
            *getattr(operation.operands[0], "elts", ()),
            *operation.operands[1:],
        ]
    if operation.name or not isinstance(node, ast.Call):
        return operation.name, list(operation.operands[: 1 if operation.has(Trait.CAST) else None])
    receiver, method = split_method_call(node) or (node, "")
    if method == "scatter_" and is_observed_tensor(scope, receiver) and not node.keywords:
        return "scatter", [receiver, *node.args]
    kinds = _get_layer_classes(scope, node)
    is_layer = (
        kinds
        and kinds <= LAST_AXIS_LAYERS | ELEMENTWISE_LAYERS | {"Sequential"}
        and is_stateless_call(scope, node)
    )
    return ("layer", node.args) if is_layer else ("", [])


def has_row_weights(scope: Scope, node: ast.expr) -> bool:
    return isinstance(node, ast.Call) and bool(_get_layer_classes(scope, node) & LAST_AXIS_LAYERS)


def map_axis(scope: Scope, node: ast.expr, part: ast.expr, axis: int) -> int | None:
    """Return the result's index for `axis` of the operand `part`; None if rows are combined."""
    name, parts = get_row_operation(scope, node)
    before, after = get_observed_rank(scope, part), get_observed_rank(scope, node)
    if before is None or after is None:
        return axis if has_trait(name, Trait.POINTWISE) else None
    if has_trait(name, Trait.POINTWISE) or is_unreduced_loss(scope, node):
        return axis + after - before
    if name == "layer":
        return axis if axis < before - 1 or not has_row_weights(scope, node) else None
    if name in ("matmul", "mm", "linear"):
        is_by_matrix = part is parts[0] and get_observed_rank(scope, parts[1]) == 2
        return axis if is_by_matrix and axis < before - 1 else None
    if name == "basic_index" and isinstance(node, ast.Subscript):
        return _map_indexed_axis(node, axis, before)
    if name in ("t", "T") and before == 2:
        return 1 - axis
    if name in ("view", "reshape", "flatten"):
        sizes = list(map(get_number, parts[1:]))
        if axis == 0 and is_viewed_as_rows(scope, part):
            found = get_selection(scope, part)
            whole = found.tensor if found and found.tensor and before == 1 else part
            widths = {
                (shape or ())[-1:] for n in (whole, node) for shape in get_observed_shapes(scope, n)
            }
            spans_rows = (
                found and found.count_axes(scope) == (get_observed_rank(scope, whole) or 0) - 1
            )
            if len(widths) == 1 and (before == 2 or spans_rows):
                return 0
        return 0 if before == 1 and sizes in ([], [-1], [-1, 1]) else None
    dims = get_literal_axes(scope, node, max(before, after))
    if not dims or not is_observed_tensor(scope, node):
        return None
    if name in ("unsqueeze", "stack"):
        return axis + (dims[0] <= axis)
    if name == "transpose":
        return sum(dims) - axis if axis in dims else axis
    is_axis_wise = has_trait(name, Trait.REDUCTION | Trait.AXIS_WISE)
    if (is_axis_wise or name in ("squeeze", "cat", *INDEXING_OPERATIONS)) and axis not in dims:
        return axis - sum(dim < axis for dim in dims) * (after < before)
    return None


def get_axis_arguments(scope: Scope, node: ast.expr) -> list[ast.expr]:
    """Return the arguments that specify the axes of the operation `node`."""
    if not isinstance(node, ast.Call):
        return []
    operation, options = get_operation(scope, node), {option.value for option in node.keywords}
    given = [
        part
        for part in operation.operands or get_row_operation(scope, node)[1]
        if part not in options
    ]
    if named := get_keyword(node, "dim") or get_keyword(node, "axis"):
        return [named]
    position = 2 if operation.name in AXIS_COMES_THIRD else 1
    return given[position : position + 1 + (operation.name == "transpose")]


def get_literal_axes(scope: Scope, node: ast.expr, width: int) -> list[int]:
    """Return the non-negative axes of `node`, or nothing unless all are literals."""
    parts = [
        p for given in get_axis_arguments(scope, node) for p in getattr(given, "elts", [given])
    ]
    numbers = [ast.literal_eval(part) if is_literal(part) else None for part in parts]
    return [n % width for n in numbers if type(n) is int] if None not in numbers else []


def is_unreduced_loss(scope: Scope, node: ast.expr) -> bool:
    is_loss = get_operation(scope, node).has(Trait.LOSS)
    return (
        is_loss
        and isinstance(node, ast.Call)
        and get_string(get_keyword(node, "reduction")) == "none"
    )


def _map_indexed_axis(subscript: ast.Subscript, axis: int, rank: int) -> int | None:
    indices = get_indices(subscript)
    indices = indices if any(map(is_ellipsis, indices)) else [*indices, ast.Constant(...)]
    implicit_count = rank - (len(indices) - 1 - sum(map(is_none, indices)))
    expanded = [
        i
        for index in indices
        for i in ([ast.Slice()] * implicit_count if is_ellipsis(index) else [index])
    ]
    position = [n for n, index in enumerate(expanded) if not is_none(index)][axis]
    kept_count = sum(
        isinstance(index, ast.Slice) or is_none(index) for index in expanded[:position]
    )
    return kept_count if is_full_slice(expanded[position]) else None


def _get_layer_classes(scope: Scope, call: ast.Call) -> set[str]:
    types = (
        name for value in scope.get_observations(call.func) for name in (value.type, *value.holds)
    )
    return {name.rpartition(".")[2] if name.startswith("torch.nn.") else "" for name in types}
