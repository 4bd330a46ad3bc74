"""Finds the candidates of one snapshot, and proposes a rewrite for each that can have one."""

import ast
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field

from compilefix.engine.candidates import Candidate
from compilefix.engine.proposals import Proposal, Rejections, create_proposal
from compilefix.engine.request import Request
from compilefix.engine.snapshot import ProjectSnapshot
from compilefix.errors import RewriteDeclinedError
from compilefix.project.call_graph import find_captured_scopes, find_executed_scopes
from compilefix.project.scope import Scope
from compilefix.source.file import format_path
from compilefix.source.requirements import find_declared_torch
from compilefix.transforms.draft import Constraints


@dataclass(frozen=True)
class Plan:
    proposals: list[Proposal] = field(default_factory=list)
    declined: list[tuple[Candidate, str]] = field(default_factory=list)
    """Each with the reason."""
    suppressed: list[Candidate] = field(default_factory=list)


class Planner:
    def __init__(self, request: Request) -> None:
        self.request, self._settings = request, request.settings
        declared = self._settings.min_torch_version
        self._min_torch = declared or find_declared_torch(request.files.roots)

    def create_plan(
        self, snapshot: ProjectSnapshot, rejections: Rejections, scopes: list[Scope] | None = None
    ) -> Plan:
        """`scopes` defaults to all functions that the models reach."""
        plan = Plan()
        for candidate in self._find_candidates(snapshot, scopes):
            if not self.request.is_enabled(candidate):
                plan.suppressed.append(candidate)
                continue
            try:
                plan.proposals.append(self._create_proposal(snapshot, candidate, rejections))
            except RewriteDeclinedError as reason:
                plan.declined.append((candidate, str(reason)))
        return plan

    def _find_candidates(
        self, snapshot: ProjectSnapshot, scopes: list[Scope] | None
    ) -> Iterator[Candidate]:
        """Skip code that costs something to rewrite, and that the user's torch captures anyway."""
        project = snapshot.project
        if scopes is None:
            static = [] if self._settings.is_limited_to_examples else find_captured_scopes(project)
            scopes = list(dict.fromkeys([*static, *find_executed_scopes(project)]))
        for candidate in self.request.find_candidates(project, scopes):
            needs_blocker = not candidate.rule.is_free and snapshot.find_running_examples(candidate)
            if not needs_blocker or any(snapshot.find_blockers(candidate)):
                yield candidate

    def _create_proposal(
        self, snapshot: ProjectSnapshot, candidate: Candidate, rejections: Rejections
    ) -> Proposal:
        is_validated = self._settings.validate
        # This test comes first, because a proposal may search the whole project.
        if is_validated and not snapshot.find_running_examples(candidate):
            raise _make_unvalidated_error(candidate, "no example runs it", "one")
        constraints = self._get_constraints(snapshot, candidate)
        proposal = create_proposal(candidate, rejections, self._settings.unsafe_fixes, constraints)
        if is_validated and (test := candidate.find_untaken_branch()):
            cause = f"`{ast.unparse(test)}` went the same way on every input"
            raise _make_unvalidated_error(candidate, cause, "an example of the other")
        return proposal

    def _get_constraints(self, snapshot: ProjectSnapshot, candidate: Candidate) -> Constraints:
        if not (examples := snapshot.find_running_examples(candidate)):
            return Constraints(self._min_torch)
        captures = [snapshot.trials[example].capture for example in examples]
        exports = (c.works.get(target, True) for c in captures for target in ("export", "onnx"))
        targets = {blocker.target for _, blocker in snapshot.find_blockers(candidate)}
        return Constraints(self._min_torch, not all(exports), "compile" in targets)


def _make_unvalidated_error(candidate: Candidate, cause: str, missing: str) -> RewriteDeclinedError:
    path = shlex.quote(format_path(candidate.location.path))
    command = f"compilefix apply {path} --example FILE:FUNC"
    return RewriteDeclinedError(f"unvalidated, as {cause}; give {missing} with `{command}`")
