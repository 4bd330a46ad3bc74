"""Decides, for each candidate, which rewrite to try or why there is none."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from compilefix.editing import unused_imports
from compilefix.editing.edits import Edit, ReplaceStatement, get_edit_lines, has_conflict
from compilefix.editing.splice import get_editor
from compilefix.engine.candidates import Candidate, CandidateId
from compilefix.engine.unparsed_code import require_complete_searches
from compilefix.errors import RewriteDeclinedError
from compilefix.project.project import Project
from compilefix.project.scope import Scope
from compilefix.protocol.allowances import Allowance
from compilefix.source.file import SourceFile
from compilefix.transforms.draft import Constraints, Draft
from compilefix.validation.verdicts import Rejection


class ProposalId(NamedTuple):
    """Stays the same when other rewrites move the code."""

    candidate: CandidateId
    alternative: int


type Rejections = Mapping[ProposalId, Rejection]


@dataclass(frozen=True, eq=False)
class Proposal:
    candidate: Candidate
    alternative: int
    summary: str
    edits: Sequence[Edit]
    differences: Mapping[Allowance, str]
    """What it does not preserve, each with its cause if that is not obvious."""
    new_names: frozenset[tuple[Scope, str]]

    @property
    def allowances(self) -> frozenset[Allowance]:
        return frozenset(self.differences)

    @property
    def trade_off(self) -> str:
        stated = self.differences.items()
        return "; ".join(
            sorted(f"{a.value} ({cause})" if cause else a.value for a, cause in stated)
        )

    @property
    def identity(self) -> ProposalId:
        return ProposalId(self.candidate.identity, self.alternative)


def create_proposal(
    candidate: Candidate, rejections: Rejections, allows_unsafe: bool, constraints: Constraints
) -> Proposal:
    """Return the best remaining fix, or raise with the reasons against each."""
    reasons = []
    for alternative, fix in enumerate(candidate.match.fixes):
        if rejection := rejections.get(ProposalId(candidate.identity, alternative)):
            reasons.append(rejection.reason)
            continue
        try:
            draft = Draft(candidate.scope, candidate.match.node, constraints)
            summary = fix(draft)
            proposal = Proposal(
                candidate,
                alternative,
                summary,
                draft.edits,
                draft.allowances,
                frozenset(draft.new_names),
            )
            if proposal.allowances and not allows_unsafe:
                raise RewriteDeclinedError(f"it needs --unsafe-fixes, because {proposal.trade_off}")
            require_complete_searches(candidate, alternative)
            apply_proposals(candidate.scope.project, [proposal])
        except RewriteDeclinedError as reason:
            reasons.append(str(reason))
        except RecursionError:
            reasons.append("it nests too deeply to be rewritten")
        else:
            return proposal
    raise RewriteDeclinedError("; ".join(dict.fromkeys(reasons)) or "no rewrite is safe in general")


def select_compatible(proposals: Iterable[Proposal]) -> list[Proposal]:
    """Return proposals whose edits do not conflict. The others wait for the next round.

    Of two nested rewrites the outer one goes first, since a fork inside it would obstruct it.
    """
    chosen: list[Proposal] = []
    edits: dict[tuple[Path, int], set[Edit]] = {}
    names: set[object] = set()
    for proposal in sorted(proposals, key=_count_replaced_lines, reverse=True):
        if names & proposal.new_names:  # their variables would overwrite each other
            continue
        placed = [((e.path, line), e) for e in proposal.edits for line in get_edit_lines(e)]
        if not any(
            has_conflict(edit, other)
            for position, edit in placed
            for other in edits.get(position, ())
        ):
            chosen.append(proposal)
            names |= proposal.new_names
            for position, edit in placed:
                edits.setdefault(position, set()).add(edit)
    return chosen


def _count_replaced_lines(proposal: Proposal) -> int:
    swaps = (edit for edit in proposal.edits if isinstance(edit, ReplaceStatement))
    return max((edit.span.end_line - edit.span.line for edit in swaps), default=0)


def apply_proposals(project: Project, proposals: Iterable[Proposal]) -> dict[Path, SourceFile]:
    return apply_edits(project, (edit for proposal in proposals for edit in proposal.edits))


def apply_edits(project: Project, edits: Iterable[Edit]) -> dict[Path, SourceFile]:
    """Return all files that differ from those on disk after `edits`."""
    by_path: dict[Path, list[Edit]] = {}
    for edit in edits:
        by_path.setdefault(edit.path, []).append(edit)
    changed = {path: get_editor(project, path).apply(edits) for path, edits in by_path.items()}
    return project.edited | changed


def clean_imports(project: Project, edited: dict[Path, SourceFile]) -> dict[Path, SourceFile]:
    """Return `edited` without the imports that `project` uses and `edited` does not."""
    result, cleaned = Project(project.files, edited), dict(edited)
    for path in (path for path in edited if edited[path] is not project.edited.get(path)):
        old, new = project.get_module(path), result.get_module(path)
        if old and new and (edits := unused_imports.remove_unused_imports(old, new)):
            cleaned[path] = get_editor(result, path).apply(edits)
    return cleaned
