"""A tensor is indexed with a mask of bytes.

That is deprecated. Eager mode warns, and `torch.compile` fails on it.

The mask is converted with `.bool()`, which selects the same elements.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.dataflow.definitions import resolve_value
from compilefix.dataflow.observations import (
    get_observed_dtypes,
    get_observed_shapes,
    is_observed_as,
)
from compilefix.dataflow.operations import get_operation
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.syntax.nodes import get_arguments, get_last_name, is_literal
from compilefix.torch_model.operators import Trait
from compilefix.torch_model.types import TENSOR
from compilefix.transforms.draft import Draft

IS_FREE = True
EXAMPLE = """
import torch
from torch import nn


class Positive(nn.Module):
    def forward(self, x):
        return x[(x > 0).byte()].exp()


def example():
    return Positive(), (torch.randn(3, 3),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    for subscript in scope.find_nodes(ast.Subscript):
        indices = getattr(subscript.slice, "elts", [subscript.slice])
        for mask in indices if is_observed_as(scope, subscript.value, TENSOR) else ():
            is_uint8 = get_observed_dtypes(scope, mask) == {"uint8"}
            if is_uint8 and () not in get_observed_shapes(scope, mask):
                yield Match(
                    mask,
                    "a mask of bytes cannot be traced as an index",
                    "convert the mask with .bool()",
                    [partial(_convert_to_bool, mask)],
                )


def _convert_to_bool(mask: ast.expr, draft: Draft) -> str:
    if not _is_created_as_uint8(draft.scope, mask):
        raise RewriteDeclinedError("it may hold indices instead of a mask in another call")
    draft.replace(mask, t"{mask}.bool()")
    return "the mask is converted to bool"


def _is_created_as_uint8(scope: Scope, node: ast.expr) -> bool:
    value = resolve_value(scope, node)
    if isinstance(value, ast.Call) and get_last_name(value.func) in ("byte", "ByteTensor"):
        return True
    if isinstance(value, ast.Call) and any(
        get_last_name(n) in ("uint8", "ByteTensor") for n in get_arguments(value)
    ):
        return True
    match value:
        case ast.UnaryOp(ast.Invert(), operand) | ast.Subscript(operand):
            return _is_created_as_uint8(scope, operand)
        case ast.BinOp(left, _, right):
            parts = [part for part in (left, right) if not is_literal(part)]
            return all(_is_created_as_uint8(scope, part) for part in parts)
    operation = get_operation(scope, value)
    return operation.has(Trait.RESHAPE) and _is_created_as_uint8(scope, operation.operands[0])
