"""Decides when a lazy import is resolved, and whether it is safe to resolve it earlier."""

import ast
import re

from compilefix.project.classes import Class
from compilefix.project.lazy_imports import (
    Import,
    find_imports,
    find_required_modules,
    get_module_name,
)
from compilefix.project.module import Module
from compilefix.project.owners import find_owners
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import Function, is_name

ALWAYS_IMPORTABLE = re.compile(
    r"torch(\.(nn|fft|linalg|special|func|autograd|distributions|amp|utils\.checkpoint)(\.\w+)*)?"
    r"|(__future__|abc|bisect|cmath|collections|contextlib|copy|dataclasses|decimal|enum|fractions"
    r"|functools|heapq|itertools|json|logging|math|numbers|operator|os|random|re|statistics|string"
    r"|sys|time|types|typing|warnings)(\.\w+)?"
)
"""Other parts of torch and of the standard library depend on the platform or on other packages."""


def find_global_reads(scope: Scope, name: str) -> list[ast.expr]:
    """Return the reads of the dotted global `name` in `scope`, except those in annotations."""
    if scope.function and name.partition(".")[0] in scope.bindings:
        return []
    named = scope.nodes_by_name.get(name.rpartition(".")[2], ())
    reads = (n for n in named if isinstance(n.ctx, ast.Load) and _is_dotted_name(n, name))
    return [read for read in reads if not _is_in_signature_or_annotation(scope, read)]


def _is_dotted_name(node: ast.expr, name: str) -> bool:
    prefix, _, last = name.rpartition(".")
    if isinstance(node, ast.Attribute):
        return node.attr == last and _is_dotted_name(node.value, prefix)
    return is_name(node, name)


def _is_in_signature_or_annotation(scope: Scope, node: ast.AST) -> bool:
    if scope.function and scope.get_statement(node) is scope.node:
        return True
    for outer in scope.get_ancestors(node):
        if node in (getattr(outer, "annotation", None), getattr(outer, "returns", None)):
            return True
        node = outer
    return False


def is_resolved_before_call(scope: Scope, name: str) -> bool:
    """Return whether importing the file or constructing the model resolves the import."""
    top = scope.module.top
    if any(_is_run_on_import(top, use) for use in find_global_reads(top, name)):
        return True
    if not any(is_resolved_in_constructor(cls, scope.module, name) for cls in scope.module.classes):
        return False
    owners = find_owners(scope)
    return bool(owners) and all(
        is_resolved_in_constructor(cls, scope.module, name) for cls in owners
    )


def _is_run_on_import(top: Scope, use: ast.expr) -> bool:
    skippable = ast.If | ast.For | ast.While | ast.Try | ast.TypeAlias | ast.Lambda
    return not any(isinstance(outer, skippable) for outer in top.get_ancestors(use))


def is_resolved_in_constructor(cls: Class, module: Module, name: str) -> bool:
    """A conditional use counts, as it is the way to resolve an optional dependency."""
    constructors = (c.methods.get("__init__") for c in cls.self_and_ancestors if c.module is module)
    return any(
        not init.is_in_closure(use)
        and (init.is_always_evaluated(use) or _is_bare_statement(init, use))
        for init in constructors
        if init
        for use in find_global_reads(init, name)
    )


def _is_bare_statement(scope: Scope, use: ast.expr) -> bool:
    return isinstance(scope.get_parent(use), ast.Expr)


def is_safe_to_import(
    importer: Module, statement: Import, alias: ast.alias, origin: Module, visited: set[Module]
) -> bool:
    """Return whether the import works, without side effects, wherever `origin` is imported."""
    name = get_module_name(statement, alias)
    level = len(name) - len(name.lstrip("."))
    is_from_import = isinstance(statement, ast.ImportFrom)
    full_name = f"{name}.{alias.name}" if is_from_import else name
    parts = full_name.lstrip(".").split(".")
    targets = [
        importer.resolve_import(".".join(parts[: end + 1]), level) for end in range(len(parts))
    ]
    if any(isinstance(target, Module) for target in targets[-1 - is_from_import :]):
        files = (t for t in targets if isinstance(t, Module) and not _is_loaded_with(t, origin))
        return all(_has_only_definitions(file, origin, visited) for file in files)
    if name == "torch" and is_from_import:  # the member may be a submodule
        return bool(ALWAYS_IMPORTABLE.fullmatch(full_name)) or alias.name[0].isupper()
    is_required = not (is_from_import or level) and name in find_required_modules(origin)
    return is_required or bool(ALWAYS_IMPORTABLE.fullmatch(name))


def _is_loaded_with(file: Module, origin: Module) -> bool:
    is_parent = file.path.stem == "__init__" and origin.path.is_relative_to(file.path.parent)
    return file is origin or is_parent


def _has_only_definitions(file: Module, origin: Module, visited: set[Module]) -> bool:
    """Return whether importing `file` calls nothing, and imports only what is safe to import."""
    if file in visited:
        return True
    visited.add(file)
    allowed = ast.Import | ast.ImportFrom | Function | ast.ClassDef | ast.Assign | ast.AnnAssign
    definitions = (d for d in file.definitions if isinstance(d, Function | ast.ClassDef))
    return (
        all(isinstance(statement, allowed | ast.Expr) for statement in file.tree.body)
        and not file.top.find_nodes(ast.Call)
        and not any(_has_custom_decorator(file, definition) for definition in definitions)
        and all(
            is_safe_to_import(file, statement, alias, origin, visited)
            for statement in find_imports(file.top)
            for alias in statement.names
        )
    )


def _has_custom_decorator(file: Module, definition: Function | ast.ClassDef) -> bool:
    names = (
        file.top.get_qualified_name(decorator) or "" for decorator in definition.decorator_list
    )
    return not all(name.startswith(("builtins.", "dataclasses.", "functools.")) for name in names)
