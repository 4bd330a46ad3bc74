"""A tensor is indexed with a tensor that holds one integer.

Torch reads that integer into Python, which breaks the graph.

In captured runs the index gets a dimension, `x[i[None]]`, which makes it a gather that stays on the
device. A gather copies, so a result is left if it, or the tensor that it views, may be changed in
place.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.dataflow.observations import (
    get_observed_dtypes,
    get_observed_shapes,
    is_observed_as,
)
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.syntax.nodes import get_indices
from compilefix.torch_model.types import TENSOR
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.regions import add_fork
from compilefix.transforms.scalars.indexing import build_gather

EXAMPLE = """
import torch
from torch import nn


class Best(nn.Module):
    def forward(self, x):
        return x[:, x.sum(0).argmax()] * 2


def example():
    return Best(), (torch.randn(2, 4),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    for subscript in scope.find_nodes(ast.Subscript):
        for index in get_indices(subscript):
            is_single = get_observed_dtypes(scope, index) == {"int64"} and get_observed_shapes(
                scope, index
            ) == {()}
            if is_single and is_observed_as(scope, subscript.value, TENSOR):
                yield Match(
                    index,
                    f"the index {ast.unparse(index)} is read into Python",
                    "index with a tensor of one element, or use index_select",
                    [partial(_replace_with_gather, subscript, index)],
                )


def _replace_with_gather(subscript: ast.Subscript, index: ast.expr, draft: Draft) -> str:
    draft.replace(subscript, build_gather(draft, subscript, index, index))
    add_fork(draft, [subscript])
    return "in captured runs, the index stays a tensor"
