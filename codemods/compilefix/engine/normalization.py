"""Proposes rewrites that apply only after a function is respelled.

The respelled function is never run. Its nodes get the observations of the nodes that they came
from, and the rules run on that view. The proposal then holds both the respelling and the rewrite.
"""

import ast
import difflib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from compilefix.analysis.rows import walk_own_expressions
from compilefix.editing.builder import EditBuilder
from compilefix.editing.edits import ReplaceLines, get_edit_lines
from compilefix.editing.rendering import load_editor
from compilefix.engine.candidates import Candidate
from compilefix.engine.planning import Plan, Planner
from compilefix.engine.proposals import Proposal, Rejections, apply_proposals
from compilefix.engine.snapshot import ProjectSnapshot
from compilefix.errors import RewriteDeclinedError
from compilefix.project.call_graph import find_executed_scopes
from compilefix.project.scope import Scope
from compilefix.protocol.blockers import Blocker
from compilefix.protocol.observations import Observations, Value
from compilefix.source.file import SourceFile, Span
from compilefix.syntax.nodes import get_child_expressions, is_generated, walk_expressions
from compilefix.transforms.normalization.branches import respell_branches
from compilefix.transforms.normalization.expressions import respell_expressions
from compilefix.transforms.normalization.functions import (
    get_inlined_function,
    respell_function_calls,
)
from compilefix.transforms.normalization.respelling import Respelling, pair_nodes
from compilefix.validation.verdicts import Trial

type Respeller = Callable[[Scope], Iterable[Respelling]]

PIPELINES: Sequence[Sequence[Respeller]] = (
    (respell_function_calls,),
    (respell_expressions,),
    (respell_branches,),
    (respell_function_calls, respell_expressions),
    (respell_expressions, respell_branches),
)


@dataclass(frozen=True)
class _View:
    snapshot: ProjectSnapshot
    scope: Scope
    origins: Mapping[ast.AST, ast.AST] | None = None
    """The real node that each node came from; None if nothing is respelled."""
    map_blocker: Callable[[Blocker], Blocker] = lambda blocker: blocker

    def get_origin(self, node: ast.AST) -> ast.AST | None:
        return node if self.origins is None else self.origins.get(node)


def propose_after_normalization(
    planner: Planner, snapshot: ProjectSnapshot, rejections: Rejections
) -> list[Proposal]:
    """Return at most one proposal, since its edits replace whole lines."""
    blockers = [blocker for trial in snapshot.trials.values() for blocker in trial.capture.blockers]
    frames = [frame for blocker in blockers for frame in blocker.stack]
    for scope in find_executed_scopes(snapshot.project):
        if scope.module.path in snapshot.files.selected and any(map(scope.contains_frame, frames)):
            for pipeline in PIPELINES:
                if proposal := _propose(planner, _View(snapshot, scope), rejections, pipeline):
                    return [proposal]
    return []


def is_caller_declined(plan: Plan) -> bool:
    """Return whether a proposal edits a function that a declined match may need to inline."""
    edited = {proposal.candidate.scope for proposal in plan.proposals}
    return any(
        (inlined := get_inlined_function(candidate.scope, node)) and inlined[0] in edited
        for candidate, _ in plan.declined
        for node in ast.walk(candidate.match.node)
    )


def _propose(
    planner: Planner, base: _View, rejections: Rejections, pipeline: Sequence[Respeller]
) -> Proposal | None:
    def find_proposal(lines: Collection[int] | None) -> tuple[_View, Proposal] | None:
        if not (view := _create_view(base, pipeline, lines)):
            return None
        proposals = planner.create_plan(view.snapshot, rejections, [view.scope]).proposals
        useful = (p for p in proposals if any(view.snapshot.find_blockers(p.candidate)))
        return next(((view, p) for p in useful if p.candidate.scope is view.scope), None)

    if not (found := find_proposal(None)):
        return None
    # If that is enough, only the statements that the rewrite edits anyway are respelled.
    return _rebase_proposal(base, *(find_proposal(_find_edited_lines(*found)) or found))


def _create_view(
    view: _View, pipeline: Sequence[Respeller], lines: Collection[int] | None
) -> _View | None:
    """Respell the statements with one of the real `lines`; None if a respeller changes nothing."""
    for respell in pipeline:
        respellings = [
            respelling
            for respelling in respell(view.scope)
            if lines is None or not _get_real_lines(view, respelling.statement).isdisjoint(lines)
        ]
        if not respellings:
            return None
        try:
            view = _apply_respellings(view, respellings)
        except RewriteDeclinedError, RecursionError:
            return None
    return view


def _get_real_lines(view: _View, statement: ast.stmt) -> set[int]:
    origins = map(view.get_origin, walk_expressions(*get_child_expressions(statement)))
    return {Span.from_node(origin).line for origin in origins if origin}


def _find_edited_lines(view: _View, proposal: Proposal) -> set[int]:
    edits = (edit for edit in proposal.edits if edit.path == view.scope.module.path)
    lines = {line for edit in edits for line in get_edit_lines(edit)}
    statements = (node for node in ast.walk(view.scope.node) if isinstance(node, ast.stmt))
    edited = (s for s in statements if any(n.lineno in lines for n in walk_own_expressions(s)))
    return {line for statement in edited for line in _get_real_lines(view, statement)}


