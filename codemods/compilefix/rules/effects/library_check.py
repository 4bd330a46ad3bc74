"""`gaussian_nll_loss` checks its variance with an `if` inside torch.

That `if` reads a tensor's value, which breaks the graph and stops export.

The call goes to a function that is added to the file. Eager runs still use torch's loss. Captured
runs compute the same formula, and check the variance as `tensor-check` does: a custom operator
raises torch's ValueError, and an exported program asserts. Where that operator cannot be used,
`--unsafe-fixes` gives compiled runs `torch._assert_async` too.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.dataflow.observations import is_observed_as
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.transforms.effects.losses import GAUSSIAN_NLL_LOSS, replace_gaussian_nll_loss

EXAMPLE = """
import torch
import torch.nn.functional as F
from torch import nn


class Likelihood(nn.Module):
    def forward(self, mean, log_variance, target):
        return F.gaussian_nll_loss(mean, target, log_variance.exp())


def example():
    return Likelihood(), (torch.randn(4, 2), torch.randn(4), torch.randn(4, 2)), {}
"""
LAYER = "torch.nn.modules.loss.GaussianNLLLoss"


def find(scope: Scope) -> Iterator[Match]:
    for call in scope.find_nodes(ast.Call):
        is_function = scope.get_qualified_name(call.func) == GAUSSIAN_NLL_LOSS
        if is_function or is_observed_as(scope, call.func, LAYER):
            yield Match(
                call,
                "gaussian_nll_loss branches on the values of its variance, which breaks the graph",
                "write its formula out, and check the variance with torch._assert_async",
                [partial(replace_gaussian_nll_loss, call, on_host) for on_host in (True, False)],
            )
