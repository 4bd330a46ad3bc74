"""Validates all proposals of a round at once, and bisects only where an example differs."""

from dataclasses import dataclass, replace

from compilefix.engine.proposals import (
    Proposal,
    ProposalId,
    Rejections,
    apply_proposals,
    clean_imports,
)
from compilefix.engine.snapshot import ProjectSnapshot
from compilefix.errors import RewriteDeclinedError
from compilefix.protocol.examples import Example
from compilefix.validation.validator import Validator
from compilefix.validation.verdicts import Rejection, RejectionKind, Trial


@dataclass(frozen=True)
class RoundResult:
    kept: list[Proposal]
    snapshot: ProjectSnapshot
    rejections: Rejections


@dataclass(frozen=True)
class Bisection:
    base: ProjectSnapshot
    validator: Validator | None
    may_lose_targets: bool = False

    def select_proposals(self, proposals: list[Proposal]) -> RoundResult:
        """Keep the proposals that behave as the original does, and are worth their diff."""
        rejections: dict[ProposalId, Rejection] = {}
        while proposals := [p for p in proposals if p.identity not in rejections]:
            try:
                snapshot = self._create_snapshot(proposals)
            except RewriteDeclinedError as reason:  # each could be written alone
                rejections[proposals[-1].identity] = Rejection(RejectionKind.CONFLICT, str(reason))
                continue
            paths = {edit.path for proposal in proposals for edit in proposal.edits}
            results = self._run_trials(snapshot, self.base.find_affected(paths))
            if failures := {e: r for e, r in results.items() if isinstance(r, Rejection)}:
                rejections |= self._find_failing_proposals(proposals, failures)
                continue
            trials = {e: trial for e, trial in results.items() if isinstance(trial, Trial)}
            snapshot = replace(snapshot, trials={**self.base.trials, **trials})
            if not (useless := [p for p in proposals if not self._removes_blocker(p, snapshot)]):
                return RoundResult(proposals, snapshot, rejections)
            no_gain = Rejection(RejectionKind.NO_GAIN, "the rewrite would not remove the blocker")
            rejections |= {proposal.identity: no_gain for proposal in useless}
        return RoundResult([], self.base, rejections)

    def _create_snapshot(self, proposals: list[Proposal]) -> ProjectSnapshot:
        allowances = self.base.allowances.union(*(proposal.allowances for proposal in proposals))
        edited = clean_imports(self.base.project, apply_proposals(self.base.project, proposals))
        return replace(self.base, edited=edited, allowances=allowances)

    def _run_trials(
        self, snapshot: ProjectSnapshot, examples: list[Example], is_eager: bool = False
    ) -> dict[Example, Trial | Rejection]:
        if not self.validator:
            return {}
        earlier = {example: self.base.trials[example] for example in examples}
        if self.may_lose_targets:
            earlier = {
                e: replace(t, capture=replace(t.capture, works={})) for e, t in earlier.items()
            }
        return self.validator.run_trials(snapshot.edit, earlier, is_eager)

    def _find_failing_proposals(
        self, proposals: list[Proposal], failures: dict[Example, Rejection]
    ) -> Rejections:
        """Return at least one of `proposals`, which together cause `failures`."""
        found: dict[ProposalId, Rejection] = {}
        for example, rejection in failures.items():
            ran = [p for p in proposals if example in self.base.find_running_examples(p.candidate)]
            if ran and not any(proposal.identity in found for proposal in ran):
                found |= self._bisect(example, rejection, [], ran, ran == proposals)
        example, rejection = next(iter(failures.items()))
        # The cause may be an edit in code that the example only imports.
        failing = found or self._bisect(example, rejection, [], proposals, is_known_to_fail=True)
        # If the failure does not repeat, no result of this round can be trusted.
        return failing or {proposal.identity: rejection for proposal in proposals}

    def _bisect(
        self,
        example: Example,
        rejection: Rejection,
        passed: list[Proposal],
        suspects: list[Proposal],
        is_known_to_fail: bool = False,
    ) -> Rejections:
        """Return those of `suspects` that fail on top of `passed`."""
        if not is_known_to_fail:
            snapshot = self._create_snapshot(passed + suspects)
            result = self._run_trials(snapshot, [example], rejection.is_eager)[example]
            if isinstance(result, Trial):
                return {}
            rejection = replace(result, is_eager=rejection.is_eager)
        if len(suspects) == 1:
            return {suspects[0].identity: rejection}
        left, right = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        found = self._bisect(example, rejection, passed, left)
        passed = passed + [proposal for proposal in left if proposal.identity not in found]
        return {**found, **self._bisect(example, rejection, passed, right)}

    def _removes_blocker(self, proposal: Proposal, snapshot: ProjectSnapshot) -> bool:
        candidate = proposal.candidate
        if candidate.rule.is_free or candidate.match.is_preparatory or not self.validator:
            return True
        blockers = self.base.find_blockers(candidate)
        return not all(snapshot.has_blocker(*found, self.base) for found in blockers)
