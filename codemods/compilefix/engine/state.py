"""The immutable state of the search for rewrites."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from compilefix.engine.proposals import Proposal, ProposalId, Rejections
from compilefix.engine.snapshot import ProjectSnapshot
from compilefix.protocol.examples import Example
from compilefix.report import Rewrite


@dataclass(frozen=True, eq=False)
class AppliedStep:
    proposal: Proposal
    rewrite: Rewrite
    base: ProjectSnapshot

    @property
    def paths(self) -> set[Path]:
        return {edit.path for edit in self.proposal.edits}

    def find_examples(self) -> list[Example]:
        return self.base.find_running_examples(self.proposal.candidate)


@dataclass(frozen=True)
class SpeculativeStep:
    """A proposal that breaks a target, which a later rewrite may repair again."""

    proposal_id: ProposalId
    previous_state: SearchState


@dataclass(frozen=True)
class SearchState:
    snapshot: ProjectSnapshot
    steps: tuple[AppliedStep, ...] = ()
    rejections: Rejections = field(default_factory=dict)
    failure_contexts: Mapping[ProposalId, Hashable] = field(default_factory=dict)
    """What surrounded each proposal when validation rejected it."""
    final_rejections: frozenset[ProposalId] = frozenset()
    """The proposals that get no retry."""
    speculation: SpeculativeStep | None = None
    failed_speculations: frozenset[ProposalId] = frozenset()
    deployed_snapshot: ProjectSnapshot | None = None
    """The last snapshot that passed the checks with Inductor and a saved export."""

    def add_rejections(self, rejections: Rejections) -> SearchState:
        return replace(self, rejections={**self.rejections, **rejections})

    def remove_rejections(self, *proposal_ids: ProposalId) -> SearchState:
        kept = {key: value for key, value in self.rejections.items() if key not in proposal_ids}
        return replace(self, rejections=kept)
