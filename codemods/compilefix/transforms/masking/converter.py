"""Rewrites the statements that selected rows pass through, so that they keep all rows."""

import ast

from compilefix.analysis.rows import (
    find_bound_conversions,
    get_rows,
    is_varying_number,
    walk_own_expressions,
)
from compilefix.dataflow.bounds import find_number_reads, get_integer_source
from compilefix.dataflow.definitions import find_merged_uses, find_uses
from compilefix.dataflow.effects import require_speculatable
from compilefix.dataflow.numbers import accepts_tensor
from compilefix.dataflow.observations import is_observed_as
from compilefix.dataflow.operations import get_common_reduction, get_user, is_observed_tensor
from compilefix.dataflow.scalars import strip_transfers
from compilefix.dataflow.selections import Selection, get_listed_mask, get_selection
from compilefix.errors import RewriteDeclinedError
from compilefix.syntax.nodes import (
    get_assignments,
    get_method_name,
    is_literal,
    is_pure,
    is_store,
    quote_code,
)
from compilefix.syntax.templates import (
    Statements,
    build_expression,
    build_keywords,
    build_subscript,
    copy_tree,
    substitute,
)
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.regions import add_fork, add_fork_unless_proven
from compilefix.transforms.masking.broadcast_rows import BroadcastRowTranslator, can_broadcast_masks
from compilefix.transforms.masking.masks import group_by_mask
from compilefix.transforms.masking.reductions import build_reduction, translate_reduction
from compilefix.transforms.masking.rows import RowTranslator
from compilefix.transforms.scalars.promotion import MPS_DEVICE, build_scaled_scalar, is_float_scalar
from compilefix.transforms.simplifier import clone_if_aliased


def keep_all_rows(group: list[ast.stmt], draft: Draft) -> str:
    if not draft.scope.get_observations(draft.scope.node):
        raise RewriteDeclinedError("the shapes have to be seen in a run")
    converter = _GroupConverter(draft, group)
    for statement in group:
        converter.convert_statement(statement)
    converter.translator.add_assumptions(group)
    is_elementwise = isinstance(converter.translator, BroadcastRowTranslator)
    (add_fork_unless_proven if is_elementwise else add_fork)(draft, group)
    return "all rows are computed, and a mask says which of them count"


