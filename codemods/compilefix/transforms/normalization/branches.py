"""Puts the side of an `if` first that exits, or else the one whose test is not negated."""

import ast
from collections.abc import Iterator

from compilefix.editing.rendering import is_elif
from compilefix.project.scope import Scope
from compilefix.transforms.normalization.respelling import Respelling

JUMPS = ast.Raise | ast.Break | ast.Continue


def respell_branches(scope: Scope) -> Iterator[Respelling]:
    """An `if` inside one that is respelled stays as it is."""
    respelled: set[ast.AST] = set()
    for branch in scope.find_nodes(ast.If):
        if (
            not branch.orelse
            or is_elif(scope.module, branch)
            or is_elif(scope.module, branch.orelse[0])
        ):
            continue
        operand = _get_negated_operand(branch.test)
        is_swapped = isinstance(branch.orelse[-1], JUMPS) or operand
        if is_swapped and respelled.isdisjoint(scope.get_ancestors(branch)):
            respelled.add(branch)
            test = operand or ast.UnaryOp(ast.Not(), branch.test)
            if isinstance(branch.orelse[-1], JUMPS | ast.Return):
                replacement = [ast.If(test, branch.orelse), *branch.body]
            else:
                replacement = [ast.If(test, branch.orelse, branch.body)]
            yield Respelling(branch, statements={branch: replacement})


def _get_negated_operand(test: ast.expr) -> ast.expr | None:
    return test.operand if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not) else None
