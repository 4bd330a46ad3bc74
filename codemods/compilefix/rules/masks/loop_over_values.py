"""A loop goes over the distinct values in a tensor, such as the experts that were chosen.

The number of iterations depends on the data, so Dynamo skips the whole function.

If each iteration picks a module from a list and writes only the rows that have its value, captured
runs go over the whole list, and eager runs keep the loop. That needs `--unsafe-fixes`: a module
that got no rows gets gradients of zero, and Dynamo has to be told to capture sizes that depend on
the data.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.dataflow.operations import is_observed_tensor
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.syntax.nodes import split_method_call
from compilefix.transforms.masking.value_loops import iterate_over_all_values

EXAMPLE = """
import torch
from torch import nn


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))

    def forward(self, x):
        task, y = x.argmax(-1), torch.zeros_like(x)
        for number in torch.unique(task):
            y[task == number] = self.heads[number](x[task == number])
        return y


def example():
    return Routed(), (torch.randn(6, 4),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    for loop in scope.find_nodes(ast.For):
        values = _get_deduplicated_tensor(scope, loop.iter)
        if values:
            yield Match(
                loop.iter,
                f"the iterations of this loop depend on the values in `{ast.unparse(values)}`",
                "loop over all the values that are possible",
                [partial(iterate_over_all_values, loop, values)],
            )


def _get_deduplicated_tensor(scope: Scope, node: ast.expr) -> ast.expr | None:
    receiver, method = split_method_call(node) or (node, "")
    if not isinstance(node, ast.Call) or node.keywords:
        return None
    if method == "tolist":
        return _get_deduplicated_tensor(scope, receiver)
    if scope.get_qualified_name(node.func) == "torch.unique":
        return node.args[0] if len(node.args) == 1 else None
    return receiver if method == "unique" and is_observed_tensor(scope, receiver) else None
