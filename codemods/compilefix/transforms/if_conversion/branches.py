"""One side of a branch, translated so that it may run when the other side is taken."""

import ast
from dataclasses import dataclass, field, replace

from compilefix.dataflow.aliases import find_mutated_values, may_call_write
from compilefix.dataflow.definitions import bind_generated_variable, get_variable_value, is_rebound
from compilefix.dataflow.effects import require_speculatable
from compilefix.dataflow.gradients import find_gradient_sources, find_inputs_to_mask
from compilefix.dataflow.observations import get_observed_rank
from compilefix.dataflow.operations import get_operation, is_on_default_device
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.source.file import Span
from compilefix.syntax.nodes import find_names, is_same_code, is_store, quote_code, walk_expressions
from compilefix.syntax.templates import (
    Expression,
    Statements,
    build_expression,
    build_statements,
    substitute,
)
from compilefix.transforms.draft import Draft
from compilefix.transforms.if_conversion.conditions import combine_conditions
from compilefix.transforms.if_conversion.requirements import NanGradientError


@dataclass(frozen=True)
class ReturnSlot:
    index: int


@dataclass(frozen=True)
class AppendSlot:
    list_name: str


type Slot = str | ReturnSlot | AppendSlot
"""Where a side leaves a value. A `str` is a variable."""


@dataclass(frozen=True)
class SymbolicValue:
    """The value of a slot. It gets a statement of its own only when something reads it."""

    code: ast.expr
    sources: tuple[ast.expr, ...]
    """The original expressions that it may be."""


@dataclass
class MergedCode:
    """The straight-line code that all sides of one rewrite write into."""

    draft: Draft
    steps_to_recompute: frozenset[ast.expr] = frozenset()
    """Operations before the branch that a side has to repeat on masked inputs."""
    recomputed_values: list[ast.expr] = field(default_factory=list)
    statements: list[ast.stmt] = field(default_factory=list)
    entry_reads: dict[str, ast.Name] = field(default_factory=dict)
    """Reads that see the value which a variable had before the branch."""
    loop_carried: set[str] = field(default_factory=set)
    """Variables with one assignment whose value from an earlier iteration is still needed."""
    masked_inputs: dict[str, ast.Name] = field(default_factory=dict)
    suits_eager: bool = True
    """False once it has a write or an operator, which eager mode would notice."""

    def add_code(self, code: Statements) -> None:
        self.statements += build_statements(code)

    def add_variable(self, preferred_name: str, code: Expression) -> ast.Name:
        return self.assign_variable(self.draft.create_variable(preferred_name), code)

    def assign_variable(self, name: str, code: Expression) -> ast.Name:
        value = build_expression(code)
        self.add_code(t"{name} = {value}")
        return bind_generated_variable(self.draft.scope, name, value)


@dataclass
class Branch:
    output: MergedCode
    conditions: tuple[ast.expr, ...] = ()
    """The boolean tensors that all hold when this side is taken."""
    values: dict[Slot, SymbolicValue] = field(default_factory=dict)
    written_values: list[ast.expr] = field(default_factory=list)
    """The values that it adds to, or multiplies into, a tensor."""

    @property
    def scope(self) -> Scope:
        return self.output.draft.scope

    @property
    def condition(self) -> ast.expr:
        return combine_conditions(self.conditions)

    def create_inner(self, condition: ast.expr) -> Branch:
        return Branch(self.output, (*self.conditions, condition), dict(self.values))

    def build_where(self, taken: Expression, otherwise: Expression) -> ast.expr:
        return build_expression(t"torch.where({self.condition}, {taken}, {otherwise})")

    def translate(self, node: ast.expr, masks_inputs: bool = True) -> ast.expr:
        """Return `node` in terms of this side's values, safe to compute when it is not taken."""
        scope = self.scope
        if self.conditions:
            require_speculatable(scope, node, with_layers=True)
            for part in ast.walk(node):
                if is_on_default_device(scope, part) and get_observed_rank(scope, part):
                    raise RewriteDeclinedError(
                        f"{quote_code(part)} may be on another device than the other tensors"
                    )
        to_mask = set(find_inputs_to_mask(scope, node) if masks_inputs and self.conditions else ())

        def translate_part(part: ast.expr) -> ast.expr | None:
            match part:
                case ast.Name():
                    variable = (masks_inputs and self._recompute(part)) or self.read_variable(part)
                    return self._mask_variable(variable) if part in to_mask else variable
                case ast.Attribute(tensor, "data", ast.Load()) if get_operation(scope, part).name:
                    return build_expression(t"{self.translate(tensor, False)}.detach()")
                case _ if part in to_mask:
                    return self.build_where(substitute(part, translate_part), t"1")
            return None

        return translate_part(node) or substitute(node, translate_part)

    def read_variable(self, read: ast.Name) -> ast.Name:
        if read.id in self.values:
            return self._materialize(read.id)
        self.output.entry_reads.setdefault(read.id, read)
        return read

    def pass_through(self, value: SymbolicValue) -> SymbolicValue:
        """Return `value`, from before the branch, as a result of this side."""
        source = value.sources[0]
        if not find_gradient_sources(self.scope, [source]) & self.output.steps_to_recompute:
            return value
        if not isinstance(source, ast.Name) or not (variable := self._recompute(source)):
            raise NanGradientError(frozenset())
        return replace(value, code=variable)

    def materialize_values(self) -> None:
        for slot in self.values:
            self._materialize(slot)

    def _materialize(self, slot: Slot) -> ast.Name:
        """Assign the value of `slot` now, to a name that the other side does not need."""
        value, output = self.values[slot], self.output
        if isinstance(value.code, ast.Name):
            return value.code
        if not isinstance(slot, str):
            variable = output.add_variable("value", value.code)
        elif len(self.scope.bindings[slot]) == 1 and slot not in output.loop_carried:
            variable = output.assign_variable(slot, value.code)
        else:
            variable = output.add_variable(f"new_{slot}", value.code)
        self.values[slot] = replace(value, code=variable)
        return variable

    def _recompute(self, read: ast.Name) -> ast.Name | None:
        output, scope, value = self.output, self.scope, get_variable_value(self.scope, read)
        if not value or read.id in self.values:
            return None
        if not find_gradient_sources(scope, [read]) & output.steps_to_recompute:
            return None
        prefix = f"{read.id} would have to be computed again"
        for operand in find_names(value):
            if operand.id in self.values or is_rebound(scope, operand.id, value, read):
                raise RewriteDeclinedError(f"{prefix}, but {operand.id} has changed")
        for attribute in filter(scope.get_own_attribute, walk_expressions(value)):
            stores = filter(is_store, scope.find_nodes(ast.Attribute))
            is_assigned = any(is_same_code(store, attribute) for store in stores)
            if is_assigned or may_call_write(scope, attribute, value, read):
                raise RewriteDeclinedError(f"{prefix}, but {quote_code(attribute)} may change")
        mutated = find_mutated_values(scope)
        if any(
            Span.from_node(value) <= Span.from_node(m) and m.lineno <= read.lineno for m in mutated
        ):
            raise RewriteDeclinedError(f"{prefix}, after a write in place")
        output.recomputed_values.append(value)
        output.draft.speculate([value])
        return output.add_variable(f"safe_{read.id}", self.translate(value))

    def _mask_variable(self, variable: ast.Name) -> ast.Name:
        code, known = self.build_where(variable, t"1"), self.output.masked_inputs
        if (key := ast.unparse(code)) not in known:
            known[key] = self.output.add_variable(f"safe_{variable.id.removeprefix('safe_')}", code)
        return known[key]
