"""A tensor is clamped only if it has overflowed, or holds a NaN.

The test reads the tensor's values, which breaks the graph and stops export.

The clamp is always computed, and `torch.where` uses the result only if the test holds. A clamp
keeps the shape and the dtype, so this is written even if no run in validation overflowed.

The test becomes a comparison with the dtype's largest number. Within a kernel, Inductor holds
float16 values in float32, where `isinf` would miss the overflow. On the CPU it is also faster.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.analysis.conditions import depends_on_values
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.transforms.if_conversion.guard_removal import (
    clamp_unconditionally,
    find_clamped_variable,
)

EXAMPLE = """
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(10, 4)

    def forward(self, tokens):
        h = self.embed(tokens)
        if torch.isinf(h).any() or torch.isnan(h).any():
            limit = torch.finfo(h.dtype).max - 1000
            h = torch.clamp(h, min=-limit, max=limit)
        return h


def example():
    return Block(), (torch.tensor([1, 2]),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    for branch in scope.find_nodes(ast.If):
        test, tensor = branch.test, find_clamped_variable(scope, branch)
        if tensor and depends_on_values(scope, test):
            yield Match(
                test,
                f"the guard `{ast.unparse(test)}` reads a tensor and breaks the graph",
                "always clamp, and pick the result with torch.where",
                [partial(clamp_unconditionally, branch, tensor)],
            )