class _GroupConverter:
    def __init__(self, draft: Draft, group: list[ast.stmt]) -> None:
        self.draft, self.scope = draft, draft.scope
        nodes = (node for statement in group for node in walk_own_expressions(statement))
        rows = ((node, get_rows(self.scope, node)) for node in nodes)
        selections = [r.selections[0] for node, r in rows if r and r.selections[0].node is node]
        selections.sort(key=lambda selection: selection.tensor is None)
        masks = group_by_mask(self.scope, selections, group[-1])
        is_inline = bool(masks) and can_broadcast_masks(self.scope, group, masks)
        cls = BroadcastRowTranslator if is_inline else RowTranslator
        self.translator = cls(draft, masks, self._translate_fixed)

    def convert_statement(self, statement: ast.stmt) -> None:
        scope, draft = self.scope, self.draft
        match statement:
            case ast.Assign([ast.Name() as name], value) if get_listed_mask(scope, value):
                self._require_exclusive_uses(name)
                draft.replace(
                    value, clone_if_aliased(scope, self.translator.translate_index(value))
                )
            case _ if any(get_rows(scope, value) for _, value in get_assignments(statement)):
                for name, value in get_assignments(statement):
                    draft.replace(value, self._translate_variable(name, value))
            case ast.Assign([target], value) if selection := get_selection(scope, target):
                draft.replace_statement(statement, self._build_write(selection, value, None))
            case ast.AugAssign(target, operator, value) if selection := get_selection(
                scope, target
            ):
                draft.replace_statement(statement, self._build_write(selection, value, operator))
            case ast.AugAssign(target, ast.Mult() | ast.Div(), value) if is_varying_number(
                scope, value
            ):
                draft.replace(
                    value,
                    t"helpers.convert_scalar({self._translate_fixed(value)}, {copy_tree(target)})",
                )
            case ast.Expr(value) if rows := get_rows(scope, value):
                if any(found.kind != "mask" and found.tensor for found in rows.selections):
                    raise RewriteDeclinedError("it writes through a slice")
                draft.replace(value, self.translator.translate_rows(value))
            case _:
                self._convert_parts(statement)

    def _convert_parts(self, outer: ast.AST) -> None:
        for node in ast.iter_child_nodes(outer):
            if isinstance(node, ast.expr) and (code := self._translate_part(node)):
                self.draft.replace(node, code)
            elif not isinstance(node, ast.stmt):
                self._convert_parts(node)

    def _translate_fixed(self, node: ast.expr) -> ast.expr:
        return self._translate_part(node) or substitute(node, self._translate_part)

    def _translate_part(self, node: ast.expr) -> ast.expr | None:
        """Return new code for `node`, whose size is fixed, unless only its parts need any."""
        scope = self.scope
        match node:
            case ast.Attribute(rows, "dtype" | "device" as name) if get_rows(scope, rows):
                return ast.Attribute(self.translator.translate_rows(rows), name)
            case ast.Call() if node in find_bound_conversions(scope):
                return self._translate_bound(node)
            case ast.Call(ast.Name("max" | "min" as name), [_, _] as pair, []) if is_varying_number(
                scope, node
            ):
                number, limit = sorted(pair, key=is_literal)
                if not (is_literal(limit) and scope.get_qualified_name(node.func)):
                    raise RewriteDeclinedError(f"{quote_code(node)} needs a Python number")
                side = "min" if name == "max" else "max"
                return build_expression(t"{self._translate_fixed(number)}.clamp({side}={limit})")
            case ast.BinOp(left, operator, right) if not get_rows(scope, node):
                for number, other in ((left, right), (right, left)):
                    is_float = is_observed_as(scope, number, "builtins.float")
                    needs_cast = is_float or isinstance(operator, ast.Mult | ast.Div)
                    is_mixed = is_varying_number(scope, number) and is_observed_tensor(scope, other)
                    if needs_cast and is_mixed:
                        return self._translate_scaling(node, number, other)
        if get_rows(scope, node) or get_listed_mask(scope, node):
            raise RewriteDeclinedError(
                f"{quote_code(get_user(scope, node))} needs the selected rows alone"
            )
        return translate_reduction(self.translator, node)

    def _translate_bound(self, call: ast.Call) -> ast.expr:
        """Return the tensor that `call` reads a slice's bound from."""
        scope, tensor = self.scope, get_integer_source(self.scope, call)
        assert tensor
        is_list = get_method_name(call) == "tolist"
        uses = find_number_reads(scope, call) if is_list else [call]
        if not all(accepts_tensor(scope, use) for use in uses):
            raise RewriteDeclinedError(f"{quote_code(call)} is also needed as a Python number")
        code = clone_if_aliased(scope, self._translate_fixed(strip_transfers(tensor)))
        return build_expression(t"{code}.long()" if is_list else t"{code}.reshape([]).long()")

    def _translate_scaling(self, node: ast.BinOp, number: ast.expr, other: ast.expr) -> ast.expr:
        tensor = self._translate_fixed(other)
        if not is_pure(other) and not self.scope.may_be_skipped(other):
            tensor = self.translator.add_variable(other, "total", tensor)
        elif not is_pure(other):
            require_speculatable(self.scope, other)  # it is computed again, for its dtype
        factor = self._translate_fixed(number)
        if is_float_scalar(self.scope, other) and not self.scope.project.find_code(MPS_DEVICE):
            return build_scaled_scalar(node, other, tensor, factor)
        factor = build_expression(t"helpers.convert_scalar({factor}, {tensor})")
        return substitute(node, {number: factor, other: tensor}.get)

    def _translate_variable(self, name: ast.Name, value: ast.expr) -> ast.expr:
        """A variable that is masked on some paths only, and then reduced, is reduced at once."""
        scope = self.scope
        if not get_rows(scope, value):
            return self._translate_fixed(value)
        uses = find_uses(scope, name)
        reduction = (
            get_common_reduction(scope, uses) if uses == find_merged_uses(scope, name) else None
        )
        if reduction and (code := build_reduction(self.translator, reduction, value)):
            return code
        self._require_exclusive_uses(name)
        return self.translator.translate_rows(value)

    def _require_exclusive_uses(self, name: ast.Name) -> None:
        if find_merged_uses(self.scope, name):
            raise RewriteDeclinedError(f"{name.id} holds the selection on some paths only")
        if any(map(is_store, find_uses(self.scope, name))):
            raise RewriteDeclinedError(f"{name.id} is changed in place")

    def _build_write(
        self, selection: Selection, value: ast.expr, operator: ast.operator | None
    ) -> Statements:
        """The write stays in place, since other names may see the tensor."""
        scope, translator, node = self.scope, self.translator, selection.node
        assert selection.tensor
        if get_rows(scope, selection.tensor):
            raise RewriteDeclinedError(f"{quote_code(selection.tensor)} is changed in place")
        require_speculatable(scope, selection.tensor)
        rows = get_rows(scope, value)
        mask = translator.get_mask_code(node, value) if rows else translator.get_mask_code(node)
        target = translator.translate_base(selection)
        if not (operator or is_observed_tensor(scope, value)):
            self.draft.assume(value)
            indices = [*(ast.Slice() for _ in range(selection.axis)), mask]
            return t"{build_subscript(target, indices)} = {self._translate_fixed(value)}"
        translator.require_aligned_rows(node, [value])
        axis_from_end = selection.axis - translator.get_rank(node)
        if rows and rows.axis - translator.get_rank(value) != axis_from_end:
            raise RewriteDeclinedError(f"{quote_code(value)} does not have the rows of the mask")
        if isinstance(operator, ast.FloorDiv | ast.Mod | ast.MatMult):
            raise RewriteDeclinedError("the unselected rows could be divided by zero")
        is_singular = not isinstance(operator, ast.Add | ast.Sub | None)

        def translate_operand(operand: ast.expr) -> ast.expr:
            unmasked = None if is_singular else translator.get_unmasked(operand)
            return unmasked or translator.translate_rows(operand, is_singular)

        if rows:
            new = translate_operand(value)
        elif isinstance(operator, ast.Div):
            new = translator.translate_divisor(node, value)
        else:
            new = self._translate_fixed(value)
        if operator:
            new = ast.BinOp(translate_operand(node), operator, new)
        if isinstance(translator, BroadcastRowTranslator):
            keep = translator.build_broadcast_mask(node)
            return t"{target}.copy_(torch.where({keep}, {new}, {target}))"
        options = build_keywords(dim=ast.Constant(selection.axis) if selection.axis else None)
        return t"helpers.write_rows({target}, {mask}, {new}, {options})"
