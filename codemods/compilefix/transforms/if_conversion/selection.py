"""Builds the code that selects one of two values by a boolean tensor."""

import ast

from compilefix.dataflow.definitions import get_variable_value
from compilefix.dataflow.facts import have_same_dtype, have_same_shape, is_proven_number
from compilefix.dataflow.observations import (
    get_observed_rank,
    is_observed_floating,
    is_observed_number,
)
from compilefix.dataflow.operations import Operation, get_operation, is_observed_tensor
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import is_generated, is_same_code
from compilefix.syntax.templates import build_equality, build_expression
from compilefix.torch_model.operators import Trait
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.assumptions import Aspect
from compilefix.transforms.if_conversion.branches import SymbolicValue


def build_selection(
    draft: Draft, condition: ast.expr, first: SymbolicValue, second: SymbolicValue
) -> SymbolicValue:
    scope, sources = draft.scope, first.sources + second.sources
    if is_same_code(first.code, second.code):
        return SymbolicValue(first.code, sources)
    are_tensors = all(is_observed_tensor(scope, source) for source in sources)
    is_plain = not are_tensors or _assume_alike(draft, first, second)
    function = "torch.where" if is_plain else "helpers.where_alike"
    code = build_expression(t"{function}({condition}, {first.code}, {second.code})")
    return SymbolicValue(code, sources)


def _assume_alike(draft: Draft, first: SymbolicValue, second: SymbolicValue) -> bool:
    """Return whether guards on their inputs can give the values one shape and one dtype.

    That holds for pointwise operations on numbers, and on floating-point tensors that are alike.
    """
    scope = draft.scope
    one, other = _find_leaves(scope, first.code), _find_leaves(scope, second.code)
    if one is None or other is None:
        return False
    originals = {ast.unparse(leaf): leaf for leaf in one + other if not is_generated(leaf)}
    numbers = {code for code, leaf in originals.items() if is_observed_number(scope, leaf)}
    tensors = {c: leaf for c, leaf in originals.items() if is_observed_floating(scope, leaf)}
    inputs = [set(map(ast.unparse, leaves)) - numbers for leaves in (one, other)]
    if not all(codes and codes <= tensors.keys() for codes in inputs):
        return False
    if inputs[0] != inputs[1]:
        samples = [scope.get_observations(tensor)[0] for tensor in tensors.values()]
        scalars = [tensor for tensor in tensors.values() if get_observed_rank(scope, tensor) == 0]
        others = [tensor for tensor in tensors.values() if tensor not in scalars]
        shapes = {sample.shape for sample in samples if sample.shape}
        is_observed_alike = len(shapes) <= 1 and len({sample.dtype for sample in samples}) == 1
        # Each value needs an input of the full shape, and a guard has to be able to read them all.
        is_full = all(
            not others or any(tensors[code] in others for code in codes) for codes in inputs
        )
        if not (is_observed_alike and is_full) or not all(
            isinstance(t, ast.Name) and not scope.is_in_loop(t) for t in tensors.values()
        ):
            return False
        draft.assume(*scalars)
        if others[1:] and not have_same_shape(scope, *others):
            draft.assume_condition(build_equality(t"{tensor}.shape" for tensor in others))
        if not have_same_dtype(scope, *tensors.values()):
            draft.assume_condition(build_equality(t"{tensor}.dtype" for tensor in tensors.values()))
    draft.assume(*originals.values(), aspects=Aspect.DTYPE)
    return True


def _find_leaves(scope: Scope, node: ast.expr) -> list[ast.expr] | None:
    """Return the inputs of `node`; None unless its operations are pointwise and keep dtypes."""
    if is_generated(node) and (value := get_variable_value(scope, node)):
        return _find_leaves(scope, value)
    if is_proven_number(scope, node):
        return []
    if isinstance(node, ast.Name) or scope.get_own_attribute(node):
        return [node]
    operation = get_operation(scope, node)
    operands = operation.operands
    if operation.name == "where" and is_generated(node):
        operands = operands[1:]  # a generated condition has rank 0
    elif operation.name in ("where", "masked_fill") or not (
        operation.has(Trait.KEEPS_DTYPE) or _is_like(operation)
    ):
        return None
    parts = [_find_leaves(scope, operand) for operand in operands]
    return None if None in parts else [leaf for part in parts for leaf in part or ()]


def _is_like(operation: Operation) -> bool:
    return operation.has(Trait.LIKE) and len(operation.operands) == 1
