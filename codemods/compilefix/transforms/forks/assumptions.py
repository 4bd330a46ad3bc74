"""Reduces the observations that a rewrite rests on to facts about the inputs of its region.

Torch's operators derive the type, dtype and rank of their results from those of their operands. So
if the region's inputs are of the observed kinds, every expression in it is too.
"""

import ast
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Flag, auto

from compilefix.analysis.conditions import depends_on_values
from compilefix.dataflow.attributes import find_registered_buffers, get_layer_class
from compilefix.dataflow.definitions import (
    find_definitions,
    find_entry_definitions,
    get_bound_value,
    get_definition,
    resolve_value,
)
from compilefix.dataflow.effects import is_stateless_call
from compilefix.dataflow.facts import (
    CAST_DTYPES,
    is_proven_integer,
    is_proven_shape,
    is_proven_tensor,
    prove_tensor,
)
from compilefix.dataflow.observations import find_observations
from compilefix.dataflow.operations import (
    Operation,
    get_operation,
    is_observed_tensor,
    may_be_tensor,
)
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.protocol.observations import Value
from compilefix.source.file import Span
from compilefix.syntax.exits import may_exit
from compilefix.syntax.nodes import (
    find_names,
    get_arguments,
    get_assignments,
    is_generated,
    is_literal,
    is_name,
    is_pure,
    quote_code,
    split_method_call,
)
from compilefix.syntax.templates import build_name, substitute
from compilefix.torch_model.operators import Trait
from compilefix.torch_model.types import TENSOR

LIBRARIES = ("torch.", "numpy.", "math.", "random.", "builtins.", "copy.")


class Aspect(Flag):
    """What a rewrite assumes about a value, besides its type."""

    TYPE = 0
    DTYPE = auto()
    """For a Python number, whether it is an int or a float."""
    RANK = auto()
    ALL = DTYPE | RANK
    UNIT_AXES = auto()
    """That each axis of size 1 keeps that size, and so still broadcasts or is squeezed."""


@dataclass(frozen=True)
class Assumption:
    node: ast.expr
    aspects: Aspect
    variable: str | None = None
    """If set, the subject is this variable on entry to the region, and `node` only its witness."""


@dataclass(frozen=True)
class RegionInput:
    """A variable, attribute or item that a guard has to test before the region runs."""

    node: ast.expr
    aspects: Aspect
    observed: tuple[Value, ...]
    is_proven_tensor: bool
    may_be_missing: bool
    """Whether it is an attribute that the original reads only on some paths."""


