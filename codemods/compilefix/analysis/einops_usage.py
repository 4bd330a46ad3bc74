"""Finds the calls and imports of einops, and where its torch backend is loaded."""

import ast

from compilefix.project.classes import Class
from compilefix.project.lazy_imports import Import, find_imports, find_lazy_imports, has_lazy_import
from compilefix.project.module import Module
from compilefix.project.owners import find_owners
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import get_last_name, get_string

EINOPS_OPERATIONS = frozenset(
    f"einops.{name}"
    for name in ("rearrange", "repeat", "reduce", "einsum", "pack", "unpack", "parse_shape")
)
BACKEND_MODULES = ("einops.layers.torch", "einops._torch_specific")
ALLOW_OPS = "einops._torch_specific.allow_ops_in_compiled_graph"


def find_einops_calls(scope: Scope) -> list[ast.Call]:
    return [
        call
        for call in scope.find_nodes(ast.Call)
        if scope.get_qualified_name(call.func) in EINOPS_OPERATIONS
    ]


def find_einops_imports(scope: Scope) -> list[Import]:
    statements = find_imports(scope)
    return [
        s for s in statements if any(n.split(".")[0] == "einops" for n in _get_imported_names(s))
    ]


def _get_imported_names(statement: Import) -> list[str]:
    if isinstance(statement, ast.ImportFrom):
        origin = "." * statement.level + (statement.module or "")
        return [f"{origin}.{alias.name}" for alias in statement.names]
    return [alias.name for alias in statement.names]


def has_backend_import(scope: Scope) -> bool:
    lazy_imports = find_lazy_imports(scope.module)
    eager_imports = (s for s in find_einops_imports(scope) if s.names[0] not in lazy_imports)
    return any(map(_is_backend_import, eager_imports))


def _is_backend_import(statement: Import) -> bool:
    return any(name.startswith(BACKEND_MODULES) for name in _get_imported_names(statement))


def is_loaded_in_constructor(cls: Class) -> bool:
    inits = (ancestor.methods.get("__init__") for ancestor in cls.self_and_ancestors)
    return any(init and has_backend_import(init) for init in inits)


def is_loaded_by_owners(scope: Scope) -> bool:
    if not any(map(is_loaded_in_constructor, scope.module.classes)):
        return False  # avoids the slow search for callers
    return bool(owners := find_owners(scope)) and all(map(is_loaded_in_constructor, owners))


def find_movable_registration(module: Module) -> tuple[ast.stmt, ast.stmt] | None:
    """Return the import and the call of `ALLOW_OPS`, if both can move to the constructors."""
    top = module.top
    imports = [s for s in find_einops_imports(top) if _is_backend_import(s)]
    calls = [c for c in top.find_nodes(ast.Call) if top.get_qualified_name(c.func) == ALLOW_OPS]
    if list(map(_get_imported_names, imports)) != [[ALLOW_OPS]] or len(calls) != 1:
        return None
    statements = imports[0], top.get_statement(calls[0])
    is_unconditional = isinstance(statements[1], ast.Expr) and {*statements} <= {*top.node.body}
    if not is_unconditional or has_lazy_import(module, "einops"):
        return None
    name = imports[0].names[0].asname or imports[0].names[0].name
    mentions = [n for n in ast.walk(module.tree) if name in (get_last_name(n), get_string(n))]
    is_used_once = len(mentions) == len(top.bindings[name]) == 1
    callers = filter(find_einops_calls, module.functions)
    return statements if is_used_once and all(map(find_owners, callers)) else None
