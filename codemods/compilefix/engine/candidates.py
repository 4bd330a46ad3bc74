"""A match of a rule at a source location."""

import ast
from dataclasses import dataclass
from pathlib import Path

from compilefix.project.scope import Scope
from compilefix.protocol.blockers import Blocker
from compilefix.report import Finding
from compilefix.rules.rule import Match, Rule
from compilefix.source.file import Place, Span

BRACKETED_NODES = ast.Tuple | ast.Slice | ast.keyword

type CandidateId = tuple[str, Path, str, str]


@dataclass(frozen=True, eq=False)
class Candidate:
    """A match, with the rule that made it and the function that it is in."""

    rule: Rule
    scope: Scope
    match: Match
    respelled_id: CandidateId | None = None
    """The identity of the match in a respelling of the function, if it was found there."""

    @property
    def location(self) -> Place:
        return self.scope.get_location(self.match.node)

    @property
    def identity(self) -> CandidateId:
        """A key that is stable when other rewrites move the code."""
        own_id = self.rule.name, self.location.path, str(self.scope), ast.dump(self.match.node)
        return self.respelled_id or own_id

    def create_finding(self, why_left: str = "") -> Finding:
        return Finding(
            self.location, self.rule.name, self.match.message, self.match.advice, why_left
        )

    def is_cause_of(self, blocker: Blocker) -> bool:
        if self.match.symptom:
            return self.match.symptom(blocker)
        frames = (frame for frame in blocker.stack[-1:] if self.scope.contains_frame(frame))
        return any(frame.line in self._get_lines() for frame in frames)

    def _get_lines(self) -> set[int]:
        """Return the lines of the match, and those that Python reports for its call or index."""
        node = self.match.node
        ancestors = () if node is self.scope.node else self.scope.get_ancestors(node)
        user = next((outer for outer in ancestors if not isinstance(outer, BRACKETED_NODES)), None)
        lines = set(range(Span.from_node(node).line, Span.from_node(node).end_line + 1))
        if isinstance(user, ast.Subscript | ast.Call):
            lines |= {user.lineno, Span.from_node(getattr(user, "func", node)).end_line}
        return lines

    def find_untaken_branch(self) -> ast.expr | None:
        """Return a condition that was not observed as both true and false."""
        outcomes = (
            (test, {value.truth for value in self.scope.get_observations(test)})
            for test in self.match.branches
        )
        return next((test for test, taken in outcomes if not {True, False} <= taken), None)
