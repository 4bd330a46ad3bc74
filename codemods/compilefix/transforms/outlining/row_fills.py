"""Vectorises a loop that assigns a constant to one slice of each row of a tensor."""

import ast
from dataclasses import dataclass

from compilefix.analysis.sizes import is_proven_size
from compilefix.dataflow.definitions import find_live_uses
from compilefix.dataflow.facts import is_infinity
from compilefix.dataflow.observations import has_observed_dtype, is_observed_as, is_observed_integer
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import find_names, is_full_slice, is_name, is_pure, is_store
from compilefix.syntax.templates import build_expression
from compilefix.torch_model.types import TENSOR
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.assumptions import Aspect
from compilefix.transforms.forks.regions import replace_with_fork
from compilefix.transforms.outlining.loops import is_unshared_allocation


@dataclass(frozen=True)
class RowFill:
    """`for row in range(row_count): tensor[row, starts[row] : ends[row]] = value`."""

    loop: ast.For
    tensor: ast.Name
    row_count: ast.expr
    starts: ast.expr | None
    ends: ast.expr | None
    value: ast.expr


def find_row_fill(scope: Scope, loop: ast.For) -> RowFill | None:
    match loop.body:
        case [ast.Assign([ast.Subscript(ast.Name() as tensor, ast.Tuple(indices))], value)]:
            pass
        case _:
            return None
    match indices:
        case [ast.Name(row), ast.Slice(lower, upper, None), *rest] if lower or upper:
            pass
        case _:
            return None
    starts, ends = (_get_bound_tensor(scope, loop, row, bound) for bound in (lower, upper))
    row_count = _get_row_count(scope, loop, row)
    if not row_count or bool(starts) != bool(lower) or bool(ends) != bool(upper):
        return None
    is_vectorisable = (
        not loop.orelse
        and all(map(is_full_slice, rest))
        and _is_scalar_constant(scope, value)
        and is_unshared_allocation(scope, tensor, loop)
        and not any(find_live_uses(scope, name.id, loop) for name in find_names(loop.target))
    )
    return RowFill(loop, tensor, row_count, starts, ends, value) if is_vectorisable else None


def vectorise_row_fill(fill: RowFill, draft: Draft) -> str:
    tensor, count = fill.tensor, fill.row_count
    if not is_proven_size(draft.scope, count):
        draft.assume(count, aspects=Aspect.DTYPE)
        draft.assume_condition(t"{count} >= 0")  # `[:count]` would count from the end
    header = fill.loop.iter
    assert isinstance(header, ast.Call)
    enumerated = header.args if isinstance(fill.loop.target, ast.Tuple) else []
    draft.assume(tensor, *enumerated, *filter(None, (fill.starts, fill.ends)), aspects=Aspect.TYPE)
    columns, width = draft.create_variable("columns"), t"{tensor}.shape[1]"
    statements = [t"{columns} = torch.arange({width}, device={tensor}.device)"]
    tests = []
    for stem, bounds in (("starts", fill.starts), ("ends", fill.ends)):
        if bounds:
            name = draft.create_variable(stem, f"slice_{stem}")
            rows = bounds if bounds in enumerated else t"{bounds}[:{count}]"
            statements += [
                t"{name} = {rows}.reshape({count}, 1).to({columns})",
                t"{name} = torch.where({name} < 0, {name} + {width}, {name})",
            ]
            tests.append(t"{columns} >= {name}" if stem == "starts" else t"{columns} < {name}")
    mask = t"{tests[0]} & {tests[1]}" if tests[1:] else tests[0]
    statements.append(t"{tensor}[:{count}][{mask}] = {fill.value}")
    # Eager runs keep the loop, and with it the exceptions for invalid bounds.
    replace_with_fork(draft, fill.loop, statements)
    return "captured runs fill all rows with one masked assignment"


def _get_enumerated(scope: Scope, loop: ast.For, row: str) -> tuple[str, ast.expr] | None:
    """Return `item` and `tensor` for the header `for row, item in enumerate(tensor)`."""
    match loop.target, loop.iter:
        case ast.Tuple([ast.Name(index), ast.Name(item)]), ast.Call(function, [tensor], []):
            is_enumerate = scope.get_qualified_name(function) == "builtins.enumerate"
            return (item, tensor) if is_enumerate and index == row != item else None
    return None


def _get_row_count(scope: Scope, loop: ast.For, row: str) -> ast.expr | None:
    if enumerated := _get_enumerated(scope, loop, row):
        _, tensor = enumerated
        is_valid = _is_invariant_integer_tensor(scope, loop, tensor)
        return build_expression(t"{tensor}.shape[0]") if is_valid else None
    match loop.iter:
        case ast.Call(function, [count], []) if is_name(loop.target, row) and is_pure(count):
            is_range = scope.get_qualified_name(function) == "builtins.range"
            return count if is_range and is_observed_integer(scope, count) else None
    return None


def _get_bound_tensor(
    scope: Scope, loop: ast.For, row: str, bound: ast.expr | None
) -> ast.expr | None:
    """Return the tensor that holds the value of `bound` for each row."""
    if (enumerated := _get_enumerated(scope, loop, row)) and is_name(bound, enumerated[0]):
        return enumerated[1]
    if isinstance(bound, ast.Subscript) and is_name(bound.slice, row):
        return bound.value if _is_invariant_integer_tensor(scope, loop, bound.value) else None
    return None


def _is_invariant_integer_tensor(scope: Scope, loop: ast.For, node: ast.expr) -> bool:
    stores = (
        part.value for part in ast.walk(loop) if isinstance(part, ast.Subscript) and is_store(part)
    )
    modified = {name.id for part in (loop.target, *stores) for name in find_names(part)}
    is_invariant = is_pure(node) and modified.isdisjoint(name.id for name in find_names(node))
    is_integer = is_observed_as(scope, node, TENSOR) and has_observed_dtype(scope, node, "int")
    return is_invariant and is_integer


def _is_scalar_constant(scope: Scope, node: ast.expr) -> bool:
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        node = node.operand
    is_number = isinstance(node, ast.Constant) and isinstance(node.value, int | float)
    return is_number or is_infinity(scope, node)
