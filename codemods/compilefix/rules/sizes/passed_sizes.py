"""A function takes a tensor of sizes apart, although its caller has them in a list.

Dynamo and export do not know the values in that tensor, and stop where a shape depends on them.

The function is given the list, if it only uses the entries as sizes and in arithmetic. Where the
caller got both the tensor and the list as arguments, `--unsafe-fixes` lets captured runs pass the
list, after an assertion that the two agree.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.dataflow.observations import get_observed_dtypes
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.syntax.nodes import get_arguments
from compilefix.transforms.sizes.size_arguments import (
    find_source_list,
    get_size_parameter,
    pass_source_list,
)

EXAMPLE = """
import torch
from torch import nn


def centres(shapes):
    return torch.cat([torch.linspace(0.5, rows - 0.5, rows) for rows, _ in shapes])


class Pyramid(nn.Module):
    def forward(self, fine, coarse):
        sizes = [fine.shape, coarse.shape]
        shapes = torch.tensor(sizes)
        return centres(shapes), shapes.prod(1)


def example():
    return Pyramid(), (torch.randn(4, 4), torch.randn(2, 2)), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    for call in scope.find_nodes(ast.Call):
        for tensor in get_arguments(call):
            if not (
                isinstance(tensor, ast.Name) and get_observed_dtypes(scope, tensor) == {"int64"}
            ):
                continue
            found = get_size_parameter(scope, call, tensor)
            if found and (sizes := find_source_list(scope, tensor)):
                callee, parameter = found
                yield Match(
                    tensor,
                    f"{callee} reads sizes out of the tensor {tensor.id}",
                    f"pass {sizes}",
                    [partial(pass_source_list, tensor, sizes, callee, parameter)],
                    symptom=callee.contains_blocker,
                )
