"""A tensor's value becomes a Python number, through `.item()`, `.tolist()`, `float()` or `math`.

`torch.compile` breaks the graph there, and export fails as soon as Python decides anything by it.

If the number only flows back into tensor code, it stays in a tensor. It is detached,
computed with in int64 or float64 as in Python, and `min` and `max` treat NaN as before. If
Python could raise, as on a division by zero, that becomes an assertion and needs `--unsafe-fixes`.
If only one branch needs the number, the conversion moves there. For any other use, compile with
`fullgraph=True`, or let `--unsafe-fixes` turn on `capture_scalar_outputs`.
"""

import ast
from collections.abc import Iterator, Sequence
from functools import partial

from compilefix.analysis.arithmetic import get_enclosing_arithmetic
from compilefix.analysis.messages import get_message_channel
from compilefix.dataflow.observations import is_observed_as, is_observed_floating
from compilefix.dataflow.scalars import (
    MATH_METHODS,
    ScalarConversion,
    find_scalar_conversions,
    is_tested,
)
from compilefix.errors import RewriteDeclinedError
from compilefix.helpers.catalog import HELPER_OPERATIONS
from compilefix.project.scope import Scope
from compilefix.rules.rule import Fix, Match
from compilefix.syntax.nodes import get_arguments, split_method_call
from compilefix.torch_model.types import TENSOR
from compilefix.transforms.draft import Draft
from compilefix.transforms.dynamo_settings import capture_scalars
from compilefix.transforms.scalars.conversions import (
    convert_with_item,
    defer_conversion,
    find_rare_first_use,
    keep_elements_in_tensors,
    keep_in_tensor,
)

EXAMPLE = """
import torch
from torch import nn


class MaskedError(nn.Module):
    def forward(self, error, mask):
        total = (error * mask).sum()
        return total / max(mask.sum().item(), 1)


def example():
    return MaskedError(), (torch.randn(2, 4), torch.rand(2, 4).round()), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    # A line stays blocked until all of its conversions are gone.
    by_line: dict[int, list[ScalarConversion]] = {}
    for found in find_scalar_conversions(scope):
        if not is_tested(scope, found.node):
            by_line.setdefault(get_enclosing_arithmetic(scope, found.node).lineno, []).append(found)
    for conversions in by_line.values():
        first = conversions[0]
        fixes: list[Fix] = [partial(keep_in_tensor, conversions), *_list_alternatives(scope, first)]
        yield _create_match(get_enclosing_arithmetic(scope, first.node), first.tensor, fixes)
    for call in scope.find_nodes(ast.Call):
        receiver, method = split_method_call(call) or (call, "")
        if method == "tolist" and is_observed_as(scope, receiver, TENSOR):
            yield Match(
                call,
                f"the values of {ast.unparse(receiver)} become Python numbers",
                "keep them in a tensor, or pass them in as a list",
                [partial(keep_elements_in_tensors, call, receiver), capture_scalars],
            )
        elif method == "item" and not scope.project.observed and _is_unreported_item(scope, call):
            yield _create_match(call, receiver, [_decline_without_run])


def _create_match(node: ast.expr, tensor: ast.expr, fixes: Sequence[Fix]) -> Match:
    message = f"the value of {ast.unparse(tensor)} becomes a Python number"
    return Match(node, message, "keep it in a tensor, or convert it after the call", fixes)


def _is_unreported_item(scope: Scope, call: ast.Call) -> bool:
    """Return whether `call` is a `.item()` that no rule for branches or messages reports."""
    is_helper = scope.name.removeprefix("_") in HELPER_OPERATIONS
    is_message = get_message_channel(scope, scope.get_statement(call))
    return not (get_arguments(call) or is_helper or is_message or is_tested(scope, call))


def _decline_without_run(draft: Draft) -> str:
    raise RewriteDeclinedError("the dtype and the uses of the number have to be seen in a run")


def _list_alternatives(scope: Scope, found: ScalarConversion) -> Iterator[Fix]:
    is_truncation = found.method == "int" and is_observed_floating(scope, found.tensor)
    if not (found.method in MATH_METHODS or is_truncation):  # these may raise
        if first_use := find_rare_first_use(scope, found):
            yield partial(defer_conversion, found, first_use)
        if found.method in ("int", "bool"):
            yield partial(convert_with_item, found)
    yield capture_scalars
