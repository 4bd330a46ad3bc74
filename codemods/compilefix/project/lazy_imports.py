"""Which imports of a file are lazy (Python 3.15), and which modules importing the file needs."""

import ast

from compilefix.project.module import Module
from compilefix.project.project import cache_per_project
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import get_string

type Import = ast.Import | ast.ImportFrom


def find_imports(scope: Scope) -> list[Import]:
    return [*scope.find_nodes(ast.Import), *scope.find_nodes(ast.ImportFrom)]


def get_module_name(statement: Import, alias: ast.alias) -> str:
    """Return the module that `alias` imports, or imports from, with any leading dots."""
    if isinstance(statement, ast.ImportFrom):
        return "." * statement.level + (statement.module or "")
    return alias.name


@cache_per_project
def find_lazy_imports(module: Module) -> dict[ast.alias, Import]:
    """Return the aliases that `lazy` or `__lazy_modules__` defers, each with its statement."""
    if "lazy" not in module.source.text:
        return {}
    top = module.top
    declarations = map(top.get_statement, top.bindings.get("__lazy_modules__", ()))
    declared = {get_string(node) for statement in declarations for node in ast.walk(statement)}
    return {
        alias: statement
        for statement in find_imports(top)
        for alias in statement.names
        if getattr(statement, "is_lazy", False)
        or (
            _get_absolute_name(module, get_module_name(statement, alias)) in declared
            and alias.name != "*"
            and not top.is_in_try(statement)
        )
    }


@cache_per_project
def find_required_modules(module: Module) -> set[str]:
    """Return the modules that `module` imports eagerly and unconditionally, with their parents."""
    names = (
        get_module_name(statement, alias).split(".")
        for statement in find_imports(module.top)
        if module.top.get_parent(statement) is module.tree
        for alias in statement.names
        if alias not in find_lazy_imports(module)
    )
    return {".".join(parts[: end + 1]) for parts in names for end in range(len(parts))}


def has_lazy_import(module: Module, package: str) -> bool:
    """Return whether `module` has a lazy import of `package` or of one of its submodules."""
    names = (get_module_name(s, alias) for alias, s in find_lazy_imports(module).items())
    return any(name.partition(".")[0] == package for name in names)


def _get_absolute_name(module: Module, name: str) -> str:
    if not (level := len(name) - len(name.lstrip("."))):
        return name
    package = module.name.split(".")[: (module.path.stem == "__init__") - level or None]
    return ".".join(filter(None, (*package, name.lstrip("."))))
