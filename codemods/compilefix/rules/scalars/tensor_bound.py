"""`clamp` is given one bound as a number and the other as a tensor.

Torch then reads the tensor's value as a Python number, which breaks the graph and stops export.

Captured runs apply the tensor bound with `torch.where`, which has the gradient of torch 2.16's
`clamp` at the bound itself.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.dataflow.effects import can_hoist
from compilefix.dataflow.observations import is_observed_as, is_observed_floating
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.syntax.nodes import (
    bind_arguments,
    get_arguments,
    has_unpacking,
    is_none,
    is_pure,
    split_method_call,
)
from compilefix.torch_model.types import NUMBERS, TENSOR
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.regions import add_fork

EXAMPLE = """
import torch
from torch import nn


class Cap(nn.Module):
    def forward(self, x):
        return torch.clamp(x, 0, x.detach().mean().abs())


def example():
    return Cap(), (torch.randn(2, 4),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    for call in scope.find_nodes(ast.Call):
        receiver, method = split_method_call(call) or (call, "")
        if (
            method not in ("clamp", "clip")
            or not scope.get_observations(call)
            or has_unpacking(call)
        ):
            continue
        is_function = scope.get_qualified_name(receiver) == "torch"
        names = ("input", "min", "max") if is_function else ("min", "max")
        given = bind_arguments(call, names) if len(get_arguments(call)) == len(names) else {}
        if tuple(given) != names or not is_observed_floating(scope, given.get("input", receiver)):
            continue
        bounds = given["min"], given["max"]
        numbers = sum(
            isinstance(b, ast.Constant) or is_observed_as(scope, b, *NUMBERS) for b in bounds
        )
        if numbers == 1 and any(is_observed_as(scope, bound, TENSOR) for bound in bounds):
            yield Match(
                call,
                "clamp reads its tensor bound as a Python number, because the other is one",
                "give both bounds as tensors",
                [partial(_apply_bounds_separately, call, given.get("input", receiver), *bounds)],
            )


def _apply_bounds_separately(
    call: ast.Call, tensor: ast.expr, low: ast.expr, high: ast.expr, draft: Draft
) -> str:
    scope = draft.scope
    if is_none(low) or is_none(high):
        raise RewriteDeclinedError("it has only one bound")
    bound = low if is_observed_as(scope, low, TENSOR) else high
    draft.require_torch((2, 16), "clamp may have another gradient at its bounds")
    if not (is_pure(tensor) and (bound is low or is_pure(low)) and can_hoist(scope, call)):
        raise RewriteDeclinedError("it cannot be taken out of its statement")
    limit = draft.create_variable("bound")
    # A number never changes the dtype of the result, which a tensor may.
    converted = t"{limit} = {bound}.detach().to({tensor}.dtype)"
    draft.insert_before(scope.get_statement(call), converted)
    if bound is low:
        raised = t"torch.where(({tensor} <= {limit}) | {limit}.isnan(), {limit}, {tensor})"
        draft.replace(call, t"{raised}.clamp(max={high})")
    else:
        raised = t"{tensor}.clamp(min={low})"
        is_above = t"({raised} >= {limit}) | {limit}.isnan()"
        draft.replace(call, t"torch.where({is_above}, {limit}, {raised})")
    draft.assume(call)
    add_fork(draft, [call])
    return "captured runs apply the bounds one after the other"
