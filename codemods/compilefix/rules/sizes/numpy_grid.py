"""A grid of indices is made with `np.mgrid`.

Dynamo traces most of numpy, but not `mgrid`.

`np.mgrid[0:h, 0:w]` becomes `np.indices((h, w))`, which is the same array.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.dataflow.observations import is_observed_integer
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.syntax.nodes import get_last_name
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.assumptions import Aspect
from compilefix.transforms.forks.regions import add_fork_unless_proven

EXAMPLE = """
import numpy as np
import torch
from torch import nn


class Coordinates(nn.Module):
    def forward(self, x):
        return x + torch.from_numpy(np.mgrid[: x.shape[0], : x.shape[1]])


def example():
    return Coordinates(), (torch.randn(2, 4),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    for grid in scope.find_nodes(ast.Subscript):
        is_mgrid = get_last_name(grid.value) == "mgrid"
        if is_mgrid and scope.get_qualified_name(grid.value) == "numpy.mgrid":
            advice = "use np.indices or torch.meshgrid"
            yield Match(grid, "Dynamo cannot trace np.mgrid", advice, [partial(_use_indices, grid)])


def _use_indices(grid: ast.Subscript, draft: Draft) -> str:
    sizes = []
    for axis in grid.slice.elts if isinstance(grid.slice, ast.Tuple) else [None]:
        match axis:
            case ast.Slice(None | ast.Constant(int(0)), ast.expr() as size, None) if (
                is_observed_integer(draft.scope, size)
            ):
                sizes.append(size)
            case _:
                raise RewriteDeclinedError("it is not a grid of several axes that count from zero")
    draft.assume(*sizes, aspects=Aspect.DTYPE)
    draft.replace(grid, t"numpy.indices({ast.Tuple(sizes)})")
    add_fork_unless_proven(draft, [grid])
    return "the grid is made with np.indices"
