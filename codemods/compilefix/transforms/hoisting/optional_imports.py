"""Moves a `try` around an optional import from a function to the top of its file."""

import ast

from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.source.file import Span
from compilefix.syntax.nodes import find_names
from compilefix.transforms.draft import Draft


def hoist_optional_import(try_statement: ast.Try, draft: Draft) -> str:
    scope, module = draft.scope, draft.module
    if not scope.is_always_evaluated(try_statement):
        raise RewriteDeclinedError(
            "the try is conditional, so the import may be unsafe where it is skipped"
        )
    handler_statements = [
        statement for handler in try_statement.handlers for statement in handler.body
    ]
    for statement in (
        *try_statement.body,
        *handler_statements,
        *try_statement.orelse,
        *try_statement.finalbody,
    ):
        if not _is_movable(scope, statement):
            raise RewriteDeclinedError(
                "the try does more than import a library and record whether that succeeded"
            )
    for other in scope.project.find_code(r"sys\.path\.(append|insert|extend)"):
        raise RewriteDeclinedError(f"{other.path.name} modifies sys.path")
    inner_nodes = set(ast.walk(try_statement))
    for name, bindings in scope.bindings.items():
        if inner_nodes.isdisjoint(bindings):
            continue
        outer_names = (
            n
            for n in find_names(module.tree)
            if not Span.from_node(scope.node).contains(Span.from_node(n))
        )
        is_taken = name in module.top.bindings or any(n.id == name for n in outer_names)
        if is_taken or not inner_nodes.issuperset(bindings):
            raise RewriteDeclinedError(f"the name {name} has another meaning in the file")
    draft.add_top_level_code(try_statement)
    draft.remove(try_statement)
    return "the import is tried when the file is imported"


def _is_movable(scope: Scope, statement: ast.stmt) -> bool:
    """Accept no import of the project's own files, which may be deferred to avoid a cycle."""
    match statement:
        case ast.Import(imported):
            return all(
                isinstance(scope.module.resolve_import(alias.name), str) for alias in imported
            )
        case ast.ImportFrom(origin, _, 0):
            return isinstance(scope.module.resolve_import(origin), str)
        case ast.Assign([ast.Name()], ast.Constant()) | ast.Pass():
            return True
    return False
