"""Python's `random` or numpy draws a number during the call.

Dynamo cannot trace `random.random()`, nor a branch on any draw. An exported program keeps the one
draw that it was traced with.

In captured runs, a `random.random()` that flows into tensor arithmetic, or decides a branch,
becomes a tensor of `random.uniform(0, 1)`, which gives the same numbers from the same seed. So
do `randint` and a `choice` of floats. With `--unsafe-fixes`, captured runs draw other uniform and
normal numbers with torch.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.dataflow.definitions import find_exclusive_reads
from compilefix.dataflow.scalars import is_tested
from compilefix.project.scope import Scope
from compilefix.protocol.blockers import Blocker
from compilefix.rules.rule import Fix, Match
from compilefix.transforms.scalars.random_numbers import (
    SCALED_DRAWS,
    UNSCALED_DRAWS,
    draw_with_torch,
    promote_choice,
    promote_integer_draw,
    promote_uniform_draw,
)

EXAMPLE = """
import random

import torch
from torch import nn


class Gain(nn.Module):
    def forward(self, x):
        return x * (0.5 + random.random())


def example():
    return Gain(), (torch.randn(2, 4),), {}
"""

SAME_DRAWS = {
    "random.random": promote_uniform_draw,
    "random.choice": promote_choice,
    **dict.fromkeys(("random.randint", "random.randrange"), promote_integer_draw),
}
"""The fixes that keep the random stream."""
ADVICE = (
    "draw the number before the call and pass it in, or draw it with torch and choose with "
    "torch.where; an exported program keeps a single draw from Python or numpy"
)


def find(scope: Scope) -> Iterator[Match]:
    for call in scope.find_nodes(ast.Call):
        name = (scope.get_qualified_name(call.func) or "") if scope.get_observations(call) else ""
        if name.startswith(("random.", "numpy.random.")):
            fixes: list[Fix] = [partial(SAME_DRAWS[name], call)] if name in SAME_DRAWS else []
            fixes += (
                [partial(draw_with_torch, call, name)]
                if name in UNSCALED_DRAWS | SCALED_DRAWS
                else []
            )
            yield Match(
                call,
                f"Dynamo cannot follow this use of {name}",
                ADVICE,
                fixes,
                partial(_is_blocked_by_draw, scope, call),
                is_preparatory=is_tested(scope, call),
            )


def _is_blocked_by_draw(scope: Scope, call: ast.Call, blocker: Blocker) -> bool:
    """Dynamo may break at the draw, or where Python decides something by it."""
    lines = {node.lineno for node in (call, *(find_exclusive_reads(scope, call) or ()))}
    return scope.has_blocker_at(lines, blocker)
