"""A size is kept in a tensor that `__init__` makes, and is read back on every call.

Dynamo and export do not know what the tensor holds, so each read breaks the graph.

If nothing in the project changes the tensor, `__init__` also keeps its values as Python numbers,
and captured runs use those. They assert that the tensor still holds them, which a checkpoint can
change, so this needs `--unsafe-fixes`.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.transforms.sizes.stored_sizes import (
    StoredSizeRead,
    find_stored_size_read,
    use_stored_sizes,
)

EXAMPLE = """
import torch
from torch import nn


class Parts(nn.Module):
    def __init__(self):
        super().__init__()
        self.sizes = torch.tensor([1, 3])

    def forward(self, x):
        return [part.sum(1) for part in x.split(self.sizes.tolist(), 1)]


def example():
    return Parts(), (torch.randn(2, 4),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    if not (scope.owner and scope.get_observations(scope.node)):
        return
    reads_by_statement: dict[ast.stmt, list[StoredSizeRead]] = {}
    for attribute in scope.find_nodes(ast.Attribute):
        if read := find_stored_size_read(scope, attribute):
            reads_by_statement.setdefault(scope.get_statement(attribute), []).append(read)
    for reads in reads_by_statement.values():
        yield Match(
            reads[0].node,
            f"the size in {ast.unparse(reads[0].attribute)} is read from a tensor",
            "keep it as a Python number",
            [partial(use_stored_sizes, reads)],
        )
