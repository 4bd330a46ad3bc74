"""A tensor is recognised with `isinstance(x, Variable)` or `torch.jit.isinstance`.

Dynamo silently answers False to the first, where eager mode answers True, and cannot trace the
second.

Both become `isinstance(x, torch.Tensor)`, which TorchScript understands too.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.project.scope import Scope
from compilefix.rules.patterns.variable_wrapper import VARIABLE_CLASSES
from compilefix.rules.rule import Match
from compilefix.syntax.nodes import get_last_name, has_unpacking
from compilefix.torch_model.types import TENSOR
from compilefix.transforms.draft import Draft

IS_FREE = True
EXAMPLE = """
import torch
from torch import nn


class Double(nn.Module):
    def forward(self, x):
        return x * 2 if torch.jit.isinstance(x, torch.Tensor) else torch.stack(x) * 2


def example():
    return Double(), (torch.randn(2, 4),), {}
"""

LEGACY_CLASSES = {"builtins.isinstance": VARIABLE_CLASSES, "torch.jit.isinstance": (TENSOR,)}


def find(scope: Scope) -> Iterator[Match]:
    for call in scope.find_nodes(ast.Call):
        if (
            get_last_name(call.func) == "isinstance"
            and len(call.args) == 2
            and not has_unpacking(call)
        ):
            classes = LEGACY_CLASSES.get(scope.get_qualified_name(call.func) or "", ())
            if scope.get_qualified_name(call.args[1]) in classes:
                yield Match(
                    call,
                    "Dynamo does not evaluate this test as eager mode does",
                    "use isinstance(x, torch.Tensor)",
                    [partial(_replace_with_tensor_test, call)],
                )


def _replace_with_tensor_test(call: ast.Call, draft: Draft) -> str:
    draft.replace(call, t"isinstance({call.args[0]}, torch.Tensor)")
    return "the test is for torch.Tensor"
