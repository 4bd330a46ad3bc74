"""If-conversion of a branch whose sides register different tables as the same buffer."""

import ast
from dataclasses import dataclass

from compilefix.analysis.invariant_calls import is_invariant_call
from compilefix.analysis.modes import IS_EXPORTING
from compilefix.dataflow.aliases import find_mutated_values
from compilefix.dataflow.observations import is_observed_as
from compilefix.errors import RewriteDeclinedError
from compilefix.project.call_graph import find_executed_scopes
from compilefix.protocol.allowances import Allowance
from compilefix.syntax.nodes import get_string, is_name, is_pure, is_same_code
from compilefix.syntax.templates import (
    Expression,
    build_expression,
    build_if,
    build_name,
    substitute,
)
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.mode_tests import build_mode_query
from compilefix.transforms.if_conversion.branches import MergedCode
from compilefix.transforms.if_conversion.conditions import ConditionBuilder
from compilefix.transforms.if_conversion.requirements import require_alike


@dataclass(frozen=True)
class BufferAssignment:
    """`holder.register_buffer(name, table)`, after at most one statement that prepares `table`."""

    call: ast.Call
    holder: ast.Name
    table: ast.Attribute
    preparation: ast.stmt | None

    def build_call(self, table: Expression) -> ast.Call:
        return substitute(self.call, lambda n: build_expression(table) if n is self.table else None)


def parse_buffer_switch(branch: ast.If) -> tuple[BufferAssignment, BufferAssignment] | None:
    first, second = _parse_assignment(branch.body), _parse_assignment(branch.orelse)
    if first and second and is_same_code(first.build_call(t"None"), second.build_call(t"None")):
        return first, second
    return None


def _parse_assignment(statements: list[ast.stmt]) -> BufferAssignment | None:
    match statements[-1:]:
        case [
            ast.Expr(
                ast.Call(
                    ast.Attribute(ast.Name() as holder, "register_buffer"),
                    [ast.Constant(), ast.Attribute(owner) as table, *_],
                ) as call
            )
        ] if is_name(owner, holder.id) and not statements[2:]:
            return BufferAssignment(call, holder, table, statements[0] if statements[1:] else None)
    return None


def convert_buffer_switch(
    branch: ast.If, first: BufferAssignment, second: BufferAssignment, draft: Draft
) -> str:
    scope, tables = draft.scope, [first.table, second.table]
    if not all(map(scope.get_observations, tables)):
        raise RewriteDeclinedError(
            "no run took both sides; give an example of the other with --example"
        )
    require_alike(scope, tables, [])
    if any(value.is_trainable for table in tables for value in scope.get_observations(table)):
        raise RewriteDeclinedError("gradients flow through a table")
    names = {get_string(first.call.args[0]), first.table.attr, second.table.attr}
    for other in find_executed_scopes(scope.project):
        for node in find_mutated_values(other):
            if isinstance(node, ast.Attribute) and node.attr in names:
                raise RewriteDeclinedError(
                    f"{other.get_location(node)} writes to a table that the buffer may share"
                )
    draft.allow(Allowance.SKIPPED_CODE, "both tables are prepared on every call")
    output = MergedCode(draft)
    choices = [_prepare_table(side, output) for side in (first, second)]
    condition = ConditionBuilder(draft).build_condition(branch.test)
    output.add_code(ast.Expr(first.build_call(t"torch.where({condition}, {choices})")))
    test = t"{build_mode_query(draft)} and not {build_mode_query(draft, IS_EXPORTING)}"
    draft.replace_statement(branch, build_if(test, output.statements, branch))
    return "compiled runs pick the buffer's table with torch.where"


def _prepare_table(side: BufferAssignment, output: MergedCode) -> ast.expr:
    """Add to `output` what computes the table without changing the holder, and return its code."""
    draft, scope, table = output.draft, output.draft.scope, side.table
    match side.preparation:
        case None:
            return table
        case ast.Assign([target], ast.Call(ast.Attribute(moved, "to"), [device], []) as move) if (
            is_same_code(target, table) and is_same_code(moved, table)
        ):
            if is_pure(device) and is_observed_as(scope, device, "torch.device"):
                return move
        case ast.If(test, [ast.Assign([target], value) as creation], []):
            parts = target.elts if isinstance(target, ast.Tuple) else [target]
            stores = [part for part in parts if not is_name(part, "_")]
            is_table = len(stores) == 1 and is_same_code(stores[0], table)
            if (
                is_table
                and _tests_absence(test, side)
                and is_invariant_call(scope, value, side.holder)
            ):
                draft.allow(Allowance.REBUILT_TABLE)
                name = build_name(draft.create_variable(table.attr))
                local_creation = substitute(creation, lambda n: name if n is stores[0] else None)
                output.add_code(build_if(test, local_creation, t"{name} = {table}"))
                return name
    raise RewriteDeclinedError(
        f"preparing {ast.unparse(table)} may not be safe where it was skipped"
    )


def _tests_absence(test: ast.expr, side: BufferAssignment) -> bool:
    match test:
        case ast.Compare(subject, [ast.Is()], [ast.Constant(None)]):
            return is_same_code(subject, side.table)
        case ast.UnaryOp(ast.Not(), ast.Call(ast.Name("hasattr"), [holder, ast.Constant(name)])):
            return is_name(holder, side.holder.id) and name == side.table.attr
    return False
