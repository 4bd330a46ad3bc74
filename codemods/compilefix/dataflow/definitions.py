"""Reaching definitions, uses and liveness of local variables, computed on demand."""

import ast
from collections.abc import Iterable
from functools import cached_property

from compilefix.dataflow.control_flow import ControlFlowGraph, Step
from compilefix.project.project import cache_per_project
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import (
    CLOSURES,
    Comprehension,
    Function,
    get_assignments,
    get_child_expressions,
    is_generated,
    is_name,
)
from compilefix.syntax.templates import build_name

type Definition = ast.AST | None
"""A node of `Scope.bindings`. None stands for a value from outside the function, or for none."""


class _Variable:
    """One name in the namespace of one function."""

    def __init__(self, scope: Scope, namespace: ast.AST, name: str) -> None:
        self.scope, self.namespace, self.name = scope, namespace, name
        bindings = scope.bindings.get(name, [])
        self.is_shared = any(isinstance(b, ast.Global | ast.Nonlocal) for b in bindings)
        self.bindings = [
            b for b in bindings if self.is_shared or _find_namespace(scope, b, name) is namespace
        ]

    @cached_property
    def graph(self) -> ControlFlowGraph:
        return _build_graph(self.scope, self.namespace)

    @cached_property
    def bindings_by_step(self) -> dict[Step, list[ast.AST]]:
        found: dict[Step, list[ast.AST]] = {}
        for binding in self.bindings:
            found.setdefault(self.get_step(binding), []).append(binding)
        return found

    @cached_property
    def kills(self) -> set[Step]:
        """The steps that always replace the variable's value."""
        steps = self.bindings_by_step.items()
        return {step for step, some in steps if any(map(self._is_unconditional, some))}

    def get_step(self, node: ast.AST) -> Step:
        while node not in self.graph.predecessors:
            node = self.scope.get_parent(node)
        return node

    def is_deferred(self, node: ast.AST) -> bool:
        """Return whether `node` is in a closure, which may run at any later step."""
        while node not in self.graph.predecessors:
            node = self.scope.get_parent(node)
            if isinstance(node, CLOSURES | ast.ClassDef) and node is not self.namespace:
                return True
        return False

    def find_reaching(self, node: ast.AST) -> set[Definition]:
        if self.is_shared or not isinstance(self.namespace, Function | ast.Module):
            is_lambda = isinstance(self.namespace, ast.Lambda) and not self.is_shared
            return {*self.bindings} if is_lambda else {*self.bindings, None}
        step = self.get_step(node)
        steps = self.graph.search_backward([step], self.kills)
        is_unbound = step is self.namespace or self.namespace in steps - self.kills
        if self.is_deferred(node):
            steps |= {step, *self.graph.search_forward([step], ())}
        found: set[Definition] = {b for s in steps for b in self.bindings_by_step.get(s, ())}
        found |= {b for b in self.bindings_by_step.get(step, ()) if self._is_named_expression(b)}
        return found | {None} if is_unbound else found

    def _is_named_expression(self, binding: ast.AST) -> bool:
        return isinstance(self.scope.get_parent(binding), ast.NamedExpr)

    def _is_unconditional(self, binding: ast.AST) -> bool:
        is_declaration = getattr(self.scope.get_parent(binding), "value", binding) is None
        is_pattern = isinstance(binding, ast.pattern)
        return not (is_declaration or is_pattern or self._is_named_expression(binding))


@cache_per_project
def _build_graph(scope: Scope, namespace: Function | ast.Module) -> ControlFlowGraph:
    return ControlFlowGraph(namespace, namespace.body)


def _get_variable(scope: Scope, node: ast.AST, name: str) -> _Variable:
    return _create_variable(scope, _find_namespace(scope, node, name), name)


@cache_per_project
def _create_variable(scope: Scope, namespace: ast.AST, name: str) -> _Variable:
    return _Variable(scope, namespace, name)


def _find_namespace(scope: Scope, node: ast.AST, name: str) -> ast.AST:
    """Return the innermost function or comprehension around `node` that binds `name`."""
    namespaces = _list_namespaces(scope, node)
    if not namespaces:
        return scope.node
    owners = {next(iter(_list_namespaces(scope, b)), None) for b in scope.bindings.get(name, ())}
    return next((namespace for namespace in namespaces if namespace in owners), scope.node)


def _list_namespaces(scope: Scope, node: ast.AST) -> list[ast.AST]:
    """Return the nested functions and comprehensions whose variables `node` sees or binds."""
    if node is scope.node:
        return []
    found: list[ast.AST] = []
    parent, inner = scope.get_parent(node), node
    # `:=` binds in the function, and a default value is evaluated outside its function.
    skips_comprehensions = isinstance(parent, ast.NamedExpr) and parent.target is node
    for outer in scope.get_ancestors(node):
        if isinstance(outer, Function | ast.Lambda):
            if isinstance(node, ast.arg) or not isinstance(inner, ast.arguments):
                found.append(outer)
        elif isinstance(outer, Comprehension) and not skips_comprehensions:
            first_iterable = outer.generators[0].iter
            if node is not first_iterable and first_iterable not in scope.get_ancestors(node):
                found.append(outer)
        inner = outer
    return found


@cache_per_project
def find_definitions(scope: Scope, use: ast.Name) -> set[Definition]:
    """Return the definitions that may reach `use`."""
    if use.id not in scope.bindings or not scope.contains_node(use):
        return {None}
    return _get_variable(scope, use, use.id).find_reaching(use)


