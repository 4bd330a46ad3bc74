"""Calls of torch's attention and transformer layers, with their arguments by name."""

import ast
from collections.abc import Iterator

from compilefix.dataflow.attributes import get_layer_class
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import bind_arguments, has_unpacking, quote_code

PARAMETERS = {
    "MultiheadAttention": "query key value key_padding_mask need_weights attn_mask",
    "TransformerEncoderLayer": "src src_mask src_key_padding_mask",
    "TransformerEncoder": "src mask src_key_padding_mask is_causal",
    "TransformerDecoderLayer": "tgt memory tgt_mask memory_mask tgt_key_padding_mask",
    "TransformerDecoder": "tgt memory tgt_mask memory_mask tgt_key_padding_mask",
    "Transformer": "src tgt src_mask tgt_mask memory_mask src_key_padding_mask",
}


def require_torch_layer(scope: Scope, call: ast.Call) -> None:
    """Decline unless `call` goes to torch's own class in every configuration."""
    if get_layer_class(scope, call.func) not in PARAMETERS:
        raise RewriteDeclinedError(
            f"{quote_code(call.func)} may be another layer in another configuration"
        )


def find_attention_calls(scope: Scope) -> Iterator[tuple[ast.Call, str, dict[str, ast.expr]]]:
    """Yield each call with the name of the layer's class and its arguments by parameter."""
    for call in scope.find_nodes(ast.Call):
        types = {value.type for value in scope.get_observations(call.func)}
        library, _, class_name = types.pop().rpartition(".") if len(types) == 1 else ("", "", "")
        if library.startswith("torch.nn.") and class_name in PARAMETERS:
            parameters = PARAMETERS[class_name].split()
            if not has_unpacking(call) and len(call.args) <= len(parameters):
                yield call, class_name, bind_arguments(call, parameters)
