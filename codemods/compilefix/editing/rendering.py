"""Turns a generated tree into the code of an edit. The user's nodes keep their text."""

import ast
import re
import textwrap
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from compilefix.editing.edits import create_source_token
from compilefix.errors import RewriteDeclinedError
from compilefix.project.module import Module
from compilefix.project.project import cache_per_project
from compilefix.source.file import Span
from compilefix.syntax.nodes import FormattedString, is_generated
from compilefix.syntax.templates import VerbatimStatement, build_name, unparse_tree

if TYPE_CHECKING:
    from compilefix.editing.splice import Editor

STATEMENT_PLACEHOLDER = re.compile(r"^( *)(?:else:\n *_elif|_statement)_(\d+)_$", re.MULTILINE)
NEVER_TOKENS = ast.Name | ast.Starred | ast.Slice | ast.Tuple
"""Their children are written one by one, as these need not be valid expressions on their own."""


class Renderer:
    def __init__(self, module: Module, spell_name: Callable[[str], str]) -> None:
        """`spell_name` returns the code for a qualified name, and adds the import that it needs."""
        self._module, self._spell_name = module, spell_name
        self._texts: list[str] = []

    def render_node(self, node: ast.AST) -> str:
        return unparse_tree(self._convert(node))

    def render_statements(self, statements: Sequence[ast.stmt]) -> str:
        code = self.render_node(ast.Module(list(statements)))
        return STATEMENT_PLACEHOLDER.sub(
            lambda m: textwrap.indent(self._texts[int(m[2])], m[1]), code
        )

    def _convert(self, node: Any) -> Any:
        match node:
            case list():
                return list(map(self._convert, node))
            case VerbatimStatement(text=text):
                return self._create_placeholder(text)
            case ast.stmt() if not is_generated(node):
                return self._create_placeholder(get_statement_text(self._module, node))
            case ast.Name(name) if "." in name:
                return build_name(self._spell_name(name))
            case ast.expr() if self._has_source_text(node):
                return build_name(create_source_token(Span.from_node(node)))
            case ast.If(test, body, [ast.If() as other]) if not is_generated(other):
                text = "el" + get_statement_text(self._module, other)
                orelse = self._create_placeholder(text, "elif")
                return ast.If(self._convert(test), self._convert(body), [orelse])
            case ast.AST():
                fields = {name: self._convert(value) for name, value in ast.iter_fields(node)}
                return _remove_redundant_parentheses(type(node)(**fields))
        return node

    def _has_source_text(self, node: ast.expr) -> bool:
        return not (
            is_generated(node)
            or isinstance(node, NEVER_TOKENS)
            or node in find_formatted_nodes(self._module)
        )

    def _create_placeholder(self, text: str, kind: str = "statement") -> ast.stmt:
        self._texts.append(text)
        return ast.Expr(build_name(f"_{kind}_{len(self._texts) - 1}_"))


def _remove_redundant_parentheses(node: ast.AST) -> ast.AST:
    """Freeze, as names, the parts of `node` that `ast.unparse` would enclose without need."""
    match node:
        case ast.BoolOp(_, parts):
            for index, part in enumerate(parts):
                if isinstance(part, ast.UnaryOp | ast.Compare | ast.BinOp):
                    parts[index] = build_name(unparse_tree(part))
                elif isinstance(part, ast.BoolOp):
                    parts[index] = build_name(f"({unparse_tree(part)})")
        case ast.Assign(value=ast.Tuple([_, _, *_]) as pair) | ast.Return(
            ast.Tuple([_, _, *_]) as pair
        ):
            node.value = build_name(unparse_tree(pair)[1:-1])
        case ast.Call(_, [ast.GeneratorExp() as generator], []):
            node.args = [build_name(unparse_tree(generator)[1:-1])]
    return node


@cache_per_project
def find_formatted_nodes(module: Module) -> set[ast.AST]:
    """Return the nodes inside f-strings and t-strings, which libcst cannot edit or copy."""
    strings = (node for node in ast.walk(module.tree) if isinstance(node, FormattedString))
    return {node for string in strings for part in string.values for node in ast.walk(part)}


def get_statement_text(module: Module, statement: ast.stmt) -> str:
    """Return the lines of `statement` without their common indentation. An `elif` becomes `if`."""
    strings = (n for n in ast.walk(statement) if isinstance(n, ast.Constant | FormattedString))
    lines = module.source.lines[statement.lineno - 1 : statement.end_lineno]
    text = "\n".join(line.rstrip("\r\n") for line in lines)
    has_long_string = any(string.lineno != string.end_lineno for string in strings)
    if has_long_string and any(mark in text for mark in ('"""', "'''", "\\\n")):
        raise RewriteDeclinedError("indenting it would change a string that spans lines")
    if shares_line(module, statement):
        text = get_indentation(text) + re.sub(
            r"\r\n?", "\n", module.source.get_segment(Span.from_node(statement))
        )
    text = remove_indentation(text)
    return text.removeprefix("el") if is_elif(module, statement) else text


def get_indentation(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def remove_indentation(text: str) -> str:
    """Comments, and lines inside brackets, may start to the left of the first statement."""
    lines = text.split("\n")
    first = next((line for line in lines if line.strip() and not is_comment(line)), "")
    return "\n".join(line.removeprefix(get_indentation(first)) for line in lines)


def is_comment(line: str) -> bool:
    return line.lstrip().startswith("#")


def is_elif(module: Module, statement: ast.stmt) -> bool:
    line = module.source.lines[statement.lineno - 1]
    return isinstance(statement, ast.If) and line.lstrip().startswith("elif")


def shares_line(module: Module, statement: ast.stmt) -> bool:
    return load_editor(module).style.is_line_shared(Span.from_node(statement))


def load_editor(module: Module) -> Editor:
    from compilefix.editing.splice import get_editor  # `check` must not import libcst

    return get_editor(module.project, module.path)
