"""Rewrites an `assert` or an `if ...: raise` that tests tensor values."""

import ast
from dataclasses import dataclass

from compilefix.analysis.messages import get_message_channel, require_no_other_effect
from compilefix.analysis.modes import (
    IS_COMPILING,
    IS_EXPORTING,
    is_outside_export,
    require_no_script,
)
from compilefix.dataflow.definitions import resolve_value
from compilefix.editing.rendering import get_statement_text
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.protocol.allowances import Allowance
from compilefix.source.file import Span
from compilefix.syntax.nodes import get_conjuncts
from compilefix.syntax.templates import VerbatimStatement, build_conjunction, build_if
from compilefix.transforms.assertions import build_device_assertion, build_unsafe_assertion
from compilefix.transforms.draft import Draft
from compilefix.transforms.effects.checks import (
    CheckWriter,
    FailureBuilder,
    build_outlined_raise,
    require_host_check,
    require_no_handler,
)
from compilefix.transforms.forks.regions import build_fork_test
from compilefix.transforms.simplifier import negate_condition


@dataclass(frozen=True)
class _Check:
    statement: ast.Assert | ast.If
    body: list[ast.stmt]
    """What runs if the check fails. It ends in `raise`."""
    export_message: str
    """The message with its fields unfilled, for an assertion, which takes a constant."""


def raise_on_host(statement: ast.Assert | ast.If, draft: Draft) -> str:
    _require_graph_break(draft)
    check = _parse_check(draft.scope, statement)
    require_host_check(draft, statement.test)

    def build_failure(failed: ast.expr) -> list[ast.stmt]:
        return build_outlined_raise(draft, failed, check.body, check.export_message)

    _write_fork(draft, check, IS_COMPILING, build_failure)
    return "compiled runs raise from an operator, and export asserts; ONNX drops the check"


def assert_on_device(statement: ast.Assert | ast.If, draft: Draft) -> str:
    _require_graph_break(draft)
    check = _parse_check(draft.scope, statement)
    if any(get_message_channel(draft.scope, step) for step in check.body[:-1]):
        draft.allow(Allowance.LOST_MESSAGES)

    def build_failure(failed: ast.expr) -> list[ast.stmt]:
        return build_unsafe_assertion(draft, negate_condition(failed), check.export_message)

    _write_fork(draft, check, IS_COMPILING, build_failure)
    return "captured runs check the values with torch._assert_async; ONNX drops the check"


def assert_in_export(statement: ast.Assert | ast.If, draft: Draft) -> str:
    scope, check = draft.scope, _parse_check(draft.scope, statement)
    is_needed = draft.constraints.is_export_blocked and not is_outside_export(scope, statement)
    if not (is_needed and scope.project.observed):
        raise RewriteDeclinedError("export needs no rewrite of it")

    def build_failure(failed: ast.expr) -> list[ast.stmt]:
        return build_device_assertion(draft, negate_condition(failed), check.export_message)

    _write_fork(draft, check, IS_EXPORTING, build_failure)
    return "export checks the values with torch._assert_async; ONNX drops the check"


def _require_graph_break(draft: Draft) -> None:
    if not draft.constraints.breaks_graph:
        raise RewriteDeclinedError("Dynamo already keeps it in the graph")


def _parse_check(scope: Scope, check: ast.Assert | ast.If) -> _Check:
    body: list[ast.stmt]
    if isinstance(check, ast.Assert):
        error: ast.expr = ast.Name("AssertionError")
        body = [ast.Raise(ast.Call(error, [check.msg] if check.msg else []))]
    else:
        body = check.body
    for step in body[:-1]:
        is_temporary = isinstance(step, ast.Assign) and isinstance(step.targets[0], ast.Name)
        if not (is_temporary or get_message_channel(scope, step)):
            raise RewriteDeclinedError("it does more than raise")
        require_no_other_effect(scope, step)
    match body[-1]:
        case ast.Raise(ast.Call(error, arguments)):
            pass
        case ast.Raise(ast.Name(name) as error) if name[0].isupper():
            arguments = []
        case _:
            raise RewriteDeclinedError("the class of its exception cannot be resolved statically")
    require_no_handler(scope, check, error)
    template = _format_template(scope, arguments[0]) if arguments else ""
    verb = "holds" if isinstance(check, ast.If) else "does not hold"
    return _Check(check, body, template or f"{ast.unparse(check.test)} {verb}")


def _format_template(scope: Scope, message: ast.expr) -> str:
    match resolve_value(scope, message):
        case ast.Constant(str(text)):
            return text
        case ast.JoinedStr(parts):
            return "".join(_format_template(scope, part) for part in parts)
        case ast.FormattedValue(value):
            return f"{{{ast.unparse(value)}}}"
        case ast.Call(ast.Attribute(text, "format")) | ast.BinOp(text, ast.Mod()):
            return _format_template(scope, text)
        case ast.BinOp(left, ast.Add(), right):
            return "".join(_format_template(scope, side) or "{}" for side in (left, right))
    return ""


def _write_fork(draft: Draft, check: _Check, mode: str, build_failure: FailureBuilder) -> None:
    statement, writer = check.statement, CheckWriter(draft, check.body, build_failure)
    checks = list(writer.build_checks(statement.test, expected=isinstance(statement, ast.Assert)))
    test = build_fork_test(draft, [statement], mode)
    assert test is not None
    if isinstance(statement, ast.Assert):
        require_no_script(draft.scope)  # TorchScript has no `__debug__`
        test = build_conjunction([*get_conjuncts(test), t"__debug__"])
        draft.replace_statement(statement, build_if(test, checks, statement))
        return
    # The `else` block runs unless the check raises, so it moves below the fork.
    line_count = Span.from_node(statement.body[-1]).end_line - statement.lineno + 1
    lines = get_statement_text(draft.module, statement).split("\n")[:line_count]
    original = VerbatimStatement("el" + "\n".join(lines))
    draft.replace_statement(statement, [build_if(test, checks), original, *statement.orelse])
