"""A change of spelling, and the correspondence between the nodes before and after it."""

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from compilefix.editing.builder import EditBuilder
from compilefix.editing.rendering import is_elif
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.source.file import Span
from compilefix.syntax.nodes import get_child_expressions, is_generated
from compilefix.syntax.templates import substitute


@dataclass(frozen=True)
class Respelling:
    """The changes to one statement."""

    statement: ast.stmt
    expressions: dict[ast.expr, ast.expr] = field(default_factory=dict)
    """The replacement of each node. It may hold nodes that are replaced in turn."""
    statements: dict[ast.stmt, list[ast.stmt]] = field(default_factory=dict)
    uncalled_functions: list[ast.AST] = field(default_factory=list)
    """The definitions whose only call is replaced."""

    def expand_node[Node: ast.AST](self, node: Node) -> Node:
        return substitute(node, self._expand_expression)

    def _expand_expression(self, node: ast.expr) -> ast.expr | None:
        new = self.expressions.get(node)
        return new and (self._expand_expression(new) or self.expand_node(new))

    def add_edits(self, builder: EditBuilder) -> None:
        for statement, replacement in self.statements.items():
            builder.replace_statement(statement, replacement)
        for node in get_child_expressions(self.statement):
            if (new := self._expand_expression(node) or self.expand_node(node)) is not node:
                builder.replace(node, new)


def find_statement_headers(scope: Scope) -> list[tuple[ast.stmt, ast.expr]]:
    """Return the statements in source order, each with the expression that it evaluates first."""
    headers: list[tuple[ast.stmt, ast.expr]] = []
    for node in ast.walk(scope.node):
        match node:
            case ast.Assign(value=value) | ast.Return(ast.expr() as value) | ast.Expr(value):
                headers.append((node, value))
            case ast.If(test) | ast.Assert(test) if not is_elif(scope.module, node):
                headers.append((node, test))
    return sorted(headers, key=lambda pair: Span.from_node(pair[0]))


def pair_nodes(
    new_tree: ast.AST, old_tree: ast.AST, respellings: Sequence[Respelling]
) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Yield each node of `new_tree` with the nodes of `old_tree` that have its value."""
    expressions = {old: new for r in respellings for old, new in r.expressions.items()}
    statements = {old: new for r in respellings for old, new in r.statements.items()}

    def list_children(node: ast.AST) -> list[ast.AST]:
        children = (c for c in ast.iter_child_nodes(node) if not isinstance(c, ast.expr_context))
        return [
            new
            for c in children
            for new in (statements.get(c, [c]) if isinstance(c, ast.stmt) else [c])
        ]

    pending = [(new_tree, old_tree)]
    while pending:
        new, old = pending.pop()
        while True:
            if not (is_generated(new) or is_generated(old)):
                yield new, old
            if not (isinstance(old, ast.expr) and old in expressions):
                break
            old = expressions[old]
        children = list_children(new), list_children(old)
        if type(new) is not type(old) or len(children[0]) != len(children[1]):
            raise RewriteDeclinedError("the respelled code does not have the expected structure")
        pending += reversed(list(zip(*children, strict=True)))
