"""Replaces a packed sequence with the padded batch and a mask, from packing to padding."""

import ast
from collections.abc import Sequence

from compilefix.analysis.modes import IS_COMPILING, IS_EXPORTING, is_mode_test
from compilefix.dataflow.definitions import find_exclusive_reads, find_exclusive_uses, resolve_value
from compilefix.dataflow.observations import is_observed_as
from compilefix.dataflow.scalars import strip_transfers
from compilefix.errors import RewriteDeclinedError
from compilefix.protocol.allowances import Allowance
from compilefix.syntax.nodes import bind_arguments, is_pure, quote_code, split_method_call
from compilefix.syntax.templates import Expression, build_keywords, build_name, copy_tree
from compilefix.transforms.draft import Draft
from compilefix.transforms.dynamo_settings import capture_scalars
from compilefix.transforms.forks.regions import add_fork
from compilefix.transforms.outlining.recurrence import RECURRENT_LAYERS, allow_recurrent_layers

PAD_FUNCTION = "torch.nn.utils.rnn.pad_packed_sequence"
PACK_PARAMETERS = ("input", "lengths", "batch_first", "enforce_sorted")
PAD_PARAMETERS = ("sequence", "batch_first", "padding_value", "total_length")


def replace_packed_sequence(pack: ast.Call, mode: str, draft: Draft) -> str:
    draft.require_torch((2, 7), "code cannot ask whether it is being exported")
    if mode == IS_COMPILING:
        allow_recurrent_layers(draft)
        draft.allow(Allowance.DEVICE_ASSERTION)
    scope = draft.scope
    for outer in scope.get_ancestors(pack):
        if isinstance(outer, ast.If) and is_mode_test(scope, outer.test, IS_EXPORTING):
            raise RewriteDeclinedError(
                "only export takes the padded batch; test is_compiling() there instead"
            )
    converter = _SequenceConverter(draft, mode)
    converter.convert_packing(pack)
    add_fork(draft, converter.edited, mode)
    runs = "captured" if mode == IS_COMPILING else "exported"
    return f"{runs} runs step through the padded batch"


class _SequenceConverter:
    def __init__(self, draft: Draft, mode: str) -> None:
        self.draft, self.scope, self.mode = draft, draft.scope, mode
        self.edited: list[ast.expr] = []

    def convert_packing(self, call: ast.Call) -> None:
        lengths = bind_arguments(call, PACK_PARAMETERS)["lengths"]
        value = resolve_value(self.scope, lengths)
        receiver, method = split_method_call(value) or (value, "")
        if method in ("numpy", "tolist") and (
            value is lengths or find_exclusive_reads(self.scope, value) == [lengths]
        ):
            self._replace_node(value, strip_transfers(receiver))
        self._replace_node(call.func, t"helpers.mask_sequence")
        self._convert_uses(find_exclusive_reads(self.scope, call) or [call])

    def _convert_uses(self, uses: Sequence[ast.expr]) -> None:
        for use in uses:
            call = self.scope.get_parent(use)
            if not (isinstance(call, ast.Call) and call.args[:1] == [use]):
                raise RewriteDeclinedError(
                    "the packed sequence has a use other than a layer or pad_packed_sequence"
                )
            if self.scope.get_qualified_name(call.func) == PAD_FUNCTION:
                self._convert_padding(call)
            elif is_observed_as(self.scope, call.func, *RECURRENT_LAYERS):
                self._convert_layer_call(call)
            else:
                raise RewriteDeclinedError(
                    f"{quote_code(call.func)} is not always an nn.RNN, nn.GRU or nn.LSTM"
                )

    def _convert_layer_call(self, call: ast.Call) -> None:
        if not is_pure(call.func):
            raise RewriteDeclinedError("the layer is the result of a call")
        # The helper reads the layer's weights, and would bypass the `forward` of a subclass.
        names = {value.type.rpartition(".")[2] for value in self.scope.get_observations(call.func)}
        classes: list[ast.expr] = [build_name(f"torch.nn.{name}") for name in sorted(names)]
        layer = copy_tree(call.func)
        self.draft.assume_condition(
            t"type({layer}) in {ast.Tuple(classes)}"
            if classes[1:]
            else t"type({layer}) is {classes[0]}"
        )
        self._replace_node(call.func, t"helpers.run_masked_rnn")
        self.draft.add_arguments(call, build_keywords(rnn=layer))
        match self.scope.get_assignment_target(call), self.scope.get_parent(call):
            case ast.Tuple([ast.Name() as outputs, _]), _:
                if (reads := find_exclusive_uses(self.scope, outputs)) is None:
                    raise RewriteDeclinedError(
                        f"`{outputs.id}` holds the packed outputs on some paths only"
                    )
                self._convert_uses(reads)
            case _, ast.Subscript(_, ast.Constant(0)) as outputs:
                self._convert_uses(find_exclusive_reads(self.scope, outputs) or [outputs])
            case _, ast.Subscript(_, ast.Constant(1)):
                pass
            case _:
                raise RewriteDeclinedError(
                    f"the results of {quote_code(call.func)} are not unpacked immediately"
                )

    def _convert_padding(self, call: ast.Call) -> None:
        has_length = "total_length" in bind_arguments(call, PAD_PARAMETERS)
        if not has_length and self.mode == IS_COMPILING:
            capture_scalars(self.draft)
        self._replace_node(call.func, t"helpers.pad_masked_sequence")

    def _replace_node(self, node: ast.expr, code: Expression) -> None:
        self.draft.replace(node, code)
        self.edited.append(node)
