"""What happens to gradients when a value is computed and then discarded.

`torch.where` sends a zero cotangent into the discarded operand. Zero times an infinite derivative
is NaN, and a zero gradient differs from the None of a tensor that took no part.
"""

import ast
from collections.abc import Iterable, Iterator

from compilefix.dataflow.aliases import is_mutated_by_name
from compilefix.dataflow.attributes import may_be_parameter
from compilefix.dataflow.definitions import get_definition, get_variable_value
from compilefix.dataflow.effects import is_stateless_call
from compilefix.dataflow.observations import is_observed_floating
from compilefix.dataflow.operations import get_operation, is_observed_tensor, may_be_tensor
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import get_arguments, get_child_expressions, is_literal
from compilefix.torch_model.operators import Trait
from compilefix.torch_model.types import TENSOR

NO_GRAD_CONTEXTS = ("torch.no_grad", "torch.inference_mode")

type GradientSource = ast.expr | str
"""An expression that a gradient flows through, or the code of a tensor at which it ends."""


def is_without_gradients(scope: Scope, node: ast.AST) -> bool:
    blocks = (outer for outer in scope.get_ancestors(node) if isinstance(outer, ast.With))
    managers = (item.context_expr for block in blocks for item in block.items)
    names = (scope.get_qualified_name(m.func) for m in managers if isinstance(m, ast.Call))
    return any(name in NO_GRAD_CONTEXTS for name in (*scope.decorators, *names))


def carries_gradient(scope: Scope, node: ast.expr) -> bool:
    if is_without_gradients(scope, node):
        return False
    return bool(find_gradient_leaves(scope, find_gradient_sources(scope, [node])))


def find_gradient_sources(
    scope: Scope, nodes: Iterable[ast.expr], follows_branches: bool = True
) -> set[GradientSource]:
    """Return all that a gradient reaches from `nodes` within the function.

    Without `follows_branches`, the search stops where Python selects one of several operands.
    """
    found: set[GradientSource] = set()
    pending = list(nodes)
    while pending:
        node = pending.pop()
        if may_be_parameter(scope, node):
            found.add(ast.unparse(node))
        is_cut = get_operation(scope, node).has(Trait.NO_GRADIENT)
        is_cut |= not follows_branches and _selects_operand(scope, node)
        if node in found or is_cut or not _may_be_float(scope, node):
            continue
        if isinstance(node, ast.Name):
            value = get_variable_value(scope, node)
            pending += filter(None, [value])
            if not value or is_mutated_by_name(scope, node):  # a written value is not followed
                found.add(node.id)
        elif scope.get_own_attribute(node):
            observed = scope.get_observations(node)
            if not observed or any(value.is_trainable for value in observed):
                found.add(ast.unparse(node))
        elif not is_without_gradients(scope, node):
            found.add(node)
            pending += _get_differentiable_operands(scope, node)
    return found


def find_gradient_leaves(scope: Scope, sources: Iterable[GradientSource]) -> set[str]:
    """Return the code of the arguments, attributes and unknown calls among `sources`."""
    return {
        source if isinstance(source, str) else ast.unparse(source)
        for source in sources
        if isinstance(source, str) or not (get_operation(scope, source).name or _is_group(source))
    }


def has_finite_derivative(scope: Scope, node: ast.expr) -> bool:
    """Return whether the one operation `node` maps a zero cotangent to zero gradients."""
    operation = get_operation(scope, node)
    if operation.name == "mul" and any(_is_finite_number(scope, o) for o in operation.operands):
        return True
    if operation.name == "div" and is_literal(operation.operands[1]):
        return True
    return _is_group(node) or operation.has(Trait.FINITE_DERIVATIVE)


def find_inputs_to_mask(
    scope: Scope, node: ast.expr, may_receive_nan: bool = False
) -> Iterator[ast.expr]:
    """Yield the parts of `node` to pass through `torch.where`, whose backward pass stops a NaN."""
    if not carries_gradient(scope, node):
        return
    parts = _get_known_operands(scope, node)
    is_finite = _has_finite_derivatives(scope, node) and not _is_group(node)
    is_layer = not is_finite and is_stateless_call(scope, node)
    if may_receive_nan and (is_finite or is_layer):
        yield node
    if is_finite:
        return
    if not (may_receive_nan or is_layer) and _has_finite_factor(scope, node):
        yield parts[1]  # filled with ones, it keeps the derivative for the other operand finite
        yield from find_inputs_to_mask(scope, parts[0])
        return
    may_receive_nan = may_receive_nan or not has_finite_derivative(scope, node)
    for part in parts:
        yield from find_inputs_to_mask(scope, part, may_receive_nan)


def _selects_operand(scope: Scope, node: ast.expr) -> bool:
    if isinstance(node, ast.Call):
        return scope.get_qualified_name(node.func) in ("builtins.max", "builtins.min")
    return isinstance(node, ast.IfExp | ast.BoolOp)


def _get_differentiable_operands(scope: Scope, node: ast.expr) -> list[ast.expr]:
    operation = get_operation(scope, node)
    if operation.name:
        takes_only_metadata = operation.name == "to" or operation.name.endswith("_as")
        return list(operation.operands[: 1 if takes_only_metadata else None])
    return get_arguments(node) if isinstance(node, ast.Call) else get_child_expressions(node)


def _is_finite_number(scope: Scope, node: ast.expr) -> bool:
    """An argument that was a number in the runs may be a tensor, or NaN, in another call."""
    is_argument = isinstance(node, ast.Name) and isinstance(get_definition(scope, node), ast.arg)
    return not (is_argument or may_be_tensor(scope, node))


def _has_finite_factor(scope: Scope, node: ast.expr) -> bool:
    operation = get_operation(scope, node)
    if operation.name not in ("mul", "div"):
        return False
    factor = operation.operands[1]
    is_float = is_observed_tensor(scope, factor) and is_observed_floating(scope, factor)
    return is_float and _has_finite_derivatives(scope, factor)


def _get_known_operands(scope: Scope, node: ast.expr) -> list[ast.expr]:
    is_known = get_operation(scope, node).name or _is_group(node) or is_stateless_call(scope, node)
    return _get_differentiable_operands(scope, node) if is_known else []


def _has_finite_derivatives(scope: Scope, node: ast.expr) -> bool:
    parts = _get_known_operands(scope, node)
    if not parts or not carries_gradient(scope, node):
        return True
    are_finite = (_has_finite_derivatives(scope, part) for part in parts)
    return has_finite_derivative(scope, node) and all(are_finite)


def _is_group(node: ast.expr) -> bool:
    return isinstance(node, ast.List | ast.Tuple)


def _may_be_float(scope: Scope, node: ast.expr) -> bool:
    observed = scope.get_observations(node)
    if not observed:
        return not is_literal(node)
    dtypes = [value.dtype or "" for value in observed]
    holds_tensors = any(TENSOR in value.holds for value in observed)
    return holds_tensors or any("float" in dtype or "complex" in dtype for dtype in dtypes)
