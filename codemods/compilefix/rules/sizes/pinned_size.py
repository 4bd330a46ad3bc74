"""A size goes through `len(x)` or `int(...)` on its way into another shape.

Both have to give a plain int, so an exported program only takes the example's batch size.

`len(x)` becomes `x.shape[0]`, `int(x.shape[0])` loses its `int`, and `int(a / b)` of a size becomes
`a // b`. They stay symbolic under `dynamic_shapes` and in ONNX.
"""

import ast
from collections.abc import Iterator, Sequence
from functools import partial

from compilefix.analysis.sizes import is_call_of, is_size_argument
from compilefix.dataflow.definitions import find_exclusive_reads, resolve_value
from compilefix.dataflow.facts import ARRAY_MEMBERS, has_member_access, is_proven_tensor
from compilefix.dataflow.observations import is_observed_as, is_observed_integer, is_shape_query
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.syntax.nodes import get_arguments
from compilefix.torch_model.types import TENSOR
from compilefix.transforms.draft import Draft

IS_FREE = True
EXAMPLE = """
import torch
from torch import nn


class Flatten(nn.Module):
    def forward(self, x):
        return x.reshape(len(x), -1)


def example():
    return Flatten(), (torch.randn(2, 3, 4),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    for call in scope.find_nodes(ast.Call):
        if not (scope.get_observations(call) and len(get_arguments(call)) == len(call.args) == 1):
            continue
        name, [operand] = scope.get_qualified_name(call.func), call.args
        is_pinned = (name == "builtins.len" and _is_always_array(scope, operand)) or (
            name == "builtins.int" and (_is_size(scope, operand) or _is_quotient(scope, operand))
        )
        if is_pinned and _is_used_in_shape(scope, call):
            yield Match(
                call,
                f"{ast.unparse(call)} fixes this size in an exported program",
                "compute it from .shape with integer arithmetic",
                [partial(_keep_size_symbolic, call)],
            )


def _is_used_in_shape(scope: Scope, call: ast.Call) -> bool:
    uses: Sequence[ast.expr] = find_exclusive_reads(scope, call) or [call]
    return all(
        is_size_argument(scope, use)
        and not is_call_of(scope, scope.get_parent(use), "builtins.range")
        for use in uses
    )


def _is_always_array(scope: Scope, node: ast.expr) -> bool:
    """Another caller may pass a list, unless every call needs an array or a tensor anyway."""
    if not (isinstance(node, ast.Name) and is_observed_as(scope, node, TENSOR)):
        return False
    return is_proven_tensor(scope, node) or has_member_access(scope, node, ARRAY_MEMBERS)


def _is_size(scope: Scope, node: ast.expr) -> bool:
    """Return whether the source shows that `node` is a non-negative int."""
    match resolve_value(scope, node):
        case ast.Subscript(shape, index) if is_observed_integer(scope, index):
            # An attribute that is only named `shape` may hold floats in another configuration.
            is_shape = is_shape_query(shape) and is_observed_as(scope, shape, "torch.Size")
            return is_shape and is_observed_as(scope, node, "builtins.int")
        case ast.Call(ast.Attribute(tensor, "size"), [_]):
            return is_observed_as(scope, tensor, TENSOR)
    return False


def _is_quotient(scope: Scope, node: ast.expr) -> bool:
    match node:
        case ast.BinOp(size, ast.Div(), divisor):
            return _is_size(scope, size) and _is_positive_integer(scope, divisor)
    return False


def _is_positive_integer(scope: Scope, node: ast.expr) -> bool:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv | ast.Mult):
        return _is_positive_integer(scope, node.left) and _is_positive_integer(scope, node.right)
    return _is_size(scope, node) or (isinstance(node, ast.Constant) and type(node.value) is int)


def _keep_size_symbolic(call: ast.Call, draft: Draft) -> str:
    [operand] = call.args
    if is_observed_as(draft.scope, operand, TENSOR):
        draft.replace(call, t"{operand}.shape[0]")
    elif isinstance(operand, ast.BinOp):
        draft.replace(call, t"{operand.left} // {operand.right}")
    else:
        draft.replace(call, operand)
    return "the size stays symbolic"
