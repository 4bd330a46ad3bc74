"""Tests of a mask around code that changes nothing where the mask is false."""

import ast
from typing import NamedTuple

from compilefix.analysis.conditions import get_converted_tensor
from compilefix.dataflow.definitions import find_merged_uses, find_uses, resolve_value
from compilefix.dataflow.observations import get_observed_rank
from compilefix.dataflow.operations import Operation, get_operation
from compilefix.dataflow.selections import get_listed_mask, get_measured_value, is_mask
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import (
    find_names,
    get_assignments,
    is_name,
    is_same_code,
    walk_expressions,
)


class MaskedWrite(NamedTuple):
    tensor: ast.expr
    mask: ast.expr
    value: ast.expr


def parse_masked_write(statement: ast.stmt) -> MaskedWrite | None:
    """Return the parts of a statement that changes nothing outside its mask."""
    match statement:
        case (
            ast.Assign([ast.Subscript(tensor, mask)], value)
            | ast.AugAssign(ast.Subscript(tensor, mask), _, value)
            | ast.Expr(ast.Call(ast.Attribute(tensor, "masked_fill_"), [mask, value]))
            | ast.Expr(ast.Call(ast.Attribute(tensor, "index_add_"), [_, mask, value]))
        ):
            return MaskedWrite(tensor, mask, value)
        case ast.Assign(
            [ast.Name(name)], ast.Call(ast.Attribute(tensor, "masked_fill"), [mask, value])
        ) if is_name(tensor, name):
            return MaskedWrite(tensor, mask, value)
    return None


def find_guarded_writes(scope: Scope, branch: ast.If) -> list[ast.stmt]:
    """Return what `if mask.any():` or `if not mask.any(): continue` guards, if it writes by it."""
    if branch.orelse or not (found := _parse_mask_test(scope, branch.test)):
        return []
    mask, holds_if_any = found
    guarded, loop = branch.body, scope.get_parent(branch)
    if not holds_if_any:
        if not (isinstance(loop, ast.For) and isinstance(guarded[0], ast.Continue)):
            return []
        guarded = loop.body[loop.body.index(branch) + 1 :] if branch in loop.body else []
    indices = find_written_indices(scope, guarded)
    source = resolve_mask(scope, mask)
    is_same = all(is_same_code(i, mask) or resolve_mask(scope, i) is source for i in indices)
    variables = {name.id for statement in guarded for name in _get_temporaries(statement)}
    is_unchanged = variables.isdisjoint(name.id for name in find_names(mask))
    return guarded if indices and is_same and is_unchanged else []


def find_written_indices(scope: Scope, body: list[ast.stmt]) -> list[ast.expr]:
    """Return the masks and positions by which `body` writes, if it has no other effect."""
    variables = [name for statement in body for name in _get_temporaries(statement)]
    inside = set(walk_expressions(*body))
    for variable in variables:
        if find_merged_uses(scope, variable) or not inside.issuperset(find_uses(scope, variable)):
            return []
    writes = [
        parse_masked_write(statement) for statement in body if not _get_temporaries(statement)
    ]
    return [write.mask for write in writes if write] if all(writes) else []


def resolve_mask(scope: Scope, index: ast.expr) -> ast.expr:
    """Return the expression that computes the mask which `index` is or lists."""
    return resolve_value(scope, get_listed_mask(scope, index) or index)


def _get_temporaries(statement: ast.stmt) -> list[ast.Name]:
    return [] if parse_masked_write(statement) else [name for name, _ in get_assignments(statement)]


def _parse_mask_test(scope: Scope, test: ast.expr) -> tuple[ast.expr, bool] | None:
    """Return the mask or positions that `test` counts, and whether it holds if there are any."""
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            found = _parse_mask_test(scope, operand)
            return found and (found[0], not found[1])
        case ast.Compare(count, [ast.Gt() | ast.NotEq() | ast.Eq() as operator], [ast.Constant(0)]):
            found = _parse_mask_test(scope, count)
            return found and (found[0], found[1] != isinstance(operator, ast.Eq))
    if (positions := get_measured_value(scope, test)) and get_listed_mask(scope, positions):
        return (positions, True) if get_observed_rank(scope, positions) == 1 else None
    match get_operation(scope, get_converted_tensor(scope, test) or test):
        case Operation("any" | "sum" | "count_nonzero", [mask]) if is_mask(scope, mask):
            return mask, True
    return None
