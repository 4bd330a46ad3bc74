"""A tensor goes to numpy, and the result comes back as a tensor or a number.

Export cannot follow values through numpy.

In captured runs, torch computes the same thing in the same dtype, on the CPU and without gradients.
`np.std` and `np.var` keep their divisor. Only functions with an exact equivalent in torch are
translated. Eager runs keep numpy, which is often faster on short rows.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.transforms.sizes.numpy_translation import get_array_source, translate_round_trip

EXAMPLE = """
import numpy as np
import torch
from torch import nn


class Whiten(nn.Module):
    def forward(self, x):
        spread = np.std(x.detach().cpu().numpy(), axis=-1, keepdims=True)
        return x / torch.from_numpy(spread).to(x.device)


def example():
    return Whiten(), (torch.randn(2, 4),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    for call in scope.find_nodes(ast.Call):
        if get_array_source(scope, call):
            yield Match(
                call,
                "a tensor goes to numpy, where export cannot follow it",
                "use the torch functions that do the same, in the same precision",
                [partial(translate_round_trip, call)],
            )