def find_entry_definitions(scope: Scope, name: str, statement: ast.stmt) -> set[Definition]:
    """Return the definitions of `name` that may reach the start of `statement`."""
    return _get_variable(scope, statement, name).find_reaching(statement)


def get_definition(scope: Scope, use: ast.Name) -> ast.AST | None:
    """Return the binding that reaches `use` on every path, if there is one."""
    found = find_definitions(scope, use)
    return next(iter(found)) if len(found) == 1 else None


def get_bound_value(scope: Scope, binding: Definition) -> ast.expr | None:
    """Return the expression that `binding` is assigned, also within `a, b = x, y`."""
    if not isinstance(binding, ast.Name):
        return None
    pairs = dict(get_assignments(scope.get_statement(binding)))
    return pairs.get(binding) or scope.get_assigned_value(binding)


def get_variable_value(scope: Scope, node: ast.AST) -> ast.expr | None:
    """Return the expression that the variable `node` holds on every path, if there is one."""
    if not isinstance(node, ast.Name):
        return None
    if is_generated(node):
        return _get_generated_values(scope).get(node)
    return get_bound_value(scope, get_definition(scope, node))


def bind_generated_variable(scope: Scope, name: str, value: ast.expr) -> ast.Name:
    """Return a read of the new variable `name`, which the analyses resolve to `value`."""
    _get_generated_values(scope)[read := build_name(name)] = value
    return read


@cache_per_project
def _get_generated_values(scope: Scope) -> dict[ast.Name, ast.expr]:
    return {}


def resolve_value(scope: Scope, node: ast.expr) -> ast.expr:
    """Return the expression that the variable `node` holds, or else `node` itself."""
    return get_variable_value(scope, node) or node


def is_rebound(scope: Scope, name: str, start: ast.AST, end: ast.AST) -> bool:
    """Return whether a path from `start` to `end` may assign to `name`."""
    variable = _get_variable(scope, end, name)
    if variable.is_shared or not isinstance(variable.namespace, Function | ast.Module):
        return variable.is_shared or variable.namespace not in scope.get_ancestors(start)
    if _get_variable(scope, start, name) is not variable:
        return True
    first, last, graph = variable.get_step(start), variable.get_step(end), variable.graph
    later_steps = graph.search_forward([first], {first})
    if not variable.is_deferred(end):
        if first is last:
            return False
        later_steps &= graph.search_backward([last], {first})
    steps = {first, *later_steps}
    return any(b is not start for s in steps for b in variable.bindings_by_step.get(s, ()))


def find_variable_uses(scope: Scope, name: str) -> list[ast.Name]:
    """Return all reads of `name`, including the target of `name += value`."""
    targets = (update.target for update in scope.find_nodes(ast.AugAssign))
    return [*scope.find_reads(name), *(target for target in targets if is_name(target, name))]


def find_uses(scope: Scope, binding: ast.Name | ast.arg) -> list[ast.Name]:
    """Return the uses that `binding` may reach."""
    name = binding.id if isinstance(binding, ast.Name) else binding.arg
    uses = find_variable_uses(scope, name)
    return [use for use in uses if binding in find_definitions(scope, use)]


def find_live_uses(scope: Scope, name: str, statement: ast.stmt) -> list[ast.Name]:
    """Return the uses that may read the value which `name` has after `statement`."""
    variable, uses = _get_variable(scope, statement, name), find_variable_uses(scope, name)
    if variable.is_shared or variable.is_deferred(statement):
        return uses
    graph = variable.graph
    inside = set(graph.get_steps(statement))
    following = {step for source in inside for step in graph.successors[source]} - inside
    live = following | graph.search_forward(following - variable.kills, variable.kills)
    return [
        use
        for use in uses
        if _get_variable(scope, use, name) is variable
        and (variable.is_deferred(use) or variable.get_step(use) in live)
    ]


def find_merged_uses(scope: Scope, binding: ast.Name) -> list[ast.Name]:
    """Return the uses that both `binding` and another definition may reach."""
    return [use for use in find_uses(scope, binding) if not get_definition(scope, use)]


def find_exclusive_uses(scope: Scope, binding: ast.Name) -> list[ast.Name] | None:
    """Return the uses of `binding`; None if one is merged, is in a closure or updates it."""
    uses = find_uses(scope, binding)
    is_exclusive = all(
        isinstance(use.ctx, ast.Load)
        and not scope.is_in_closure(use)
        and get_definition(scope, use)
        for use in uses
    )
    return uses if is_exclusive else None


def find_exclusive_reads(scope: Scope, value: ast.expr) -> list[ast.Name] | None:
    """Return `find_exclusive_uses` of the variable that `value` is assigned to, if any."""
    targets = {assigned: name for name, assigned in get_assignments(scope.get_statement(value))}
    target = targets.get(value) or scope.get_assignment_target(value)
    return find_exclusive_uses(scope, target) if isinstance(target, ast.Name) else None


def walk_through_variables(scope: Scope, nodes: Iterable[ast.expr]) -> list[ast.expr]:
    """Return the subexpressions of `nodes`, and of the values of the variables among them."""
    found = dict.fromkeys(nodes)
    pending = list(found)
    while pending:
        node = pending.pop()
        value = get_variable_value(scope, node)
        for part in [value] if value else get_child_expressions(node):
            if part not in found:
                found[part] = None
                pending.append(part)
    return list(found)
