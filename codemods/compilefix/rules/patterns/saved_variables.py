"""The backward pass of an autograd function reads `ctx.saved_variables`.

Dynamo knows only the current name, so it cannot trace the function at all.

It becomes `ctx.saved_tensors`, which holds the same tensors.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.project.call_graph import get_backward_method
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.syntax.nodes import is_name
from compilefix.transforms.draft import Draft

IS_FREE = True
EXAMPLE = """
import torch
from torch import nn


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_variables
        return 2 * x * grad


class Net(nn.Linear):
    def forward(self, x):
        return Square.apply(super().forward(x))


def example():
    return Net(4, 4), (torch.randn(2, 4),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    """`backward` runs after the model has returned, so the match is on its `forward`."""
    backward = get_backward_method(scope)
    if not (backward and backward.positional_parameters):
        return
    reads = [
        node
        for node in backward.find_nodes(ast.Attribute)
        if node.attr == "saved_variables"
        and is_name(node.value, backward.positional_parameters[0].arg)
    ]
    if reads:
        yield Match(
            scope.positional_parameters[0],
            f"{backward} reads saved_variables, which Dynamo cannot trace",
            "read saved_tensors",
            [partial(_rename_attribute, backward, reads)],
        )


def _rename_attribute(backward: Scope, reads: list[ast.Attribute], draft: Draft) -> str:
    backward_draft = draft.enter_scope(backward)
    for read in reads:
        backward_draft.replace(read, t"{read.value}.saved_tensors")
    return f"{backward} reads saved_tensors"
