"""Removes the imports whose last use a rewrite deleted."""

import ast
import copy
import re

from compilefix.editing.builder import EditBuilder
from compilefix.editing.edits import Edit
from compilefix.errors import RewriteDeclinedError
from compilefix.project.module import Module
from compilefix.syntax.nodes import find_names, get_string
from compilefix.syntax.templates import copy_tree

# Importing any other library may have an effect that the file relies on.
SIDE_EFFECT_FREE = re.compile(r"(torch|numpy|copy|math|random|time|warnings|functools|types)\b")


def remove_unused_imports(old: Module, new: Module) -> list[Edit]:
    if new.path.stem == "__init__" or not (
        unused := _collect_used_names(old) - _collect_used_names(new)
    ):
        return []
    builder = EditBuilder(new.top)
    for statement in new.tree.body:
        if not isinstance(statement, ast.Import | ast.ImportFrom):
            continue
        rest = copy.copy(statement)
        rest.names = [
            alias for alias in rest.names if not _can_remove_alias(new, statement, alias, unused)
        ]
        try:
            if rest.names != statement.names:
                builder.replace_statement(statement, [copy_tree(rest)] if rest.names else [])
        except RewriteDeclinedError:
            continue
    return builder.edits


def _collect_used_names(module: Module) -> set[str]:
    """Return the names that `module` uses, including those in string annotations and `__all__`."""
    strings = (text for node in ast.walk(module.tree) if (text := get_string(node)))
    quoted = {word for text in strings if " " not in text for word in re.findall(r"\w+", text)}
    return {name.id for name in find_names(module.tree)} | quoted


def _can_remove_alias(
    module: Module, statement: ast.stmt, alias: ast.alias, unused: set[str]
) -> bool:
    name = alias.asname or alias.name
    library = alias.name
    if isinstance(statement, ast.ImportFrom):
        library = "." * statement.level + (statement.module or "")
    # `torch` stays: a later edit, or a notebook that runs the file, may need it.
    if name == "torch" or name not in unused or not SIDE_EFFECT_FREE.match(library):
        return False
    for scope, node in module.project.find_mentions(
        name
    ):  # another file may access it through this module
        if isinstance(node, ast.Attribute) and scope.resolve_symbol(node.value) is module:
            return False
    stem = re.escape(module.path.stem)
    importers = module.project.find_modules(rf"\b{stem}\s+import")
    if module.project.files.find_unparsed_code(rf"\b{stem}\b", rf"\b{name}\b"):
        return False
    imports = (
        s for other in importers for s in ast.walk(other.tree) if isinstance(s, ast.ImportFrom)
    )
    return not any(
        (other_import.module or "").endswith(module.path.stem) and imported.name in (name, "*")
        for other_import in imports
        for imported in other_import.names
    )
