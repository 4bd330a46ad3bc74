"""Resolves a lazy import in the constructors of the models that use it."""

import ast

from compilefix.analysis.import_resolution import is_resolved_in_constructor, is_safe_to_import
from compilefix.errors import RewriteDeclinedError
from compilefix.project.classes import Class, find_base_initialisation
from compilefix.project.lazy_imports import Import
from compilefix.project.owners import find_owners
from compilefix.syntax.templates import VerbatimStatement
from compilefix.transforms.draft import Draft


def resolve_in_constructors(statement: Import, alias: ast.alias, name: str, draft: Draft) -> str:
    module, root_name = draft.module, name.partition(".")[0]
    if module.top.get_parent(statement) is not module.tree:
        raise RewriteDeclinedError(
            f"the lazy import of {name} is conditional, so the name may be undefined"
        )
    if not all(isinstance(binding, ast.alias) for binding in module.top.bindings[root_name]):
        raise RewriteDeclinedError(f"the file also assigns to {root_name}")
    if not is_safe_to_import(module, statement, alias, module, set()):
        raise RewriteDeclinedError(
            f"resolving the lazy import of {name} in __init__ could make an optional dependency "
            "required, or run code that the model may never need"
        )
    if not (owners := find_owners(draft.scope)):
        raise RewriteDeclinedError("no constructor in this file always runs before the call")
    if any(cls.node.lineno < statement.lineno for cls in owners):
        raise RewriteDeclinedError(f"the model may be constructed before {name} is imported")
    for cls in owners:
        if not is_resolved_in_constructor(cls, module, name):
            _add_resolution(draft, cls, name)
    return f"the lazy import of {name} is resolved in __init__"


def _add_resolution(draft: Draft, cls: Class, name: str) -> None:
    init = cls.methods.get("__init__")
    after = find_base_initialisation(init) if init else None
    if init and not after:
        raise RewriteDeclinedError(
            f"the __init__ of {cls.name} does not always call that of its base class"
        )
    if init and (root_name := name.partition(".")[0]) in init.bindings:
        raise RewriteDeclinedError(f"{root_name} is a local variable in the __init__ of {cls.name}")
    code = VerbatimStatement(f"{name}  # noqa: B018 (resolves the lazy import)")
    draft.add_to_constructor(cls, code, after)
