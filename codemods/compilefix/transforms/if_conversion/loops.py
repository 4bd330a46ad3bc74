"""Runs every iteration of a bounded loop, and freezes its variables once it would have ended."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass, replace

from compilefix.analysis.conditions import depends_on_values
from compilefix.dataflow.definitions import find_live_uses
from compilefix.dataflow.effects import is_stateless_call
from compilefix.dataflow.observations import is_observed_as, is_observed_integer
from compilefix.dataflow.operations import is_observed_tensor
from compilefix.errors import RewriteDeclinedError
from compilefix.project.call_graph import resolve_function
from compilefix.project.scope import Scope
from compilefix.protocol.allowances import Allowance
from compilefix.source.file import Span
from compilefix.syntax.exits import may_exit
from compilefix.syntax.nodes import (
    find_names,
    get_assignments,
    get_conjuncts,
    is_name,
    is_pure,
    is_same_code,
    is_store,
    walk_expressions,
)
from compilefix.syntax.templates import Statements, build_expression, build_name
from compilefix.torch_model.types import MODULE_LIST, SEQUENCES
from compilefix.transforms.draft import Draft
from compilefix.transforms.if_conversion.branches import Branch
from compilefix.transforms.if_conversion.conditions import ConditionBuilder, combine_conditions
from compilefix.transforms.if_conversion.converter import IfConverter
from compilefix.transforms.if_conversion.results import ValuePair
from compilefix.transforms.if_conversion.selection import build_selection
from compilefix.transforms.simplifier import negate_condition

type Loop = ast.For | ast.While


@dataclass(frozen=True)
class IterationBound:
    bound: ast.expr
    """What a `for` loop iterates over, or the part of a `while` loop's test that counts."""
    counters: set[str]
    increment: ast.stmt | None = None
    tensor_tests: Sequence[ast.expr] = ()
    """The rest of a `while` loop's test."""


def convert_loop(loop: ast.AST, draft: Draft) -> str:
    scope = draft.scope
    if not isinstance(loop, ast.For | ast.While) or loop.orelse:
        raise RewriteDeclinedError("it is not directly inside a loop without else")
    if any(isinstance(node, ast.Return) for node in ast.walk(loop)):
        raise RewriteDeclinedError("the loop also returns")
    bound = _get_iteration_bound(scope, loop)
    if any(_is_read_after(scope, name, loop) for name in bound.counters):
        raise RewriteDeclinedError("the number of iterations is read later")
    draft.allow(Allowance.SKIPPED_CODE, "every iteration of the loop runs")
    if _may_skip_weights(scope, loop, bound):
        draft.allow(Allowance.ZERO_GRADIENTS)
    converter, running = IfConverter(draft, loop), draft.create_variable("running")
    pairs = _convert_iteration(converter, loop, bound, running)
    new_names = {
        n for n in pairs if min(map(Span.from_node, scope.bindings[n])) > Span.from_node(loop)
    }
    old_values = ((n, old.sources[0]) for n, (_, old) in pairs.items() if n not in new_names)
    carried = next((name for name, old in old_values if is_observed_tensor(scope, old)), None)
    if not carried:
        raise RewriteDeclinedError("no tensor is carried from one iteration to the next")
    after, is_first = Branch(converter.output), draft.create_variable("is_first")
    for name, (new, old) in pairs.items():
        value = build_selection(draft, build_name(running), new, old)
        code = t"{new.code} if {is_first} else {value.code}" if name in new_names else value.code
        after.values[name] = replace(value, code=build_expression(code))
    setup: list[Statements] = [t"{running} = {carried}.new_ones([], dtype=torch.bool)"]
    epilogue: list[Statements] = []
    if exits := [combine_conditions(side.conditions[1:]) for side in converter.breaking_sides]:
        still_running = combine_conditions([build_name(running), *map(negate_condition, exits)])
        epilogue.append(t"{running} = {still_running}")
    if new_names:
        setup.append(t"{is_first} = True")
        epilogue.append(t"{is_first} = False")
    body = converter.build_code(after, epilogue)
    if isinstance(loop, ast.For):
        setup.append(ast.For(loop.target, bound.bound, body))
    else:
        setup.append(ast.While(bound.bound, body))
    converter.results.write_region(loop, setup)
    return "captured runs take every iteration, and freeze the result once the test has held"


