"""A module counts its calls in a Python int.

Dynamo takes the int for a constant, so it compiles again on every call, up to its recompile limit.

Compiled runs first read the counter under `allow_unspec_int_on_nn_module`, which makes it an input
of the graph. It stays an int, and the setting reaches no other. Where Dynamo still needs its value,
as for `math.exp`, compiled runs compute with a tensor made from it. Eager runs keep their code, and
an exported program does not count, before or after. Where the count cannot be followed,
`--unsafe-fixes` turns the setting on for all modules.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.dataflow.observations import is_observed_integer
from compilefix.project.scope import Scope
from compilefix.protocol.blockers import Blocker, BlockerKind
from compilefix.rules.rule import Match
from compilefix.transforms.scalars.counters import (
    promote_counter,
    trace_all_counters,
    trace_counter,
)

EXAMPLE = """
import torch
from torch import nn


class Warmup(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * min(self.calls / 100, 1.0)


def example():
    return Warmup(), (torch.randn(2, 4),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    if not (scope.owner and scope.get_observations(scope.node) and scope.owner.is_module):
        return
    counters = {
        n.attr: n for n in reversed(scope.find_nodes(ast.Attribute)) if _is_counter_update(scope, n)
    }
    for name, counter in counters.items():
        yield Match(
            counter.value,
            f"the Python int {name} changes on every call, which forces a recompile",
            "count outside the model, or in a tensor",
            [
                *(partial(fix, scope.owner, name) for fix in (trace_counter, promote_counter)),
                trace_all_counters,
            ],
            symptom=_is_integer_guard,
        )


def _is_counter_update(scope: Scope, node: ast.Attribute) -> bool:
    if not (isinstance(node.ctx, ast.Store) and scope.get_own_attribute(node)):
        return False
    match scope.get_parent(node):
        case ast.AugAssign(_, _, step):
            return is_observed_integer(scope, step)
        case ast.Assign(_, value):
            is_update = any(scope.get_own_attribute(part) == node.attr for part in ast.walk(value))
            return is_update and is_observed_integer(scope, value)
    return False


def _is_integer_guard(blocker: Blocker) -> bool:
    """Dynamo names only one of several counters, and compiles again until all are repaired."""
    return blocker.kind is BlockerKind.INTEGER_GUARD