def _apply_respellings(view: _View, respellings: list[Respelling]) -> _View:
    old, snapshot, builder = view.scope.module, view.snapshot, EditBuilder(view.scope)
    for respelling in respellings:
        respelling.add_edits(builder)
    source = load_editor(old).apply(builder.edits)
    syntax = snapshot.files.get_tree(source)
    assert syntax
    pairs = list(pair_nodes(syntax.root, old.tree, respellings))
    map_blocker = _create_blocker_mapping(view.scope, pairs, respellings)
    swapped = [r.statement for r in respellings if r.statement in r.statements]
    old_tests = [branch.test for branch in swapped if isinstance(branch, ast.If)]
    negations = {
        node: test
        for node in ast.walk(syntax.root)
        for test in old_tests
        if isinstance(node, ast.UnaryOp) and (node.operand, test) in pairs
    }
    definitions = [node for respelling in respellings for node in respelling.uncalled_functions]
    unreachable = {part for new, node in pairs if node in definitions for part in ast.walk(new)}
    executed = [(new, node) for new, node in pairs if new not in unreachable]
    trials = {}
    for example, trial in snapshot.trials.items():
        observed = {
            path: _map_observations(values, executed, old_tests)
            | _negate_observations(values, negations)
            if path == str(old.path)
            else values
            for path, values in trial.run.observed.items()
        }
        capture = replace(trial.capture, blockers=tuple(map(map_blocker, trial.capture.blockers)))
        trials[example] = Trial(replace(trial.run, observed=observed), capture)
    respelled = replace(snapshot, edited={**snapshot.edited, old.path: source}, trials=trials)
    module = respelled.project.get_module(old.path)
    assert module
    scope = module.functions[old.functions.index(view.scope)]
    # A node of an inlined function has no counterpart in this one.
    inside = set(ast.walk(view.scope.node))
    origins = {
        new: real
        for new, node in reversed(pairs)
        if node in inside and (real := view.get_origin(node))
    }
    return _View(respelled, scope, origins, lambda b: map_blocker(view.map_blocker(b)))


def _create_blocker_mapping(
    scope: Scope, pairs: list[tuple[ast.AST, ast.AST]], respellings: list[Respelling]
) -> Callable[[Blocker], Blocker]:
    # An inlined function has two copies, and its own lines belong to the definition.
    inside = set(ast.walk(scope.node))
    start = next(Span.from_node(new) for new, old in pairs if old is scope.node)
    own_pairs = [(n, o) for n, o in pairs if (o in inside) == start.contains(Span.from_node(n))]
    lines = {Span.from_node(old).line: Span.from_node(new).line for new, old in reversed(own_pairs)}
    expressions = (item for respelling in respellings for item in respelling.expressions.items())
    inlined = {
        (old.lineno, line)
        for old, new in expressions
        if not (is_generated(new) or new in inside)
        for line in range(new.lineno, Span.from_node(new).end_line + 1)
    }
    path = str(scope.module.path)

    def map_blocker(blocker: Blocker) -> Blocker:
        frames = [
            replace(frame, line=lines.get(frame.line, frame.line)) if frame.path == path else frame
            for caller, frame in zip((None, *blocker.stack), blocker.stack, strict=False)
            if not (
                caller
                and caller.path == frame.path == path
                and (caller.line, frame.line) in inlined
            )
        ]
        return replace(blocker, stack=tuple(frames))

    return map_blocker


def _map_observations(
    observed: Observations, pairs: list[tuple[ast.AST, ast.AST]], old_tests: list[ast.expr]
) -> Observations:
    """A test that loses its `not` gets the opposite outcomes of the original test."""
    observed = dict(observed)
    for test in old_tests:
        outcomes = {not value.truth for value in observed.get(Span.from_node(test), ())}
        if isinstance(test, ast.UnaryOp) and (
            values := observed.get(span := Span.from_node(test.operand))
        ):
            observed[span] = tuple(
                replace(v, truth=outcome) for v in values for outcome in outcomes
            )
    pairs_by_priority = reversed(
        [(new, old) for new, old in pairs if Span.from_node(old) in observed]
    )
    return {Span.from_node(new): observed[Span.from_node(old)] for new, old in pairs_by_priority}


def _negate_observations(
    observed: Observations, negations: Mapping[ast.UnaryOp, ast.expr]
) -> Observations:
    """Return the observations of each new `not`, given the original test that it negates."""
    return {
        Span.from_node(negation): tuple(Value("builtins.bool", truth=not v.truth) for v in values)
        for negation, test in negations.items()
        if (values := observed.get(Span.from_node(test)))
    }


def _rebase_proposal(base: _View, view: _View, proposal: Proposal) -> Proposal:
    """Return `proposal` with edits, and a candidate, that refer to the real code."""
    candidate, path = proposal.candidate, base.scope.module.path
    result = apply_proposals(view.snapshot.project, [proposal])[path]
    edits = [edit for edit in proposal.edits if edit.path != path]
    edits += _diff_lines(base.scope.module.source, result)
    nodes = (candidate.match.node, *view.scope.get_ancestors(candidate.match.node))
    match = replace(
        candidate.match,
        node=next(filter(None, map(view.get_origin, nodes)), base.scope.node),
        symptom=lambda blocker: candidate.is_cause_of(view.map_blocker(blocker)),
    )
    real = Candidate(candidate.rule, base.scope, match, respelled_id=candidate.identity)
    return replace(proposal, candidate=real, edits=edits)


def _diff_lines(old: SourceFile, new: SourceFile) -> Iterator[ReplaceLines]:
    matcher = difflib.SequenceMatcher(None, old.lines, new.lines, autojunk=False)
    for tag, start, end, new_start, new_end in matcher.get_opcodes():
        if tag != "equal":
            text = "".join(line.rstrip("\r\n") + "\n" for line in new.lines[new_start:new_end])
            yield ReplaceLines(old.path, Span(start + 1, 0, end, 0), text)
