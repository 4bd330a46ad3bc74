"""A layer with random weights is built in `forward`, which is probably a bug.

Built on every call, it has new weights each time, is never trained and is not saved. Built on the
first call, it is missing from an optimizer that was made before, and from `load_state_dict`. The
graph breaks in both cases.

The layer moves to `__init__`. That changes what the model computes and adds keys to its
`state_dict`, so it needs `--unsafe-fixes`.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.analysis.constructions import Construction, find_constructions
from compilefix.project.references import TRANSPARENT_DECORATORS
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.syntax.nodes import is_name
from compilefix.transforms.hoisting.weighted_layers import hoist_lazy_layer, hoist_weighted_layer

IS_FREE = True
EXAMPLE = """
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(4, 4)

    def forward(self, x):
        head = nn.Linear(4, 2)
        return head(self.proj(x))


def example():
    return Net(), (torch.randn(2, 4),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    if scope.name != "forward" and set(scope.decorators) - TRANSPARENT_DECORATORS:
        return  # the decorator may cache the result
    for construction in find_constructions(scope):
        if not construction.has_random_weights:
            continue
        if guard := _find_first_call_guard(construction):
            bug = "is built on the first call, so an optimizer or checkpoint from before lacks it"
            fix = partial(hoist_lazy_layer, construction, guard)
        else:
            bug = "gets new random weights on every call and is never trained"
            fix = partial(hoist_weighted_layer, construction)
        yield Match(
            construction.call,
            f"likely a bug: {construction.name} {bug}",
            "build it in __init__",
            [fix],
        )


def _find_first_call_guard(construction: Construction) -> ast.If | None:
    """Return the `if self.x is None` or `if not hasattr(self, "x")` around `self.x = Layer()`."""
    scope = construction.scope
    attribute = scope.get_own_attribute(scope.get_assignment_target(construction.expression))
    guard = scope.get_parent(scope.get_statement(construction.call)) if attribute else None
    match guard:
        case ast.If(ast.Compare(tested, [ast.Is()], [ast.Constant(None)])):
            return guard if scope.get_own_attribute(tested) == attribute else None
        case ast.If(ast.UnaryOp(ast.Not(), ast.Call(function, [_, ast.Constant(tested)]))):
            return guard if is_name(function, "hasattr") and tested == attribute else None
    return None
