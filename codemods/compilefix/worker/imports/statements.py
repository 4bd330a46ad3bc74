"""Flattens the top level of a module into statements, and rebuilds it from them."""

from __future__ import annotations

import ast
import copy
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from compilefix.worker.imports.variables import DEFINITIONS, IMPORTS, find_bindings

LOOPS = (ast.For, ast.While)
BLOCK_FIELDS = ("body", "handlers", "cases", "orelse", "finalbody")


@dataclass(eq=False)
class Statement:
    """A simple statement, a definition, a `with ... as` item, or a compound statement's header."""

    node: ast.AST
    index: int
    """The position in source order."""
    ancestors: list[Statement]
    """The enclosing headers, outermost first."""
    code: list[ast.AST]
    """What the statement itself evaluates, which excludes its blocks."""
    descendants: list[Statement] = field(default_factory=list)

    @property
    def loops(self) -> list[Statement]:
        return [s for s in (*self.ancestors, self) if isinstance(s.node, LOOPS)]

    @property
    def read_limit(self) -> int:
        """The index below which a write can reach the reads of this statement."""
        if self.loops or isinstance(self.node, ast.With):
            outermost = next(iter(self.loops), self)
            return outermost.index + len(outermost.descendants) + 1
        return self.index


def flatten_module(tree: ast.Module) -> list[Statement]:
    """Return the statements of `tree` in source order, except those under a `__main__` guard."""
    statements: list[Statement] = []

    def visit(node: ast.AST, ancestors: list[Statement]) -> None:
        children = [child for _, block in get_blocks(node) for child in block]
        if isinstance(node, ast.With):
            children[:0] = [item for item in node.items if item.optional_vars]
        code = [part for part in ast.iter_child_nodes(node) if part not in children]
        statement = Statement(node, len(statements), ancestors, code if children else [node])
        statements.append(statement)
        for ancestor in ancestors:
            ancestor.descendants.append(statement)
        for child in node.orelse if isinstance(node, ast.If) and _is_main_guard(node) else children:
            visit(child, [*ancestors, statement])

    for node in tree.body:
        visit(node, [])
    return statements


def get_blocks(node: ast.AST) -> list[tuple[str, list[Any]]]:
    """Return the non-empty blocks of a compound statement by field name; none for a definition."""
    names = () if isinstance(node, DEFINITIONS) else BLOCK_FIELDS
    return [(name, getattr(node, name)) for name in names if getattr(node, name, None)]


def rebuild_block(
    block: Iterable[Any], kept: Container[ast.AST], single_pass_loops: Container[ast.AST]
) -> Iterator[Any]:
    """Yield the `kept` nodes of `block`. Each of `single_pass_loops` ends with a `break`."""
    for original in block:
        # A handler or case that is empty still decides which of the later ones runs.
        if original not in kept and isinstance(original, ast.stmt):
            continue
        node = copy.copy(original)
        for name, inner in get_blocks(original):
            rebuilt = list(rebuild_block(inner, kept, single_pass_loops))
            if name == "body" and original in single_pass_loops:
                rebuilt.append(ast.copy_location(ast.Break(), inner[-1]))
            setattr(node, name, rebuilt or [ast.copy_location(ast.Pass(), inner[0])])
        if isinstance(node, ast.With):
            node.items = [item for item in node.items if item in kept or not item.optional_vars]
        yield from node.body if isinstance(node, ast.With) and not node.items else [node]


def guard_statements(tree: ast.Module, on_failure: str) -> ast.Module:
    """Make each statement pass its exception to the function named `on_failure`, and continue."""
    declares_lazy_modules = "__lazy_modules__" in find_bindings(tree.body)

    def must_stay_unguarded(node: ast.AST) -> bool:
        """In a `try`, a lazy import is a syntax error or, if `__lazy_modules__` lists it, eager."""
        if isinstance(node, IMPORTS):
            is_future = getattr(node, "module", None) == "__future__"
            return is_future or declares_lazy_modules or bool(getattr(node, "is_lazy", False))
        return any(must_stay_unguarded(child) for _, block in get_blocks(node) for child in block)

    def guard_statement(node: Any) -> Any:
        if must_stay_unguarded(node) or not isinstance(node, ast.stmt):
            for name, block in [] if hasattr(node, "handlers") else get_blocks(node):
                setattr(node, name, list(map(guard_statement, block)))
            return node
        template = f"try: pass\nexcept (Exception, SystemExit) as _error: {on_failure}(_error)"
        attempt: Any = ast.parse(template).body[0]
        for part in ast.walk(attempt):
            ast.copy_location(part, node)
        attempt.body = [node]
        return attempt

    # A docstring may precede the `__future__` imports only while it is unguarded.
    body = sorted(tree.body, key=lambda node: getattr(node, "module", None) != "__future__")
    return ast.Module(list(map(guard_statement, body)), [])


def _is_main_guard(node: ast.If) -> bool:
    is_negated = any(isinstance(n, (ast.Not, ast.NotEq, ast.NotIn)) for n in ast.walk(node.test))
    is_comparison = not isinstance(node.test, ast.BoolOp)
    return "__main__" in ast.unparse(node.test) and not (is_negated and is_comparison)
