"""Indexing whose result has a data-dependent size."""

import ast
from dataclasses import dataclass, replace
from typing import Literal

from compilefix.dataflow.aliases import find_mutated_values
from compilefix.dataflow.bounds import find_integer_conversions
from compilefix.dataflow.definitions import is_rebound, resolve_value
from compilefix.dataflow.observations import (
    get_observed_rank,
    get_observed_shapes,
    has_observed_dtype,
)
from compilefix.dataflow.operations import (
    get_operation,
    is_basic_index,
    is_observed_boolean,
    is_observed_tensor,
)
from compilefix.errors import RewriteDeclinedError
from compilefix.project.project import cache_per_project
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import (
    get_indices,
    get_keyword,
    get_last_name,
    get_number,
    is_ellipsis,
    is_full_slice,
    is_name,
    is_none,
)
from compilefix.torch_model.operators import Trait

FLATTENING_ARGUMENTS = {
    "squeeze": ([], [1], [-1]),
    "view": ([-1],),
    "reshape": ([-1],),
    "flatten": ([],),
}


@dataclass(frozen=True)
class Selection:
    """`tensor[mask]`, `tensor[positions_of_a_mask]`, `tensor[:bound]` or `tensor[bound:]`."""

    node: ast.expr
    tensor: ast.expr | None
    """None where rows are made and not picked, as by `torch.arange(bound)`."""
    index: ast.expr
    axis: int = 0
    """That of the result along which the rows lie."""
    kind: Literal["mask", "before", "after"] = "mask"
    others: tuple[ast.expr | None, ...] = ()
    """The plain indices, with None in the place of this one."""
    is_broadcast: bool = False
    """Whether the mask lines up with the last dimensions, as for `masked_select`."""

    def count_axes(self, scope: Scope) -> int | None:
        """Return how many axes of `tensor` the index consumes."""
        is_mask = self.kind == "mask"
        return (
            get_observed_rank(scope, get_listed_mask(scope, self.index) or self.index)
            if is_mask
            else 1
        )


def get_listed_mask(scope: Scope, node: ast.expr) -> ast.expr | None:
    """Return the mask whose nonzero indices `node` holds, as in `torch.where(mask)`."""
    if not may_list_positions(scope):
        return None
    node = resolve_value(scope, node)
    match node:
        case ast.Subscript(whole, ast.Constant(0)):
            return _keep_if_flat(scope, _get_nonzero_mask(scope, whole, as_tuple=True))
        case ast.Subscript(whole, ast.Tuple([rows, ast.Constant(0)])) if is_full_slice(rows):
            return _keep_if_flat(scope, _get_nonzero_mask(scope, whole, as_tuple=False))
        case ast.Call(ast.Attribute(whole, method), sizes, []) if list(
            map(get_number, sizes)
        ) in FLATTENING_ARGUMENTS.get(method, ()):
            return _keep_if_flat(scope, _get_nonzero_mask(scope, whole, as_tuple=False))
    return _get_nonzero_mask(scope, node, as_tuple=True)


def parse_nonzero(scope: Scope, node: ast.expr) -> tuple[ast.Call, ast.expr, bool]:
    """Return the `nonzero` call in `node`, its mask, and whether it returns a tuple."""
    parts = (part for part in ast.walk(node) if isinstance(part, ast.Call))
    call = next(part for part in parts if get_operation(scope, part).name == "nonzero")
    requested = get_keyword(call, "as_tuple") or ast.Constant(get_last_name(call.func) == "where")
    if not isinstance(requested, ast.Constant):
        raise RewriteDeclinedError("whether it gives a tuple is computed")
    return call, get_operation(scope, call).operands[0], bool(requested.value)


@cache_per_project
def may_list_positions(scope: Scope) -> bool:
    """Return whether `scope` calls `nonzero`. Most functions can be skipped by this test."""
    called = (
        (scope.get_qualified_name(c.func) or get_last_name(c.func) or "", c)
        for c in scope.find_nodes(ast.Call)
    )
    return any(
        name.endswith(("nonzero", "where")) and get_operation(scope, call).name == "nonzero"
        for name, call in called
    )


def _get_nonzero_mask(scope: Scope, node: ast.expr, as_tuple: bool) -> ast.expr | None:
    operation = get_operation(scope, node)
    if operation.name != "nonzero" or not isinstance(node, ast.Call):
        return None
    requested = getattr(
        get_keyword(node, "as_tuple"), "value", scope.get_qualified_name(node.func) == "torch.where"
    )
    return operation.operands[0] if requested is as_tuple else None


def _keep_if_flat(scope: Scope, mask: ast.expr | None) -> ast.expr | None:
    return mask if mask and get_observed_rank(scope, mask) == 1 else None


def is_mask(scope: Scope, node: ast.expr) -> bool:
    if scope.get_observations(node):
        return has_observed_dtype(scope, node, "bool", "uint8") and bool(
            get_observed_rank(scope, node)
        )
    return is_observed_boolean(scope, node)


