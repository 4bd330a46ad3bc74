"""Traces a value back to its probable origins. The results are heuristic, and prove nothing."""

import ast
from collections.abc import Iterator

from compilefix.project.call_graph import resolve_function
from compilefix.project.classes import Class
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import split_method_call
from compilefix.torch_model.layers import RETURNS_SELF

MAX_DEPTH = 12


def find_origins(scope: Scope, node: ast.expr, depth: int = 0) -> Iterator[tuple[Scope, ast.expr]]:
    """Yield the expressions that produce `node`, through variables, attributes and returns."""
    predecessors = list(_find_predecessors(scope, node)) if depth < MAX_DEPTH else []
    if not predecessors:
        yield scope, node
    for earlier_scope, earlier in predecessors:
        yield from find_origins(earlier_scope, earlier, depth + 1)


def infer_classes(scope: Scope, node: ast.expr) -> set[Class | str]:
    """Return the observed classes of `node`, or else those that its origins construct."""
    if observations := scope.get_observations(node):
        found = {
            scope.project.resolve_class(value.type, scope.module.path) for value in observations
        }
    else:
        origins = find_origins(scope, node)
        found = {
            origin_scope.resolve_symbol(call.func)
            for origin_scope, call in origins
            if isinstance(call, ast.Call)
        }
    return {symbol for symbol in found if isinstance(symbol, Class | str)}


def _find_predecessors(scope: Scope, node: ast.expr) -> Iterator[tuple[Scope, ast.expr]]:
    if isinstance(node, ast.Name):
        defining_scope = scope if node.id in scope.bindings else scope.module.top
        for binding in defining_scope.bindings.get(node.id, []):
            yield from _find_bound_values(defining_scope, binding)
    elif scope.owner and (attribute := scope.get_own_attribute(node)):
        for method, target in scope.owner.find_stores(attribute):
            yield from _find_bound_values(method, target)
    elif isinstance(node, ast.Subscript):
        yield from _find_elements(scope, node.value)
    elif isinstance(node, ast.Call) and (function := resolve_function(scope, node.func)):
        yield from ((function, r.value) for r in function.find_nodes(ast.Return) if r.value)
    elif (call := split_method_call(node)) and call[1] in RETURNS_SELF:
        yield scope, call[0]


def _find_bound_values(scope: Scope, target: ast.AST) -> Iterator[tuple[Scope, ast.expr]]:
    parent = scope.get_parent(target)
    if value := scope.get_assigned_value(target):
        yield scope, value
    elif isinstance(parent, ast.For | ast.comprehension):
        yield from _find_elements(scope, parent.iter)
    elif isinstance(parent, ast.Tuple) and isinstance(target, ast.expr):
        for defining_scope, packed in _find_bound_values(scope, parent):
            for origin_scope, origin in find_origins(defining_scope, packed, MAX_DEPTH - 3):
                if isinstance(origin, ast.Tuple) and len(origin.elts) == len(parent.elts):
                    yield origin_scope, origin.elts[parent.elts.index(target)]


def _find_elements(scope: Scope, node: ast.expr) -> Iterator[tuple[Scope, ast.expr]]:
    """Yield the elements that the `ModuleList` in the attribute `node` is constructed with."""
    if not (scope.owner and (attribute := scope.get_own_attribute(node))):
        return
    for method, target in scope.owner.find_stores(attribute):
        value = method.get_assigned_value(target)
        if (
            isinstance(value, ast.Call)
            and method.get_qualified_name(value.func) == "torch.nn.ModuleList"
        ):
            for argument in value.args:
                if isinstance(argument, ast.ListComp | ast.GeneratorExp):
                    yield method, argument.elt
                elif isinstance(argument, ast.List | ast.Tuple):
                    yield from ((method, element) for element in argument.elts)
