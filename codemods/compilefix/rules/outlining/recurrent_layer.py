"""An `nn.RNN`, `nn.GRU` or `nn.LSTM` is used.

Dynamo breaks the graph at these layers unless `torch._dynamo.config.allow_rnn` is set.

`--unsafe-fixes` turns that setting on. The layer is then unrolled, so each new sequence length is
compiled again and long ones compile slowly. On the CPU, torch cannot compile the backward pass of
an LSTM whose input needs no gradient, so compiled runs tie the input to the weights.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.analysis.modes import is_eager_only
from compilefix.dataflow.observations import is_observed_as
from compilefix.project.scope import Scope
from compilefix.protocol.blockers import Blocker, BlockerKind
from compilefix.rules.rule import Match
from compilefix.source.file import Span
from compilefix.transforms.outlining.recurrence import RECURRENT_LAYERS, allow_recurrent_layers

EXAMPLE = """
import torch
from torch import nn


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(4, 4)

    def forward(self, x):
        return self.rnn(x)[0]


def example():
    return Encoder(), (torch.randn(3, 2, 4),), {}
"""

ADVICE = "compile the parts around the layer, or set torch._dynamo.config.allow_rnn = True"


def find(scope: Scope) -> Iterator[Match]:
    nodes = (
        *scope.find_nodes(ast.Attribute),
        *scope.find_nodes(ast.Subscript),
        *scope.find_nodes(ast.Name),
    )
    layers = (
        node
        for node in nodes
        if is_observed_as(scope, node, *RECURRENT_LAYERS) and not is_eager_only(scope, node)
    )
    if layer := min(layers, key=Span.from_node, default=None):
        yield Match(
            layer,
            "Dynamo does not trace recurrent layers by default",
            ADVICE,
            [allow_recurrent_layers],
            symptom=partial(_is_recurrent_layer_blocker, scope),
        )


def _is_recurrent_layer_blocker(scope: Scope, blocker: Blocker) -> bool:
    return blocker.kind is BlockerKind.RECURRENT_LAYER and scope.contains_blocker(blocker)
