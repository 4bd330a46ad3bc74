"""Which statements an edit changed, and which of those ran."""

import ast
import difflib
from collections.abc import Iterator
from dataclasses import dataclass

from compilefix.engine.snapshot import ProjectSnapshot
from compilefix.project.module import Module
from compilefix.project.scope import Scope
from compilefix.protocol.blockers import Frame
from compilefix.syntax.nodes import get_string

FUNCTIONS = ast.FunctionDef, ast.AsyncFunctionDef
BLOCKS = ast.stmt, ast.ExceptHandler, ast.match_case


@dataclass(frozen=True)
class Statement:
    module: Module
    node: ast.stmt
    function: Scope | None

    def has_run(self, snapshot: ProjectSnapshot) -> bool:
        """A `def` has run if its function was called."""
        node, path = self.node, str(self.module.path)
        parts = node.body if isinstance(node, FUNCTIONS) else [node]
        lines = range(parts[0].lineno, (node.end_lineno or 0) + 1)
        runs = [trial.run for trial in snapshot.trials.values()]
        executed = [
            *(r.lines for r in runs),
            *(t.capture.exported_lines for t in snapshot.trials.values()),
        ]
        if not any(Frame(path, line) in frames for frames in executed for line in lines):
            return False
        scope = self.function
        if (
            scope
            and node is not scope.node
            and node.lineno == getattr(scope.get_parent(node), "lineno", 0)
        ):
            return any(scope.has_run(node, run.observed.get(path, {})) for run in runs)  # `if a: b`
        return True


def find_edited_statements(
    old: Module | None, new: Module | None
) -> tuple[list[Statement], list[Statement]]:
    """Return the deleted statements, and the new or changed ones. Formatting is ignored."""
    before, after = (list(_walk_statements(m.tree, ())) if m else [] for m in (old, new))
    matcher = difflib.SequenceMatcher(
        None, [key for key, _ in before], [key for key, _ in after], autojunk=False
    )
    deleted, written = [], []
    for tag, start, end, new_start, new_end in matcher.get_opcodes():
        if tag == "delete" and old:
            deleted += [_create_statement(old, node) for _, node in before[start:end]]
        elif tag != "equal" and new:
            written += [_create_statement(new, node) for _, node in after[new_start:new_end]]
    return deleted, written


def _create_statement(module: Module, node: ast.stmt) -> Statement:
    return Statement(module, node, module.get_function_at(node.lineno))


def _walk_statements(outer: ast.AST, path: tuple[str, ...]) -> Iterator[tuple[object, ast.stmt]]:
    """Yield each statement other than a no-op, keyed by its header and its enclosing blocks."""
    for field, value in ast.iter_fields(outer):
        for node in value if isinstance(value, list) else ():
            if isinstance(node, BLOCKS):
                if isinstance(node, ast.stmt) and not _is_no_op(node):
                    yield (*path, field, *_dump_header(node)), node
                is_clause = not isinstance(node, ast.stmt)
                yield from _walk_statements(
                    node, (*path, field, *(_dump_header(node) if is_clause else ()))
                )


def _dump_header(node: ast.AST) -> list[str]:
    values = (value for _, value in ast.iter_fields(node))
    parts = (part for value in values for part in (value if isinstance(value, list) else [value]))
    own = (part for part in parts if not isinstance(part, BLOCKS))
    return [type(node).__name__, *(ast.dump(p) if isinstance(p, ast.AST) else repr(p) for p in own)]


def _is_no_op(node: ast.stmt) -> bool:
    if isinstance(node, ast.AnnAssign):
        return node.value is None
    is_docstring = isinstance(node, ast.Expr) and get_string(node.value) is not None
    return is_docstring or isinstance(node, ast.Pass | ast.Global | ast.Nonlocal)
