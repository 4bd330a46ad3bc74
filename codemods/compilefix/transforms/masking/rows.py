"""Translates a value that has one row for each selected position into one with all rows.

The unselected rows may come to hold anything, and their zero cotangent can then turn into NaN. So
the inputs of an operation with a singular derivative are masked, and so is the result of one that
shares a tensor with the selected rows.
"""

import ast
from collections.abc import Callable, Sequence

from compilefix.analysis.rows import Rows, find_bound_conversions, get_rows, walk_own_expressions
from compilefix.dataflow.axes import INDEXING_OPERATIONS, get_row_operation, has_row_weights
from compilefix.dataflow.definitions import bind_generated_variable
from compilefix.dataflow.effects import can_hoist, require_hoistable, require_speculatable
from compilefix.dataflow.gradients import carries_gradient, has_finite_derivative
from compilefix.dataflow.observations import (
    get_observed_rank,
    get_observed_shapes,
    has_observed_dtype,
)
from compilefix.dataflow.operations import get_operation, get_user, is_observed_tensor
from compilefix.dataflow.selections import Selection, get_listed_mask, get_selection
from compilefix.errors import RewriteDeclinedError
from compilefix.protocol.allowances import Allowance
from compilefix.syntax.nodes import is_ellipsis, is_full_slice, is_none, is_store, quote_code
from compilefix.syntax.templates import (
    Expression,
    Statements,
    build_expression,
    build_keywords,
    build_name,
    build_subscript,
    substitute,
)
from compilefix.torch_model.operators import Trait, has_trait
from compilefix.transforms.assertions import build_unsafe_assertion
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.assumptions import Aspect
from compilefix.transforms.masking.masks import Mask
from compilefix.transforms.simplifier import clone_if_aliased, negate_condition

UNSAVING_OPERATIONS = ("add", "sub", "neg", "bitwise", "invert")
"""Their backward pass keeps no operand, so they may read the tensor that a selection copies."""


