"""Turns a write to a tensor into one that changes nothing when its side is not taken."""

import ast
from collections.abc import Sequence
from typing import TypeGuard

from compilefix.dataflow.aliases import get_view_base, get_viewed_operand
from compilefix.dataflow.attributes import may_be_parameter
from compilefix.dataflow.gradients import carries_gradient, is_without_gradients
from compilefix.dataflow.observations import (
    get_observed_rank,
    has_observed_dtype,
    is_observed_floating,
    is_observed_integer,
)
from compilefix.dataflow.operations import is_basic_index, is_observed_tensor
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.protocol.allowances import Allowance
from compilefix.syntax.nodes import (
    get_arguments,
    get_blocks,
    get_method_name,
    is_literal,
    is_same_code,
    is_store,
    quote_code,
    split_method_call,
)
from compilefix.syntax.templates import Statements, build_statements
from compilefix.torch_model.operators import Trait, has_trait, is_in_place
from compilefix.transforms.if_conversion.branches import Branch
from compilefix.transforms.if_conversion.requirements import require_alike

IDENTITY_ELEMENTS = {ast.Add: 0, ast.Sub: 0, ast.Mult: 1, ast.Div: 1}


def add_predicated_write(side: Branch, statement: ast.stmt) -> None:
    side.materialize_values()
    side.output.add_code(_build_write(side, statement))
    side.output.masked_inputs.clear()
    side.output.suits_eager = False


def _build_write(side: Branch, statement: ast.stmt) -> Statements:
    scope = side.scope
    match statement:
        case ast.AugAssign(ast.Name() | ast.Attribute() as target, operator, value):
            is_tensor = is_observed_tensor(scope, target) or _becomes_tensor(scope, statement)
            if is_tensor and type(operator) in IDENTITY_ELEMENTS:
                return _build_update(side, target, operator, value)
        case ast.Assign([ast.Attribute(tensor, "data") as target], value):
            require_alike(scope, [tensor, value], [])
            return _build_overwrite(side, target, side.translate(value, False), [value])
        case ast.Assign([ast.Attribute() as target], value) if scope.get_own_attribute(target):
            return _build_rebinding(side, target, value)
        case ast.Assign([ast.Subscript(tensor, index) as target], value):
            if is_observed_tensor(scope, tensor) and is_basic_index(scope, index):
                return _build_overwrite(side, target, side.translate(value, False), [value])
            is_scalar = get_observed_rank(scope, value) == 0 and not carries_gradient(scope, value)
            if has_observed_dtype(scope, index, "bool") and (is_literal(value) or is_scalar):
                mask = t"{side.translate(index)} & {side.condition}"
                return t"{side.translate(tensor, False)}[{mask}] = {side.translate(value)}"
        case ast.Expr(ast.Call(ast.Attribute(receiver, method)) as call):
            if is_in_place(method) and is_observed_tensor(scope, receiver):
                return _build_in_place_call(side, call, receiver, method)
    raise _make_unsupported_error(statement)


def _becomes_tensor(scope: Scope, update: ast.AugAssign) -> bool:
    """Return whether a sum that starts as a Python number is a tensor after either side."""

    def adds_tensor(statement: ast.stmt) -> bool:
        return (
            isinstance(statement, ast.AugAssign)
            and isinstance(statement.target, ast.Name)
            and is_same_code(statement.target, update.target)
            and is_observed_tensor(scope, statement.value)
        )

    branch = scope.get_parent(update)
    return isinstance(branch, ast.If) and all(any(map(adds_tensor, b)) for b in get_blocks(branch))


def _build_update(
    side: Branch, target: ast.Name | ast.Attribute, operator: ast.operator, value: ast.expr
) -> Statements:
    tensor, operand = side.translate(target, False), side.translate(value)
    side.written_values.append(value)
    if is_observed_tensor(side.scope, value) or is_observed_integer(side.scope, value):
        identity = ast.Constant(IDENTITY_ELEMENTS[type(operator)])
        assert isinstance(tensor, ast.Name | ast.Attribute)
        return ast.AugAssign(tensor, operator, side.build_where(operand, identity))
    # As a tensor, a Python float would be rounded to single precision.
    old = side.build_where(tensor, t"1") if isinstance(operator, ast.Div) else tensor
    return t"{tensor}.copy_({side.build_where(ast.BinOp(old, operator, operand), tensor)})"


