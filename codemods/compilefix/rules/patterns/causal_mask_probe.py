"""An `nn.Transformer`, or its encoder or decoder, gets a mask without `is_causal`.

Torch then compares the mask's values with a causal mask to find out, which breaks the graph and
stops export.

A mask from `generate_square_subsequent_mask` is declared causal. For any other, captured runs pass
`is_causal=False`, which means "apply the mask as given", and eager runs still find out.
"""

import ast
from collections.abc import Iterator, Mapping
from functools import partial

from compilefix.analysis.attention import find_attention_calls, require_torch_layer
from compilefix.dataflow.definitions import resolve_value
from compilefix.project.call_graph import find_executed_scopes
from compilefix.project.scope import Scope
from compilefix.protocol.blockers import Blocker
from compilefix.rules.rule import Match
from compilefix.source.file import Span
from compilefix.syntax.nodes import split_method_call
from compilefix.syntax.templates import Expression, build_keywords
from compilefix.torch_model.types import TENSOR
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.mode_tests import FIRST_TORCH_WITH_MODE_QUERIES, build_mode_query
from compilefix.transforms.forks.regions import add_fork

EXAMPLE = """
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0.0), 1)

    def forward(self, x, mask):
        return self.encoder(x, mask=mask)


def example():
    return Net(), (torch.randn(3, 2, 4), torch.ones(3, 3).triu(1).bool()), {}
"""

# The masks that torch inspects, each with its hint.
HINT_PARAMETERS = {
    "TransformerEncoder": {"mask": "is_causal"},
    "TransformerDecoder": {"tgt_mask": "tgt_is_causal"},
    "Transformer": {"src_mask": "src_is_causal", "tgt_mask": "tgt_is_causal"},
}


def find(scope: Scope) -> Iterator[Match]:
    for call, class_name, arguments in find_attention_calls(scope):
        unhinted = {
            hint: arguments[mask]
            for mask, hint in HINT_PARAMETERS.get(class_name, {}).items()
            if mask in arguments and hint not in arguments
            if any(value.type == TENSOR for value in scope.get_observations(arguments[mask]))
        }
        if unhinted:
            yield Match(
                call,
                f"{class_name} reads the mask's values to see whether it is causal",
                f"pass {' and '.join(unhinted)}",
                [partial(_add_hints, call, unhinted)],
                symptom=partial(_is_caused_by_mask, scope, call),
            )


def _is_caused_by_mask(scope: Scope, call: ast.Call, blocker: Blocker) -> bool:
    """For a break inside torch's own code, Dynamo reports the first line of a `forward`."""
    if not (blocker.stack and blocker.kind.reads_values):
        return False
    frame = blocker.stack[-1]
    if any(
        f.contains_frame(frame) and frame.line == f.first_line
        for f in find_executed_scopes(scope.project)
    ):
        return True
    return (
        scope.contains_frame(frame) and call.lineno <= frame.line <= Span.from_node(call).end_line
    )


def _add_hints(call: ast.Call, masks: Mapping[str, ast.expr], draft: Draft) -> str:
    require_torch_layer(draft.scope, call)
    if draft.min_torch < FIRST_TORCH_WITH_MODE_QUERIES:  # the fork hides the hint from an old torch
        draft.add_arguments(call, [ast.keyword(hint, ast.Constant(False)) for hint in masks])
        add_fork(draft, [call])
    else:
        hints = {hint: _build_hint(mask, draft) for hint, mask in masks.items()}
        draft.add_arguments(call, build_keywords(**hints))
    return "the call specifies whether the mask is causal"


def _build_hint(mask: ast.expr, draft: Draft) -> Expression:
    scope = draft.scope
    value = resolve_value(scope, mask)
    is_read_once = not isinstance(mask, ast.Name) or len(scope.find_reads(mask.id)) == 1
    while (method_call := split_method_call(value)) and method_call[1] == "to":
        value = method_call[0]
    name = scope.get_qualified_name(value.func) if isinstance(value, ast.Call) else None
    if name == "torch.nn.Transformer.generate_square_subsequent_mask" and is_read_once:
        return ast.Constant(True)
    return t"False if {build_mode_query(draft)} else None"
