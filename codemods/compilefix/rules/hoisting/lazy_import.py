"""A lazy import of Python 3.15 is first used in captured code.

Dynamo cannot trace the proxy that stands for an unresolved `lazy import`, so the first call breaks
the graph and fails with `fullgraph=True`. One eager call beforehand hides that.

The import is resolved when the model is constructed, so importing the file stays cheap. That is
done for torch, common modules of the standard library, modules that the file imports eagerly too,
and files of the project that only define things with those. Any other import is left, because it
may be an optional dependency of a model that is constructed and never reaches that code.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.analysis.import_resolution import find_global_reads, is_resolved_before_call
from compilefix.project.lazy_imports import find_lazy_imports
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.transforms.hoisting.import_resolution import resolve_in_constructors

EXAMPLE = """
import torch
from torch import nn

lazy import torch.nn.functional as F


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return F.relu(self.fc(x))


def example():
    return Net(), (torch.randn(2, 4),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    for alias, statement in find_lazy_imports(scope.module).items():
        is_submodule = isinstance(statement, ast.Import) and not alias.asname
        name = alias.name if is_submodule else alias.asname or alias.name
        uses = find_global_reads(scope, name)
        if uses and not is_resolved_before_call(scope, name):
            yield Match(
                uses[0],
                f"the lazy import of {name} is resolved during the call, which breaks the graph",
                f"use {name} in __init__, under the condition that leads here, or drop `lazy`",
                [partial(resolve_in_constructors, statement, alias, name)],
            )
