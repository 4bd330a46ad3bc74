"""A bound of a slice is held in a tensor.

Python needs the bounds as numbers, so the offset is read, which breaks the graph.

In captured runs, a slice of fixed length becomes an index, `offset + torch.arange(length)`. Eager
runs keep the slice. A slice is cut short at the tensor's end, where an index raises, so this is
done only where the full length is expected: where the slice is assigned to, or is combined
elementwise with another tensor. That assumption is asserted, so it needs `--unsafe-fixes`.

`x[:length]` and `x[length:]` become a mask, where `boolean-mask` could repair what is done with the
rows. For any other bound, `--unsafe-fixes` turns on `capture_scalar_outputs`.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.analysis.rows import find_selection_groups, get_first_source, is_blocked_by
from compilefix.dataflow.definitions import resolve_value
from compilefix.dataflow.operations import is_observed_tensor
from compilefix.dataflow.selections import get_selection
from compilefix.project.scope import Scope
from compilefix.rules.rule import Fix, Match
from compilefix.transforms.dynamo_settings import capture_scalars
from compilefix.transforms.masking.converter import keep_all_rows
from compilefix.transforms.masking.offset_slices import (
    get_offset_tensor,
    get_slice_length,
    get_sliced_subscript,
    replace_slices_with_index,
)

EXAMPLE = """
import torch
from torch import nn


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(16, 4))

    def forward(self, x, offset):
        return x + self.table[offset : offset + x.shape[0]]


def example():
    return Positions(), (torch.randn(3, 4), torch.tensor(5)), {}
"""
ADVICE = "keep the length fixed and use an index or a mask, or pass a Python number"


def find(scope: Scope) -> Iterator[Match]:
    by_start: dict[ast.expr, list[ast.Slice]] = {}
    for piece in scope.find_nodes(ast.Slice):
        if piece.lower and get_offset_tensor(scope, piece.lower) and get_slice_length(scope, piece):
            is_read_here = is_observed_tensor(scope, piece.lower)
            start = piece.lower if is_read_here else resolve_value(scope, piece.lower)
            by_start.setdefault(start, []).append(piece)
        elif (bound := _get_tensor_bound(scope, piece)) and not _is_selection(scope, piece):
            by_start[bound] = []
    for start, pieces in by_start.items():
        yield Match(
            start,
            _format_message(start),
            ADVICE,
            [partial(replace_slices_with_index, start, pieces), capture_scalars],
        )
    for group in find_selection_groups(scope):
        first = get_first_source(scope, group)
        if first and (found := get_selection(scope, first)) and found.kind != "mask":
            fixes: list[Fix] = [partial(keep_all_rows, group), capture_scalars]
            symptom = partial(is_blocked_by, scope, group)
            yield Match(found.index, _format_message(found.index), ADVICE, fixes, symptom)


def _format_message(bound: ast.expr) -> str:
    return f"slicing at `{ast.unparse(bound)}` reads a tensor's value and breaks the graph"


def _is_selection(scope: Scope, piece: ast.Slice) -> bool:
    return get_selection(scope, get_sliced_subscript(scope, piece)) is not None


def _get_tensor_bound(scope: Scope, piece: ast.Slice) -> ast.expr | None:
    bounds = (bound for bound in (piece.lower, piece.upper) if bound)
    return next((bound for bound in bounds if is_observed_tensor(scope, bound)), None)