def _build_rebinding(side: Branch, target: ast.Attribute, value: ast.expr) -> Statements:
    scope = side.scope
    reads = (
        n for n in scope.nodes_by_name[target.attr] if is_same_code(n, target) and not is_store(n)
    )
    old = next(filter(scope.get_observations, reads), None)
    if old is None or carries_gradient(scope, value) or carries_gradient(scope, old):
        raise RewriteDeclinedError(
            f"it sets {ast.unparse(target)}, which is not known to be a tensor without gradients"
        )
    require_alike(scope, [old, value], [])
    return t"{target} = helpers.where_alike({side.condition}, {side.translate(value)}, {target})"


def _build_in_place_call(
    side: Branch, call: ast.Call, receiver: ast.expr, method: str
) -> Statements:
    scope = side.scope
    if method in ("fill_", "zero_"):
        filling = side.translate(call.args[0], False) if call.args else t"0"
        code = t"{_translate_target(side, receiver)}.masked_fill_({side.condition}, {filling})"
        return _hide_from_autograd(side, receiver, call.args, code)
    if method == "copy_" and len(get_arguments(call)) == len(call.args) == 1:
        if is_observed_floating(scope, receiver) != is_observed_floating(scope, call.args[0]):
            raise RewriteDeclinedError("it copies between integers and floats")
        return _build_overwrite(side, receiver, side.translate(call.args[0], False), call.args)
    chain: list[ast.Call] = []
    target: ast.expr = call
    while isinstance(target, ast.Call) and (step := split_method_call(target)):
        if not (is_in_place(step[1]) and has_trait(step[1][:-1], Trait.POINTWISE)):
            break
        chain, target = [target, *chain], step[0]
    if not chain:
        raise _make_unsupported_error(call)
    result = _translate_target(side, target)
    for link in chain:
        function = ast.Attribute(result, get_method_name(link)[:-1])
        keywords = [ast.keyword(k.arg, side.translate(k.value, False)) for k in link.keywords]
        result = ast.Call(function, [side.translate(a, False) for a in link.args], keywords)
    return _build_overwrite(side, target, result, [a for c in chain for a in get_arguments(c)])


def _build_overwrite(
    side: Branch, target: ast.expr, value: ast.expr, operands: Sequence[ast.expr]
) -> Statements:
    tensor = _translate_target(side, target)
    code = t"{tensor}.copy_({side.build_where(value, tensor)})"
    return _hide_from_autograd(side, target, operands, code)


def _hide_from_autograd(
    side: Branch, target: ast.expr, operands: Sequence[ast.expr], code: Statements
) -> Statements:
    scope = side.scope
    if may_be_parameter(scope, base := get_view_base(scope, target)):
        cause = f"each call writes to {quote_code(base)}, which fails a pending backward pass"
        side.output.draft.allow(Allowance.SKIPPED_CODE, cause)
    if is_without_gradients(scope, target):
        return code
    if _is_data_attribute(target):
        return t"with torch.no_grad():\n    {build_statements(code)}"
    is_unobserved = isinstance(target, ast.Subscript) and not scope.get_observations(target)
    written = (get_viewed_operand(scope, target) if is_unobserved else None) or target
    if any(carries_gradient(scope, node) for node in (written, *operands)):
        raise RewriteDeclinedError(
            f"it writes to {quote_code(target)}, which gradients flow through"
        )
    return code


def _translate_target(side: Branch, target: ast.expr) -> ast.expr:
    """Export cannot follow a write through `.data`."""
    return side.translate(target.value if _is_data_attribute(target) else target, False)


def _is_data_attribute(target: ast.expr) -> TypeGuard[ast.Attribute]:
    return isinstance(target, ast.Attribute) and target.attr == "data"


def _make_unsupported_error(node: ast.AST) -> RewriteDeclinedError:
    return RewriteDeclinedError(f"{quote_code(node)} cannot run on every call")
