"""Writes a rewritten region: on one code path if that is proven equal, and otherwise under a fork.

A fork confines the new code to captured runs on the observed kinds of input. One rewrite gets one
fork, which spans all its statements: `is_compiling()` can change within a call, as past the
recompile limit, so two forks that pass values to each other could disagree.
"""

import ast
from collections.abc import Iterable, Sequence

from compilefix.analysis.modes import is_captured_only, require_no_script
from compilefix.editing.edits import ReplaceStatement
from compilefix.editing.rendering import is_elif, shares_line
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.project.scripting import may_be_scripted
from compilefix.source.file import Span
from compilefix.syntax.nodes import get_conjuncts
from compilefix.syntax.templates import Statements, build_conjunction, build_if
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.guards import build_guards
from compilefix.transforms.forks.mode_tests import build_mode_test

MAX_COPIED_LINES = 12
"""The unedited lines between a rewrite's statements that a fork may hold twice."""


def add_fork(draft: Draft, nodes: Iterable[ast.AST], mode: str | None = None) -> None:
    """Put the statements from the first to the last of `nodes`, as edited so far, under a fork.

    It tests the draft's preconditions. `mode` defaults to the narrowest that reaches the targets.
    """
    edited = {draft.scope.get_statement(node) for node in nodes}
    if region := _find_region(draft.scope, edited):
        _wrap_region(draft, region, edited, build_fork_test(draft, region, mode))


def add_fork_unless_proven(draft: Draft, nodes: Iterable[ast.AST]) -> None:
    """Like `add_fork`, for code that eager runs can take too if no precondition needs a test."""
    edited = {draft.scope.get_statement(node) for node in nodes}
    if region := _find_region(draft.scope, edited):
        _wrap_region(draft, region, edited, build_fork_test(draft, region, suits_eager=True))


def replace_with_fork(
    draft: Draft,
    statement: ast.stmt,
    code: Statements,
    mode: str | None = None,
    *,
    absorbed: Sequence[ast.stmt] = (),
    suits_eager: bool = False,
) -> None:
    """Run `code` in captured runs, and `statement` in all others.

    `absorbed` are the following statements that `code` makes unreachable if no fork is needed.
    """
    if test := build_fork_test(draft, [statement], mode, suits_eager):
        code = build_if(test, code, statement)
    else:
        for later in absorbed:
            draft.remove(later)
    draft.replace_statement(statement, code)


def build_fork_test(
    draft: Draft, region: Sequence[ast.stmt], mode: str | None = None, suits_eager: bool = False
) -> ast.expr | None:
    """Return the test of the mode and of the draft's preconditions; None if no fork is needed.

    With `suits_eager`, the new code adds only elementwise work, and so needs no fork of its own.
    """
    scope = draft.scope
    if guards := build_guards(draft, region):
        require_no_script(scope)  # TorchScript compiles every operand of the test
    elif mode is None:
        is_equal = suits_eager and not (draft.allowances or may_be_scripted(scope))
        if is_equal or is_captured_only(scope, region[0]):
            return None
    return build_conjunction([*get_conjuncts(build_mode_test(draft, mode)), *guards])


def _wrap_region(
    draft: Draft, region: list[ast.stmt], edited: set[ast.stmt], test: ast.expr | None
) -> None:
    if not test:
        return
    first, last = region[0], region[-1]
    is_shared = region[1:] and any(shares_line(draft.module, statement) for statement in region)
    if is_elif(draft.module, first) or is_shared or isinstance(first, ast.FunctionDef):
        raise RewriteDeclinedError(f"line {first.lineno} cannot be put under an if statement")
    if len(_get_lines(region) - _get_lines(edited)) > MAX_COPIED_LINES:
        raise RewriteDeclinedError(
            f"lines {first.lineno} to {last.end_lineno} would all be written twice"
        )
    draft.replace_statement(first, build_if(test, draft.take_edited(region, first.lineno), region))
    span = Span(*Span.from_node(first)[:2], *Span.from_node(last)[2:])
    draft.edits[-1] = ReplaceStatement(draft.module.path, span, draft.edits[-1].code)


def _find_region(scope: Scope, statements: set[ast.stmt]) -> list[ast.stmt]:
    """Return the shortest run of statements in one block that holds all of `statements`."""
    paths = [
        [outer for outer in (inner, *scope.get_ancestors(inner)) if isinstance(outer, ast.stmt)]
        if inner is not scope.node
        else []
        for inner in sorted(statements, key=Span.from_node)
    ]
    for block in map(scope.get_block, paths[0] if paths else ()):
        members = [next((s for s in path if s in block), None) for path in paths]
        indices = [block.index(member) for member in members if member]
        if len(indices) == len(paths):
            return block[min(indices) : max(indices) + 1]
    if statements:
        raise RewriteDeclinedError("the signature of a function cannot be put under a fork")
    return []


def _get_lines(statements: Iterable[ast.stmt]) -> set[int]:
    spans = map(Span.from_node, statements)
    return {line for span in spans for line in range(span.line, span.end_line + 1)}
