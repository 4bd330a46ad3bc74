"""Turns a function's tensor arithmetic on sizes into arithmetic on lists of integers.

Every table holds integers, which a float32 tensor of sizes holds exactly too.
"""

import ast
from dataclasses import replace

from compilefix.analysis.modes import require_no_script
from compilefix.analysis.sizes import (
    get_integer_data,
    is_call_of,
    is_size_argument,
    require_proven_sizes,
)
from compilefix.dataflow.facts import INTEGER_OPERATORS
from compilefix.dataflow.observations import (
    get_observed_dtypes,
    get_observed_rank,
    get_observed_shapes,
    is_observed_as,
    is_observed_integer,
)
from compilefix.dataflow.operations import get_operation
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import (
    find_names,
    get_indices,
    get_keyword,
    get_last_name,
    get_method_name,
    get_number,
    is_full_slice,
    is_pure,
    is_store,
)
from compilefix.syntax.templates import Statements, build_name
from compilefix.torch_model.types import TENSOR
from compilefix.transforms.draft import Draft
from compilefix.transforms.sizes.nested_lists import (
    Table,
    TableAxis,
    TableBuilder,
    build_table_code,
    get_table_rank,
    map_table,
    zip_tables,
)

INTEGER_DTYPES = {"int32", "int64"}
NORMALISED_AXES: dict[float | None, int] = {0: 0, 1: 1, -1: 1}
UNSUPPORTED_USE = "the sizes have a use in which a list cannot replace the tensor"


def convert_size_tables(creation: ast.Call, draft: Draft) -> str:
    scope = draft.scope
    require_no_script(scope)
    draft.require_torch((2, 9), "Python may lack zip(strict=True)")
    tables = SizeTables(scope, creation)
    require_proven_sizes(scope, *tables.operands)
    for statement, store in tables.stores.items():
        draft.replace_statement(statement, store)
    for node, code in tables.expressions.items():
        parent = scope.get_parent(node)
        if isinstance(parent, ast.AnnAssign) and isinstance(parent.target, ast.Name):
            draft.replace_statement(parent, t"{parent.target} = {code}")
        else:
            draft.replace(node, code)
    return "the sizes are computed in Python lists"


