"""Finds the functions that TorchScript may compile."""

import ast
from collections.abc import Iterator

from compilefix.project.call_graph import find_reachable_scopes, resolve_function
from compilefix.project.classes import Class
from compilefix.project.project import Project, cache_per_project
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import Function, get_last_name

SCRIPT_PATTERN = r"jit\.[sS]cript|jit import|jit as|to_torchscript"
SCRIPT_FUNCTIONS = ("torch.jit.script", "torch.jit.script_if_tracing")


def may_be_scripted(scope: Scope) -> bool:
    scripted = _find_scripted_scopes(scope.project)
    if scripted is None or scope in scripted:
        return True
    # A name with several definitions resolves to none of them.
    return not scope.owner and any(scope.name in other.nodes_by_name for other in scripted)


@cache_per_project
def _find_scripted_scopes(project: Project) -> set[Scope] | None:
    """Return the scripted functions, or None if a scripted module or object may reach any."""
    entries = [
        _resolve_scripted_function(scope, node) for scope, node in _find_script_references(project)
    ]
    reached = find_reachable_scopes(filter(None, entries))
    mentions = ((s, node) for s in reached for nodes in s.nodes_by_name.values() for node in nodes)
    has_class = any(isinstance(scope.resolve_symbol(node), Class) for scope, node in mentions)
    return reached if all(entries) and not has_class else None


def _find_script_references(project: Project) -> Iterator[tuple[Scope, ast.expr]]:
    for module in project.find_code(SCRIPT_PATTERN):
        for scope in (module.top, *module.functions):
            for node in (node for nodes in scope.nodes_by_name.values() for node in nodes):
                name = scope.get_qualified_name(node) or ast.unparse(node)
                if "jit.script" in name.lower() or get_last_name(node) == "to_torchscript":
                    yield scope, node


def _resolve_scripted_function(scope: Scope, reference: ast.expr) -> Scope | None:
    if scope.get_qualified_name(reference) not in SCRIPT_FUNCTIONS:
        return None
    if isinstance(scope.get_parent(reference), Function):
        return scope
    call = scope.get_call(reference)
    function = resolve_function(scope, call.args[0]) if call and call.args else None
    return function if function and not function.owner else None
