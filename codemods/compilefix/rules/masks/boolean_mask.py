"""A boolean mask, `masked_select` or `nonzero` picks rows out of a tensor.

The number of rows depends on the data, which breaks the graph.

Where the rows only go through operations that treat each row alone (arithmetic, a softmax within
the row) into a sum, a mean, a loss, a count or a masked assignment, all rows are computed and the
mask is applied. A NaN in an unselected row reaches no result and no gradient. Unless the source
proves that the mask has the tensor's shape, a fork tests the shapes and eager runs keep the
selection. To send all rows through a layer or a matrix product needs `--unsafe-fixes`, as it may
be slower and the layer's hooks see them.

A mask that is made from sizes alone, such as `~torch.eye(n)`, is counted once while compiling. Its
rows may then go anywhere. Any other selection is left to `fullgraph=True`: see `dynamic-shape`.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.analysis.rows import find_selection_groups, get_first_source, is_blocked_by
from compilefix.dataflow.selections import get_selection
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.transforms.dynamo_settings import capture_dynamic_shapes
from compilefix.transforms.masking.converter import keep_all_rows
from compilefix.transforms.masking.known_counts import select_known_count

EXAMPLE = """
import torch
from torch import nn


class LogError(nn.Module):
    def forward(self, guess, truth):
        known = truth > 0
        return (guess - truth.log())[known].abs().mean()


def example():
    return LogError(), (torch.randn(4, 4), torch.randn(4, 4)), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    for group in find_selection_groups(scope):
        first = get_first_source(scope, group)
        found = first and get_selection(scope, first)
        if first and not (found and found.kind != "mask"):
            yield Match(
                found.index if found else first,
                f"the size of `{ast.unparse(first)}` depends on the data, which breaks the graph",
                "keep all rows and apply the mask with torch.where, or compile with fullgraph=True",
                [
                    partial(keep_all_rows, group),
                    partial(select_known_count, group),
                    capture_dynamic_shapes,
                ],
                symptom=partial(is_blocked_by, scope, group),
            )