class SizeTables:
    """Follows the tensor `creation` through its function. Declines unless all uses are sizes."""

    def __init__(self, scope: Scope, creation: ast.Call) -> None:
        self.scope = scope
        self.expressions: dict[ast.expr, ast.expr] = {}
        self.stores: dict[ast.stmt, Statements] = {}
        self.operands: list[ast.expr] = []
        """The Python values that the arithmetic assumes to be integers."""
        self._variables: set[str] = set()
        self._reused: list[ast.expr] = []
        self._pending: list[ast.expr] = [creation]
        while self._pending:
            self._builder = TableBuilder(scope)
            self._convert_use(self._pending.pop())
        # Code that is reused unchanged must not read a variable that has become a list.
        if any(map(self._reads_table, self._reused)):
            raise RewriteDeclinedError(UNSUPPORTED_USE)

    def _convert_use(self, node: ast.expr) -> None:
        scope, statement = self.scope, self.scope.get_statement(node)
        while not self._is_sink(node) and isinstance(outer := scope.get_parent(node), ast.expr):
            node = outer
        if any(isinstance(o, ast.Lambda | ast.FunctionDef) for o in scope.get_ancestors(node)):
            raise RewriteDeclinedError(UNSUPPORTED_USE)
        if self._is_sink(node):
            self.expressions[node] = self._convert_sink(node)
        elif isinstance(target := scope.get_assignment_target(node), ast.Name):
            self.expressions[node] = build_table_code(self._convert_value(node), copies=True)
            self._require_unaliased(node, target)
            self._add_variable(target.id)
        elif isinstance(statement, ast.Assign) and not statement.targets[1:]:
            self.stores[statement] = self._convert_store(statement.targets[0], statement.value)
        else:
            raise RewriteDeclinedError(UNSUPPORTED_USE)

    def _add_variable(self, variable: str) -> None:
        """A variable becomes a list at all of its bindings and reads."""
        if variable not in self._variables:
            self._variables.add(variable)
            for binding in self.scope.bindings[variable]:
                if not (value := self.scope.get_assigned_value(binding)):
                    raise RewriteDeclinedError(UNSUPPORTED_USE)
                self._pending.append(value)
            self._pending += self.scope.find_reads(variable)

    def _require_unaliased(self, value: ast.expr, target: ast.Name) -> None:
        """Lists are copied where tensors are viewed, so a write would not reach the alias."""
        is_new = isinstance(value, ast.BinOp) or not self._reads_table(value)
        stores = filter(is_store, self.scope.find_nodes(ast.Subscript))
        written = {get_last_name(store.value) for store in stores}
        if not is_new and written & {name.id for name in (target, *find_names(value))}:
            raise RewriteDeclinedError(
                f"`{target.id}` may share its memory with a tensor that is written to"
            )

    def _reads_table(self, node: ast.expr) -> bool:
        return any(name.id in self._variables for name in find_names(node))

    def _reuse_code(self, node: ast.expr) -> ast.expr:
        """Return `node`, a Python value, which may now be evaluated once for each element."""
        calls = (part for part in ast.walk(node) if isinstance(part, ast.Call))
        is_range = is_call_of(self.scope, node, "builtins.range")
        if not all(is_pure(call) or (call is node and is_range) for call in calls):
            raise RewriteDeclinedError(UNSUPPORTED_USE)
        self._reused.append(node)
        return node

    # Sinks: the expressions that convert a table to a Python value

    def _is_sink(self, node: ast.expr) -> bool:
        scope = self.scope
        if is_call_of(scope, node, "builtins.int") or get_method_name(node) in ("item", "tolist"):
            return True
        is_integer = get_observed_rank(scope, node) == 0 and self._has_integer_dtype(node)
        return self._is_tested(node) or (is_integer and is_size_argument(scope, node))

    def _is_tested(self, node: ast.expr) -> bool:
        outer = self.scope.get_parent(node)
        if isinstance(outer, ast.BoolOp) or isinstance(getattr(outer, "op", None), ast.Not):
            return isinstance(outer, ast.expr) and self._is_tested(outer)
        return getattr(outer, "test", None) is node

    def _has_integer_dtype(self, node: ast.expr) -> bool:
        return get_observed_dtypes(self.scope, node) in ({dtype} for dtype in INTEGER_DTYPES)

    def _convert_sink(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Call(ast.Attribute(tensor, "tolist"), [], []) if self._has_integer_dtype(
                tensor
            ):
                is_copied = is_call_of(self.scope, self.scope.get_parent(node), "builtins.tuple")
                return build_table_code(self._convert_value(tensor), copies=not is_copied)
            case ast.Call(ast.Attribute(tensor, "item"), [], []) if self._has_integer_dtype(tensor):
                return _require_scalar(self._convert_value(tensor))
            case ast.Call(_, [tensor], []) if is_call_of(self.scope, node, "builtins.int"):
                return _require_scalar(self._convert_value(tensor))
        convert = self._convert_condition if self._is_tested(node) else self._convert_value
        return _require_scalar(convert(node))

    def _convert_condition(self, node: ast.expr) -> Table:
        operation = get_operation(self.scope, node)
        if isinstance(node, ast.Compare) and operation.name == "compare":
            return self._convert_binary(node.left, node.comparators[0], node.ops[0])
        if operation.name in ("any", "all") and len(operation.operands) == 1:
            table = self._convert_condition(operation.operands[0])
            if isinstance(table, TableAxis):
                return self._builder.reduce_table(table, operation.name, None)
            return table
        return self._convert_value(node)

    def _convert_store(self, target: ast.expr, value: ast.expr) -> Statements:
        match target:
            case ast.Subscript(ast.Name(name) as variable) if all(
                read.id != name for read in find_names(value)
            ):
                self._add_variable(name)
            case _:
                raise RewriteDeclinedError(UNSUPPORTED_USE)
        table, new = self._convert_value(variable), self._convert_value(value)
        *rows, last = get_indices(target)
        # Only an extended slice raises for a list of another length.
        is_extended = isinstance(last, ast.Slice) and getattr(last.step, "value", 1) != 1
        rank = get_table_rank(new)
        is_supported = (
            (rank == is_extended + len(rows) or not (rank or is_extended))
            and (is_extended or is_observed_integer(self.scope, last))
            and get_table_rank(table) == len(rows) + 1
            and all(map(is_full_slice, rows))
        )
        if not is_supported:
            raise RewriteDeclinedError(UNSUPPORTED_USE)
        index = self._reuse_code(last)
        if not (rows and isinstance(table, TableAxis)):
            return t"{name}[{index}] = {build_table_code(new)}"
        row = table.target
        if not isinstance(new, TableAxis):
            return t"for {row} in {name}:\n    {row}[{index}] = {new}"
        return t"""
            for {row}, {new.target} in zip({name}, {new.source}, strict=True):
                {row}[{index}] = {build_table_code(new.element)}
        """

    # Values

    def _convert_value(self, node: ast.expr) -> Table:
        scope = self.scope
        if is_observed_integer(scope, node):
            self.operands.append(node)
            return self._reuse_code(node)
        rank, dtypes = get_observed_rank(scope, node), get_observed_dtypes(scope, node)
        if rank is None or rank > 2 or not dtypes <= {*INTEGER_DTYPES, "float32"}:
            raise RewriteDeclinedError(UNSUPPORTED_USE)
        match node:
            case ast.Name(name) if is_observed_as(scope, node, TENSOR) and name in scope.bindings:
                self._add_variable(name)
                return self._builder.wrap_list(build_name(name), rank)
            case ast.BinOp(left, operator, right) if isinstance(operator, INTEGER_OPERATORS):
                return self._convert_binary(left, right, operator)
            case ast.Subscript(call, ast.Constant(0)) | ast.Attribute(call, "values") if (
                isinstance(call, ast.Call)
                and get_operation(scope, call).name in ("max", "min")
                and not is_observed_as(scope, call, TENSOR)
            ):
                return self._convert_reduction(call)
            case ast.Subscript(tensor):
                return self._apply_indices(self._convert_value(tensor), get_indices(node))
            case ast.Call() if is_observed_as(scope, node, TENSOR):
                return self._convert_call(node, rank)
        raise RewriteDeclinedError(UNSUPPORTED_USE)

    def _convert_call(self, call: ast.Call, rank: int) -> Table:
        scope, operation = self.scope, get_operation(self.scope, call)
        if sizes := get_integer_data(scope, call):
            self.operands.append(sizes)
            match self._reuse_code(sizes):
                case ast.ListComp(row, [ast.comprehension(target, source, [])]) if (
                    rank == 2 and scope.get_assignment_target(call)
                ):
                    return TableAxis(self._builder.wrap_list(row, 1), target, source)
            return self._builder.wrap_list(sizes, rank)
        match operation.name, operation.operands:
            case "zeros", _ if len(call.args) == rank and not get_keyword(call, "requires_grad"):
                shape = [_require_scalar(self._convert_value(size)) for size in call.args]
                return self._builder.build_zeros(shape)
            case "ceil" | "floor", [ast.BinOp(left, ast.Div(), right)]:
                quotient = self._convert_binary(left, right, ast.Div())
                return map_table(quotient, f"math.{operation.name}")
            case "long" | "int", [tensor]:
                return self._convert_value(tensor)
            case "abs", [tensor]:
                return map_table(self._convert_value(tensor), "builtins.abs")
            case "max" | "min" | "amax" | "amin" | "sum", _:
                return self._convert_reduction(call)
        raise RewriteDeclinedError(UNSUPPORTED_USE)

    def _convert_binary(
        self, left: ast.expr, right: ast.expr, operator: ast.operator | ast.cmpop
    ) -> Table:
        shapes = get_observed_shapes(self.scope, left) | get_observed_shapes(self.scope, right)
        axes = list(zip(*(shape[::-1] for shape in shapes if shape), strict=False))
        if any(len(set(sizes)) > 1 for sizes in axes):
            raise RewriteDeclinedError("an axis of length 1 is broadcast")
        are_tables = all(get_observed_rank(self.scope, operand) for operand in (left, right))
        if are_tables and any(set(sizes) == {1} for sizes in axes):
            raise RewriteDeclinedError("an axis of length 1 may be broadcast in another call")
        return zip_tables(self._convert_value(left), self._convert_value(right), operator)

    def _convert_reduction(self, call: ast.Call) -> Table:
        operation = get_operation(self.scope, call)
        tensor, *options = operation.operands
        table, axis = self._convert_value(tensor), None
        if options and options in ([get_keyword(call, "dim")], call.args[-1:]):
            axis = NORMALISED_AXES.get(get_number(options[0]))
        if not isinstance(table, TableAxis) or (options and axis is None):
            raise RewriteDeclinedError(UNSUPPORTED_USE)
        return self._builder.reduce_table(table, operation.name.removeprefix("a"), axis)

    def _apply_indices(self, table: Table, indices: list[ast.expr]) -> Table:
        if not indices:
            return table
        first, *rest = indices
        if not isinstance(table, TableAxis):
            raise RewriteDeclinedError(UNSUPPORTED_USE)
        if is_observed_integer(self.scope, first):
            return self._apply_indices(
                self._builder.index_table(table, self._reuse_code(first)), rest
            )
        selected: Table
        if is_full_slice(first):
            selected = table
        elif isinstance(first, ast.Slice):
            selected = self._builder.index_table(table, self._reuse_code(first))
        elif is_observed_as(self.scope, first, "builtins.range") and not rest:
            selected = self._builder.gather_table(table, self._reuse_code(first))
        else:
            raise RewriteDeclinedError(UNSUPPORTED_USE)
        assert isinstance(selected, TableAxis)
        return replace(selected, element=self._apply_indices(selected.element, rest))


def _require_scalar(table: Table) -> ast.expr:
    if isinstance(table, TableAxis):
        raise RewriteDeclinedError(UNSUPPORTED_USE)
    return table
