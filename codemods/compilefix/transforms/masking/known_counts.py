"""Gives a selection a fixed size, where the number of selected elements is known beforehand."""

import ast
import functools

from compilefix.analysis.rows import find_selection_sources
from compilefix.dataflow.aliases import may_be_mutated
from compilefix.dataflow.definitions import resolve_value
from compilefix.dataflow.effects import can_hoist
from compilefix.dataflow.observations import get_observed_rank, is_observed_integer
from compilefix.dataflow.operations import get_operation, get_user
from compilefix.dataflow.selections import get_listed_mask, get_selection, parse_nonzero
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import get_last_name, get_method_name, is_pure
from compilefix.syntax.templates import Expression, Statements, build_name, copy_tree, substitute
from compilefix.transforms.assertions import build_unsafe_assertion
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.regions import add_fork
from compilefix.transforms.masking.constant_tensors import UNKNOWN_COUNT, ConstantTensor
from compilefix.transforms.outlining.operators import define_for_tracing

KNOWN_COUNT_SUMMARY = "compiled runs know how many elements the mask selects"


def select_known_count(group: list[ast.stmt], draft: Draft) -> str:
    scope = draft.scope
    edited: list[ast.expr] = []
    for node in (n for n in find_selection_sources(scope) if scope.get_statement(n) in group):
        selection = get_selection(scope, node)
        if not selection:
            edited.append(_replace_nonzero(draft, node))
        elif not get_listed_mask(scope, selection.index):
            if selection.kind != "mask" or len(selection.others) != 1:
                raise RewriteDeclinedError(UNKNOWN_COUNT)
            positions = _build_positions(draft, selection.index, _get_viewed_count(scope, node))
            draft.replace(selection.index, t"{positions}.unbind(1)")
            edited.append(node)
    add_fork(draft, edited)
    return KNOWN_COUNT_SUMMARY


def list_known_count(node: ast.expr, draft: Draft) -> str:
    add_fork(draft, [_replace_nonzero(draft, node)])
    return KNOWN_COUNT_SUMMARY


def _replace_nonzero(draft: Draft, node: ast.expr) -> ast.expr:
    call, mask, is_tuple = parse_nonzero(draft.scope, node)
    positions = _build_positions(draft, mask, None)
    draft.replace(call, t"{positions}.unbind(1)" if is_tuple else positions)
    return call


def _get_viewed_count(scope: Scope, node: ast.expr) -> ast.expr | None:
    """`x[mask].view(a, b)` raises unless the mask selects `a * b` elements."""
    call = get_user(scope, node)
    if not (isinstance(call, ast.Call) and get_method_name(call) in ("view", "reshape")):
        return None
    are_sizes = all(
        is_observed_integer(scope, size) and is_pure(size) and not isinstance(size, ast.UnaryOp)
        for size in call.args
    )
    if not (call.args and are_sizes and get_observed_rank(scope, node) == 1):
        return None
    return functools.reduce(lambda left, right: ast.BinOp(left, ast.Mult(), right), call.args)


def _build_positions(draft: Draft, mask: ast.expr, count: Expression | None) -> Expression:
    scope, statement = draft.scope, draft.scope.get_statement(mask)
    draft.require_torch((2, 8), "there is no nonzero of a fixed size on every device")
    if not scope.get_observations(mask):
        raise RewriteDeclinedError("the shapes have to be seen in a run")
    draft.assume(mask)
    if count and is_pure(mask):
        has_count = t"{copy_tree(mask)}.count_nonzero() == {count}"
        check = build_unsafe_assertion(draft, has_count, "the mask has another count")
        draft.insert_before(statement, check)
    else:
        count = _get_diagonal_count(scope, mask)
    if count:
        code = t"torch.nonzero_static({mask}, size={count})"
    else:
        code = t"helpers.list_positions({mask}, {_define_counting_function(draft, mask)})"
    if not can_hoist(scope, mask):
        return code
    name = draft.create_variable("positions")
    draft.insert_before(statement, t"{name} = {code}")
    return build_name(name)


def _get_diagonal_count(scope: Scope, mask: ast.expr) -> Expression | None:
    """The count of `eye` or `~eye` is a formula, which also holds for sizes that vary."""
    variable = mask.operand if isinstance(mask, ast.UnaryOp) else mask
    value = resolve_value(scope, variable)
    while (operation := get_operation(scope, value)).name in ("to", "bool"):
        value = operation.operands[0]
    is_square = isinstance(value, ast.Call) and operation.name == "eye" and not value.args[1:]
    if not (is_square and isinstance(variable, ast.Name)):
        return None
    if may_be_mutated(scope, resolve_value(scope, variable)):
        return None
    side = t"{variable}.shape[0]"
    return side if variable is mask else t"{variable}.numel() - {side}"


def _define_counting_function(draft: Draft, mask: ast.expr) -> list[ast.expr]:
    """Define a function that rebuilds `mask` while compiling. Return it and its arguments."""
    scope, constant = draft.scope, ConstantTensor(draft.scope, mask)
    draft.assume(*constant.inputs)
    arguments = {ast.unparse(node): node for node in constant.inputs}
    inner = Draft(scope)
    names = {
        code: code
        if isinstance(node, ast.Name)
        else inner.create_variable(get_last_name(node) or "size")
        for code, node in arguments.items()
    }
    parameters: dict[ast.expr, ast.expr] = {
        n: build_name(names[ast.unparse(n)]) for n in constant.inputs
    }
    result = parameters.get(mask) or substitute(mask, parameters.get)
    body: Statements = [
        [substitute(statement, parameters.get) for statement in constant.statements],
        t"return {result}.count_nonzero().item()",
    ]
    statement = scope.get_statement(mask)
    target = statement.targets[0] if isinstance(statement, ast.Assign) else mask
    top = draft.enter_scope(scope.module.top)
    name = top.create_variable(f"_count_{get_last_name(target) or 'selected'}")
    define_for_tracing(draft, name, ast.arguments(args=[ast.arg(n) for n in names.values()]), body)
    return [build_name(name), *arguments.values()]
