"""A branch on a tensor decides which of two tables a buffer holds, as for long sequences.

Python has to read the value to pick a side, which breaks the graph and stops export.

Compiled runs set the buffer to `torch.where` of the two, so each call gets the table that fits it.
A table that is built on first use is built in the graph, and is not kept, if it is made from
settings alone. Preparing both tables needs `--unsafe-fixes`. Eager runs keep the branch.
Export stays blocked: it would write into the buffer in place, and so into the table whose memory
the buffer shares.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.analysis.conditions import depends_on_values
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.transforms.if_conversion.buffer_switch import (
    convert_buffer_switch,
    parse_buffer_switch,
)

EXAMPLE = """
import torch
from torch import nn


def frequencies(base):
    return base ** -torch.arange(4.0)


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.short = frequencies(10)
        self.register_buffer("current", self.short, persistent=False)

    def forward(self, positions):
        if positions.max() > 16:
            if not hasattr(self, "long"):
                self.long = frequencies(100)
            self.register_buffer("current", self.long, persistent=False)
        else:
            self.register_buffer("current", self.short, persistent=False)
        return (positions[:, None] * self.current).sin()


def example():
    return Rotary(), (torch.arange(8),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    for branch in scope.find_nodes(ast.If):
        if (sides := parse_buffer_switch(branch)) and depends_on_values(scope, branch.test):
            yield Match(
                branch.test,
                f"choosing a buffer by `{ast.unparse(branch.test)}` breaks the graph",
                "compute both tables, and pick one with torch.where",
                [partial(convert_buffer_switch, branch, *sides)],
                branches=[branch.test],
            )
