"""An object that is not a module builds a tensor on first use, and keeps it.

Export runs the code on fake tensors and restores only the attributes of modules. The fake table
stays in the object, and the model no longer works after it has been exported.

While exporting, the method works on a shallow copy of its object. That takes a table which is made
from settings alone, and which no other code reads.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.project.scope import Scope
from compilefix.protocol.blockers import Blocker, BlockerKind
from compilefix.rules.rule import Match
from compilefix.transforms.hoisting.cached_tables import (
    copy_instance_on_export,
    find_stored_attributes,
)

EXAMPLE = """
import torch
from torch import nn


class Angles:
    def __init__(self, length):
        self.length, self.table = length, None

    def __call__(self, positions):
        if self.table is None:
            self.table = torch.arange(self.length, device=positions.device).sin()
        return self.table[positions]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.angles = Angles(8)

    def forward(self, positions):
        return self.angles(positions)


def example():
    return Net(), (torch.tensor([1, 2]),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    for branch in scope.find_nodes(ast.If):
        match branch.test:
            case ast.Compare(cached, [ast.Is()], [ast.Constant(None)]) if (
                name := scope.get_own_attribute(cached)
            ) and name in find_stored_attributes(scope, branch):
                yield Match(
                    branch.test,
                    f"export leaves a fake tensor in {name}, which breaks later calls",
                    "build it in __init__, or export a copy of the model",
                    [partial(copy_instance_on_export, branch, name)],
                    symptom=partial(_is_leak_of, name),
                )


def _is_leak_of(name: str, blocker: Blocker) -> bool:
    return blocker.kind is BlockerKind.LEAKED_FAKE_TENSOR and name in blocker.names
