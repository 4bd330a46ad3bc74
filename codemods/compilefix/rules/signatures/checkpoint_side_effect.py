"""An attribute is written inside an activation checkpoint.

Dynamo refuses side effects there, because a compiled backward pass would not repeat them.

The checkpointed method returns the value, and its caller stores it. For a write in a hook or a
submodule, `--unsafe-fixes` turns on `skip_fwd_side_effects_in_bwd_under_checkpoint`.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.project.call_graph import resolve_function
from compilefix.project.scope import Scope
from compilefix.protocol.blockers import Blocker, BlockerKind
from compilefix.rules.rule import Fix, Match
from compilefix.source.file import Span
from compilefix.transforms.draft import Draft
from compilefix.transforms.dynamo_settings import enable_dynamo_setting
from compilefix.transforms.signatures.returned_attributes import (
    CHECKPOINT,
    find_attribute_stores,
    return_stored_attributes,
)

EXAMPLE = """
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


class Block(nn.Linear):
    def gated(self, x):
        gate = super().forward(x).sigmoid()
        self.openness = gate.mean()
        return x * gate

    def forward(self, x):
        y = checkpoint(self.gated, x, use_reentrant=False)
        return y * self.openness


def example():
    return Block(4, 4), (torch.randn(2, 4),), {}
"""

SYMPTOMS = (BlockerKind.SIDE_EFFECT, BlockerKind.MISSING_ATTRIBUTE)
"""torch 2.16 reports the write of a new attribute as an AttributeError."""


def find(scope: Scope) -> Iterator[Match]:
    for call in scope.find_nodes(ast.Call):
        if (
            scope.get_observations(call)
            and call.args
            and scope.get_qualified_name(call.func) == CHECKPOINT
        ):
            region = resolve_function(scope, call.args[0])
            fixes: list[Fix] = (
                [partial(return_stored_attributes, region)]
                if region and find_attribute_stores(region)
                else []
            )
            yield Match(
                call,
                "Python state is changed inside this checkpoint",
                "return the value from the checkpointed function, and store it outside",
                [*fixes, _skip_in_backward],
                symptom=partial(_is_blocked_at, scope, call),
            )


def _is_blocked_at(scope: Scope, call: ast.Call, blocker: Blocker) -> bool:
    lines = range(call.lineno, Span.from_node(call).end_line + 1)
    is_in_call = any(scope.contains_frame(frame) and frame.line in lines for frame in blocker.stack)
    return is_in_call and blocker.kind in SYMPTOMS


def _skip_in_backward(draft: Draft) -> str:
    comment = (
        "Lets torch.compile trace side effects in a checkpoint. They are not repeated in backward."
    )
    enable_dynamo_setting(draft, "skip_fwd_side_effects_in_bwd_under_checkpoint", (2, 6), comment)
    return "Dynamo applies the side effect in the forward pass only"
