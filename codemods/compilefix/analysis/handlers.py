"""Finds the handlers in the project that may catch an exception of a function."""

import ast
import builtins
import re
from collections.abc import Iterator

from compilefix.project.call_graph import (
    find_captured_scopes,
    find_executed_scopes,
    find_reachable_scopes,
    resolve_function,
)
from compilefix.project.classes import Class
from compilefix.project.scope import Scope
from compilefix.source.file import Place
from compilefix.syntax.nodes import get_arguments, get_last_name, is_generated

MODEL_NAMES = re.compile(
    r"(.*_)?(forward|model|module|net|network|criterion|loss|loss_fn|loss_function)"
)
"""In a file that does not mention the check's class, only such a variable counts as its model."""


def find_exception_handler(scope: Scope, check: ast.stmt, raised: ast.expr) -> Place | None:
    """Return a handler that may catch `raised`, and continue without the graph's lost writes."""
    exception_names, project = _get_exception_names(scope, raised), scope.project
    running_scopes = dict.fromkeys(
        [scope, *(find_executed_scopes if project.observed else find_captured_scopes)(project)]
    )
    handler_pattern = (
        rf"(except\b|suppress\()[^:]*\b({'|'.join(sorted(exception_names - {''}))})\b|except\s*:"
    )
    for other in dict.fromkeys([*running_scopes, *project.find_scopes(handler_pattern)]):
        for handler_node, caught, body in _find_handlers(other):
            if caught & exception_names:
                nodes = [node for statement in body for node in ast.walk(statement)]
                if check in nodes or _may_reach(other, nodes, scope):
                    return other.get_location(handler_node)
    return None


def _get_exception_names(scope: Scope, raised: ast.expr) -> set[str]:
    """Return the names of the class `raised` and of its bases."""
    symbol = None if is_generated(raised) else scope.resolve_symbol(raised)
    names = {get_last_name(raised) or ""}
    if isinstance(symbol, Class):
        names |= {cls.name for cls in symbol.self_and_ancestors}
        names |= {base.rpartition(".")[2] for base in symbol.external_bases}
    builtin_classes = [getattr(builtins, name, Exception) for name in names]
    return names | {
        base.__name__ for cls in builtin_classes for base in getattr(cls, "__mro__", ())
    }


def _find_handlers(scope: Scope) -> Iterator[tuple[ast.AST, set[str | None], list[ast.stmt]]]:
    """Yield each handler with the names that it catches and the statements that it covers.

    One that always ends in `raise` is omitted: it stops the run, as the compiled check does.
    """
    for handler in scope.find_nodes(ast.ExceptHandler):
        exits = (
            n for n in ast.walk(handler) if isinstance(n, ast.Return | ast.Continue | ast.Break)
        )
        if not isinstance(handler.body[-1], ast.Raise) or any(exits):
            exception_names = ast.walk(handler.type or ast.Name("BaseException"))
            outer = scope.get_parent(handler)
            assert isinstance(outer, ast.Try | ast.TryStar)
            yield handler, set(map(get_last_name, exception_names)), outer.body
    for statement in scope.find_nodes(ast.With):
        for manager in (item.context_expr for item in statement.items):
            if isinstance(manager, ast.Call) and get_last_name(manager.func) == "suppress":
                yield statement, set(map(get_last_name, manager.args)), statement.body


def _may_reach(scope: Scope, nodes: list[ast.AST], target: Scope) -> bool:
    """Return whether `nodes` may call `target`. A call of a variable may be one of the model."""
    direct_calls = [node for node in nodes if isinstance(node, ast.Call)]
    reached = find_reachable_scopes(
        filter(None, (resolve_function(scope, call.func) for call in direct_calls))
    )
    calls = [(scope, call) for call in direct_calls]
    calls += [(other, call) for other in reached for call in other.find_nodes(ast.Call)]
    return target in reached or any(_may_call(owner, call, target) for owner, call in calls)


def _may_call(scope: Scope, call: ast.Call, target: Scope) -> bool:
    function, name = call.func, get_last_name(call.func) or ""
    if (
        not get_arguments(call)
        or resolve_function(scope, function)
        or scope.resolve_symbol(function)
    ):
        return False
    if observed := scope.get_observations(function):
        classes = (scope.project.resolve_class(value.type, scope.module.path) for value in observed)
        if any(isinstance(cls, Class) or str(cls).startswith("torch.nn.") for cls in classes):
            return True
    if not _is_variable(scope, function):
        return name in (target.name, "forward", "generate", "model", "module", "net")
    is_class_visible = scope.module is target.module or _mentions_class(scope, target)
    return is_class_visible or bool(MODEL_NAMES.fullmatch(name))


def _is_variable(scope: Scope, node: ast.expr) -> bool:
    """Return False for a method, a class, or a function whose import is unresolved."""
    if not isinstance(node, ast.Name):
        return isinstance(node, ast.Subscript) or scope.get_own_attribute(node) not in (
            None,
            "__class__",
        )
    bindings = scope.bindings.get(node.id) or scope.module.top.bindings.get(node.id, [])
    return node.id != "cls" and any(isinstance(b, ast.Name | ast.arg) for b in bindings)


def _mentions_class(scope: Scope, target: Scope) -> bool:
    return any(scope.module.has_code(rf"\b{cls.name}\b") for cls in target.module.classes)
