"""Code behind a flag, such as `verbose=False`, that no model enables."""

import ast

from compilefix.analysis.callers import CallSite
from compilefix.dataflow.definitions import get_definition
from compilefix.project.call_graph import find_captured_scopes
from compilefix.project.references import find_references
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import get_conjuncts, has_unpacking


def is_disabled_by_flag(scope: Scope, node: ast.AST) -> bool:
    """Return whether `node` never ran, and is guarded by a flag that no captured caller passes."""
    if scope.name == "forward" or scope.has_run(node, scope.module.observed):
        return False
    while node is not scope.node:
        outer = scope.get_parent(node)
        tests = (
            get_conjuncts(outer.test) if isinstance(outer, ast.If) and node in outer.body else []
        )
        if any(_is_disabled_flag(scope, test) for test in tests):
            return True
        node = outer
    return False


def _is_disabled_flag(scope: Scope, test: ast.expr) -> bool:
    flag = get_definition(scope, test) if isinstance(test, ast.Name) else None
    default = (
        scope.get_default(flag) if isinstance(flag, ast.arg) and flag in scope.parameters else None
    )
    if not (isinstance(flag, ast.arg) and isinstance(default, ast.Constant)) or default.value:
        return False
    captured_scopes = set(find_captured_scopes(scope.project))
    calls = [
        (caller, call) for caller, call in find_references(scope).calls if caller in captured_scopes
    ]
    passes_flag = (
        has_unpacking(call) or CallSite.from_call(caller, call).get_argument(scope, flag)
        for caller, call in calls
    )
    return bool(calls) and not any(passes_flag)
