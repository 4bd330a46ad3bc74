"""`if mask.any():` guards a write that does nothing when the mask is empty.

The test reads a tensor's value, which breaks the graph and stops export. On an accelerator it also
costs more than the write that it saves.

Captured runs skip the guard, also in the form `if not mask.any(): continue`. Eager runs keep it,
since autograd notices even an empty write. If the write alone uses some weights, as an expert's,
that needs `--unsafe-fixes`.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.dataflow.selections import get_selection
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.syntax.nodes import is_store, walk_expressions
from compilefix.transforms.if_conversion.guard_removal import skip_mask_test
from compilefix.transforms.if_conversion.guarded_writes import find_guarded_writes

EXAMPLE = """
import torch
from torch import nn


class Blank(nn.Module):
    def forward(self, x):
        h = x + 1
        padding = x == 0
        if padding.any():
            h.masked_fill_(padding, 0.0)
        return h


def example():
    return Blank(), (torch.randn(2, 4),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    for branch in scope.find_nodes(ast.If):
        guarded = find_guarded_writes(scope, branch)
        if guarded:
            yield Match(
                branch.test,
                f"the guard `{ast.unparse(branch.test)}` reads a tensor and breaks the graph",
                "remove the guard: the write does nothing where the mask is false",
                [partial(skip_mask_test, branch, guarded)],
                branches=[branch.test] if _computes_on_rows(scope, guarded) else [],
            )


def _computes_on_rows(scope: Scope, guarded: list[ast.stmt]) -> bool:
    """If so, a run has to show that the code works without any rows."""
    return any(get_selection(scope, n) and not is_store(n) for n in walk_expressions(*guarded))
