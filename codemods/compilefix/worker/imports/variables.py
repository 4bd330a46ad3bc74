"""Which global variables the top-level code of a module reads, binds and mutates."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
IMPORTS = (ast.Import, ast.ImportFrom)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
MUTATING_METHODS = re.compile(
    r"append|extend|update|insert|setdefault|pop|sort|define|impl|(add|set|merge|_?register)(_\w+)?"
)
MODE_METHODS = frozenset({"eval", "to", "float", "double", "half", "requires_grad_"})
"""The methods of `nn.Module` that set its mode, device or dtype in place."""


def walk_executed(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """Yield `nodes` and their descendants, except the bodies of functions and lambdas."""
    pending = list(nodes)
    while pending:
        node = pending.pop()
        yield node
        children = ast.iter_child_nodes(node)
        if isinstance(node, FUNCTIONS):
            pending += [child for child in children if not isinstance(child, ast.stmt)]
        else:
            pending += [node.args] if isinstance(node, ast.Lambda) else children


def find_reads(node: ast.AST) -> set[str]:
    """Return the global names that `node` reads, also in the bodies of its functions."""
    reads: set[str] = set()
    pending = [(node, frozenset[str]())]
    while pending:
        current, local_names = pending.pop()
        if isinstance(current, ast.AugAssign) and isinstance(current.target, ast.Name):
            reads |= {current.target.id} - local_names
        if isinstance(current, ast.Name) and isinstance(current.ctx, ast.Load):
            reads |= {current.id} - local_names
        inner_names = local_names | find_locals(current)
        for child in ast.iter_child_nodes(current):
            # Defaults, decorators and the first iterable are evaluated in the enclosing scope.
            is_header = isinstance(current, FUNCTIONS) and not isinstance(child, ast.stmt)
            is_outer = is_header or isinstance(child, ast.arguments)
            pending.append((child, local_names if is_outer else inner_names))
        if isinstance(current, COMPREHENSIONS):
            pending.append((current.generators[0].iter, local_names))
    return reads


def find_executed_reads(node: ast.AST) -> set[str]:
    """Return the global names that executing `node` reads; a `def` does not execute its body."""
    if not isinstance(node, DEFINITIONS):
        return find_reads(node)
    names = (part for part in walk_executed([node]) if isinstance(part, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Load)}


def find_locals(scope: ast.AST) -> set[str]:
    """Return the local variables of a function, lambda or comprehension."""
    if isinstance(scope, COMPREHENSIONS):
        return find_bindings(generator.target for generator in scope.generators)
    if isinstance(scope, ast.Lambda):
        return find_parameters(scope)
    if isinstance(scope, FUNCTIONS):
        return (find_parameters(scope) | find_bindings(scope.body)) - find_declared_globals(scope)
    return set()


def find_parameters(function: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> set[str]:
    return {arg.arg for arg in ast.iter_child_nodes(function.args) if isinstance(arg, ast.arg)}


def find_declared_globals(function: ast.FunctionDef | ast.AsyncFunctionDef) -> set[str]:
    declarations = (n for n in walk_executed(function.body) if isinstance(n, ast.Global))
    return {name for declaration in declarations for name in declaration.names}


def find_bindings(nodes: Iterable[ast.AST]) -> set[str]:
    """Return the names that `nodes` bind in their own scope."""
    names: set[str] = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        else:  # definitions, exception handlers and capture patterns
            fields = (getattr(node, field, None) for field in ("name", "rest"))
            names.update(name for name in fields if isinstance(name, str))
        is_declaration = isinstance(node, ast.AnnAssign) and not node.value
        if not (is_declaration or isinstance(node, (*DEFINITIONS, ast.Lambda, ast.comprehension))):
            pending += ast.iter_child_nodes(node)
    return names


def find_mutations(nodes: Iterable[ast.AST], with_modes: bool = False) -> set[str]:
    """Return the variables whose values `nodes` change in place; see `MODE_METHODS`."""
    targets: list[ast.AST] = []
    for node in walk_executed(nodes):
        if isinstance(node, (ast.Attribute, ast.Subscript)) and not isinstance(node.ctx, ast.Load):
            targets.append(node)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            method = getattr(node.value.func, "attr", "")
            if MUTATING_METHODS.fullmatch(method) or (with_modes and method in MODE_METHODS):
                targets.append(node.value.func)
            elif get_root_name(node.value.func) == "setattr":
                targets += node.value.args[:1]
    return {name for name in map(get_root_name, targets) if name}


def get_root_name(node: ast.AST) -> str | None:
    """Return `a` for `a.b[0].c()`."""
    while isinstance(node, (ast.Attribute, ast.Subscript, ast.Call)):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None