@cache_per_project
def get_selection(scope: Scope, node: ast.AST) -> Selection | None:
    if isinstance(node, ast.Call):
        return _parse_selecting_call(scope, node)
    if not isinstance(node, ast.Subscript) or isinstance(node.slice, ast.Constant):
        return None
    parts = get_indices(node)
    position = next((n for n, part in enumerate(parts) if _is_selecting_index(scope, part)), None)
    if position is None or (
        scope.get_observations(node.value) and not is_observed_tensor(scope, node.value)
    ):
        return None
    part, earlier, later = parts[position], parts[:position], parts[position + 1 :]
    later = [] if all(is_full_slice(other) or is_ellipsis(other) for other in later) else later
    part = (len(parts) == 1 and _get_row_mask(scope, node, part)) or part
    are_plain = all(
        is_basic_index(scope, p) and not _is_selecting_index(scope, p) for p in earlier + later
    )
    if not are_plain or any(map(is_ellipsis, earlier)):
        return None
    axis = sum(isinstance(other, ast.Slice) or is_none(other) for other in earlier)
    found = Selection(node, node.value, part, axis, "mask", (*earlier, None, *later))
    if isinstance(part, ast.Slice):
        bound = part.upper or part.lower
        assert bound
        return replace(found, index=bound, kind="before" if part.upper else "after")
    return found if not later or found.count_axes(scope) in (1, None) else None


def _parse_selecting_call(scope: Scope, call: ast.Call) -> Selection | None:
    operation = get_operation(scope, call)
    match operation.name, operation.operands:
        case "masked_select", [tensor, mask]:
            if rows := _get_row_mask(scope, call, mask):
                return Selection(call, tensor, rows, others=(None,))
            return Selection(call, tensor, mask, is_broadcast=True)
        case "index_select", [tensor, ast.Constant(int(axis)), index] if get_listed_mask(
            scope, index
        ):
            return Selection(call, tensor, index, axis)
        case "arange", _ if (
            len(call.args) == 1 and find_integer_conversions(scope, call.args[0]) is not None
        ):
            return Selection(call, None, call.args[0], 0, "before")
    return None


def is_viewed_as_rows(scope: Scope, node: ast.expr) -> bool:
    """Return whether `node.view(-1, width)` follows."""
    match scope.get_call(scope.get_parent(node)):
        case ast.Call(ast.Attribute(_, "view" | "reshape"), [rows, _]):
            return get_number(rows) == -1
    return False


def _get_row_mask(scope: Scope, node: ast.expr, mask: ast.expr) -> ast.Name | None:
    """Return the row mask `m` of `x[m.unsqueeze(-1).expand_as(x)].view(-1, width)`."""
    if not scope.get_observations(mask) or not is_viewed_as_rows(scope, node):
        return None
    value, width = resolve_value(scope, mask), get_observed_rank(scope, mask) or 0
    if (operation := get_operation(scope, value)).name in ("expand", "expand_as", "repeat"):
        value = operation.operands[0]
    operation = get_operation(scope, value)
    rows, shapes = next(iter(operation.operands), None), get_observed_shapes(scope, value)
    if operation.name not in ("unsqueeze", "view", "basic_index") or not isinstance(rows, ast.Name):
        return None
    adds_an_axis = {(*(shape or ()), 1) for shape in get_observed_shapes(scope, rows)} == shapes
    is_current = not is_rebound(scope, rows.id, rows, node) and not any(
        is_name(w, rows.id) for w in find_mutated_values(scope)
    )
    return (
        rows if adds_an_axis and get_observed_rank(scope, value) == width and is_current else None
    )


def _is_selecting_index(scope: Scope, index: ast.expr) -> bool:
    match index:
        case ast.Slice(None, bound, None) | ast.Slice(bound, None, None):
            return bool(bound and find_integer_conversions(scope, bound) is not None)
        case ast.Slice() | ast.Constant():
            return False
    return is_mask(scope, index) or bool(get_listed_mask(scope, index))


def get_measured_value(scope: Scope, node: ast.AST) -> ast.expr | None:
    """Return the `x` of `len(x)`, `x.shape[0]`, `x.size(0)` or `x.numel()`."""
    match node:
        case ast.Call(function, [rows]) if scope.get_qualified_name(function) == "builtins.len":
            return rows
        case (
            ast.Call(ast.Attribute(rows, "numel" | "nelement"), [])
            | ast.Call(ast.Attribute(rows, "size"), [ast.Constant(0)])
            | ast.Subscript(ast.Attribute(rows, "shape"), ast.Constant(0))
            | ast.Subscript(ast.Call(ast.Attribute(rows, "size"), []), ast.Constant(0))
        ):
            return rows
    return None


def is_selection_source(scope: Scope, node: ast.expr) -> bool:
    """Return whether the size of `node` is a mask's count. `x[mask] = 0` needs no count."""
    found = get_selection(scope, node)
    if not found:
        return not isinstance(node, ast.Name) and bool(get_listed_mask(scope, node))
    if not found.tensor:
        return False
    filling = scope.get_assigned_value(node)
    is_bool = found.kind == "mask" and not (
        get_listed_mask(scope, found.index) or has_observed_dtype(scope, found.index, "uint8")
    )
    return not (is_bool and filling and not is_observed_tensor(scope, filling))


def find_broadcast_sources(scope: Scope, node: ast.expr) -> set[str]:
    """Return the code of the tensors whose broadcast shape is that of `node`."""
    node = resolve_value(scope, node)
    operation = get_operation(scope, node)
    if operation.has(Trait.POINTWISE):
        parts = operation.operands[:1] if operation.has(Trait.CAST) else operation.operands
        return {name for part in parts for name in find_broadcast_sources(scope, part)}
    return set() if get_observed_rank(scope, node) == 0 else {ast.unparse(node)}
