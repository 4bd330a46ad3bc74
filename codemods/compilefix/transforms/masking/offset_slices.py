"""Turns a slice of fixed length, whose start is held in a tensor, into an index."""

import ast

from compilefix.analysis.conditions import get_converted_tensor
from compilefix.dataflow.definitions import find_uses, is_rebound, resolve_value
from compilefix.dataflow.effects import require_hoistable, require_speculatable
from compilefix.dataflow.numbers import accepts_tensor
from compilefix.dataflow.observations import (
    get_observed_rank,
    has_observed_dtype,
    is_observed_integer,
)
from compilefix.dataflow.operations import is_basic_index, is_observed_tensor
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.protocol.allowances import Allowance
from compilefix.syntax.nodes import find_names, get_indices, is_same_code
from compilefix.syntax.templates import Expression, build_expression, copy_tree, substitute
from compilefix.transforms.assertions import build_unsafe_assertion
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.regions import add_fork
from compilefix.transforms.simplifier import clone_if_aliased


def get_offset_tensor(scope: Scope, start: ast.expr) -> ast.expr | None:
    if is_observed_tensor(scope, start):
        return start
    match resolve_value(scope, start):
        case ast.Call(function, [operand]) if scope.get_qualified_name(function) == "builtins.int":
            return get_offset_tensor(scope, operand)
        case value:
            return get_converted_tensor(scope, value)


def get_slice_length(scope: Scope, piece: ast.Slice) -> ast.expr | None:
    """Return the `length` of `start : start + length`."""
    match piece.upper and not piece.step and resolve_value(scope, piece.upper):
        case ast.BinOp(start, ast.Add(), length) if piece.lower and is_same_code(
            start, piece.lower
        ):
            names = (*find_names(start), *find_names(length))
            is_current = not any(is_rebound(scope, name.id, length, piece) for name in names)
            return length if is_current and is_observed_integer(scope, length) else None
    return None


def get_sliced_subscript(scope: Scope, piece: ast.Slice) -> ast.Subscript:
    return next(outer for outer in scope.get_ancestors(piece) if isinstance(outer, ast.Subscript))


def replace_slices_with_index(start: ast.expr, pieces: list[ast.Slice], draft: Draft) -> str:
    scope, offset = draft.scope, get_offset_tensor(draft.scope, start)
    if not pieces:
        raise RewriteDeclinedError("the slice's length depends on the data")
    if not offset or not has_observed_dtype(scope, offset, "int64", "int32"):
        raise RewriteDeclinedError("the offset was not seen to be an integer")
    require_speculatable(scope, offset)
    variable = scope.get_assignment_target(start)
    code: Expression = clone_if_aliased(scope, offset) if variable else copy_tree(offset)
    code = t"{code}.reshape([])" if get_observed_rank(scope, offset) else code
    if variable:
        _require_only_bounds(scope, variable, pieces)
        draft.replace(start, code)
    for piece in pieces:
        _replace_slice(draft, piece, variable or code)
    draft.assume(offset)
    add_fork(draft, [start, *pieces])
    return "in captured runs, the slice is an index that is computed from the offset"


def _require_only_bounds(scope: Scope, variable: ast.expr, pieces: list[ast.Slice]) -> None:
    if not isinstance(variable, ast.Name):
        raise RewriteDeclinedError("the offset is stored as a number")
    for use in find_uses(scope, variable):
        if any(piece in scope.get_ancestors(use) for piece in pieces) or accepts_tensor(scope, use):
            continue
        outer = scope.get_parent(use)
        if not (isinstance(outer, ast.BinOp) and (end := scope.get_assignment_target(outer))):
            raise RewriteDeclinedError(f"{variable.id} is also needed as a Python number")
        _require_only_bounds(scope, end, pieces)


def _replace_slice(draft: Draft, piece: ast.Slice, start: Expression) -> None:
    scope, length = draft.scope, get_slice_length(draft.scope, piece)
    subscript = get_sliced_subscript(scope, piece)
    if not all(
        is_basic_index(scope, index) for index in get_indices(subscript) if index is not piece
    ):
        raise RewriteDeclinedError("another index of it is a tensor")
    assert length
    for part in (subscript.value, length):
        require_speculatable(scope, part)
    written = scope.get_assigned_value(subscript)
    if not (
        is_observed_tensor(scope, written) if written else _is_broadcast_operand(scope, subscript)
    ):
        raise RewriteDeclinedError(
            "the slice may be cut short at the end, which an index cannot be"
        )
    require_hoistable(scope, subscript)
    draft.allow(Allowance.CHECKED_ASSUMPTION, "the slice has its full length")
    tensor, length = copy_tree(subscript.value), copy_tree(length)
    is_whole = t"({start} >= 0) | ({start} + {length} < 0)"  # an index would wrap around
    check = build_unsafe_assertion(draft, is_whole, "the slice is cut short")
    draft.insert_before(scope.get_statement(subscript), check)
    index = build_expression(t"{start} + torch.arange({length}, device={tensor}.device)")
    draft.replace(subscript, substitute(subscript, lambda part: index if part is piece else None))
    if written:  # unlike a slice, an index does not convert what it is given
        draft.replace(written, t"{written}.to({tensor}.dtype)")


def _is_broadcast_operand(scope: Scope, node: ast.expr) -> bool:
    """Return whether `node` is only combined elementwise with tensors of at least its rank."""
    outer = scope.get_parent(node)
    if isinstance(variable := scope.get_assignment_target(node), ast.Name):
        return all(_is_broadcast_operand(scope, use) for use in find_uses(scope, variable))
    if not isinstance(outer, ast.BinOp) or isinstance(outer.op, ast.MatMult):
        return False
    other = outer.right if outer.left is node else outer.left
    return (get_observed_rank(scope, other) or 0) >= (get_observed_rank(scope, node) or 1)
