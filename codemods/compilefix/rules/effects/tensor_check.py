"""`assert` or `if ...: raise` tests the values in a tensor.

Python has to read the value to decide whether to raise, which breaks the graph and stops export.

Compiled runs compute the test in the graph, and a custom operator raises the same exception with
the same text. Exported programs get `torch._assert_async`, which raises RuntimeError and which ONNX
drops. Eager runs keep the check as it is.

A graph that raises may lose earlier writes to buffers and attributes, or have made later ones. And
Inductor may use an index before the operator has checked it. So a check is rewritten for export
only if the model writes state or has a BatchNorm, or if the check may protect an index.
`--unsafe-fixes` gives those `torch._assert_async` in compiled runs too. A check is not rewritten
if the project may catch its exception.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.analysis.conditions import depends_on_values
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.transforms.effects.check_statements import (
    assert_in_export,
    assert_on_device,
    raise_on_host,
)

EXAMPLE = """
import torch
from torch import nn


class Rescale(nn.Module):
    def forward(self, x, scale):
        if (scale <= 0).any():
            raise ValueError("scale has to be positive")
        return x / scale


def example():
    return Rescale(), (torch.randn(2, 4), torch.rand(4) + 1), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    checks: list[ast.Assert | ast.If] = [*scope.find_nodes(ast.Assert)]
    checks += [
        branch for branch in scope.find_nodes(ast.If) if isinstance(branch.body[-1], ast.Raise)
    ]
    for check in checks:
        if depends_on_values(scope, check.test):
            fixes = (raise_on_host, assert_on_device, assert_in_export)
            yield Match(
                check if isinstance(check, ast.Assert) else check.test,
                f"checking `{ast.unparse(check.test)}` reads a tensor's value and breaks the graph",
                "check the values before the call",
                [partial(fix, check) for fix in fixes],
            )
