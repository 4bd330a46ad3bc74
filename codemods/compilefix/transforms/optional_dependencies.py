"""Keeps a rewrite from making an optional dependency required at import time."""

import sys

from compilefix.errors import RewriteDeclinedError
from compilefix.project.lazy_imports import (
    find_imports,
    find_required_modules,
    get_module_name,
    has_lazy_import,
)
from compilefix.project.module import Module


def require_hard_dependency(module: Module, package: str) -> None:
    """Decline if `package` may be optional for `module`, whose top level is about to use it."""
    if package in sys.stdlib_module_names or package in _find_loaded_packages(module):
        return
    consequence = "and the rewrite would import it with the file"
    others = () if package == "torch" else module.project.find_modules(rf"\b{package}\b")
    for other in (module, *others):
        if has_lazy_import(other, package):
            raise RewriteDeclinedError(
                f"{other.path.name} has a lazy import of {package}, {consequence}"
            )
    names = (
        get_module_name(statement, alias)
        for scope in (module.top, *module.functions)
        for statement in find_imports(scope)
        if scope.function or scope.is_in_try(statement)
        for alias in statement.names
    )
    if package != "torch" and any(name.partition(".")[0] == package for name in names):
        raise RewriteDeclinedError(
            f"{module.path.name} can be imported without {package}, {consequence}"
        )


def _find_loaded_packages(module: Module) -> set[str]:
    """Return what the eager imports of `module` and the bases of its classes import."""
    bases = (base for cls in module.classes if cls.node in module.tree.body for base in cls.bases)
    packages = {base.partition(".")[0] for base in bases if isinstance(base, str)}
    return packages | find_required_modules(module)
