"""An attention layer gets a padding mask of bools and an attention mask of floats.

Torch warns about that on every call, and Dynamo cannot trace the warning.

The padding mask is converted as torch would: `-inf` where it is true, and zero elsewhere. Unless
the source proves both dtypes, only captured runs that have them take the new code.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.analysis.attention import find_attention_calls, require_torch_layer
from compilefix.dataflow.observations import get_observed_dtypes, is_observed_floating
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.protocol.blockers import BlockerKind
from compilefix.rules.rule import Match
from compilefix.syntax.nodes import is_pure
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.assumptions import Aspect
from compilefix.transforms.forks.regions import add_fork_unless_proven

EXAMPLE = """
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = nn.MultiheadAttention(4, 2)

    def forward(self, x, bias, tokens):
        return self.attend(x, x, x, key_padding_mask=tokens == 0, attn_mask=bias)[0]


def example():
    tokens = torch.tensor([[1, 2, 0], [3, 4, 5]])
    return Net(), (torch.randn(3, 2, 4), torch.randn(3, 3), tokens), {}
"""

# A padding mask, the masks that torch pairs it with, and the input whose dtype it is given.
MASK_PARAMETERS = (
    ("key_padding_mask", ("attn_mask",), "query"),
    ("src_key_padding_mask", ("mask", "src_mask"), "src"),
    ("tgt_key_padding_mask", ("tgt_mask",), "tgt"),
)


def find(scope: Scope) -> Iterator[Match]:
    for call, _, arguments in find_attention_calls(scope):
        for name, masks, sequence in MASK_PARAMETERS:
            float_masks = [
                arguments[m]
                for m in masks
                if m in arguments and is_observed_floating(scope, arguments[m])
            ]
            if (
                float_masks
                and name in arguments
                and get_observed_dtypes(scope, arguments[name]) == {"bool"}
            ):
                yield Match(
                    call,
                    f"{name} holds bools and the attention mask floats, so torch warns",
                    "give both masks the same dtype",
                    [
                        partial(
                            _convert_padding_mask,
                            call,
                            arguments[name],
                            float_masks[0],
                            arguments[sequence],
                        )
                    ],
                    # The warning comes from inside torch, so no line of the project is named.
                    symptom=lambda blocker: (
                        blocker.kind in (BlockerKind.MESSAGE, BlockerKind.SKIPPED_FUNCTION)
                    ),
                )


def _convert_padding_mask(
    call: ast.Call, padding: ast.expr, float_mask: ast.expr, sequence: ast.expr, draft: Draft
) -> str:
    require_torch_layer(draft.scope, call)
    # Both values are exact in any floating dtype, so the attention mask's dtype works too.
    dtype_source = sequence if is_pure(sequence) else float_mask
    if not is_pure(dtype_source):
        raise RewriteDeclinedError("an argument would be evaluated twice to read its dtype")
    draft.replace(padding, t"torch.where({padding}, -torch.inf, 0.0).to({dtype_source}.dtype)")
    draft.assume(padding, float_mask, aspects=Aspect.DTYPE)
    add_fork_unless_proven(draft, [call])
    return "the padding mask holds floats too"
