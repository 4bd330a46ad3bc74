"""`print`, logging or `warnings.warn` writes a message during the call.

Dynamo cannot trace it, and breaks the graph.

The message is still delivered when compiled. A warning, or a message meant to appear once, is
written when the code is traced, by a small function that eager runs call too. A `print` becomes
torch's print operator, and anything else a custom operator: both run on every call, with the real
values. Eager runs keep the original, and an exported program gets neither. Where none of these
works, `--unsafe-fixes` restricts the message to eager runs.
"""

import ast
from collections.abc import Callable, Iterator
from functools import partial

from compilefix.analysis.conditions import depends_on_values, get_converted_tensor
from compilefix.analysis.messages import (
    get_message_channel,
    is_formatted_from_tensor,
    only_writes_messages,
    require_no_other_effect,
)
from compilefix.analysis.modes import IS_COMPILING, IS_DYNAMO_COMPILING, is_eager_only
from compilefix.dataflow.operations import get_operation, is_observed_tensor, may_be_tensor
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.project.scripting import may_be_scripted
from compilefix.protocol.allowances import Allowance
from compilefix.rules.rule import Fix, Match
from compilefix.syntax.nodes import get_conjuncts, get_last_name
from compilefix.syntax.templates import build_if, build_name
from compilefix.torch_model.operators import Trait
from compilefix.transforms.draft import Draft
from compilefix.transforms.effects.messages import (
    build_graph_print,
    build_operator_call,
    define_trace_time_call,
    require_deliverable,
    skip_in_export,
)
from compilefix.transforms.forks.mode_tests import COMPILE_ONLY, build_mode_query
from compilefix.transforms.forks.regions import add_fork, replace_with_fork

EXAMPLE = """
import torch
from torch import nn


class Verbose(nn.Module):
    def forward(self, x):
        print(f"mean {x.mean().item():.3f}")
        return x.relu()


def example():
    return Verbose(), (torch.randn(2, 4),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    messages = [
        statement
        for statement in scope.find_nodes(ast.Expr)
        if get_message_channel(scope, statement)
    ]
    for statement in dict.fromkeys(
        _get_enclosing_message_branch(scope, message) for message in messages
    ):
        if not (_is_in_tensor_branch(scope, statement) or _is_behind_eager_test(scope, statement)):
            yield Match(
                statement,
                "writing a message breaks the graph",
                "write it before or after the call",
                [*_list_fixes(scope, statement), partial(_restrict_to_eager_mode, statement)],
            )


def _get_enclosing_message_branch(scope: Scope, statement: ast.stmt) -> ast.stmt:
    """Return the outermost `if` on a tensor that holds only messages, or else `statement`."""
    for outer in scope.get_ancestors(statement):
        if not (isinstance(outer, ast.If) and only_writes_messages(scope, outer)):
            break
        if depends_on_values(scope, outer.test) and not is_eager_only(scope, outer.test):
            statement = outer
    return statement


def _is_in_tensor_branch(scope: Scope, statement: ast.stmt) -> bool:
    """A branch on a tensor breaks the graph first, and its rewrite includes the message."""
    branches = (outer for outer in scope.get_ancestors(statement) if isinstance(outer, ast.If))
    return any(depends_on_values(scope, branch.test) for branch in branches)


def _is_behind_eager_test(scope: Scope, statement: ast.stmt) -> bool:
    """Return whether `... and not is_compiling()`, or a wrapper of that name, guards it."""
    for inner in (statement, *scope.get_ancestors(statement)):
        if isinstance(branch := scope.get_parent(inner), ast.If) and inner in branch.body:
            for test in get_conjuncts(branch.test):
                match test:
                    case ast.UnaryOp(ast.Not(), ast.Call(f)) if get_last_name(f) == "is_compiling":
                        return True
    return False


def _list_fixes(scope: Scope, statement: ast.stmt) -> Iterator[Fix]:
    channel, call = get_message_channel(scope, statement), getattr(statement, "value", None)
    if isinstance(call, ast.Call) and channel == "print":
        yield partial(_write_with_operator, statement, lambda draft: build_graph_print(draft, call))
    elif (
        isinstance(call, ast.Call)
        and _is_written_once(channel, call)
        and not _formats_tensor_values(scope, call)
    ):
        yield partial(_write_while_tracing, call)
    yield partial(
        _write_with_operator, statement, lambda draft: build_operator_call(draft, [statement])
    )


def _is_written_once(channel: str | None, call: ast.Call) -> bool:
    return channel == "warn" or (get_last_name(call.func) or "").endswith("_once")


def _write_while_tracing(call: ast.Call, draft: Draft) -> str:
    scope, statement = draft.scope, draft.scope.get_statement(call)
    if call.args[2:] and get_last_name(call.func) == "warn":
        raise RewriteDeclinedError("its stacklevel is passed by position")
    draft.replace(call.func, build_name(define_trace_time_call(draft, call.func)))
    if may_be_scripted(scope):  # TorchScript reads `warnings.warn`, but not the new function
        add_fork(draft, [statement], IS_DYNAMO_COMPILING)
    return "the message is written when the code is traced"


def _write_with_operator(
    statement: ast.stmt, build_call: Callable[[Draft], ast.stmt], draft: Draft
) -> str:
    """Export runs the original as it traces, and so skips it only if that would fail."""
    scope = draft.scope
    require_no_other_effect(scope, statement)
    require_deliverable(draft, statement)
    code = build_call(draft)
    if isinstance(statement, ast.If) or any(
        _reads_tensor_values(scope, n) for n in ast.walk(statement)
    ):
        replace_with_fork(draft, statement, skip_in_export(draft, code), IS_COMPILING)
    else:
        replace_with_fork(draft, statement, code, COMPILE_ONLY)
    return "compiled runs write the message through an operator"


def _restrict_to_eager_mode(statement: ast.stmt, draft: Draft) -> str:
    require_no_other_effect(draft.scope, statement)
    draft.allow(Allowance.LOST_MESSAGES)
    draft.replace_statement(statement, build_if(t"not {build_mode_query(draft)}", statement))
    return "the message is written in eager runs only"


def _formats_tensor_values(scope: Scope, node: ast.AST) -> bool:
    if get_operation(scope, node).has(Trait.METADATA):
        return False
    if isinstance(node, ast.expr) and may_be_tensor(scope, node):
        return True
    parts = ast.iter_child_nodes(node)
    return is_formatted_from_tensor(scope, node) or any(
        _formats_tensor_values(scope, part) for part in parts
    )


def _reads_tensor_values(scope: Scope, node: ast.AST) -> bool:
    if isinstance(node, ast.FormattedValue):
        return node.format_spec is not None and is_observed_tensor(scope, node.value)
    return isinstance(node, ast.Call) and bool(
        get_converted_tensor(scope, node) or get_last_name(node.func) in ("tolist", "numpy")
    )
