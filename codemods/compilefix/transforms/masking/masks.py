"""Groups the selections that have the same mask, and checks that the mask stays valid."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass

from compilefix.analysis.rows import get_rows
from compilefix.dataflow.aliases import find_mutated_values, may_call_write
from compilefix.dataflow.definitions import is_rebound, resolve_value
from compilefix.dataflow.effects import find_unsafe_expression
from compilefix.dataflow.selections import Selection, get_listed_mask
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.source.file import Span
from compilefix.syntax.nodes import find_names, is_none, is_pure, is_same_code, is_store
from compilefix.syntax.templates import build_equality, build_expression
from compilefix.transforms.draft import Draft


@dataclass(eq=False)
class Mask:
    scope: Scope
    selections: list[Selection]
    last_statement: ast.stmt
    """The last statement that may need the mask."""

    @property
    def first(self) -> Selection:
        return self.selections[0]

    def is_mask_of(self, other: Selection) -> bool:
        scope, first = self.scope, self.first
        start, end = scope.get_statement(first.node), scope.get_statement(other.node)
        if not other.tensor and resolve_value(scope, other.index) is resolve_value(
            scope, first.index
        ):
            return other.kind == first.kind
        return (
            is_same_code(first.index, other.index)
            and (first.kind, first.is_broadcast) == (other.kind, other.is_broadcast)
            and not find_unsafe_expression(
                scope, get_listed_mask(scope, first.index) or first.index
            )
            and (start is end or (scope.dominates(start, end) and self.is_unchanged_until(end)))
        )

    def is_unchanged_until(self, end: ast.stmt) -> bool:
        scope, first = self.scope, self.first
        reads = [n for n in ast.walk(first.index) if isinstance(n, ast.Name | ast.Attribute)]
        if any(is_rebound(scope, name.id, first.node, end) for name in find_names(first.index)):
            return False
        if any(may_call_write(scope, read, first.node, end) for read in reads):
            return False
        stores = filter(is_store, scope.find_nodes(ast.Attribute))
        changes = self._filter_until(end, [*find_mutated_values(scope), *stores])
        return not any(is_same_code(read, change) for read in reads for change in changes)

    def require_no_writes(self) -> None:
        scope, last = self.scope, self.last_statement
        if self._filter_until(last, find_mutated_values(scope)) or any(
            s.tensor and may_call_write(scope, s.tensor, s.node, last) for s in self.selections
        ):
            raise RewriteDeclinedError(
                "a slice is a view, and a copy would miss the write that follows it"
            )

    def assume_equal_lengths(self, draft: Draft) -> None:
        """Slices with one bound may come from tensors that are padded to different lengths."""
        sliced = [s for s in self.selections if s.tensor and not get_rows(self.scope, s.tensor)]
        sizes = {ast.unparse(size): size for size in map(_build_axis_length, sliced)}
        if len(sizes) > 1:
            if not all(selection.tensor and is_pure(selection.tensor) for selection in sliced):
                raise RewriteDeclinedError(
                    "the sliced tensors may have different lengths; assign them first"
                )
            draft.assume_condition(build_equality([sizes[code] for code in sorted(sizes)]))

    def _filter_until(self, end: ast.stmt, nodes: Sequence[ast.expr]) -> list[ast.expr]:
        """Return those of `nodes` that lie between the first selection's statement and `end`."""
        start = Span.from_node(self.scope.get_statement(self.first.node))[:2]
        return [
            node for node in nodes if start <= Span.from_node(node)[:2] < Span.from_node(end)[:2]
        ]


def group_by_mask(scope: Scope, selections: Sequence[Selection], last: ast.stmt) -> list[Mask]:
    masks: list[Mask] = []
    for selection in selections:
        if mask := next((mask for mask in masks if mask.is_mask_of(selection)), None):
            mask.selections.append(selection)
        else:
            masks.append(Mask(scope, [selection], last))
    return masks


def _build_axis_length(selection: Selection) -> ast.expr:
    leading = selection.others[: selection.others.index(None)]
    axis = sum(not is_none(index) for index in leading)
    return build_expression(t"{selection.tensor}.shape[{axis}]")
