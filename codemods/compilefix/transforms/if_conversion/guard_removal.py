"""Skips a test whose only purpose is to save a masked write or a clamp."""

import ast

from compilefix.analysis.conditions import split_conjunction
from compilefix.dataflow.definitions import find_live_uses, resolve_value
from compilefix.dataflow.facts import is_proven_number
from compilefix.dataflow.observations import is_observed_as, is_observed_floating
from compilefix.dataflow.operations import get_operation, split_call
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import find_names, get_child_expressions, is_name
from compilefix.syntax.templates import (
    Statements,
    build_conjunction,
    build_expression,
    build_if,
    substitute,
)
from compilefix.torch_model.types import NUMBERS
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.regions import build_fork_test, replace_with_fork
from compilefix.transforms.if_conversion.conditions import ConditionBuilder
from compilefix.transforms.if_conversion.requirements import allow_copy, allow_empty_writes

CLAMPS = ("clamp", "clip", "clamp_min", "clamp_max", "nan_to_num")


def skip_mask_test(branch: ast.If, guarded: list[ast.stmt], draft: Draft) -> str:
    allow_empty_writes(draft, branch, guarded)
    is_body = guarded == branch.body
    draft.speculate(guarded)
    if fork := build_fork_test(draft, [branch]):
        test = t"{fork} or {branch.test}" if is_body else t"not {fork} and {branch.test}"
        draft.replace(branch.test, test)
    elif is_body:
        draft.replace_statement(branch, guarded)
    else:
        draft.remove(branch)
    return "captured runs make the write without its guard"


def find_clamped_variable(scope: Scope, branch: ast.If) -> ast.Name | None:
    """Return a read of `x` in the test, if `branch` sets numbers and then only clamps `x`."""
    *setup, last = branch.body
    match last:
        case ast.Assign([ast.Name(name)], ast.Call() as call) if not branch.orelse:
            operator, operands = split_call(scope, call)
        case _:
            return None
    if operator not in CLAMPS or not is_name(next(iter(operands), None), name):
        return None
    numbers = [*operands[1:], *(s.value if isinstance(s, ast.Assign) else call for s in setup)]
    if not all(_is_number(scope, number) for number in numbers):
        return None
    reads = (read for read in find_names(branch.test) if read.id == name)
    return next((read for read in reads if is_observed_floating(scope, read)), None)


def _is_number(scope: Scope, node: ast.expr) -> bool:
    """A side that never ran has no observations, so only the source can tell."""
    match value := resolve_value(scope, node):
        case ast.UnaryOp(ast.USub()) | ast.BinOp(_, ast.Add() | ast.Sub() | ast.Mult()):
            return all(_is_number(scope, part) for part in get_child_expressions(value))
    is_observed = is_observed_as(scope, node, *NUMBERS)
    return is_observed or isinstance(value, ast.Constant) or is_proven_number(scope, value)


def clamp_unconditionally(branch: ast.If, tensor: ast.Name, draft: Draft) -> str:
    scope = draft.scope
    python_tests, tests = split_conjunction(scope, branch.test)
    *setup, clamp = (statement for statement in branch.body if isinstance(statement, ast.Assign))
    for target in (target for statement in setup for target in statement.targets):
        if not isinstance(target, ast.Name) or find_live_uses(scope, target.id, branch):
            raise RewriteDeclinedError(
                f"it also sets {ast.unparse(target)}, which may be read later"
            )
    allow_copy(draft, [tensor], find_live_uses(scope, tensor.id, branch))
    condition = draft.create_variable("out_of_range")
    code: Statements = [
        t"{condition} = {_OverflowConditionBuilder(draft, tensor).join_tests(tests)}",
        setup,
        t"{tensor.id} = torch.where({condition}, {clamp.value}, {tensor.id})",
    ]
    draft.assume(*tests)
    draft.speculate(branch.body)
    code = build_if(build_conjunction(python_tests), code) if python_tests else code
    replace_with_fork(draft, branch, code, suits_eager=True)
    return "the clamp is always computed, and torch.where picks the result"


class _OverflowConditionBuilder(ConditionBuilder):
    """Writes the tests for infinities and NaNs in one variable as comparisons."""

    def __init__(self, draft: Draft, variable: ast.Name) -> None:
        super().__init__(draft)
        self._variable = variable

    def translate_operand(self, node: ast.expr) -> ast.expr:
        return self._build_comparison(node) or substitute(node, self._build_comparison)

    def _build_comparison(self, node: ast.expr) -> ast.expr | None:
        operation, name = get_operation(self.scope, node), self._variable.id
        if len(operation.operands) != 1 or not is_name(operation.operands[0], name):
            return None
        largest = t"torch.finfo({name}.dtype).max"
        comparison = {
            "isinf": t"{name}.abs() > {largest}",
            "isfinite": t"{name}.abs() <= {largest}",
            "isnan": t"{name}.ne({name})",
        }.get(operation.name)
        return build_expression(comparison) if comparison else None
