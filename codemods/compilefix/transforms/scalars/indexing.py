"""Indexes, rolls or narrows a tensor by an integer that stays in a tensor."""

import ast

from compilefix.dataflow.aliases import (
    find_aliases,
    find_live_aliases,
    find_mutated_values,
    get_view_base,
    is_mutated_by_name,
    is_passed_on,
    may_be_mutated,
    may_call_write,
)
from compilefix.dataflow.observations import (
    get_observed_shapes,
    is_observed_as,
    is_observed_integer,
)
from compilefix.dataflow.operations import get_user
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.protocol.allowances import Allowance
from compilefix.source.file import Span
from compilefix.syntax.nodes import (
    bind_arguments,
    get_indices,
    is_pure,
    is_store,
    split_method_call,
)
from compilefix.syntax.templates import build_expression, copy_tree, substitute
from compilefix.torch_model.types import TENSOR
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.assumptions import Aspect

SHIFT_HELPERS = {
    "roll": ("helpers.roll_by_tensor", ("shifts", "dims")),
    "narrow": ("helpers.narrow_by_tensor", ("dim", "start", "length")),
}


def build_indexing(
    draft: Draft, number: ast.expr, code: ast.expr
) -> tuple[ast.expr, ast.expr] | None:
    """Return the subscript, `roll` or `narrow` that takes `number`, rewritten for `code`."""
    scope, user = draft.scope, get_user(draft.scope, number)
    user = scope.get_parent(user) if isinstance(user, ast.Tuple) else user
    if isinstance(user, ast.Subscript) and is_observed_as(scope, user.value, TENSOR):
        return user, build_gather(draft, user, number, code)
    if isinstance(user, ast.Call) and (shift := _build_shift(draft, user, number, code)):
        draft.assume(user)
        return user, shift
    return None


def build_gather(
    draft: Draft, subscript: ast.Subscript, index: ast.expr, code: ast.expr
) -> ast.expr:
    """Return the code of `subscript`, with the tensor `code` in place of `index`."""
    scope = draft.scope
    axis = _get_indexed_axis(scope, subscript, index)
    if axis is None:
        raise RewriteDeclinedError("the other indices would be combined with it in another way")
    draft.assume(subscript.value, aspects=Aspect.TYPE)
    draft.assume(*get_indices(subscript))
    vector = build_expression(t"{code}[None]")
    gather = substitute(subscript, lambda part: vector if part is index else None)
    if not is_store(subscript):
        _require_no_writes(scope, subscript, subscript.value)
        return build_expression(t"{gather}.squeeze({axis})")
    if isinstance(update := scope.get_parent(subscript), ast.AugAssign):
        draft.assume(update.value)
    value = scope.get_assigned_value(subscript)
    if value and not isinstance(value, ast.Constant):  # unlike an int, an index does not convert
        draft.assume(value)
        draft.replace(value, t"{value}.to({copy_tree(subscript.value)}.dtype)")
    return gather


def _get_indexed_axis(scope: Scope, subscript: ast.Subscript, index: ast.expr) -> int | None:
    """Return the axis that `index[None]` would add; None if that changes more than the shape."""
    indices = get_indices(subscript)
    others = (other for other in indices if other is not index)
    if not all(isinstance(o, ast.Slice) or is_observed_integer(scope, o) for o in others):
        return None
    axis = sum(isinstance(other, ast.Slice) for other in indices[: indices.index(index)])
    if not is_store(subscript):
        return axis
    # An index broadcasts the values that it writes from the right.
    if isinstance(update := scope.get_parent(subscript), ast.AugAssign):
        return axis if get_observed_shapes(scope, update.value) <= {None, ()} else None
    value = scope.get_assigned_value(subscript)
    is_tensor = value and is_observed_as(scope, value, TENSOR) and is_pure(subscript.value)
    return axis if isinstance(value, ast.Constant) or (is_tensor and axis == 0) else None


def _build_shift(draft: Draft, call: ast.Call, number: ast.expr, code: ast.expr) -> ast.expr | None:
    scope = draft.scope
    receiver, method = split_method_call(call) or (call, "")
    if method not in SHIFT_HELPERS:
        return None
    helper, parameters = SHIFT_HELPERS[method]
    is_function = scope.get_qualified_name(receiver) == "torch"
    names = ("input", *parameters)
    arguments = {"input": receiver} | bind_arguments(call, names if is_function else parameters)
    others = [value for name, value in arguments.items() if name != "input" and value is not number]
    is_plain = set(arguments) == set(names) and all(is_observed_integer(scope, o) for o in others)
    if not (is_plain and arguments.get("shifts", arguments.get("start")) is number):
        return None
    if method == "narrow":
        draft.allow(Allowance.DEVICE_ASSERTION)
        _require_no_writes(scope, call, arguments["input"])
    codes = [code if arguments[name] is number else arguments[name] for name in names]
    return build_expression(t"{helper}({codes})")


def _require_no_writes(scope: Scope, view: ast.expr, tensor: ast.expr) -> None:
    """A view that an operation consumes at once cannot be told from a copy."""
    if isinstance(scope.get_parent(view), ast.BinOp | ast.UnaryOp | ast.Compare):
        return
    last_use = max(find_aliases(scope, view), key=lambda alias: Span.from_node(alias)[2:])
    base = get_view_base(scope, tensor)
    if (
        is_mutated_by_name(scope, base)
        or any(alias in find_mutated_values(scope) for alias in find_live_aliases(scope, base))
        or is_passed_on(scope, view)
        or may_be_mutated(scope, view)
        or may_call_write(scope, tensor, view, scope.get_statement(last_use))
    ):
        raise RewriteDeclinedError("the result is a view, and a copy would miss a write")
