"""Detects statements that exit a function, a loop or an iteration."""

import ast
from collections.abc import Sequence


def always_exits(body: Sequence[ast.stmt]) -> bool:
    """Return whether every path through `body` ends in `return`, `break` or `continue`."""
    last = body[-1] if body else None
    if isinstance(last, ast.If):
        return always_exits(last.body) and always_exits(last.orelse)
    return isinstance(last, ast.Return | ast.Break | ast.Continue)


def may_exit(body: Sequence[ast.stmt]) -> bool:
    nodes = (node for statement in body for node in ast.walk(statement))
    return any(isinstance(node, ast.Return | ast.Break | ast.Continue) for node in nodes)
