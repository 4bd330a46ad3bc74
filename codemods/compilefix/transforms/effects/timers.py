"""Restricts the statements that only measure time to eager runs."""

import ast
import re

from compilefix.dataflow.observations import is_observed_as
from compilefix.errors import RewriteDeclinedError
from compilefix.project.call_graph import find_captured_scopes, find_executed_scopes
from compilefix.project.scope import Scope
from compilefix.protocol.allowances import Allowance
from compilefix.syntax.nodes import get_last_name, is_docstring, is_pure, walk_expressions
from compilefix.syntax.templates import build_if, build_name
from compilefix.torch_model.types import TENSOR
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.mode_tests import build_mode_query

CLOCKS = re.compile(r"time\.(time|perf_counter|monotonic|process_time)(_ns)?|timeit\.default_timer")
MESSAGE_FUNCTIONS = frozenset({"print", "debug", "info"})


def is_clock_call(scope: Scope, call: ast.Call) -> bool:
    return bool(CLOCKS.fullmatch(scope.get_qualified_name(call.func) or ""))


def restrict_timing_to_eager_mode(clocks: list[ast.Call], draft: Draft) -> str:
    scope = draft.scope
    statements = list(dict.fromkeys(map(scope.get_statement, clocks)))
    targets = []
    for statement in statements:
        targets.append(target := _get_timing_target(statement, draft))
        if isinstance(target, ast.Name):
            uses = (*scope.find_reads(target.id), *scope.bindings[target.id])
            if any(not isinstance(use, ast.Name) or scope.is_in_closure(use) for use in uses):
                raise RewriteDeclinedError(f"{target.id} is not a plain local variable")
            statements += [
                s for s in dict.fromkeys(map(scope.get_statement, uses)) if s not in statements
            ]
    for target in targets:
        if isinstance(target, ast.Attribute):
            _require_unused(scope, target, statements)
    draft.allow(Allowance.LOST_TIMINGS)
    # The mode is queried once, because it can change between two statements.
    is_timed = draft.create_variable("is_timed")
    first = next(statement for statement in scope.node.body if not is_docstring(statement))
    draft.insert_before(first, t"{is_timed} = not {build_mode_query(draft)}")
    for statement in statements:
        draft.replace_statement(statement, build_if(build_name(is_timed), statement))
    return "time is measured in eager runs only"


def _get_timing_target(statement: ast.stmt, draft: Draft) -> ast.expr | None:
    """Return where `statement` stores a time. Decline if it has any other effect."""
    scope = draft.scope
    recorder: ast.Call | None = None
    match statement:
        case ast.Assign([target]) | ast.AugAssign(target):
            pass
        case ast.Expr(ast.Call(ast.Attribute(target, "append")) as recorder) if (
            scope.get_own_attribute(target)
        ):
            pass
        case ast.Expr(ast.Call(function) as recorder) if (
            get_last_name(function) in MESSAGE_FUNCTIONS
        ):
            draft.allow(Allowance.LOST_MESSAGES)
            target = ast.Constant(None)
        case _:
            raise RewriteDeclinedError(
                f"line {statement.lineno} does more with the time than record it"
            )
    for call in (node for node in ast.walk(statement) if isinstance(node, ast.Call)):
        is_harmless = is_pure(ast.Call(call.func, [], [])) or get_last_name(call.func) == "format"
        if not (call is recorder or is_harmless or is_clock_call(scope, call)):
            raise RewriteDeclinedError(
                f"line {statement.lineno} also calls {ast.unparse(call.func)}"
            )
    values = walk_expressions(statement)
    if not isinstance(target, ast.Constant) and any(
        is_observed_as(scope, v, TENSOR) for v in values
    ):
        raise RewriteDeclinedError(f"line {statement.lineno} also records a tensor")
    container = target.value if isinstance(target, ast.Subscript) else target
    if not (isinstance(target, ast.Name | ast.Constant) or scope.get_own_attribute(container)):
        raise RewriteDeclinedError(f"line {statement.lineno} passes the time to other code")
    return container


def _require_unused(scope: Scope, attribute: ast.Attribute, statements: list[ast.stmt]) -> None:
    running = {*find_executed_scopes(scope.project), *find_captured_scopes(scope.project)}
    for other, node in scope.project.find_mentions(attribute.attr):
        if (
            other in running
            and isinstance(node, ast.Attribute)
            and other.get_statement(node) not in statements
        ):
            raise RewriteDeclinedError(f"{other.get_location(node)} uses the time during the call")