class InputCollector:
    """Collects the inputs of the consecutive statements `region`. Declines if one is untestable."""

    def __init__(self, scope: Scope, region: Sequence[ast.stmt], trusts_layers: bool) -> None:
        """With `trusts_layers`, a layer is taken to be of the class that was observed."""
        self.scope, self.region, self.trusts_layers = scope, region, trusts_layers
        self.inputs: dict[str, RegionInput] = {}
        self.is_elementwise = True
        """Whether no operation whose rank matters refers to an axis."""
        self.has_selection = False
        self._nodes = {node for statement in region for node in ast.walk(statement)}
        self._visited: set[tuple[ast.expr, Aspect]] = set()

    def add_assumption(self, assumption: Assumption) -> None:
        node, aspects = assumption.node, assumption.aspects
        if not assumption.variable:
            self._visit(node, aspects)
        elif not is_literal(node):
            variable = build_name(assumption.variable)
            self._record(
                RegionInput(variable, aspects, self.scope.get_observations(node), False, False)
            )

    def require_testable(self, condition: ast.expr) -> None:
        """Decline unless `condition` has the same operands before the region as inside it."""
        scope = self.scope
        originals = [name for name in find_names(condition) if not is_generated(name)]
        if not any(find_definitions(scope, name) & self._nodes for name in originals):
            condition = substitute(condition, lambda n: ast.Constant(0) if n in originals else None)
        bindings = (b for name in find_names(condition) for b in scope.bindings.get(name.id, ()))
        later = (b for b in bindings if b in self._nodes)
        last = self.region[-1]
        if any(
            not (isinstance(last, ast.Assign) and self.scope.get_statement(b) is last)
            for b in later
        ):
            raise RewriteDeclinedError(
                f"the rewrite needs `{ast.unparse(condition)}`, which it cannot test beforehand"
            )

    def _visit(self, node: ast.expr, aspects: Aspect) -> None:
        scope = self.scope
        if (node, aspects) in self._visited or is_literal(node) or scope.get_qualified_name(node):
            return
        self._visited.add((node, aspects))
        is_size = is_proven_integer(scope, node) or is_proven_shape(scope, node)
        # The `int` of `int(x)` may be the very call that the rewrite replaces.
        is_size &= not any(is_name(part, "int") for part in ast.walk(node))
        aspects &= ~_get_proven_aspects(scope, node)
        if is_size or (not aspects and is_proven_tensor(scope, node)):
            return
        operation = get_operation(scope, node)
        match node:
            case ast.Name():
                self._visit_variable(node, aspects)
            case ast.BoolOp(_, parts):
                self._visit_all((p for p in parts if depends_on_values(scope, p)), aspects)
            case _ if operation.name:
                self._visit_operation(node, operation, aspects)
            case ast.Call():
                self._visit_call(node, aspects)
            case ast.Attribute(owner) | ast.Subscript(owner) if not _is_array(scope, owner):
                if (
                    isinstance(value := resolve_value(scope, owner), ast.Call)
                    and value in self._nodes
                ):
                    self._visit(value, aspects)
                else:
                    self._add_input(node, aspects)
            case ast.ListComp(element) | ast.GeneratorExp(element):
                self.is_elementwise = False
                self._visit(element, aspects)
            case ast.Lambda() | ast.Starred():
                raise _make_untestable_error(node)
            case _:
                self.is_elementwise &= Aspect.RANK not in aspects
                parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
                self._visit_all(parts, aspects | Aspect.DTYPE)

    def _visit_all(self, nodes: Iterable[ast.expr], aspects: Aspect) -> None:
        for node in nodes:
            self._visit(node, aspects)

    def _visit_operation(self, node: ast.expr, operation: Operation, aspects: Aspect) -> None:
        scope, name, parts = self.scope, operation.name, list(operation.operands)
        has_fixed_dtype = operation.has(Trait.BOOLEAN_RESULT | Trait.INDEX_RESULT)
        has_fixed_dtype |= name in CAST_DTYPES
        if has_fixed_dtype and is_observed_tensor(scope, node):
            aspects &= ~Aspect.DTYPE
        if operation.has(Trait.METADATA):
            aspects = Aspect.TYPE
        elif operation.has(Trait.REDUCTION) and len(parts) == 1:
            aspects &= Aspect.DTYPE
        elif name == "mask_index":
            self.has_selection |= Aspect.RANK in aspects
            self._visit(parts[1], Aspect.DTYPE | aspects & Aspect.RANK)
        elif not (operation.has(Trait.POINTWISE) or name == "item") and Aspect.RANK in aspects:
            self.is_elementwise = False
            if name == "squeeze" and len(parts) == 1:
                raise RewriteDeclinedError(f"the rank of {quote_code(node)} depends on its sizes")
            if name == "squeeze":
                aspects |= Aspect.UNIT_AXES
        takes_sizes = operation.has(Trait.FACTORY) and not operation.has(Trait.LIKE)
        if Aspect.UNIT_AXES in aspects and takes_sizes and not all(map(is_literal, parts)):
            raise _make_untestable_error(node)
        if isinstance(node, ast.Subscript) and name == "basic_index" and aspects:
            parts.append(node.slice)
        tensors = [part for part in parts if is_observed_tensor(scope, part)]
        # One tensor among the operands makes the result a tensor.
        self._visit_all(tensors[:1] if tensors and not aspects else parts, aspects)

    def _visit_call(self, call: ast.Call, aspects: Aspect) -> None:
        scope, parts = self.scope, get_arguments(call)
        name = scope.get_qualified_name(call.func) or ""
        receiver = (split_method_call(call) or [None])[0]
        if receiver and not name and _is_array(scope, receiver):
            parts.insert(0, receiver)
        elif Aspect.UNIT_AXES in aspects or not (
            name.startswith(LIBRARIES)
            or get_layer_class(scope, call.func) not in (None, "Sequential")
            or (self.trusts_layers and is_stateless_call(scope, call))
        ):
            raise _make_untestable_error(call)
        self.is_elementwise &= Aspect.RANK not in aspects or name.startswith(("builtins.", "math."))
        self._visit_all(parts, aspects)

    def _visit_variable(self, read: ast.Name, aspects: Aspect) -> None:
        scope = self.scope
        clauses = (
            c for outer in scope.get_ancestors(read) for c in getattr(outer, "generators", ())
        )
        for clause in clauses:
            if any(name.id == read.id for name in find_names(clause.target)):
                self._visit_container(clause.iter, aspects)
                return
        definition, repeats = get_definition(scope, read), scope.is_in_loop(read)
        inner = [
            binding
            for binding in ([definition] if definition else scope.bindings.get(read.id, []))
            if binding in self._nodes and (repeats or definition or _precedes(scope, binding, read))
        ]
        for binding in inner:
            value = scope.get_assigned_value(binding)
            if (
                aspects
                and not definition
                and value
                and not (scope.get_observations(value) or is_literal(value))
            ):
                raise RewriteDeclinedError(
                    f"no run has shown `{read.id} = {ast.unparse(value)[:60]}`"
                )
            self._visit_binding(binding, read, aspects)
        if not inner:
            self._add_input(read, aspects)
        elif not definition and self._is_bound(read):
            if value := self._find_entry_value(read.id):
                self.add_assumption(Assumption(value, aspects, read.id))
            else:
                self._add_input(read, aspects)

    def _find_entry_value(self, name: str) -> ast.expr | None:
        """Return what the variable holds when the region starts, which the region may change."""
        definitions = find_entry_definitions(self.scope, name, self.region[0]) - self._nodes
        return get_bound_value(self.scope, *definitions) if len(definitions) == 1 else None

    def _visit_binding(self, binding: ast.AST, read: ast.Name, aspects: Aspect) -> None:
        statement = self.scope.get_statement(binding)
        values = [value for name, value in get_assignments(statement) if name is binding]
        match statement:
            case _ if values:
                self._visit(values[0], aspects)
            case ast.AugAssign(value=value) | ast.AnnAssign(value=ast.expr() as value):
                self._visit(value, aspects)
            case ast.Assign(value=value) | ast.For(iter=value):
                self._visit_container(value, aspects)
            case _:
                raise _make_untestable_error(read)

    def _visit_container(self, node: ast.expr, aspects: Aspect) -> None:
        """Visit what is unpacked or iterated over. A guard cannot see into a list from outside."""
        scope = self.scope
        self.is_elementwise = False
        name = scope.get_qualified_name(node.func) if isinstance(node, ast.Call) else None
        if isinstance(node, ast.Call) and name in ("builtins.enumerate", "builtins.zip"):
            for argument in node.args:
                self._visit_container(argument, aspects)
        elif isinstance(node, ast.Call) or _is_array(scope, node) or is_proven_shape(scope, node):
            self._visit(node, aspects | Aspect.RANK)
        else:
            raise _make_untestable_error(node)

    def _add_input(self, node: ast.expr, aspects: Aspect) -> None:
        scope = self.scope
        if not (observed := find_observations(scope, node)):
            return  # no observation exists that the rewrite could rest on
        always_runs = self._always_runs(node)
        is_item = any(isinstance(part, ast.Subscript | ast.Call) for part in ast.walk(node))
        is_testable = is_pure(node) and (always_runs or not is_item)
        is_testable &= not (aspects and any(TENSOR in value.holds for value in observed))
        if not isinstance(node, ast.Name):
            bindings = (b for name in find_names(node) for b in scope.bindings.get(name.id, ()))
            is_testable &= self._nodes.isdisjoint(bindings)
        if not (is_testable and (always_runs or all(map(self._is_bound, find_names(node))))):
            raise _make_untestable_error(node)
        may_be_missing = isinstance(node, ast.Attribute) and not (
            always_runs or _is_always_assigned(scope, node)
        )
        is_proven = observed[0].type == TENSOR and is_proven_tensor(scope, node)
        self._record(RegionInput(node, aspects, observed, is_proven, may_be_missing))

    def _record(self, new: RegionInput) -> None:
        old = self.inputs.setdefault(text := ast.unparse(new.node), new)
        self.inputs[text] = RegionInput(
            old.node,
            old.aspects | new.aspects,
            tuple(dict.fromkeys(old.observed + new.observed)),
            old.is_proven_tensor or new.is_proven_tensor,
            old.may_be_missing and new.may_be_missing,
        )

    def _always_runs(self, node: ast.expr) -> bool:
        """Return whether the original reads the value of `node` from before the region on entry."""
        scope, statement = self.scope, self.scope.get_statement(node)
        if statement not in self.region or scope.may_be_skipped(node):
            return False
        earlier = self.region[: self.region.index(statement)]
        parts = (part for other in earlier for part in ast.walk(other))
        stores = (p for p in parts if isinstance(getattr(p, "ctx", None), ast.Store))
        return not may_exit(earlier) and ast.unparse(node) not in map(ast.unparse, stores)

    def _is_bound(self, read: ast.Name) -> bool:
        """Return whether the variable has a value whenever the region starts."""
        scope, start = self.scope, self.region[0]
        definitions = find_entry_definitions(scope, read.id, start)
        is_deleted = any(isinstance(getattr(d, "ctx", None), ast.Del) for d in definitions)
        if read.id not in scope.bindings or not (None in definitions or is_deleted):
            return True
        reads = (r for r in scope.find_reads(read.id) if not scope.may_be_skipped(r))
        return any(
            scope.dominates(scope.get_statement(r), start) or self._always_runs(r) for r in reads
        )


