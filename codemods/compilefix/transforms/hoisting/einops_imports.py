"""Moves the imports of einops and of its backend out of captured code."""

import ast

from compilefix.analysis.einops_usage import (
    find_einops_calls,
    find_einops_imports,
    is_loaded_in_constructor,
)
from compilefix.errors import RewriteDeclinedError
from compilefix.project import names
from compilefix.project.call_graph import find_captured_scopes
from compilefix.project.classes import Class, find_base_initialisation
from compilefix.project.lazy_imports import find_required_modules, has_lazy_import
from compilefix.project.module import Module
from compilefix.project.owners import find_owners
from compilefix.source.file import Span
from compilefix.syntax.templates import VerbatimStatement, copy_tree
from compilefix.transforms.draft import Draft

BACKEND_IMPORT = "import einops.layers.torch  # noqa: F401 (loads the backend before any trace)"
LAZY_IMPORT_REASON = "einops has a lazy import, so it may be an optional dependency"

BLANK_LINE = VerbatimStatement("")


def move_imports_to_top(draft: Draft) -> str:
    scope = draft.scope
    _require_einops_dependency(scope.module)
    if has_lazy_import(scope.module, "einops"):
        raise RewriteDeclinedError(LAZY_IMPORT_REASON)
    other_models = {cls for cls in scope.module.classes if cls.is_module} - {*find_owners(scope)}
    is_shared = (
        bool(other_models)
        or scope.module.path.with_name("__init__.py") in scope.project.files.selected
    )
    if is_shared and "einops" not in find_required_modules(scope.module):
        raise RewriteDeclinedError(
            "other models may be used without einops, which the import would require"
        )
    for statement in find_einops_imports(scope):
        if not scope.is_always_evaluated(statement):
            raise RewriteDeclinedError(
                "the import is conditional, so einops may be an optional dependency"
            )
        for alias in statement.names:
            name = alias.asname or alias.name.partition(".")[0]
            if len(scope.bindings.get(name, [])) > 1:
                raise RewriteDeclinedError(f"the name {name} has more than one meaning")
            _require_available_name(scope.module, name, names.resolve_name(scope, name))
        bound = (alias.asname or alias.name for alias in statement.names)
        if not all(name in scope.module.top.bindings for name in bound):
            draft.add_import(ast.unparse(statement))
        draft.remove(statement)
    return "einops is imported at the top of the file"


def load_in_constructors(draft: Draft) -> str:
    if not (owners := find_owners(draft.scope)):
        raise RewriteDeclinedError("no constructor owns the call")
    if any(
        find_einops_calls(f) and not find_owners(f)
        for f in find_captured_scopes(draft.scope.project)
        if f.module is draft.module
    ):
        raise RewriteDeclinedError("the file has to load the backend anyway")
    _require_einops_dependency(draft.module)
    for cls in owners:
        if not is_loaded_in_constructor(cls):
            _require_no_shadowing(cls)
            _add_to_constructor(draft, cls, [VerbatimStatement(BACKEND_IMPORT)])
    return "the einops backend is loaded in __init__"


def load_at_top(draft: Draft) -> str:
    _require_einops_dependency(draft.module)
    _require_available_name(draft.module, "einops", "einops")
    draft.add_import(BACKEND_IMPORT)
    return "the einops backend is loaded with the file's imports"


def register_in_constructors(statements: tuple[ast.stmt, ast.stmt], draft: Draft) -> str:
    """Move `statements`, from `find_movable_registration`, to the constructors."""
    module = draft.module
    import_statement, call = map(copy_tree, statements)
    callers = filter(find_einops_calls, module.functions)
    for cls in dict.fromkeys(cls for scope in callers for cls in find_owners(scope)):
        _add_to_constructor(draft, cls, [import_statement, BLANK_LINE, call])
    for statement in statements:
        draft.enter_scope(module.top).remove(statement)
    return "allow_ops_in_compiled_graph() is called in __init__"


def _add_to_constructor(draft: Draft, cls: Class, code: list[ast.stmt]) -> None:
    anchor = _find_anchor(cls)
    following_lines = cls.module.source.lines[Span.from_node(anchor).end_line :] if anchor else []
    if following_lines and following_lines[0].strip():
        code = [*code, BLANK_LINE]
    draft.add_to_constructor(cls, code, anchor)


def _find_anchor(cls: Class) -> ast.stmt | None:
    """Return the statement of `__init__` after which to import; None if there is no `__init__`."""
    if not (init := cls.methods.get("__init__")):
        return None
    if not (anchor := find_base_initialisation(init)):
        raise RewriteDeclinedError(
            f"the __init__ of {cls.name} does not always call that of its base class"
        )
    return anchor


def _require_no_shadowing(cls: Class) -> None:
    """Decline if `BACKEND_IMPORT`, which makes `einops` a local variable, would change a use."""
    if not (anchor := _find_anchor(cls)):
        return
    init = cls.methods["__init__"]
    is_read_earlier = not all(init.dominates(anchor, read) for read in init.find_reads("einops"))
    is_other_symbol = names.resolve_name(init, "einops") not in (None, "einops")
    if is_read_earlier or is_other_symbol or "einops" in init.bindings:
        raise RewriteDeclinedError(f"the __init__ of {cls.name} uses the name einops itself")


def _require_einops_dependency(module: Module) -> None:
    importers = (
        () if "einops" in find_required_modules(module) else module.project.find_modules("einops")
    )
    if any(has_lazy_import(importer, "einops") for importer in importers):
        raise RewriteDeclinedError(LAZY_IMPORT_REASON)
    if any(
        module.top.get_parent(s) is not module.top.node for s in find_einops_imports(module.top)
    ):
        raise RewriteDeclinedError(
            "the file imports einops conditionally, so it may be an optional dependency"
        )


def _require_available_name(module: Module, name: str, symbol: object) -> None:
    """Decline if the global `name` is in use for anything but `symbol`."""
    scopes = (module.top, *module.functions)
    is_read = any(scope.find_reads(name) and name not in scope.bindings for scope in scopes)
    is_in_use = is_read or name in module.top.bindings
    if is_in_use and names.resolve_name(module.top, name) != symbol:
        raise RewriteDeclinedError(f"the name {name} has another meaning at the top of the file")
