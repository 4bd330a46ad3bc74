"""Replaces accesses of a tensor's `.data` with `.detach()`, for export."""

import ast

from compilefix.analysis.modes import IS_EXPORTING
from compilefix.dataflow.aliases import (
    find_live_aliases,
    get_view_base,
    is_mutated_by_name,
    is_new_tensor,
    may_escape,
)
from compilefix.dataflow.definitions import resolve_value
from compilefix.dataflow.facts import is_proven_tensor
from compilefix.dataflow.observations import get_observed_dtypes, get_observed_shapes
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import is_pure, is_store, quote_code
from compilefix.syntax.templates import Statements, build_expression, substitute
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.mode_tests import build_mode_test
from compilefix.transforms.forks.regions import add_fork

IN_PLACE_METHODS = {ast.Add: "add_", ast.Sub: "sub_", ast.Mult: "mul_", ast.Div: "div_"}
MISMATCH_MESSAGE = "export cannot change a shape or dtype via .data"


def replace_data_read(use: ast.Attribute, draft: Draft) -> str:
    scope, tensor = draft.scope, use.value
    # `.detach()` shares the version counter by which autograd detects a write; `.data` does not.
    may_be_written = _may_change_source(scope, use) or may_escape(scope, use)
    is_tensor = is_proven_tensor(scope, tensor)  # a packed sequence has `.data` too
    if is_tensor and not may_be_written:
        draft.replace(use, t"{tensor}.detach()")
        return ".data became .detach()"
    draft.replace(use, t"{tensor}.detach() if {build_mode_test(draft, IS_EXPORTING)} else {use}")
    return "export uses .detach() instead of .data"


def _may_change_source(scope: Scope, use: ast.Attribute) -> bool:
    """Return whether the function, an optimizer or the caller may write to the tensor of `use`."""
    base = get_view_base(scope, use.value)
    return (
        not is_new_tensor(scope, resolve_value(scope, base))
        or is_mutated_by_name(scope, base)
        or any(may_escape(scope, alias) for alias in find_live_aliases(scope, base))
    )


def fork_data_writes(statements: list[ast.stmt], uses: list[ast.Attribute], draft: Draft) -> str:
    """Give export a version of the consecutive `statements` with `.detach()` for each of `uses`."""
    if not all(isinstance(s, ast.Expr | ast.Assign | ast.AugAssign) for s in statements):
        raise RewriteDeclinedError("the write is part of a larger statement")
    for statement in statements:
        draft.replace_statement(statement, _build_detached_write(draft, statement, uses))
    add_fork(draft, statements, IS_EXPORTING)
    return "export writes through .detach() instead of .data"


def _build_detached_write(
    draft: Draft, statement: ast.stmt, uses: list[ast.Attribute]
) -> Statements:
    def detach_uses(node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Attribute) and node in uses:
            return build_expression(t"{detach_uses(node.value)}.detach()")
        return substitute(node, detach_uses)

    match statement:
        case ast.Assign([ast.Attribute(tensor) as target], value) if target in uses:
            _require_same_metadata(draft.scope, tensor, value)
            return _build_checked_copy(draft, detach_uses(tensor), detach_uses(value))
        case ast.AugAssign(target, operator, value) if target in uses:
            if not (method := IN_PLACE_METHODS.get(type(operator))):
                raise RewriteDeclinedError("the operator has no in-place method")
            return t"{detach_uses(target)}.{method}({detach_uses(value)})"
    if any(is_store(node) and node in uses for node in ast.walk(statement)):
        raise RewriteDeclinedError(".data is one of several targets")
    return substitute(statement, detach_uses)


def _require_same_metadata(scope: Scope, tensor: ast.expr, value: ast.expr) -> None:
    is_same_dtype = get_observed_dtypes(scope, tensor) <= get_observed_dtypes(scope, value)
    is_same_shape = get_observed_shapes(scope, tensor) == get_observed_shapes(scope, value)
    if not (is_same_dtype and is_same_shape):
        raise RewriteDeclinedError("the assignment may change the tensor's shape or dtype")
    if not is_pure(tensor):
        raise RewriteDeclinedError(f"{quote_code(tensor)} would be evaluated more than once")


def _build_checked_copy(draft: Draft, tensor: ast.expr, value: ast.expr) -> Statements:
    """`copy_` would silently broadcast or convert a `value` of another shape or dtype."""
    name = value.id if isinstance(value, ast.Name) else draft.create_variable("value")
    copy = t"""
        if {name}.shape != {tensor}.shape or {name}.dtype != {tensor}.dtype:
            raise ValueError({MISMATCH_MESSAGE!r})
        {tensor}.detach().copy_({name})
    """
    return copy if isinstance(value, ast.Name) else [t"{name} = {value}", copy]
