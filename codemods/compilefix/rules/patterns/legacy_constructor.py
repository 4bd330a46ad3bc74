"""`torch.Tensor(...)`, `torch.FloatTensor(...)` or a similar constructor gets computed values.

Dynamo and export trace numpy values and tensors as tensors without data, which these constructors
try to read.

The call becomes `torch.as_tensor` or `torch.tensor` with the constructor's dtype and device, or
`torch.stack` for a list that holds tensors. `x.new().resize_(size)` becomes `x.new_empty(size)`.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.dataflow.observations import is_observed_as
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.torch_model.types import ARRAY, TENSOR
from compilefix.transforms.patterns.constructors import (
    LEGACY_CONSTRUCTORS,
    holds_tensors,
    replace_constructor,
    replace_resize,
)

EXAMPLE = """
import numpy as np
import torch
from torch import nn


class Ramp(nn.Module):
    def forward(self, x):
        return x * torch.FloatTensor(np.arange(x.shape[1]))


def example():
    return Ramp(), (torch.randn(2, 4),), {}
"""

LISTS = ("builtins.list", "builtins.tuple")


def find(scope: Scope) -> Iterator[Match]:
    for call in scope.find_nodes(ast.Call):
        match call:
            case ast.Call(
                ast.Attribute(
                    ast.Call(ast.Attribute(tensor, "new"), [], []), "resize_" | "resize_as_"
                )
            ):
                if is_observed_as(scope, tensor, TENSOR) and call.args and not call.keywords:
                    yield Match(
                        call,
                        "resize_ breaks the graph",
                        "create the tensor with new_empty",
                        [partial(replace_resize, call, tensor)],
                    )
            case ast.Call(function, [data]) if _is_computed(scope, data):
                name = scope.get_qualified_name(function) or ""
                is_stacking = name == "torch.tensor" and holds_tensors(scope, data)
                if name in LEGACY_CONSTRUCTORS or is_stacking:
                    yield Match(
                        call,
                        f"{name} cannot read values that are being traced",
                        "use torch.as_tensor with a dtype, or torch.stack",
                        [partial(replace_constructor, call, name)],
                    )


def _is_computed(scope: Scope, data: ast.expr) -> bool:
    element_types = (name for value in scope.get_observations(data) for name in value.holds)
    is_traced = any(name == TENSOR or name.startswith("numpy.") for name in element_types)
    return is_observed_as(scope, data, ARRAY) or (is_observed_as(scope, data, *LISTS) and is_traced)
