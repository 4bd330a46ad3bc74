"""Python's `max` or `min` is given tensors.

It compares them one by one, and reads each outcome. Depending on the torch version and the number
of arguments, that breaks the graph or stops export.

The comparisons become `torch.where`, which treats NaNs and ties as Python does; `clamp` and
`torch.maximum` do not. Over one tensor of integers, the tensor's own method is called. Eager
runs keep Python's function, whose result has the type and dtype of the argument that wins.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.dataflow.observations import is_observed_as
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.torch_model.types import TENSOR
from compilefix.transforms.if_conversion.expressions import convert_extremum

EXAMPLE = """
import torch
from torch import nn


class Scale(nn.Module):
    def forward(self, x):
        return x * max(x.mean(), -x.min(), x[0, 0])


def example():
    return Scale(), (torch.randn(2, 4),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    for call in scope.find_nodes(ast.Call):
        has_tensor = any(is_observed_as(scope, given, TENSOR) for given in call.args)
        name = scope.get_qualified_name(call.func) if has_tensor else None
        if name in ("builtins.max", "builtins.min"):
            name = name.removeprefix("builtins.")
            yield Match(
                call,
                f"Python's {name} reads the values of the tensors that it compares",
                f"use torch.{name}imum, or the tensor's own {name}()",
                [partial(convert_extremum, call, name)],
            )
