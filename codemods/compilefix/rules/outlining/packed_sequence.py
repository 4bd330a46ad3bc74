"""A sequence is packed for a recurrent layer.

How many steps a packed sequence has depends on the lengths' values, so neither Dynamo nor export
can trace it.

Captured runs step through the padded batch instead, and each row's state stops at its length. Eager
runs still pack. By default only export takes the new code, since `torch.compile` stops at the layer
anyway; `--unsafe-fixes` turns on `allow_rnn` and gives it to both. The steps are unrolled, so long
sequences are captured slowly.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.analysis.modes import IS_COMPILING, IS_EXPORTING
from compilefix.project.scope import Scope
from compilefix.protocol.blockers import Blocker, BlockerKind
from compilefix.rules.rule import Match
from compilefix.source.file import Span
from compilefix.transforms.outlining.packed_sequences import replace_packed_sequence

EXAMPLE = """
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence


class Summary(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(4, 4, batch_first=True)

    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        _, last = self.rnn(packed)
        return last[0]


def example():
    return Summary(), (torch.randn(3, 5, 4), torch.tensor([2, 5, 3])), {}
"""

PACK_FUNCTION = "torch.nn.utils.rnn.pack_padded_sequence"
ADVICE = (
    "run the layer on the padded batch and mask its outputs, reversing each row within its length "
    "for the backward direction; or compile the parts around the layer"
)


def find(scope: Scope) -> Iterator[Match]:
    for call in scope.find_nodes(ast.Call):
        if scope.get_observations(call) and scope.get_qualified_name(call.func) == PACK_FUNCTION:
            modes = (IS_COMPILING, IS_EXPORTING)
            yield Match(
                call,
                "a packed sequence has a shape that depends on the lengths",
                ADVICE,
                [partial(replace_packed_sequence, call, mode) for mode in modes],
                symptom=partial(_is_caused_by_packing, scope, call),
            )


def _is_caused_by_packing(scope: Scope, pack: ast.Call, blocker: Blocker) -> bool:
    """Export traces up to the layer, which reads the batch size."""
    is_at_layer = blocker.kind is BlockerKind.UNPACKING
    last_line = Span.from_node(scope.node if is_at_layer else pack).end_line
    return scope.has_blocker_at(range(pack.lineno, last_line + 1), blocker)
