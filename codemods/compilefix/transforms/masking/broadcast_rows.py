"""Masks inline, by broadcasting, where no operation on the rows refers to an axis."""

import ast

from compilefix.analysis.rows import get_counted_rows, get_rows, walk_own_expressions
from compilefix.dataflow.definitions import find_definitions, walk_through_variables
from compilefix.dataflow.facts import have_same_shape, prove_tensor
from compilefix.dataflow.observations import get_observed_rank, has_observed_dtype
from compilefix.dataflow.operations import get_operation, get_user
from compilefix.dataflow.selections import Selection, find_broadcast_sources, get_selection
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import find_names, get_keyword, is_pure, walk_expressions
from compilefix.syntax.templates import (
    Expression,
    build_equality,
    build_expression,
    build_subscript,
)
from compilefix.torch_model.operators import Trait
from compilefix.transforms.forks.assumptions import Aspect
from compilefix.transforms.masking.masks import Mask
from compilefix.transforms.masking.rows import RowTranslator
from compilefix.transforms.simplifier import negate_condition


def can_broadcast_masks(scope: Scope, group: list[ast.stmt], masks: list[Mask]) -> bool:
    """Return whether `group` applies only pointwise operations and full reductions to its rows."""
    inside = set(walk_expressions(*group))
    selections = [selection for mask in masks for selection in mask.selections]
    nodes = (node for statement in group for node in walk_own_expressions(statement))
    return all(_is_plain_selection(scope, selection, inside) for selection in selections) and all(
        rows.axis == 0 and _ignores_axes(scope, get_user(scope, node), masks)
        for node in nodes
        if (rows := get_rows(scope, node))
    )


def _is_plain_selection(scope: Scope, selection: Selection, inside: set[ast.expr]) -> bool:
    """Return whether it is `tensor[mask]`, with operands whose shapes a guard can read."""
    node, tensor, mask = selection.node, selection.tensor, selection.index
    if not (tensor and isinstance(node, ast.Subscript) and node.slice is mask):
        return False
    is_defined_earlier = not any(
        find_definitions(scope, name) & inside for name in find_names(node)
    )
    is_mask = selection.kind == "mask" and has_observed_dtype(scope, mask, "bool")
    has_ranks = get_observed_rank(scope, tensor) and get_observed_rank(scope, mask)
    return bool(is_mask and has_ranks and is_defined_earlier) and is_pure(node)


def _ignores_axes(scope: Scope, user: ast.AST, masks: list[Mask]) -> bool:
    if isinstance(user, ast.Assign | ast.AugAssign):
        return True
    if not isinstance(user, ast.expr):
        return False
    operation = get_operation(scope, user)
    if operation.has(Trait.POINTWISE) or operation.name in ("dtype", "device"):
        return True
    if operation.has(Trait.REDUCTION):
        return len(operation.operands) == 1 and operation.name not in ("std", "var")
    is_loss = operation.has(Trait.LOSS) or operation.name == "binary_cross_entropy"
    return is_loss or any(
        get_counted_rows(scope, n)
        for n in (user, scope.get_parent(user))
        if isinstance(n, ast.expr)
    )


class BroadcastRowTranslator(RowTranslator):
    """Keeps the axes of the mask, and so is right for masks of any rank."""

    def build_broadcast_mask(self, node: ast.expr) -> ast.expr:
        """Return the mask of `node`, with an axis of size 1 for each axis of a row."""
        mask = self.get_mask_code(node)
        unit_axes: list[ast.expr] = [ast.Constant(None) for _ in range(self.get_rank(node) - 1)]
        return build_subscript(mask, [ast.Constant(...), *unit_axes]) if unit_axes else mask

    def apply_mask(
        self,
        node: ast.expr,
        code: Expression,
        fill: Expression,
        axis: int | None = None,
        is_flat: bool = True,
    ) -> ast.expr:
        mask, values = self.build_broadcast_mask(node), build_expression(code)
        fact, user = prove_tensor(self.scope, node), get_user(self.scope, node)
        # `torch.where` would turn booleans into integers.
        if (fact and fact.is_floating) or get_operation(self.scope, user).name == "sum":
            return build_expression(t"torch.where({mask}, {values}, {fill})")
        return build_expression(t"{values}.masked_fill({negate_condition(mask)}, {fill})")

    def get_unmasked(self, node: ast.expr) -> ast.expr | None:
        selection = get_selection(self.scope, node)
        return selection.tensor if selection else None

    def add_assumptions(self, group: list[ast.stmt]) -> None:
        for mask in self.masks:
            index = mask.first.index
            self.draft.assume(index, aspects=Aspect.DTYPE)
            shapes = {}
            for selection in mask.selections:
                tensor, row_rank = selection.tensor, self.get_rank(selection.node) - 1
                assert tensor
                self.draft.assume(tensor, aspects=Aspect.TYPE)
                if row_rank or not have_same_shape(self.scope, selection.index, tensor):
                    shape = t"{tensor}.shape[:-{row_rank}]" if row_rank else t"{tensor}.shape"
                    shapes[ast.unparse(tensor)] = shape
            if shapes:
                mask_shape = t"{index.operand if isinstance(index, ast.UnaryOp) else index}.shape"
                self.draft.assume_condition(build_equality([mask_shape, *shapes.values()]))

    def build_mask(self, selection: Selection) -> ast.expr:
        mask, tensor = super().build_mask(selection), selection.tensor
        if tensor and not _is_on_same_device(self.scope, selection.index, tensor):
            return build_expression(t"{mask}.to({tensor}.device)")
        return mask


def _is_on_same_device(scope: Scope, mask: ast.expr, tensor: ast.expr) -> bool:
    """A mask on the CPU may index a tensor on any device, but `torch.where` takes only one."""
    is_derived = find_broadcast_sources(scope, tensor) <= find_broadcast_sources(scope, mask)
    return (is_derived or have_same_shape(scope, mask, tensor)) and not any(
        get_operation(scope, part).name in ("to", "cpu", "cuda", "type", "type_as")
        or (isinstance(part, ast.Call) and get_keyword(part, "device"))
        for part in walk_through_variables(scope, [mask, tensor])
    )
