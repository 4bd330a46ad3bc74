"""Branches on `torch.rand([]) < rate`, as LayerDrop and stochastic depth have them."""

import ast
from collections.abc import Iterator, Sequence

from compilefix.analysis.arithmetic import is_truth_tested
from compilefix.analysis.conditions import split_conjunction
from compilefix.dataflow.aliases import is_mutated_by_name
from compilefix.dataflow.definitions import find_exclusive_reads, find_live_uses, resolve_value
from compilefix.dataflow.observations import is_observed_number
from compilefix.dataflow.operations import is_observed_tensor
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.protocol.allowances import Allowance
from compilefix.syntax.nodes import get_child_expressions, is_pure, quote_code
from compilefix.syntax.templates import Statements, build_conjunction, build_if, build_name
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.regions import replace_with_fork
from compilefix.transforms.if_conversion.conditions import ConditionBuilder


def find_random_tests(scope: Scope, test: ast.expr) -> Iterator[ast.Compare]:
    """Yield each `torch.rand(...) < rate` that decides `test`."""
    match value := resolve_value(scope, test):
        case ast.BoolOp() | ast.UnaryOp(ast.Not()):
            for part in get_child_expressions(value):
                yield from find_random_tests(scope, part)
        case ast.Compare(draw, [ast.Lt()], [rate]):
            call = resolve_value(scope, draw)
            is_draw = (
                isinstance(call, ast.Call) and scope.get_qualified_name(call.func) == "torch.rand"
            )
            is_rate = is_observed_number(scope, rate) and is_pure(rate)
            if is_draw and is_rate and not is_mutated_by_name(scope, draw):
                yield value


def short_circuit_zero_rate(comparison: ast.Compare, draft: Draft) -> str:
    """No draw is below 0. It is still made, so the random stream stays the same."""
    scope, [rate] = draft.scope, comparison.comparators
    if isinstance(rate, ast.Constant):
        raise RewriteDeclinedError("its rate is fixed")
    if not _is_only_tested(scope, comparison):
        raise RewriteDeclinedError(f"{quote_code(comparison)} is also used as a tensor")
    draw = comparison.left
    if not isinstance(draw, ast.Name):
        if not scope.is_evaluated_first(draw):
            raise RewriteDeclinedError("the draw cannot be computed before its statement")
        name = draft.create_variable("draw")
        draft.insert_before(scope.get_statement(comparison), t"{name} = {draw}")
        draw = build_name(name)
    draft.replace(comparison, t"{rate} > 0 and {draw} < {rate}")
    return "the draw is not read when the rate is 0"


def _is_only_tested(scope: Scope, node: ast.expr) -> bool:
    while isinstance(outer := scope.get_parent(node), ast.BoolOp):
        node = outer
    uses: Sequence[ast.expr] = find_exclusive_reads(scope, node) or [node]
    return all(is_truth_tested(scope, use) for use in uses)


def run_dropped_layer(branch: ast.If, draft: Draft) -> str:
    """Convert `if torch.rand([]) < rate: continue`, before statements that may do anything."""
    scope = draft.scope
    opening, skipped = _split_iteration(scope, branch)
    names = _find_carried_variables(scope, opening, skipped)
    draft.allow(Allowance.ZERO_GRADIENTS)
    draft.allow(Allowance.DROPPED_LAYERS_RUN)
    is_dropped, saved = draft.create_variable("is_dropped"), draft.create_variable("layer_input")
    python_tests, tests = split_conjunction(scope, branch.test)
    copies = [t"{name}.clone()" for name in names]  # a layer may write to its input
    code: Statements = [
        t"{is_dropped} = {ConditionBuilder(draft).join_tests(tests)}",
        t"{saved} = {copies}," if names[1:] else t"{saved} = {copies[0]}",
    ]
    inputs = [t"{saved}[{index}]" for index in range(len(names))] if names[1:] else [t"{saved}"]
    restores = [
        t"{name} = helpers.where_alike({is_dropped}, {old}, {name})"
        for name, old in zip(names, inputs, strict=True)
    ]
    draft.insert_before(opening, t"{is_dropped} = None")
    code = build_if(build_conjunction(python_tests), code) if python_tests else code
    replace_with_fork(draft, branch, code)
    draft.insert_after(skipped[-1], build_if(t"{is_dropped} is not None", restores))
    return "captured runs compute a dropped layer too, and torch.where keeps its input"


def _split_iteration(scope: Scope, branch: ast.If) -> tuple[ast.stmt, list[ast.stmt]]:
    """Return the statement of the loop that ends with `branch`, and those that `continue` skips."""
    if [type(statement) for statement in branch.body] != [ast.Continue] or branch.orelse:
        raise RewriteDeclinedError("it does more than skip an iteration")
    opening: ast.stmt = branch
    while isinstance(outer := scope.get_parent(opening), ast.If) and outer.body[-1] is opening:
        opening = outer
    if not isinstance(outer, ast.For) or opening not in outer.body[:-1]:
        raise RewriteDeclinedError("it does not skip the rest of a for loop")
    return opening, outer.body[outer.body.index(opening) + 1 :]


def _find_carried_variables(scope: Scope, opening: ast.stmt, skipped: list[ast.stmt]) -> list[str]:
    """Return the variables that `skipped` passes to later iterations, or to the code after them."""
    targets = [t for s in skipped for t in (s.targets if isinstance(s, ast.Assign) else [s])]
    names = [n for t in targets for n in (t.elts if isinstance(t, ast.Tuple) else [t])]
    if not all(isinstance(name, ast.Name) for name in names):
        raise RewriteDeclinedError("the statements that it skips do more than set variables")
    live_uses = {
        n.id: find_live_uses(scope, n.id, opening) for n in names if isinstance(n, ast.Name)
    }
    carried = [name for name, uses in live_uses.items() if uses]
    for name in carried:
        inputs = [use for use in live_uses[name] if scope.get_statement(use) in skipped]
        if not (inputs and all(is_observed_tensor(scope, use) for use in inputs)):
            raise RewriteDeclinedError(f"{name} is not a tensor that each iteration passes on")
    if not carried:
        raise RewriteDeclinedError("no tensor is carried from one iteration to the next")
    return carried
