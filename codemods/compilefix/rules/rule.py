"""The types that define a rule and its matches."""

import ast
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from compilefix.project.project import Project
    from compilefix.project.scope import Scope
    from compilefix.protocol.blockers import Blocker
    from compilefix.transforms.draft import Draft

Fix = Callable[["Draft"], str]
"""Adds one rewrite to the draft and returns its summary, or raises `RewriteDeclinedError`."""


@dataclass(frozen=True)
class Match:
    node: ast.AST
    message: str
    advice: str
    """What the user can do if no fix is written."""
    fixes: Sequence[Fix] = ()
    """Alternatives, best first."""
    symptom: Callable[[Blocker], bool] | None = None
    """Recognises this match's blockers, for cases where torch reports no line or another line."""
    branches: Sequence[ast.expr] = ()
    """The conditions that must be observed as both true and false before a fix is written."""
    needs_no_eager_run: bool = False
    """Whether a blocker at `node` counts as coverage, as in code that only a compiler reaches."""
    is_preparatory: bool = False
    """Whether its fix may leave the same blocker on the line, for another rule to remove."""


@dataclass(frozen=True)
class Rule:
    name: str
    documentation: str
    example: str
    """A file with an `example()` that the rule rewrites. The tests run it."""
    find: Callable[[Scope], Iterable[Match]]
    scopes: Callable[[Project], Iterable[Scope]] | None
    """Selects the scopes to search. None means the functions that models reach."""
    is_free: bool
    """Whether the rewrite has no run-time cost, and so is kept even if it removes no blocker."""

    @property
    def summary(self) -> str:
        return self.documentation.partition("\n")[0]
