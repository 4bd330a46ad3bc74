"""Resolves library names to a file's imports, and positions new imports."""

import ast
import sys

from compilefix.errors import RewriteDeclinedError
from compilefix.project import names
from compilefix.project.module import Module
from compilefix.project.project import cache_per_project
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import Function, find_names, is_docstring

CONVENTIONAL_ALIASES = {"torch.nn.functional": "F", "torch.utils._pytree": "pytree"}
MODULE_IMPORTS = frozenset({"torch", "math", "random", "time", "warnings"})


def resolve_library_name(scope: Scope, dotted: str, node: ast.AST | None) -> tuple[str, str | None]:
    """Return the shortest expression for `dotted` at `node`, and any import that it needs."""
    library, _, last = dotted.rpartition(".")
    if library == "builtins":
        if names.resolve_name(scope, last) != dotted:
            raise RewriteDeclinedError(f"the name {last} has another meaning here")
        return last, None
    available = dict(_find_available_imports(scope, node))
    options = [
        (len(symbol), name + dotted.removeprefix(symbol))
        for name, symbol in available.items()
        if f"{dotted}.".startswith(f"{symbol}.")
    ]
    prefix_length, existing = max(options, default=(0, ""))
    alias = CONVENTIONAL_ALIASES.get(library)
    root = dotted.partition(".")[0]
    stays_lazy = existing and _is_imported_lazily(scope.module, root)
    if (
        alias
        and prefix_length < len(library)
        and not stays_lazy
        and _is_name_available(scope, alias)
    ):
        return f"{alias}.{last}", f"import {library} as {alias}"
    if existing:
        return existing, None
    if root in MODULE_IMPORTS and _is_name_available(scope, root):
        return dotted, f"import {root}"
    if root != "torch" and _is_name_available(scope, last):
        return last, f"from {library} import {last}"
    raise RewriteDeclinedError(f"{dotted} cannot be imported without a name conflict")


def find_import_position(module: Module, code: str) -> tuple[ast.stmt, bool]:
    """Return the statement adjacent to the new import `code`, and whether `code` precedes it."""
    leading: list[ast.stmt] = []
    for statement in module.tree.body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            leading.append(statement)
        elif isinstance(statement, ast.ClassDef | Function):
            break
    if not leading:
        return next(s for s in module.tree.body if not is_docstring(s)), True
    library = _get_library(code)
    related_imports = [s for s in leading if _get_library(ast.unparse(s)) == library]
    related_libraries = sys.stdlib_module_names if library in sys.stdlib_module_names else {"torch"}
    related_imports = (
        related_imports
        or [s for s in leading if _get_library(ast.unparse(s)) in related_libraries]
        or leading
    )
    texts = ((statement, ast.unparse(statement)) for statement in related_imports)
    earlier = [
        s for s, text in texts if _get_sort_key(text) <= _get_sort_key(code) or "__future__" in text
    ]
    return (earlier[-1], False) if earlier else (related_imports[0], True)


def _get_library(code: str) -> str:
    return _get_sort_key(code)[1].partition(".")[0]


def _get_sort_key(code: str) -> tuple[bool, str]:
    keyword, module_name, *_ = code.removeprefix("lazy ").split()
    return keyword == "from", module_name.rstrip(",")


def _is_imported_lazily(module: Module, library: str) -> bool:
    """Return whether `module` defers loading `library`, which a new eager import would undo."""
    statements = (s for s in module.tree.body if isinstance(s, ast.Import | ast.ImportFrom))
    texts = [text for text in map(ast.unparse, statements) if _get_library(text) == library]
    return bool(texts) and all(text.startswith("lazy ") for text in texts)


def _find_available_imports(scope: Scope, node: ast.AST | None) -> list[tuple[str, str]]:
    """Return the names that are always imported before `node` runs, with their qualified names."""
    top = scope.module.top
    aliases = [
        alias
        for alias in (scope.find_nodes(ast.alias) if scope.function else ())
        if node and node is not scope.node and scope.dominates(scope.get_statement(alias), node)
    ]
    for alias in top.find_nodes(ast.alias):
        outer = top.get_parent(top.get_parent(alias))
        # `if is_torch_available(): import torch` has run wherever a function uses torch itself.
        is_required = (
            _get_bound_name(alias) == "torch" and scope.function and scope.find_reads("torch")
        )
        if outer is top.node or (
            is_required and "TYPE_CHECKING" not in ast.unparse(getattr(outer, "test", alias))
        ):
            aliases.append(alias)
    symbols = ((name, names.resolve_name(scope, name)) for name in map(_get_bound_name, aliases))
    return [(name, symbol) for name, symbol in symbols if isinstance(symbol, str)]


def _get_bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


@cache_per_project
def _collect_variable_names(module: Module) -> set[str]:
    type_parameters = (p for n in ast.walk(module.tree) for p in getattr(n, "type_params", ()))
    return {name.id for name in find_names(module.tree)} | {p.name for p in type_parameters}


def _is_name_available(scope: Scope, name: str) -> bool:
    module = scope.module
    return not (
        name in _collect_variable_names(module)
        or name in scope.bindings
        or name in module.top.bindings
    )
