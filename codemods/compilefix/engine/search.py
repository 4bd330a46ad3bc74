"""The search for rewrites: propose, validate, keep, repeat."""

import ast
from collections.abc import Callable, Hashable
from dataclasses import replace

from compilefix.engine.bisection import Bisection
from compilefix.engine.candidates import Candidate
from compilefix.engine.normalization import is_caller_declined, propose_after_normalization
from compilefix.engine.planning import Plan, Planner
from compilefix.engine.proposals import Proposal, ProposalId, apply_proposals, select_compatible
from compilefix.engine.pruning import prune_steps
from compilefix.engine.request import Request
from compilefix.engine.snapshot import ProjectSnapshot
from compilefix.engine.state import AppliedStep, SearchState, SpeculativeStep
from compilefix.report import Rewrite
from compilefix.source.change import Change
from compilefix.validation.validator import Validator
from compilefix.validation.verdicts import Rejection, RejectionKind

MAX_ROUNDS = 100
"""A bound on rules that undo each other. Real projects need a few rounds."""
MAX_FAILED_SPECULATIONS = 8

type Review = Callable[[Rewrite], bool]


class Search:
    """Each transition takes a state and returns the next one, or None if it does not apply."""

    def __init__(
        self,
        request: Request,
        original: ProjectSnapshot,
        validator: Validator | None,
        review: Review | None,
        progress: Callable[[str], None],
    ) -> None:
        self._request, self._original, self._validator = request, original, validator
        self._review, self._progress = review, progress
        self._planner = Planner(request)
        self._review_answers: dict[ProposalId, bool] = {}

    def find_final_state(self) -> tuple[SearchState, Plan]:
        """Return the state to write, and the plan that explains what is left in it."""
        state = SearchState(self._original)
        for _ in range(MAX_ROUNDS):
            self._progress("Reading the source")
            plan = self._planner.create_plan(state.snapshot, state.rejections)
            inlining = self._propose_after_normalization(state) if is_caller_declined(plan) else []
            following = (
                self._apply_round(state, inlining or plan.proposals)
                or self._apply_round(state, self._propose_after_normalization(state))
                or _end_speculation(state)
                or _retry_rejected(state, plan)
                or _start_speculation(state)
                or self._prune_steps(state)
            )
            if not following:
                return state, plan
            state = following
        state = _end_speculation(state) or state
        while following := self._prune_steps(state):  # nothing is written without these checks
            state = following
        return state, self._planner.create_plan(state.snapshot, state.rejections)

    def _propose_after_normalization(self, state: SearchState) -> list[Proposal]:
        return propose_after_normalization(self._planner, state.snapshot, state.rejections)

    def _apply_round(self, state: SearchState, proposals: list[Proposal]) -> SearchState | None:
        """If the user refuses some of the rewrites that pass, the next round validates the rest."""
        if not proposals:
            return None
        # What a trade-off allows must not excuse a rewrite that promises no difference.
        proposals = select_compatible([p for p in proposals if not p.allowances] or proposals)
        speculative_id = state.speculation and state.speculation.proposal_id
        may_lose_targets = any(proposal.identity == speculative_id for proposal in proposals)
        bisection = Bisection(state.snapshot, self._validator, may_lose_targets)
        result = bisection.select_proposals(proposals)
        contexts = {
            proposal.identity: _describe_context(state.snapshot, proposal.candidate)
            for proposal in proposals
            if proposal.identity in result.rejections
        }
        state = state.add_rejections(result.rejections)
        state = replace(state, failure_contexts={**state.failure_contexts, **contexts})
        distinct = {tuple(proposal.edits): proposal for proposal in reversed(result.kept)}
        steps = [_create_step(p, state.snapshot, result.snapshot) for p in distinct.values()][::-1]
        if refused := [step.proposal.edits for step in steps if not self._is_accepted(step)]:
            refusal = Rejection(RejectionKind.REFUSED, "you turned it down")
            candidates = (p.candidate for p in result.kept if p.edits in refused)
            return state.add_rejections(
                {
                    ProposalId(candidate.identity, alternative): refusal
                    for candidate in candidates
                    for alternative in range(len(candidate.match.fixes))
                }
            )
        return replace(state, snapshot=result.snapshot, steps=(*state.steps, *steps))

    def _is_accepted(self, step: AppliedStep) -> bool:
        if self._review and step.proposal.identity not in self._review_answers:
            self._review_answers[step.proposal.identity] = self._review(step.rewrite)
        return self._review_answers.get(step.proposal.identity, True)

    def _prune_steps(self, state: SearchState) -> SearchState | None:
        has_refusal = not all(self._review_answers.values())
        is_chosen = bool(self._request.lines or self._request.settings.select or has_refusal)
        return prune_steps(state, self._original, self._validator, is_chosen)


def _retry_rejected(state: SearchState, plan: Plan) -> SearchState | None:
    """Give one more try to each proposal whose context has changed since it was rejected."""
    candidates = {candidate.identity: candidate for candidate, _ in plan.declined}
    proposal_ids = [
        proposal_id
        for proposal_id, context in state.failure_contexts.items()
        if (candidate := candidates.get(proposal_id.candidate))
        and proposal_id in state.rejections.keys() - state.final_rejections
        and _describe_context(state.snapshot, candidate) != context
    ]
    if not proposal_ids:
        return None
    final = state.final_rejections.union(proposal_ids)
    return replace(state.remove_rejections(*proposal_ids), final_rejections=final)


def _describe_context(snapshot: ProjectSnapshot, candidate: Candidate) -> Hashable:
    """Return the function's code and the targets that stop here; export shows one at a time."""
    targets = frozenset(blocker.target for _, blocker in snapshot.find_blockers(candidate))
    return ast.dump(candidate.scope.node), targets


def _start_speculation(state: SearchState) -> SearchState | None:
    for proposal_id, rejection in state.rejections.items():
        is_new = proposal_id not in state.failed_speculations
        has_budget = len(state.failed_speculations) < MAX_FAILED_SPECULATIONS
        if rejection.kind is RejectionKind.LOST_TARGET and is_new and has_budget:
            speculation = SpeculativeStep(proposal_id, state)
            return replace(state.remove_rejections(proposal_id), speculation=speculation)
    return None


def _end_speculation(state: SearchState) -> SearchState | None:
    """Roll back, unless every target works again that worked before the speculative step."""
    if not state.speculation:
        return None
    previous = state.speculation.previous_state
    failed = previous.failed_speculations | {state.speculation.proposal_id}
    if state.snapshot.has_lost_target(previous.snapshot):
        return replace(previous, failed_speculations=failed)
    is_applied = any(s.proposal.identity == state.speculation.proposal_id for s in state.steps)
    return replace(
        state,
        speculation=None,
        failed_speculations=previous.failed_speculations if is_applied else failed,
    )


def _create_step(proposal: Proposal, base: ProjectSnapshot, result: ProjectSnapshot) -> AppliedStep:
    candidate, project = proposal.candidate, base.project
    edited = apply_proposals(project, [proposal])
    paths = sorted({edit.path for edit in proposal.edits})
    rewrite = Rewrite(
        place=candidate.location,
        rule=candidate.rule.name,
        reason=candidate.match.message,
        summary=proposal.summary,
        changes=[Change(old, edited[path]) for path in paths if (old := project.get_source(path))],
        evidence=list(map(result.create_evidence, base.find_running_examples(candidate))),
        trade_off=proposal.trade_off,
    )
    return AppliedStep(proposal, rewrite, base)
