"""A module without random weights is built on every call.

Each call pays for the constructor, and torch 2.0 breaks the graph there.

A stateless module with constant arguments moves to `__init__`. Where keeping an instance would
change behaviour, the layer's function is called instead: a stored Dropout would obey `eval()`, a
norm or a weighted loss would add `state_dict` keys, an argument may change between calls, and a
project that slices `children()` or pickles whole models would notice one more submodule, as may the
users of a package.
"""

from collections.abc import Iterator
from functools import partial

from compilefix.analysis.constructions import Construction, find_constructions
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.torch_model import layers
from compilefix.transforms.draft import Draft
from compilefix.transforms.hoisting.functional_calls import (
    convert_to_functional,
    require_pure_moves,
)
from compilefix.transforms.hoisting.modules import hoist_construction

IS_FREE = True
EXAMPLE = """
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(4, 4)

    def forward(self, x):
        x = nn.Dropout(0.1)(self.proj(x))
        return nn.Softmax(dim=-1)(x)


def example():
    return Net(), (torch.randn(2, 4),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    for construction in find_constructions(scope):
        if not construction.has_random_weights and construction.kind != layers.SEQUENTIAL:
            yield Match(
                construction.call,
                f"{construction.name} is built on every call",
                "build it in __init__, or call a function instead",
                [
                    partial(_hoist_stateless_module, construction),
                    partial(convert_to_functional, construction),
                ],
            )


def _hoist_stateless_module(construction: Construction, draft: Draft) -> str:
    if not construction.is_stateless:
        raise RewriteDeclinedError(f"a stored {construction.name} may hold state or obey eval()")
    require_pure_moves(construction)
    return f"{construction.name} is built once, as {hoist_construction(draft, construction)}"
