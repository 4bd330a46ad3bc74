"""Translates what is computed over all the selected rows, and so has a size of its own."""

import ast

from compilefix.analysis.rows import get_counted_rows, get_rows
from compilefix.dataflow.attributes import find_attribute_values, get_constructed_class
from compilefix.dataflow.axes import get_axis_arguments, get_literal_axes
from compilefix.dataflow.numbers import accepts_tensor, becomes_float
from compilefix.dataflow.observations import (
    get_observed_shapes,
    has_observed_dtype,
    is_observed_as,
    is_observed_floating,
)
from compilefix.dataflow.operations import get_operation
from compilefix.dataflow.selections import get_listed_mask
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.protocol.allowances import Allowance
from compilefix.syntax.nodes import get_keyword, get_number, get_string, is_pure, quote_code
from compilefix.syntax.templates import Expression, build_expression, build_keywords, substitute
from compilefix.torch_model.layers import LAYERS
from compilefix.torch_model.operators import Trait, has_trait
from compilefix.transforms.masking.broadcast_rows import BroadcastRowTranslator
from compilefix.transforms.masking.rows import RowTranslator
from compilefix.transforms.scalars.promotion import MPS_DEVICE

IDENTITY_ELEMENTS = {"sum": 0, "norm": 0, "any": 0, "all": 1, "prod": 1, "count_nonzero": 0}
CLASS_LOSSES = ("cross_entropy", "nll_loss")
LOSS_OPTIONS = ("reduction", "beta", "delta", "ignore_index", "label_smoothing")
MAX_CLASS_COUNT = 1024


def translate_reduction(translator: RowTranslator, node: ast.expr) -> ast.expr | None:
    """Return the code for `node`, if it reduces or counts selected rows."""
    scope = translator.scope
    if rows := get_counted_rows(scope, node):
        return build_expression(_build_count(translator, node, rows))
    if not isinstance(node, ast.Call) or get_rows(scope, node):
        return None
    if len(node.args) == 2 and all(get_rows(scope, argument) for argument in node.args):
        return _build_loss(translator, node)
    name, (operand, *options) = (
        get_operation(scope, node).name,
        get_operation(scope, node).operands or [node],
    )
    if not (found := get_rows(scope, operand)):
        return None
    if not options:
        return build_reduction(translator, name, operand)
    axes, keepdim = get_axis_arguments(scope, node), get_keyword(node, "keepdim")
    is_plain = set(options) <= {*axes, keepdim} and name not in ("max", "min")
    if not (is_plain and found.axis in get_literal_axes(scope, node, translator.get_rank(operand))):
        return None
    return build_reduction(translator, name, operand, axes[0], keepdim)


def build_reduction(
    translator: RowTranslator,
    name: str,
    rows: ast.expr,
    axes: ast.expr | None = None,
    keepdim: ast.expr | None = None,
) -> ast.expr | None:
    # If the reduced axis counts from the end, so must that of the mask.
    axis = int(get_number(axes) or translator.require_rows(rows).axis)
    keepdim = keepdim and translator.translate_fixed(keepdim)
    fill: Expression
    if name == "mean" and isinstance(translator, BroadcastRowTranslator):
        values = translator.get_unmasked(rows) or translator.translate_rows(rows, False)
        return build_expression(
            t"helpers.masked_mean({values}, {translator.build_broadcast_mask(rows)})"
        )
    if name == "mean" or (name in ("std", "var") and not axes):
        helper = "helpers.average_rows" if name == "mean" else "helpers.masked_std"
        options = build_keywords(
            dim=ast.Constant(axis) if axis else None, over=axes, keepdim=keepdim
        )
        values, mask = translator.translate_rows(rows, False), translator.get_mask_code(rows)
        result = t"{helper}({values}, {mask}, {options})"
        return build_expression(t"{result}.square()" if name == "var" else result)
    if name in IDENTITY_ELEMENTS:
        fill = ast.Constant(IDENTITY_ELEMENTS[name])
    elif name == "logsumexp" and is_observed_floating(translator.scope, rows):
        fill = t"float('-inf')"
    else:  # for `max` and `min`, a selected infinity would tie with the fill and share its gradient
        return None
    options = build_keywords(dim=axes, keepdim=keepdim)
    return build_expression(t"{translator.fill_unselected(rows, fill, axis)}.{name}({options})")


