"""A `ModuleList` is sliced in `forward`.

Each slice builds a new ModuleList. That takes time on every call, and breaks the graph on torch 2.0
and 2.1.

A plain list is sliced instead, which keeps the meaning of negative and missing bounds. The rule
applies only where the slice is iterated over, since there its type cannot matter.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.analysis.modes import require_no_script
from compilefix.dataflow.observations import is_observed_as
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.transforms.draft import Draft

IS_FREE = True
EXAMPLE = """
import torch
from torch import nn


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.stages = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        for stage in self.stages[:-1]:
            x = stage(x).relu()
        return self.stages[-1](x)


def example():
    return Decoder(), (torch.randn(2, 4),), {}
"""

ITERATORS = frozenset(
    f"builtins.{name}" for name in ("zip", "enumerate", "reversed", "list", "tuple", "iter", "len")
)


def find(scope: Scope) -> Iterator[Match]:
    for node in scope.find_nodes(ast.Subscript):
        is_slice = isinstance(node.slice, ast.Slice) and isinstance(node.ctx, ast.Load)
        if is_slice and _is_module_list(scope, node.value):
            yield Match(
                node,
                "slicing a ModuleList builds a new one on every call",
                "slice list(...) of it, or keep the slice as its own attribute",
                [partial(_slice_plain_list, node)],
            )


def _slice_plain_list(node: ast.Subscript, draft: Draft) -> str:
    if not _is_only_iterated(draft.scope, node):
        raise RewriteDeclinedError("the slice is used as a module, not just iterated over")
    require_no_script(draft.scope)
    draft.replace(node.value, t"list({node.value})")
    return "a plain list is sliced"


def _is_module_list(scope: Scope, node: ast.expr) -> bool:
    if scope.get_observations(node):
        return is_observed_as(scope, node, "torch.nn.modules.container.ModuleList")
    attribute = scope.get_own_attribute(node)
    stores = scope.owner.find_stores(attribute) if scope.owner and attribute else ()
    values = [(method, method.get_assigned_value(target)) for method, target in stores]
    return bool(values) and all(
        isinstance(value, ast.Call)
        and method.get_qualified_name(value.func) == "torch.nn.ModuleList"
        for method, value in values
    )


def _is_only_iterated(scope: Scope, node: ast.expr) -> bool:
    parent, target = scope.get_parent(node), scope.get_assignment_target(node)
    if isinstance(target, ast.Name):
        reads = scope.find_reads(target.id)
        return not any(map(scope.get_assignment_target, reads)) and all(
            _is_only_iterated(scope, r) for r in reads
        )
    if isinstance(parent, ast.Call):
        return scope.get_qualified_name(parent.func) in ITERATORS
    if isinstance(parent, ast.Subscript):
        return not isinstance(parent.slice, ast.Slice) or _is_only_iterated(scope, parent)
    return isinstance(parent, ast.For | ast.comprehension | ast.Starred)
