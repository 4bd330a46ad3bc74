"""Counts in a tensor of fixed size, in place of `bincount` or the length of a `nonzero`."""

import ast

from compilefix.dataflow.aliases import is_mutated_by_name, may_be_mutated
from compilefix.dataflow.definitions import get_definition, is_rebound, resolve_value
from compilefix.dataflow.effects import require_speculatable
from compilefix.dataflow.numbers import accepts_tensor
from compilefix.dataflow.observations import get_observed_rank, is_observed_integer
from compilefix.dataflow.operations import get_operation, split_call
from compilefix.dataflow.selections import get_measured_value
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import find_names, get_keyword, get_number, is_same_code, quote_code
from compilefix.syntax.templates import build_expression
from compilefix.torch_model.operators import Trait
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.assumptions import Aspect
from compilefix.transforms.forks.regions import add_fork


def count_nonzero_in_tensor(call: ast.expr, draft: Draft) -> str:
    scope = draft.scope
    count = next(
        (o for o in scope.get_ancestors(call) if get_measured_value(scope, o) is call), None
    )
    if not isinstance(count, ast.expr) or get_operation(scope, count).name in ("numel", "nelement"):
        raise RewriteDeclinedError("the positions themselves are needed")
    if get_observed_rank(scope, call) != 2 or not accepts_tensor(scope, count):
        raise RewriteDeclinedError(f"{quote_code(count)} is needed as a Python number")
    mask = get_operation(scope, call).operands[0]
    draft.replace(count, t"{mask}.count_nonzero()")
    draft.assume(mask, aspects=Aspect.TYPE)
    add_fork(draft, [count])
    return "in captured runs, the count stays in a tensor"


def count_at_fixed_size(call: ast.expr, draft: Draft) -> str:
    assert isinstance(call, ast.Call)
    scope, length = draft.scope, get_keyword(call, "minlength")
    positions, *options = get_operation(scope, call).operands
    if not length or options != [length] or not is_observed_integer(scope, length):
        raise RewriteDeclinedError("it has weights, or no minlength that is known to be a number")
    searched, axis = _find_searched_tensor(scope, positions)
    for part in (positions, length, searched):
        require_speculatable(scope, part)
    if any(is_rebound(scope, name.id, searched, call) for name in find_names(searched)):
        raise RewriteDeclinedError(f"{quote_code(searched)} has changed since it was searched")
    ones = t"torch.ones_like({positions})"
    draft.replace(call, t"{positions}.new_zeros({length}).scatter_add(0, {positions}, {ones})")
    draft.assume(searched, aspects=Aspect.TYPE)
    size = build_expression(
        t"{searched}.shape[-{-axis}]" if axis < 0 else t"{searched}.shape[{axis}]"
    )
    if not is_same_code(size, length):
        draft.assume_condition(t"{size} <= {length}")
    add_fork(draft, [call])
    return "in captured runs, the counts are added into a tensor of fixed size"


def _find_searched_tensor(scope: Scope, node: ast.expr) -> tuple[ast.expr, int]:
    """Return the tensor and the axis along which `node` holds positions."""
    is_changed = is_mutated_by_name(scope, node)
    node = resolve_value(scope, node)
    if is_changed or may_be_mutated(scope, node):
        raise RewriteDeclinedError("the positions are changed in place, and may reach minlength")
    if (operation := get_operation(scope, node)).has(Trait.RESHAPE):
        return _find_searched_tensor(scope, operation.operands[0])
    search = _find_search_call(scope, node)
    name, operands = split_call(scope, search) if isinstance(search, ast.Call) else ("", [])
    if isinstance(search, ast.Call) and name in ("argmax", "argmin", "max", "min", "topk"):
        positional = operands[: len(operands) - len(search.keywords)]
        given = get_keyword(search, "dim") or next(
            iter(positional[2 if name == "topk" else 1 :]), None
        )
        axis = get_number(given) if given or name != "topk" else -1
        if isinstance(axis, int):
            return operands[0], axis
    raise RewriteDeclinedError("a value may reach minlength, which makes the result longer")


def _find_search_call(scope: Scope, node: ast.expr) -> ast.expr | None:
    match node:
        case ast.Attribute(pair, "indices") | ast.Subscript(pair, ast.Constant(1)):
            return resolve_value(scope, pair)
        case ast.Name() if target := get_definition(scope, node):
            targets = scope.get_parent(target)
            is_second = isinstance(targets, ast.Tuple) and targets.elts[1:] == [target]
            return scope.get_assigned_value(targets) if is_second else None
    return node if get_operation(scope, node).name in ("argmax", "argmin") else None
