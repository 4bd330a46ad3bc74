"""Resolves names through imports, aliases and re-exports."""

import ast
import builtins
import functools
import re
from typing import TYPE_CHECKING

from compilefix.syntax.nodes import is_none

if TYPE_CHECKING:
    from compilefix.project.classes import Class
    from compilefix.project.module import Module
    from compilefix.project.scope import Scope

type Symbol = Module | Class | Scope | str
"""A file, class or function of the project, or the dotted name of something outside it."""

type Visited = frozenset[tuple[Scope, str]]

# `from numpy import *` and similar imports shadow these builtins.
SHADOWED_BUILTINS = frozenset({"abs", "all", "any", "bool", "max", "min", "pow", "round", "sum"})
CANONICAL_PREFIXES = (
    (re.compile(r"^torch\.nn\.modules(\.[a-z_]+)?(?=\.[A-Z])"), "torch.nn"),
    (re.compile(r"^(addict|einops)\.\1\."), r"\1."),
)


def resolve_expression(
    scope: Scope, node: ast.expr, visited: Visited = frozenset()
) -> Symbol | None:
    attributes = []
    while isinstance(node, ast.Attribute):
        attributes.append(node.attr)
        node = node.value
    symbol: Symbol | None = None
    if isinstance(node, ast.Name):  # a template gives a library's member its qualified name
        symbol = node.id if "." in node.id else resolve_name(scope, node.id, visited)
    for attribute in reversed(attributes):
        symbol = resolve_member(symbol, attribute, visited)
    return symbol


def resolve_name(scope: Scope, name: str, visited: Visited = frozenset()) -> Symbol | None:
    if name in scope.resolved_names or (scope, name) in visited:
        return scope.resolved_names.get(name)
    symbol = _resolve_bindings(scope, name, visited | {(scope, name)})
    if symbol is not None or not visited:  # else it may be None only because of a cycle
        scope.resolved_names[name] = symbol
    return symbol


def _resolve_bindings(scope: Scope, name: str, visited: Visited) -> Symbol | None:
    if bindings := scope.bindings.get(name):
        symbols = set()
        for binding in bindings:
            # `try: import x` / `except ImportError: x = None` still means x wherever x is used.
            if not is_none(value := _get_aliased_expression(scope, binding)):
                symbol = (
                    resolve_expression(scope, value, visited)
                    if value
                    else _resolve_binding(scope, binding, visited)
                )
                if symbol is None:
                    return None
                symbols.add(symbol)
        return symbols.pop() if len(symbols) == 1 else None
    if scope.function:
        return resolve_name(scope.module.top, name, visited)
    return _resolve_star_or_builtin(scope, name, visited)


def _get_aliased_expression(scope: Scope, binding: ast.AST) -> ast.expr | None:
    statement = scope.get_parent(binding)
    return (
        statement.value
        if isinstance(statement, ast.TypeAlias)
        else scope.get_assigned_value(binding)
    )


def resolve_member(
    symbol: Symbol | None, name: str, visited: Visited = frozenset()
) -> Symbol | None:
    if isinstance(symbol, str):
        return canonicalize_name(f"{symbol}.{name}")
    return (
        symbol.resolve_member(name, visited)
        if symbol and hasattr(symbol, "resolve_member")
        else None
    )


@functools.cache
def canonicalize_name(dotted: str) -> str:
    for pattern, replacement in CANONICAL_PREFIXES:
        dotted = pattern.sub(replacement, dotted)
    return dotted


def _resolve_binding(scope: Scope, binding: ast.AST, visited: Visited) -> Symbol | None:
    module = scope.module
    if isinstance(binding, ast.alias):
        statement = scope.get_parent(binding)
        if isinstance(statement, ast.ImportFrom):
            return resolve_member(
                module.resolve_import(statement.module, statement.level), binding.name, visited
            )
        return module.resolve_import(
            binding.name if binding.asname else binding.name.partition(".")[0]
        )
    return module.definitions.get(binding)


def _resolve_star_or_builtin(top: Scope, name: str, visited: Visited) -> Symbol | None:
    libraries = []
    for origin in reversed([*top.module.find_star_sources(name)]):
        if isinstance(origin, str):
            libraries.append(origin)
        elif origin and origin.is_exported(name):
            return resolve_name(origin.top, name, visited)
        elif origin and not origin.has_export_list:
            libraries += [
                inner for inner in origin.find_star_sources(name) if isinstance(inner, str)
            ]
    if hasattr(builtins, name):
        return None if libraries and name in SHADOWED_BUILTINS else f"builtins.{name}"
    return canonicalize_name(f"{libraries[0]}.{name}") if len(set(libraries)) == 1 else None
