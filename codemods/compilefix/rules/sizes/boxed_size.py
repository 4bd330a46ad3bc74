"""A size is put into a tensor only to be passed to a function that takes it out again.

Slicing at the entry reads the tensor, which breaks the graph.

Every caller passes a list instead, and a scripted function declares it as `List[int]`.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.syntax.nodes import get_arguments, quote_code
from compilefix.transforms.sizes.size_arguments import (
    get_boxed_list,
    get_size_parameter,
    unbox_arguments,
)

EXAMPLE = """
import torch
from torch import nn


def gated(x, channels):
    half = channels[0]
    return x[:, :half].tanh() * x[:, half:].sigmoid()


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.width = 2

    def forward(self, x):
        channels = torch.IntTensor([self.width])
        return gated(x, channels)


def example():
    return Gate(), (torch.randn(3, 4),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    for call in scope.find_nodes(ast.Call):
        for tensor in get_arguments(call):
            if get_boxed_list(scope, tensor) and (found := get_size_parameter(scope, call, tensor)):
                callee, parameter = found
                yield Match(
                    tensor,
                    f"{callee} reads a size out of the tensor {quote_code(tensor)}",
                    "pass the size as a Python number",
                    [partial(unbox_arguments, callee, parameter)],
                    symptom=callee.contains_blocker,
                )
