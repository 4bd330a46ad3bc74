"""The call reads the clock.

Dynamo cannot trace that, and the time between two points of a compiled graph has no meaning.

The statements that only measure time run in eager mode alone, so compiled calls leave the recorded
times as they are. That needs `--unsafe-fixes`.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.analysis.modes import is_eager_only
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.transforms.effects.timers import is_clock_call, restrict_timing_to_eager_mode

EXAMPLE = """
import time

import torch
from torch import nn


class Timed(nn.Linear):
    def forward(self, x):
        start = time.perf_counter()
        y = super().forward(x)
        self.seconds = time.perf_counter() - start
        return y


def example():
    return Timed(4, 4), (torch.randn(2, 4),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    if not scope.get_observations(scope.node):
        return
    clocks = [
        c
        for c in scope.find_nodes(ast.Call)
        if is_clock_call(scope, c) and not is_eager_only(scope, c)
    ]
    if clocks:
        yield Match(
            clocks[0],
            "reading the clock breaks the graph",
            "time the whole call from outside, or use torch.profiler",
            [partial(restrict_timing_to_eager_mode, clocks)],
            symptom=partial(scope.has_blocker_at, {clock.lineno for clock in clocks}),
        )