def _get_proven_aspects(scope: Scope, node: ast.expr) -> Aspect:
    fact, aspects = prove_tensor(scope, node), Aspect.TYPE
    if fact and (fact.is_floating or isinstance(fact.dtype, str)):
        aspects |= Aspect.DTYPE
    return aspects | Aspect.RANK if fact and fact.rank is not None else aspects


def _is_array(scope: Scope, node: ast.expr) -> bool:
    is_numpy = any(value.type.startswith("numpy.") for value in scope.get_observations(node))
    return is_numpy or may_be_tensor(scope, node)


def _precedes(scope: Scope, binding: ast.AST, read: ast.Name) -> bool:
    statement = scope.get_statement(binding)
    return statement is not scope.get_statement(read) and Span.from_node(binding) < Span.from_node(
        read
    )


def _is_always_assigned(scope: Scope, node: ast.Attribute) -> bool:
    init = (
        scope.owner.get_method("__init__")
        if scope.owner and scope.get_own_attribute(node)
        else None
    )
    if not init:
        return False
    stores = [n for n in init.nodes_by_name.get(node.attr, ()) if init.get_own_attribute(n)]
    return any(map(init.is_always_evaluated, (*stores, *find_registered_buffers(init, node.attr))))


def _make_untestable_error(node: ast.expr) -> RewriteDeclinedError:
    return RewriteDeclinedError(
        f"the rewrite depends on the type, dtype and rank of `{ast.unparse(node)[:60]}`, which"
        " cannot be tested beforehand; assign it to a variable in an earlier statement"
    )
