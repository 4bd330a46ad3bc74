"""Collects the edits of one rewrite. Any method may raise `RewriteDeclinedError`."""

import ast
import keyword
import re
import textwrap
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from string.templatelib import Template

from compilefix.editing.edits import (
    AppendArguments,
    Edit,
    InsertStatements,
    ReplaceExpression,
    ReplaceItem,
    ReplaceStatement,
    get_edit_span,
)
from compilefix.editing.imports import find_import_position, resolve_library_name
from compilefix.editing.rendering import (
    Renderer,
    find_formatted_nodes,
    get_indentation,
    get_statement_text,
    is_comment,
    is_elif,
    load_editor,
    remove_indentation,
    shares_line,
)
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.source.file import Span, format_path
from compilefix.syntax.nodes import quote_code
from compilefix.syntax.templates import (
    Expression,
    Statements,
    VerbatimStatement,
    build_expression,
    build_name,
    build_statements,
)


class EditBuilder:
    """The edits from the point of view of one scope. Builders of other scopes may share them."""

    reserved_names: Collection[str] = ()

    def __init__(self, scope: Scope, anchor: ast.AST | None = None) -> None:
        """An import inside the function is usable only if it always runs before `anchor`."""
        self.scope, self.module, self._anchor = scope, scope.module, anchor
        self.edits: list[Edit] = []
        self.new_names: set[tuple[Scope, str]] = set()
        if self.module.path not in scope.project.files.selected:
            path = format_path(self.module.path)
            raise RewriteDeclinedError(f"it needs a change in {path}, outside the given paths")

    # Names

    def spell_name(self, qualified_name: str) -> str:
        """Return the code for a name such as `torch.nn.functional.relu`, and add its import."""
        spelling, statement = resolve_library_name(self.scope, qualified_name, self._anchor)
        if statement:
            self.add_import(statement)
        return spelling

    def create_variable(self, preferred: str, alternative: str | None = None) -> str:
        """Return and reserve a name that has no meaning in the function yet."""
        scope = self.scope
        if scope.find_reads("locals"):
            raise RewriteDeclinedError("a new variable would appear in the function's locals()")
        used = {name for owner, name in self.new_names if owner is scope}
        used |= {*scope.bindings, *self.reserved_names, *(n.id for n in scope.find_nodes(ast.Name))}
        stem = alternative or preferred
        spellings = (preferred, stem, *(f"{stem}_{number}" for number in range(2, 999)))
        candidates = (re.sub(r"\W|^(?=\d)", "_", spelling) for spelling in spellings)
        name = next(n for n in candidates if n not in used and not keyword.iskeyword(n))
        self.new_names.add((scope, name))
        return name

    # Code

    def prepare_tree[Node: ast.AST](self, node: Node) -> Node:
        """Called on each tree before it is rendered."""
        return node

    def render_node(self, node: Template | ast.AST) -> str:
        tree = build_expression(node) if isinstance(node, Template) else node
        return Renderer(self.module, self.spell_name).render_node(self.prepare_tree(tree))

    def render_statements(self, code: Statements) -> str:
        tree = self.prepare_tree(ast.Module(build_statements(code)))
        return Renderer(self.module, self.spell_name).render_statements(tree.body)

    # Expressions

    def replace(self, node: ast.expr, code: Expression) -> None:
        span = self._get_span(node)
        self.edits.append(ReplaceExpression(self.module.path, span, self.render_node(code)))

    def replace_item(self, node: ast.expr | ast.arg, items: Iterable[Template | ast.AST]) -> None:
        """Replace an argument, a parameter, an element or a dict value with any number of items.

        A parameter with a default is an `ast.arguments`, and a dict item an `ast.Dict`.
        """
        codes = (
            self.render_node(item)[1:-1] if isinstance(item, ast.Dict) else self.render_node(item)
            for item in items
        )
        self.edits.append(ReplaceItem(self.module.path, self._get_span(node), ", ".join(codes)))

    def add_arguments(self, call: ast.Call, arguments: Iterable[Expression | ast.keyword]) -> None:
        code = ", ".join(map(self.render_node, arguments))
        self.edits.append(AppendArguments(self.module.path, self._get_span(call), code))

    # Statements

    def replace_statement(self, statement: ast.stmt, code: Statements) -> None:
        """Replacing an `elif` rewrites the `if` that it belongs to."""
        statements = build_statements(code)
        if not is_elif(self.module, statement):
            text = self.render_statements(statements)
            self.edits.append(ReplaceStatement(self.module.path, Span.from_node(statement), text))
            return
        outer = self.scope.get_parent(statement)
        assert isinstance(outer, ast.If)
        lines = get_statement_text(self.module, outer).split("\n")
        lines = lines[: statement.lineno - outer.lineno]
        if text := self.render_statements(statements):
            is_single_if = [type(new) for new in ast.parse(text).body] == [ast.If]
            lines.append(f"el{text}" if is_single_if else "else:\n" + textwrap.indent(text, "    "))
        self.replace_statement(outer, VerbatimStatement("\n".join(lines)))

    def remove(self, statement: ast.stmt) -> None:
        removed = {e.span for e in self.edits if isinstance(e, ReplaceStatement) and not e.code}
        remaining = [s for s in self.scope.get_block(statement) if Span.from_node(s) not in removed]
        is_needed = remaining == [statement] and not is_elif(self.module, statement)
        self.replace_statement(statement, [ast.Pass()] if is_needed else [])

    def insert_before(
        self, statement: ast.stmt, code: Statements, *, once: bool = False, blank_lines: int = 0
    ) -> None:
        """Rewrites that insert the same code with `once` share one copy."""
        line = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
        # The comment above a file's first statement may be its licence or its encoding.
        if statement is not self.module.tree.body[0]:
            line = self._skip_comments_above(line)
        self._insert(statement, line, self.render_statements(code) + "\n" * blank_lines, once)

    def insert_after(
        self, statement: ast.stmt, code: Statements, *, once: bool = False, blank_lines: int = 0
    ) -> None:
        text = "\n" * blank_lines + self.render_statements(code)
        self._insert(statement, Span.from_node(statement).end_line + 1, text, once)

    def compute_before(self, node: ast.expr, code: Statements, result: str) -> None:
        """Run `code` just before the statement of `node`, and replace `node` with `result`."""
        if not self.scope.is_evaluated_first(node):
            raise RewriteDeclinedError(
                f"{quote_code(node)} cannot be computed before its statement"
            )
        self.insert_before(self.scope.get_statement(node), code)
        self.replace(node, build_name(result))

    def add_import(self, code: str) -> None:
        """Add the import statement `code` to the file's imports."""
        anchor, is_before = find_import_position(self.module, code)
        insert = self.insert_before if is_before else self.insert_after
        insert(anchor, VerbatimStatement(code), once=True)

    def take_edited(self, statements: Sequence[ast.stmt], first_line: int) -> VerbatimStatement:
        """Return the lines of `statements` from `first_line` on, and consume the edits in them."""
        editor, span = load_editor(self.module), Span.from_node(statements[-1])
        if shares_line(self.module, statements[0]):
            texts = (self._take_inline_statement(Span.from_node(s)) for s in statements)
            return VerbatimStatement("\n".join(texts))
        lines = range(self._skip_comments_above(first_line), span.end_line + 1)
        edits = self._take_edits(
            lambda e: (e.line if isinstance(e, InsertStatements) else e.span.line) in lines
        )
        below_comments = [
            replace(e, line=max(e.line, first_line)) if isinstance(e, InsertStatements) else e
            for e in edits
        ]
        result = editor.apply(below_comments).lines
        end = span.end_line + len(result) - len(self.module.source.lines)
        text = "\n".join(line.rstrip("\r\n") for line in result[first_line - 1 : end])
        return VerbatimStatement(remove_indentation(text))

    def _take_inline_statement(self, span: Span) -> str:
        edits = self._take_edits(lambda e: span.contains(get_edit_span(e) or Span(0, 0, 0, 0)))
        return remove_indentation(load_editor(self.module).render_statement(span, edits))

    def _take_edits(self, is_selected: Callable[[Edit], bool]) -> list[Edit]:
        taken = [edit for edit in self.edits if edit.path == self.module.path and is_selected(edit)]
        self.edits[:] = [edit for edit in self.edits if not any(edit is other for other in taken)]
        return taken

    def _insert(self, statement: ast.stmt, line: int, text: str, once: bool) -> None:
        if is_elif(self.module, statement):
            raise RewriteDeclinedError("no statement can be inserted next to an elif")
        indent, span = self.get_statement_indent(statement), Span.from_node(statement)
        self.edits.append(InsertStatements(self.module.path, line, indent, text, once, span))

    def get_statement_indent(self, statement: ast.stmt) -> str:
        """Return the indentation that `statement` has, or would have on a line of its own."""
        indent = get_indentation(self.module.source.lines[statement.lineno - 1])
        return indent.lstrip("\f") * (2 if statement.col_offset > len(indent) else 1)

    def _skip_comments_above(self, line: int) -> int:
        while line > 1 and is_comment(self.module.source.lines[line - 2]):
            line -= 1
        return line

    def _get_span(self, node: ast.AST) -> Span:
        if node in find_formatted_nodes(self.module):
            raise RewriteDeclinedError("it is inside an f-string or a t-string")
        return Span.from_node(node)
