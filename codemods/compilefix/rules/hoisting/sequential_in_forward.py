"""Existing layers are wrapped in a new `nn.Sequential` on every call.

The graph breaks there up to torch 2.3, and every version pays for the constructor.

The layers are called directly: in a loop, or nested where they are written out. Moving the
Sequential to `__init__` would list each weight twice in the `state_dict`.
"""

from collections.abc import Iterator
from functools import partial

from compilefix.analysis.constructions import find_constructions
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.torch_model import layers
from compilefix.transforms.hoisting.sequentials import inline_sequential

IS_FREE = True
EXAMPLE = """
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)])

    def forward(self, x):
        return nn.Sequential(*self.layers)(x)


def example():
    return Net(), (torch.randn(2, 4),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    for construction in find_constructions(scope):
        if construction.kind == layers.SEQUENTIAL and not construction.has_random_weights:
            yield Match(
                construction.call,
                "a Sequential is built on every call",
                "call its layers in a loop",
                [partial(inline_sequential, construction)],
            )