class RowTranslator:
    """Flattens the axes of a mask into one, as a selection does, so axis numbers stay valid."""

    def __init__(
        self, draft: Draft, masks: list[Mask], translate_fixed: Callable[[ast.expr], ast.expr]
    ) -> None:
        """`translate_fixed` translates a value whose size does not depend on a mask."""
        self.draft, self.scope, self.masks = draft, draft.scope, masks
        self.translate_fixed = translate_fixed
        self._mask_codes: dict[Mask, ast.expr] = {}

    def require_rows(self, node: ast.expr) -> Rows:
        if not (rows := get_rows(self.scope, node)):
            raise RewriteDeclinedError(f"{quote_code(node)} does not have the rows of the mask")
        return rows

    def get_mask(self, *nodes: ast.expr) -> Mask:
        selections = {found for node in nodes for found in self.require_rows(node).selections}
        masks = [mask for mask in self.masks if not selections.isdisjoint(mask.selections)]
        if len(masks) != 1:
            raise RewriteDeclinedError("it combines the rows of different masks")
        return masks[0]

    def get_mask_code(self, *nodes: ast.expr) -> ast.expr:
        """Return the boolean tensor that selects the rows of `nodes`."""
        if (mask := self.get_mask(*nodes)) not in self._mask_codes:
            self._mask_codes[mask] = self._bind_mask(mask, self.build_mask(mask.first))
        return self._mask_codes[mask]

    def add_variable(self, node: ast.expr, preferred_name: str, code: ast.expr) -> ast.expr:
        """Return a new variable that holds `code`, set just before the statement of `node`."""
        name = self.draft.create_variable(preferred_name)
        self._insert_before(node, t"{name} = {code}")
        return bind_generated_variable(self.scope, name, code)

    def translate_index(self, index: ast.expr) -> ast.expr:
        """Return the mask that `index` is, or lists. A variable that held the list now holds it."""
        listed = get_listed_mask(self.scope, index)
        if listed and isinstance(index, ast.Name):
            return build_name(index.id)
        code = self.translate_fixed(listed or index)
        is_boolean = has_observed_dtype(self.scope, listed or index, "bool")
        return code if is_boolean else build_expression(t"{code}.bool()")

    def fill_unselected(
        self, node: ast.expr, fill: Expression, axis: int | None = None
    ) -> ast.expr:
        """Return `node` with all rows, and with `fill` in the unselected ones."""
        selection = get_selection(self.scope, node)
        if selection and selection.tensor:
            return self.apply_mask(node, self.translate_base(selection), fill, is_flat=False)
        return self.apply_mask(node, self.translate_rows(node, False), fill, axis=axis)

    def apply_mask(
        self,
        node: ast.expr,
        code: Expression,
        fill: Expression,
        axis: int | None = None,
        is_flat: bool = True,
    ) -> ast.expr:
        """Return `code`, which has all rows of `node`, with `fill` in the unselected ones."""
        mask = self.get_mask_code(node)
        if is_flat and self.get_mask(node).first.kind == "mask":
            mask = build_expression(t"{mask}.flatten()")
        axis = axis or self.require_rows(node).axis
        options = build_keywords(dim=ast.Constant(axis) if axis else None)
        return build_expression(t"helpers.mask_rows({code}, {mask}, {fill}, {options})")

    def translate_rows(self, node: ast.expr, may_receive_nan: bool = True) -> ast.expr:
        """Return `node` with all its rows. `may_receive_nan` is about the unselected cotangents."""
        scope = self.scope
        if isinstance(node, ast.Name):
            return build_name(node.id)
        first = self.require_rows(node).selections[0]
        if first.node is node:
            return self.fill_unselected(node, t"1") if first.tensor else self._build_factory(first)
        name, operands = get_row_operation(scope, node)
        self.require_aligned_rows(node, operands)
        shares_tensor = has_row_weights(scope, node) or any(
            not get_rows(scope, part) and carries_gradient(scope, part) for part in operands
        )
        if shares_tensor and name == "scatter":
            raise RewriteDeclinedError("it scatters a value that gradients flow through")
        if name == "layer" or has_trait(name, Trait.MATRIX_PRODUCT):
            self.draft.allow(Allowance.ALL_ROWS)
        is_singular = not (has_finite_derivative(scope, node) or name in UNSAVING_OPERATIONS)
        passes_nan = is_singular or (may_receive_nan and not shares_tensor)
        if has_trait(name, Trait.BOOLEAN_RESULT):
            is_singular = passes_nan = False

        def translate_part(part: ast.expr) -> ast.expr | None:
            if isinstance(part, ast.List | ast.Tuple):
                return None
            if not (part in operands and get_rows(scope, part)):
                if name in ("div", "true_divide") and part is operands[1]:
                    return self.translate_divisor(node, part)
                is_value = part in operands or is_observed_tensor(scope, part)
                return self.translate_fixed(part) if is_value else None
            if name in INDEXING_OPERATIONS and part is operands[2]:
                return self.fill_unselected(part, t"0")
            if shares_tensor and is_singular:
                return self.fill_unselected(part, t"1")
            is_unsaved = name in UNSAVING_OPERATIONS or has_trait(name, Trait.BOOLEAN_RESULT)
            unmasked = self.get_unmasked(part) if is_unsaved and not passes_nan else None
            return unmasked or self.translate_rows(part, passes_nan)

        code = substitute(node, translate_part)
        return self.apply_mask(node, code, t"1") if shares_tensor and may_receive_nan else code

    def translate_divisor(self, node: ast.expr, divisor: ast.expr) -> ast.expr:
        """If no row of `node` is selected, a `divisor` of 0 would get a NaN gradient."""
        code = self.translate_fixed(divisor)
        if not carries_gradient(self.scope, divisor):
            return code
        self.draft.assume(divisor, aspects=Aspect.TYPE)
        return build_expression(t"torch.where({self.get_mask_code(node)}.any(), {code}, 1)")

    def get_unmasked(self, node: ast.expr) -> ast.expr | None:
        """Return the tensor that `node` selects from, if that can stand for all its rows."""
        return None

    def translate_base(self, selection: Selection) -> ast.expr:
        """Return what the mask is applied to: the tensor, indexed by all the other indices."""
        tensor = selection.tensor
        assert tensor
        code = (self.translate_rows if get_rows(self.scope, tensor) else self.translate_fixed)(
            tensor
        )
        indices = [self.translate_fixed(i) if i else ast.Slice() for i in selection.others]
        while indices and is_full_slice(indices[-1]):
            indices.pop()
        return build_subscript(code, indices) if indices else code

    def get_rank(self, node: ast.expr) -> int:
        """Return the rank of `node`, which is the same with the selected rows and with all."""
        scope = self.scope
        rank, selection = get_observed_rank(scope, node), get_selection(scope, node)
        if selection and selection.tensor and is_store(node):
            whole, spanned = get_observed_rank(scope, selection.tensor), selection.count_axes(scope)
            others = list(filter(None, selection.others))
            dropped = sum(not isinstance(index, ast.Slice) for index in others)
            is_plain = not any(is_none(index) or is_ellipsis(index) for index in others)
            rank = whole - spanned + 1 - dropped if whole and spanned and is_plain else None
        if not rank:
            raise RewriteDeclinedError(
                f"the number of dimensions of {quote_code(node)} is not known"
            )
        return rank

    def require_aligned_rows(self, node: ast.expr, operands: Sequence[ast.expr]) -> None:
        """An operand without the rows has to be the same for each of them."""
        scope, name = self.scope, get_row_operation(self.scope, node)[0]
        if name in ("floor_divide", "remainder"):
            require_speculatable(scope, node)
        if has_trait(name, Trait.MATRIX_PRODUCT):
            operands = operands[:1]
        axis_from_end = self.require_rows(node).axis - self.get_rank(node)
        for part in (part for part in operands if not get_rows(scope, part)):
            shapes = [shape or () for shape in get_observed_shapes(scope, part)]
            sizes = {shape[axis_from_end] for shape in shapes if len(shape) >= -axis_from_end}
            broadcasts = not name or has_trait(name, Trait.POINTWISE)
            if sizes - {1} or (not broadcasts and is_observed_tensor(scope, part)):
                self.require_rows(part)
            self.draft.assume(part, aspects=Aspect.ALL | Aspect.UNIT_AXES if sizes else Aspect.RANK)

    def add_assumptions(self, group: list[ast.stmt]) -> None:
        """The axis of the rows and the mask's dtype were taken from the observations."""
        scope = self.scope
        for node in (node for statement in group for node in walk_own_expressions(statement)):
            if (
                get_rows(scope, node)
                or get_listed_mask(scope, node)
                or node in find_bound_conversions(scope)
            ):
                self.draft.assume(node)
                user = get_user(scope, node)
                if isinstance(user, ast.expr) and get_operation(scope, user).name:
                    self.draft.assume(user)
                if is_store(node) and isinstance(user, ast.Assign | ast.AugAssign):
                    self.draft.assume(user.value)

    def _insert_before(self, node: ast.expr, code: Statements) -> None:
        require_hoistable(self.scope, node)
        self.draft.insert_before(self.scope.get_statement(node), code)

    def build_mask(self, selection: Selection) -> ast.expr:
        scope = self.scope
        if selection.tensor and get_rows(scope, selection.tensor):
            return self._build_nested_mask(selection, selection.tensor)
        if selection.kind == "mask" and not selection.is_broadcast:
            return self.translate_index(selection.index)
        if not selection.tensor:
            raise RewriteDeclinedError("cannot infer the axis length from an earlier slice")
        require_speculatable(scope, selection.tensor, with_layers=True)
        tensor = self.translate_base(selection)
        if selection.kind == "mask":
            return build_expression(t"{self.translate_index(selection.index)}.expand_as({tensor})")
        bound = self.translate_fixed(selection.index)
        prefix = t"helpers.make_prefix_mask({bound}, {tensor}.shape[{selection.axis}])"
        return build_expression(prefix) if selection.kind == "before" else negate_condition(prefix)

    def _bind_mask(self, mask: Mask, code: ast.expr) -> ast.expr:
        """Return `code` in a form that keeps its value wherever the group reads it."""
        scope, first = self.scope, mask.first
        if first.kind != "mask":
            mask.require_no_writes()
            mask.assume_equal_lengths(self.draft)
        is_local = scope.get_statement(first.node) is mask.last_statement
        is_stable = is_local or mask.is_unchanged_until(mask.last_statement)
        if is_stable and isinstance(
            code.operand if isinstance(code, ast.UnaryOp) else code, ast.Name
        ):
            return code
        if is_local and not can_hoist(scope, first.node):
            require_speculatable(scope, first.index)  # it is computed again at each use
            return code
        return self.add_variable(
            first.node, "keep", code if is_stable else clone_if_aliased(scope, code)
        )

    def _build_nested_mask(self, selection: Selection, tensor: ast.expr) -> ast.expr:
        """Return the mask of a selection from rows that are themselves selected."""
        self.get_mask(tensor, selection.index)
        axes = {selection.axis, *(self.require_rows(p).axis for p in (tensor, selection.index))}
        is_flat = not selection.is_broadcast or self.get_rank(tensor) == 1
        if not (
            axes == {0} and is_flat and has_observed_dtype(self.scope, selection.index, "bool")
        ):
            raise RewriteDeclinedError(
                f"{quote_code(selection.node)} needs the selected rows alone"
            )
        return self.fill_unselected(selection.index, t"0")

    def _build_factory(self, selection: Selection) -> ast.expr:
        """Translate `torch.arange(bound)` or `torch.zeros(len(rows), ...)`."""
        call = selection.node
        assert isinstance(call, ast.Call)
        is_listed = get_listed_mask(self.scope, selection.index)
        mask = self.translate_index(selection.index) if is_listed else self.get_mask_code(call)
        if selection.kind != "mask":  # unlike a slice, a range is not truncated
            fits = t"{self.translate_fixed(call.args[0])} == {mask}.sum()"
            self._insert_before(
                call, build_unsafe_assertion(self.draft, fits, "the range is too long")
            )
        size = build_expression(t"{mask}.numel()")
        return substitute(call, lambda p: size if p is call.args[0] else self.translate_fixed(p))
