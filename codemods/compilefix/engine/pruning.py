"""The last checks of a search: which steps gained nothing, and which fail in deployment."""

import bisect
import itertools
from dataclasses import replace

from compilefix.engine.snapshot import ProjectSnapshot
from compilefix.engine.state import AppliedStep, SearchState
from compilefix.protocol.examples import Example, GuessedExample
from compilefix.protocol.results import Capture
from compilefix.validation.validator import Validator
from compilefix.validation.verdicts import Rejection, RejectionKind

type StepRejections = dict[AppliedStep, Rejection]


def prune_steps(
    state: SearchState, original: ProjectSnapshot, validator: Validator | None, is_chosen: bool
) -> SearchState | None:
    """Return a state that starts over without the rejected steps, or that has passed the checks.

    Return None if `state` has passed them already. With `is_chosen`, the user picked the rewrites,
    so they need not improve a whole model.
    """
    costly = [step for step in state.steps if not step.proposal.candidate.rule.is_free]
    rejections = _find_still_blocked(costly, state.snapshot)
    if not (rejections or is_chosen):
        rejections = _find_without_gain(costly, state.snapshot, original)
    if not rejections:
        if not validator or state.snapshot is state.deployed_snapshot:
            return None
        rejections, snapshot = _check_deployment(state, original, validator)
        if not rejections:
            return replace(state, snapshot=snapshot, deployed_snapshot=snapshot)
    by_id = {step.proposal.identity: rejection for step, rejection in rejections.items()}
    final = state.final_rejections.union(by_id)
    return replace(state.add_rejections(by_id), snapshot=original, steps=(), final_rejections=final)


def _find_still_blocked(steps: list[AppliedStep], snapshot: ProjectSnapshot) -> StepRejections:
    """Find the steps that only uncovered another blocker on their own line."""
    rejection = Rejection(RejectionKind.NO_GAIN, "the line would still not be captured")
    return {
        step: rejection
        for step in steps
        if (blockers := list(step.base.find_blockers(step.proposal.candidate)))
        and all(snapshot.has_blocker(*found, step.base, any_cause=True) for found in blockers)
    }


def _find_without_gain(
    steps: list[AppliedStep], snapshot: ProjectSnapshot, original: ProjectSnapshot
) -> StepRejections:
    rejections: StepRejections = {}
    for step in steps:
        examples = step.find_examples()
        blockers = [b for example in examples for b in snapshot.trials[example].capture.blockers]
        if blockers and not any(snapshot.has_improved(example, original) for example in examples):
            reason = f"it would only uncover another blocker: {blockers[0].cause}"
            rejections[step] = Rejection(RejectionKind.NO_GAIN, reason)
    return rejections


def _check_deployment(
    state: SearchState, original: ProjectSnapshot, validator: Validator
) -> tuple[StepRejections, ProjectSnapshot]:
    """Return the steps to drop, and the snapshot with its captures corrected for Inductor."""

    def find_verdicts(
        snapshot: ProjectSnapshot, examples: list[Example] | None = None
    ) -> dict[Example, Capture | Rejection]:
        edited = snapshot.find_affected(snapshot.edited)
        # The report has no table for a guessed model that stays as it is.
        reported = (e for e in snapshot.trials if e in edited or not isinstance(e, GuessedExample))
        trials = {e: (original.trials[e], snapshot.trials[e]) for e in examples or reported}
        return validator.check_deployment(snapshot.edit, trials, [e for e in edited if e in trials])

    def find_failing_steps(example: Example) -> list[AppliedStep]:
        """Return the steps of the first round after which `example` is rejected."""
        steps = [s for s in state.steps if example in s.base.find_affected(s.paths)] or state.steps
        rounds = [list(group) for _, group in itertools.groupby(steps, lambda step: id(step.base))]

        def is_rejected_before(steps: list[AppliedStep]) -> bool:
            return isinstance(find_verdicts(steps[0].base, [example])[example], Rejection)

        suspects = rounds[bisect.bisect_left(rounds, True, lo=1, key=is_rejected_before) - 1]
        executed = [step for step in suspects if example in step.find_examples()]
        costly = [step for step in executed if not step.proposal.candidate.rule.is_free]
        return costly or executed or suspects

    rejections: StepRejections = {}
    captures: dict[Example, Capture] = {}
    for example, verdict in find_verdicts(state.snapshot).items():
        if isinstance(verdict, Rejection):
            rejections |= dict.fromkeys(find_failing_steps(example), verdict)
        else:
            captures[example] = verdict
    return rejections, state.snapshot.replace_captures(captures)
