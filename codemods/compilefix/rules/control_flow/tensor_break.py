"""A bounded loop ends early on the value in a tensor, such as an error below a tolerance.

The number of iterations depends on the data, so Dynamo skips the whole function.

Captured runs take every iteration, and `torch.where` freezes the variables once the test has held.
Eager runs keep the loop and its early exit. The body has to be safe to run, as for `tensor-branch`.
The skipped iterations cost time, so this needs `--unsafe-fixes`. Weights that only they use get
gradients of zero.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.analysis.conditions import depends_on_values
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.transforms.if_conversion.loops import convert_loop

EXAMPLE = """
import torch
from torch import nn


class Root(nn.Module):
    def forward(self, x):
        square = x * x + 1
        root = square / 2
        for _ in range(6):
            root = (root + square / root) / 2
            if (root * root - square).abs().max() < 1e-3:
                break
        return root


def example():
    return Root(), (torch.randn(4),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    for branch in scope.find_nodes(ast.If):
        test = branch.test
        is_exit = isinstance(branch.body[-1], ast.Break) and depends_on_values(scope, test)
        if is_exit:
            yield Match(
                test,
                f"leaving the loop on `{ast.unparse(test)}` reads a tensor and breaks the graph",
                "run a fixed number of iterations, or use torch.while_loop",
                [partial(convert_loop, scope.get_parent(branch))],
                branches=[test],
            )
    for loop in scope.find_nodes(ast.While):
        if depends_on_values(scope, loop.test):
            yield Match(
                loop.test,
                f"repeating while `{ast.unparse(loop.test)}` reads a tensor and breaks the graph",
                "write a for loop with a bound and a break, or use torch.while_loop",
                [partial(convert_loop, loop)],
                branches=[loop.test],
            )