def _convert_iteration(
    converter: IfConverter, loop: Loop, bound: IterationBound, running: str
) -> dict[str, ValuePair]:
    """Convert the body, and return each variable's value after and before it."""
    output, scope = converter.output, converter.scope
    if bound.tensor_tests:
        builder = ConditionBuilder(converter.draft)
        builder.require_skippable(bound.tensor_tests[0])
        output.add_code(t"{running} = {running} & {builder.join_tests(bound.tensor_tests)}")
    stored = (node.id for node in find_names(loop) if is_store(node))
    output.loop_carried = {name for name in stored if _is_read_after(scope, name, loop)}
    converter.loop_increment = bound.increment
    always_run = loop.body[: _count_unconditional(loop, bound)]
    assigned = {name.id for statement in always_run for name, _ in get_assignments(statement)}
    converter.results.set_in_every_iteration = assigned
    before = Branch(output)
    inside = before.create_inner(build_name(running))
    converter.convert_block(inside, loop.body)
    end = loop if bound.tensor_tests else loop.body[len(always_run)]
    pairs = converter.results.pair_values(before, (inside, before), end)
    return {str(slot): pair for slot, pair in pairs.items()}


def _count_unconditional(loop: Loop, bound: IterationBound) -> int:
    """Return the number of statements of the body that precede the first exit."""
    exits = (index for index, statement in enumerate(loop.body) if may_exit([statement]))
    return 0 if bound.tensor_tests else next(exits)


def _is_read_after(scope: Scope, name: str, loop: ast.stmt) -> bool:
    return any(loop not in scope.get_ancestors(use) for use in find_live_uses(scope, name, loop))


def _may_skip_weights(scope: Scope, loop: Loop, bound: IterationBound) -> bool:
    """Return whether some weights take part only in what the first exit may cut off."""
    count = _count_unconditional(loop, bound)
    return any(
        index >= count or any(name.id in bound.counters for name in find_names(node))
        for index, statement in enumerate(loop.body)
        for node in walk_expressions(statement)
        if _reads_weights(scope, node)
    )


def _reads_weights(scope: Scope, node: ast.expr) -> bool:
    if isinstance(node, ast.Call) and is_stateless_call(scope, node):
        return not resolve_function(scope, node.func)
    is_trainable = any(value.is_trainable for value in scope.get_observations(node))
    return is_trainable and scope.get_own_attribute(node) is not None


def _get_iteration_bound(scope: Scope, loop: Loop) -> IterationBound:
    if isinstance(loop, ast.For):
        if not _is_finite(scope, loop.iter):
            raise RewriteDeclinedError("the loop is not over a range or a list")
        return IterationBound(loop.iter, {name.id for name in find_names(loop.target)})
    tests = [part for part in get_conjuncts(loop.test) if depends_on_values(scope, part)]
    match [part for part in get_conjuncts(loop.test) if part not in tests]:
        case [ast.Compare(ast.Name(name), [ast.Lt() | ast.LtE()], [limit]) as bound]:
            if increment := _find_increment(scope, loop, name, limit):
                return IterationBound(bound, {name}, increment, tests)
    raise RewriteDeclinedError("no counter bounds the number of iterations")


def _is_finite(scope: Scope, items: ast.expr) -> bool:
    """A generator may never end, or may have an effect for each item."""
    name = scope.get_qualified_name(items.func) if isinstance(items, ast.Call) else None
    if isinstance(items, ast.Call) and name in ("builtins.enumerate", "builtins.zip"):
        return all(_is_finite(scope, argument) for argument in items.args)
    return name == "builtins.range" or is_observed_as(scope, items, MODULE_LIST, *SEQUENCES)


def _find_increment(scope: Scope, loop: ast.While, name: str, limit: ast.expr) -> ast.stmt | None:
    """Return the `name += 1` that every whole iteration runs, if nothing else changes the test."""
    reads = [build_name(name), *walk_expressions(limit)]
    stores = (n for n in ast.walk(loop) if is_store(n) and any(is_same_code(n, r) for r in reads))
    has_continue = any(isinstance(node, ast.Continue) for node in ast.walk(loop))
    match list(map(scope.get_parent, stores)):
        case [ast.AugAssign(counter, ast.Add(), ast.Constant(1)) as update] if update in loop.body:
            is_plain = (
                is_name(counter, name) and is_observed_integer(scope, limit) and is_pure(limit)
            )
            return update if is_plain and not has_continue else None
    return None
