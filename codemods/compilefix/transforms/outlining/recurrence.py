"""Lets Dynamo trace `nn.RNN`, `nn.GRU` and `nn.LSTM`."""

import ast

from compilefix.analysis.modes import is_eager_only, require_no_script
from compilefix.dataflow.observations import is_observed_as
from compilefix.errors import RewriteDeclinedError
from compilefix.project.call_graph import find_executed_scopes
from compilefix.syntax.nodes import get_keyword, is_name, is_pure
from compilefix.torch_model.types import TENSOR
from compilefix.transforms.draft import Draft
from compilefix.transforms.dynamo_settings import enable_dynamo_setting

LSTM = "torch.nn.modules.rnn.LSTM"
RECURRENT_LAYERS = (LSTM, "torch.nn.modules.rnn.GRU", "torch.nn.modules.rnn.RNN")


def allow_recurrent_layers(draft: Draft) -> str:
    """The setting applies to the whole process, so one rewrite has to prepare every LSTM."""
    enable_dynamo_setting(draft, "allow_rnn", (2, 3), "Lets torch.compile trace recurrent layers.")
    for scope in find_executed_scopes(draft.scope.project):
        for call in scope.find_nodes(ast.Call):
            is_lstm = any(value.type == LSTM for value in scope.get_observations(call.func))
            if is_lstm and not is_eager_only(scope, call):
                _tie_input(draft.enter_scope(scope), call)
    return "a Dynamo setting traces recurrent layers"


def _tie_input(draft: Draft, call: ast.Call) -> None:
    scope = draft.scope
    inputs = call.args[0] if call.args else get_keyword(call, "input")
    types = {value.type for value in scope.get_observations(inputs)} if inputs else set()
    is_packed = types and TENSOR not in types
    if is_packed or (isinstance(inputs, ast.Call) and is_name(inputs.func, "_tie_to_weight")):
        return
    require_no_script(scope)
    if not inputs or isinstance(inputs, ast.Starred) or not is_pure(call.func):
        raise RewriteDeclinedError(
            f"{scope.get_location(call)} calls an LSTM whose input cannot be tied to its weights"
        )
    if not is_observed_as(scope, call.func, LSTM):
        raise RewriteDeclinedError(f"{scope.get_location(call)} does not always call an LSTM")
    draft.replace(inputs, t"helpers.tie_to_weight({call.func}.weight_ih_l0, {inputs})")
