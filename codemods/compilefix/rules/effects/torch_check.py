"""`torch._check_tensor_all` checks the values in a tensor.

It reads the answer with `.item()`, which breaks the graph unless `fullgraph=True` is given.

Captured runs check the values as `tensor-check` does, within the same limits.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.analysis.modes import IS_COMPILING
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.syntax.nodes import bind_arguments, get_string
from compilefix.syntax.templates import build_name
from compilefix.transforms.assertions import build_unsafe_assertion
from compilefix.transforms.draft import Draft
from compilefix.transforms.effects.checks import (
    build_outlined_raise,
    require_host_check,
    require_no_handler,
)
from compilefix.transforms.forks.regions import replace_with_fork

EXAMPLE = """
import torch
from torch import nn


class Root(nn.Module):
    def forward(self, x):
        torch._check_tensor_all(x >= 0, lambda: "x has to be positive")
        return x.sqrt()


def example():
    return Root(), (torch.rand(2, 4),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    for statement in scope.find_nodes(ast.Expr):
        call = statement.value
        if (
            isinstance(call, ast.Call)
            and scope.get_qualified_name(call.func) == "torch._check_tensor_all"
        ):
            yield Match(
                call,
                "torch._check_tensor_all reads a tensor's value and breaks the graph",
                "compile with fullgraph=True",
                [partial(_check_in_graph, statement, call, on_host) for on_host in (True, False)],
                needs_no_eager_run=True,
            )


def _check_in_graph(statement: ast.stmt, call: ast.Call, is_on_host: bool, draft: Draft) -> str:
    arguments = bind_arguments(call, ("cond", "message"))
    condition, message = arguments.get("cond"), _get_constant_message(arguments.get("message"))
    if message is None or condition is None:
        raise RewriteDeclinedError("its message is computed")
    require_no_handler(draft.scope, statement, build_name("RuntimeError"))
    if is_on_host:
        require_host_check(draft, condition)
        failure = t"raise RuntimeError({message!r})"
        if "message" not in arguments:  # `message` is only the start of torch's default text
            failure = t"torch._check(False)"
        code = build_outlined_raise(draft, t"~{condition}.all()", failure, message)
    else:
        code = build_unsafe_assertion(draft, t"{condition}.all()", message)
    replace_with_fork(draft, statement, code, IS_COMPILING)
    return "captured runs check the values in the graph; ONNX drops the check"


def _get_constant_message(message: ast.expr | None) -> str | None:
    if message is None:
        return "Expected cond to be True, but got False."
    return get_string(message.body) if isinstance(message, ast.Lambda) else None
