"""What the two sides of a branch leave behind, in a form that `torch.where` can select from."""

import ast
from collections.abc import Callable, Sequence
from dataclasses import replace

from compilefix.analysis.modes import is_eager_only
from compilefix.dataflow.aliases import is_returned_or_stored
from compilefix.dataflow.definitions import find_live_uses, get_definition
from compilefix.dataflow.gradients import carries_gradient
from compilefix.dataflow.numbers import accepts_tensor
from compilefix.dataflow.observations import (
    get_observed_rank,
    is_observed_integer,
    is_observed_number,
)
from compilefix.dataflow.operations import get_common_reduction, is_observed_tensor
from compilefix.errors import RewriteDeclinedError
from compilefix.source.file import Span
from compilefix.syntax.nodes import get_last_name, is_same_code, is_store
from compilefix.syntax.templates import Expression, Statements, build_expression, build_name
from compilefix.transforms.forks.assumptions import Aspect
from compilefix.transforms.forks.regions import replace_with_fork
from compilefix.transforms.if_conversion.branches import (
    AppendSlot,
    Branch,
    MergedCode,
    ReturnSlot,
    Slot,
    SymbolicValue,
)
from compilefix.transforms.if_conversion.requirements import allow_copy, require_alike
from compilefix.transforms.scalars.promotion import ScalarPromotion
from compilefix.transforms.scalars.tensor_arithmetic import PromotedScalar, promote_variable

type ValuePair = tuple[SymbolicValue, SymbolicValue]


class BranchResults:
    def __init__(self, output: MergedCode, start: ast.stmt) -> None:
        self.output, self.start = output, start
        self.draft, self.scope = output.draft, output.draft.scope
        self.set_in_every_iteration: set[str] = set()
        """The variables that a loop sets before anything can end it."""
        self._promoted_reads: dict[ast.Name, bool] = {}
        """The reads of Python numbers that become tensors, and whether those are floats."""

    def pair_values(
        self, before: Branch, sides: tuple[Branch, Branch], branch: ast.stmt
    ) -> dict[Slot, ValuePair]:
        """Return, for each slot that is set and may be read later, the values of the two sides."""
        outputs = [{slot for slot in side.values if not isinstance(slot, str)} for side in sides]
        if outputs[0] != outputs[1]:
            raise RewriteDeclinedError("its sides do not all return or append alike values")
        pairs = {}
        for slot in sides[0].values | sides[1].values:
            uses = self._find_later_uses(slot, branch)
            is_set = any(side.values.get(slot) is not before.values.get(slot) for side in sides)
            if is_set and (uses or slot in outputs[0]):
                first, second = (
                    side.values.get(slot)
                    or side.pass_through(self._get_entry_value(str(slot), sides))
                    for side in sides
                )
                pairs[slot] = self._reconcile(slot, (first, second), uses)
        return pairs

    def write_region(
        self, statement: ast.stmt, code: Statements, absorbed: Sequence[ast.stmt] = ()
    ) -> None:
        """Replace `statement` with `code`, and rewrite the later reads of a promoted number.

        `absorbed` are the following statements that `code` replaces on every path.
        """
        later: dict[ast.expr, PromotedScalar] = {}
        for read, is_float in self._promoted_reads.items():
            if {statement, *absorbed}.isdisjoint(self.scope.get_ancestors(read)):
                later[read] = promote_variable(build_name(read.id), is_float)
            elif not accepts_tensor(self.scope, read):
                raise RewriteDeclinedError(f"{read.id} is needed as a Python number")
        if later:
            self.draft.replace_statement(statement, code)
            ScalarPromotion(self.draft, later).promote_uses(*later, also_edited=[statement])
        else:
            suits_eager = self.output.suits_eager and not self._promoted_reads
            replace_with_fork(
                self.draft, statement, code, absorbed=absorbed, suits_eager=suits_eager
            )

    def _reconcile(self, slot: Slot, pair: ValuePair, uses: list[ast.Name]) -> ValuePair:
        scope, sources = self.scope, pair[0].sources + pair[1].sources
        if is_same_code(pair[0].code, pair[1].code):
            return pair
        if isinstance(slot, str) and all(is_observed_number(scope, node) for node in sources):
            reads = [use for use in uses if not is_store(use)]
            numbers = (*sources, *filter(scope.get_observations, reads))
            is_float = not all(is_observed_integer(scope, number) for number in numbers)
            self._promoted_reads |= {r: is_float for r in reads if not is_eager_only(scope, r)}
            return _map_codes(pair, lambda code: promote_variable(code, is_float).code)
        reduction = get_common_reduction(scope, uses)
        if reduction and len({get_observed_rank(scope, node) for node in sources}) > 1:
            require_alike(scope, sources, uses, is_reduced=True)
            return _map_codes(pair, lambda code: t"{code}.{reduction}()")
        require_alike(scope, sources, uses)
        if not all(is_observed_tensor(scope, node) for node in sources):
            self.output.suits_eager = False
            for node in sources:  # a number can stand in only for a tensor of rank 0
                is_earlier = Span.from_node(node) < Span.from_node(self.start)
                self.draft.assume(node, variable=str(slot) if is_earlier else None)
        allow_copy(self.draft, sources, uses)
        self._require_same_requires_grad(slot, pair, uses)
        return pair

    def _require_same_requires_grad(
        self, slot: Slot, pair: ValuePair, uses: list[ast.Name]
    ) -> None:
        """Training loops skip their step where `loss.requires_grad` is false."""
        scope = self.scope
        if len({any(carries_gradient(scope, n) for n in value.sources) for value in pair}) > 1:
            self.output.suits_eager = False
            is_result = any(is_returned_or_stored(scope, use) for use in uses)
            if scope.name == "forward" and (is_result or isinstance(slot, ReturnSlot)):
                raise RewriteDeclinedError(
                    "its result would require gradients where it does not now"
                )

    def _find_later_uses(self, slot: Slot, branch: ast.stmt) -> list[ast.Name]:
        scope = self.scope
        if not isinstance(slot, AppendSlot):
            return find_live_uses(scope, slot, branch) if isinstance(slot, str) else []
        reads = scope.find_reads(slot.list_name)
        uses = [read for read in reads if get_last_name(scope.get_parent(read)) != "append"]
        if any(branch in scope.get_ancestors(use) for use in uses):
            raise RewriteDeclinedError("it reads the list that it appends to")
        return uses

    def _get_entry_value(self, name: str, sides: Sequence[Branch]) -> SymbolicValue:
        scope, start = self.scope, self.start
        if read := self.output.entry_reads.get(name):
            return SymbolicValue(read, (read,))
        earlier = (b for b in scope.bindings[name] if Span.from_node(b) < Span.from_node(start))
        last = max(earlier, key=Span.from_node, default=None)
        if isinstance(last, ast.arg) or (
            last and scope.dominates(scope.get_statement(last), start)
        ):
            reads = (read for read in scope.find_reads(name) if get_definition(scope, read) is last)
            if witness := scope.get_assigned_value(last) or next(reads, None):
                self.draft.assume(witness, aspects=Aspect.DTYPE, variable=name)
                return SymbolicValue(build_name(name), (witness,))
        if not last and name in self.set_in_every_iteration:
            return SymbolicValue(build_name(name), sides[0].values[name].sources)
        raise RewriteDeclinedError(
            f"only one side sets {name}, and what it held before is not known"
        )


def _map_codes(pair: ValuePair, convert: Callable[[ast.expr], Expression]) -> ValuePair:
    first, second = (replace(value, code=build_expression(convert(value.code))) for value in pair)
    return first, second