def _build_count(translator: RowTranslator, node: ast.expr, rows: ast.expr) -> Expression:
    scope = translator.scope
    if not accepts_tensor(scope, node):
        raise RewriteDeclinedError(f"{quote_code(node)} is needed as a Python number")
    if get_listed_mask(scope, rows):
        count = t"{translator.translate_index(rows)}.sum()"
    elif get_operation(scope, node).name in ("numel", "nelement"):
        ones = t"torch.ones_like({translator.translate_rows(rows)})"
        count = t"{translator.apply_mask(rows, ones, t'0')}.count_nonzero()"
    else:
        count = t"{translator.get_mask_code(rows)}.sum()"
    if not becomes_float(scope, node):
        return count
    if scope.project.find_code(MPS_DEVICE):
        raise RewriteDeclinedError(f"{quote_code(node)} needs float64, which MPS does not have")
    return t"{count}.double()"  # the precision of a Python float


def _build_loss(translator: RowTranslator, call: ast.Call) -> ast.expr | None:
    """The unselected rows get a prediction and a target whose loss is zero."""
    scope, draft, (prediction, target) = translator.scope, translator.draft, call.args
    name, layer_class, configuration = _find_loss_function(scope, call)
    reduction = get_string(get_keyword(configuration, "reduction") or ast.Constant("mean"))
    allowed = (*LOSS_OPTIONS, "weight") if name in CLASS_LOSSES else LOSS_OPTIONS
    if reduction not in ("mean", "sum") or any(
        k.arg not in allowed for k in configuration.keywords
    ):
        return None
    mask = translator.get_mask_code(prediction, target)
    ranks = {translator.get_rank(argument) for argument in call.args}
    axes = {translator.require_rows(argument).axis for argument in call.args}
    fills: tuple[Expression, Expression]
    if name in CLASS_LOSSES and axes == {0} and has_observed_dtype(scope, target, "int64"):
        option = get_keyword(call, "ignore_index")
        ignored = translator.translate_fixed(option) if option else t"-100"
        fills = t"0", t"{call.func}.ignore_index" if layer_class else ignored
    elif (has_trait(name, Trait.LOSS) or name == "binary_cross_entropy") and len(ranks) == len(
        axes
    ) == 1:
        fills = t"-10000" if name == "binary_cross_entropy_with_logits" else t"0", t"0"
    else:
        return None
    arguments = map(translator.fill_unselected, call.args, fills, strict=True)
    code = substitute(call, dict(zip(call.args, arguments, strict=True)).get)
    if layer_class:
        draft.assume_condition(t"type({call.func}) is torch.nn.{layer_class}")
        draft.assume_condition(t"{call.func}.reduction == {reduction!r}")
    if name == "cross_entropy":
        _assume_few_classes(translator, prediction)
    if reduction == "sum" or name in CLASS_LOSSES:
        return code
    return build_expression(t"helpers.rescale_mean({code}, {mask})")


def _assume_few_classes(translator: RowTranslator, logits: ast.expr) -> None:
    """A softmax over a vocabulary costs too much to compute for the unselected rows."""
    tensor = translator.require_rows(logits).selections[0].tensor
    shapes = filter(None, get_observed_shapes(translator.scope, logits))
    class_count = max((shape[1] for shape in shapes if shape[1:]), default=0)
    if tensor and is_pure(tensor) and class_count <= MAX_CLASS_COUNT:
        translator.draft.assume_condition(t"{tensor}.shape[-1] <= {MAX_CLASS_COUNT}")
    else:
        translator.draft.allow(Allowance.ALL_ROWS)


def _find_loss_function(scope: Scope, call: ast.Call) -> tuple[str, str | None, ast.Call]:
    """Return the loss's function, its class if it is a layer, and the call that has its options."""
    match find_attribute_values(scope, call.func):
        case [(owner, ast.Call(_, []) as construction)] if not call.keywords:
            cls = get_constructed_class(owner, construction) or ""
            if cls in LAYERS and is_observed_as(scope, call.func, f"torch.nn.modules.loss.{cls}"):
                return (LAYERS[cls].function or "").rpartition(".")[2], cls, construction
    return get_operation(scope, call).name, None, call
