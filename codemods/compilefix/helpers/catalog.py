"""Reads the definitions of the helper functions from their source files."""

import ast
import functools
from pathlib import Path
from string.templatelib import Template

from compilefix.syntax.templates import (
    VerbatimStatement,
    build_name,
    build_statements,
    copy_tree,
    substitute,
    unparse_tree,
)

HELPER_OPERATIONS = {
    "where_alike": "where",
    "convert_scalar": "type_as",
    "mask_rows": "masked_fill",
    "masked_mean": "mean",
    "average_rows": "mean",
    "masked_std": "std",
    "rescale_mean": "mean",
    "make_prefix_mask": "compare",
    "compare_tensors": "all",
}
"""The operator whose traits a helper has, for the analyses of later rewrites."""


@functools.cache
def load_helpers() -> dict[str, ast.FunctionDef]:
    paths = (path for path in Path(__file__).parent.glob("*.py") if path.stem != "catalog")
    statements = (s for path in sorted(paths) for s in ast.parse(path.read_bytes()).body)
    return {s.name: s for s in statements if isinstance(s, ast.FunctionDef)}


@functools.cache
def build_helper_definition(name: str) -> ast.FunctionDef:
    """Return the definition of `_name`, without annotations and with its docstring as a comment."""
    source = load_helpers()[name]
    function = copy_tree(source)
    function.name, function.returns = f"_{name}", None
    for node in ast.walk(function):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.Name) and node.id in load_helpers():
            node.id = f"helpers.{node.id}"
    comment = (ast.get_docstring(source) or "").splitlines()
    function.body = function.body[bool(comment) :]
    [result] = build_statements(Template(unparse_tree(function)))
    assert isinstance(result, ast.FunctionDef)
    result.body[:0] = [VerbatimStatement(f"# {line}".rstrip()) for line in comment]
    return result


def is_helper_definition(function: ast.AST) -> bool:
    """Return whether `function` is a copy of a helper, and not a user's function of that name."""

    def spell_name(node: ast.expr) -> ast.expr | None:
        if not isinstance(node, ast.Name):
            return None
        return build_name(node.id.removeprefix("builtins.").replace("helpers.", "_"))

    if not isinstance(function, ast.FunctionDef) or function.name[1:] not in load_helpers():
        return False
    helper = build_helper_definition(function.name[1:])
    body = [statement for statement in helper.body if not isinstance(statement, VerbatimStatement)]
    expected = ast.FunctionDef(helper.name, helper.args, body)
    return unparse_tree(function) == unparse_tree(substitute(expected, spell_name))
