"""Builds comprehensions over nested lists that compute what a small tensor's operations do."""

import ast
import itertools
from dataclasses import dataclass, replace

from compilefix.dataflow.definitions import find_variable_uses
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import find_names, is_same_code
from compilefix.syntax.templates import build_expression, build_name


@dataclass(frozen=True)
class TableAxis:
    """`[element for target in source]`, unbuilt so that operations fuse into one comprehension."""

    element: Table
    target: ast.expr
    source: ast.expr


type Table = TableAxis | ast.expr
"""An expression is a scalar."""


def get_table_rank(table: Table) -> int:
    return 1 + get_table_rank(table.element) if isinstance(table, TableAxis) else 0


def build_table_code(table: Table, *, copies: bool = False) -> ast.expr:
    """With `copies`, the code creates new lists that have no alias."""
    if not isinstance(table, TableAxis):
        return table
    is_identity = is_same_code(build_table_code(table.element), table.target)
    if is_identity and not (copies and get_table_rank(table) > 1):
        return build_expression(t"list({table.source})") if copies else table.source
    element = build_table_code(table.element, copies=copies)
    return build_expression(t"[{element} for {table.target} in {table.source}]")


def map_table(table: Table, function: str) -> Table:
    """Apply the function with the qualified name `function` to each scalar."""
    if not isinstance(table, TableAxis):
        return build_expression(t"{function}({table})")
    return replace(table, element=map_table(table.element, function))


def zip_tables(left: Table, right: Table, operator: ast.operator | ast.cmpop) -> Table:
    """Broadcasts by rank only: an axis of length 1 against a longer one raises."""
    if isinstance(left, TableAxis) and get_table_rank(left) > get_table_rank(right):
        return replace(left, element=zip_tables(left.element, right, operator))
    if isinstance(right, TableAxis) and get_table_rank(right) > get_table_rank(left):
        return replace(right, element=zip_tables(left, right.element, operator))
    if isinstance(left, TableAxis) and isinstance(right, TableAxis):
        element = zip_tables(left.element, right.element, operator)
        source = build_expression(t"zip({left.source}, {right.source}, strict=True)")
        return TableAxis(element, ast.Tuple([left.target, right.target]), source)
    first, second = build_table_code(left), build_table_code(right)
    if isinstance(operator, ast.cmpop):
        return ast.Compare(first, [operator], [second])
    return ast.BinOp(first, operator, second)


class TableBuilder:
    """The operations that need loop variables. Those that are in use are distinct."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._variables: set[str] = set()

    def wrap_list(self, source: ast.expr, rank: int) -> Table:
        if not rank:
            return source
        stem = "row" if rank > 1 else "size"
        name = source.id if isinstance(source, ast.Name) and source.id != "row" else "other"
        if rank == 1 and name.endswith("sizes"):
            target = self._create_variable(name.removesuffix("s"), stem, f"other_{stem}")
        else:
            target = self._create_variable(stem, f"{name.removesuffix('_row')}_{stem}")
        return TableAxis(self.wrap_list(target, rank - 1), target, source)

    def build_zeros(self, sizes: list[ast.expr]) -> Table:
        if not sizes:
            return ast.Constant(0)
        is_read = find_variable_uses(self._scope, "_")
        target = self._create_variable("unused") if is_read else build_name("_")
        source = build_expression(t"range({sizes[0]})")
        return TableAxis(self.build_zeros(sizes[1:]), target, source)

    def reduce_table(self, table: TableAxis, builtin: str, axis: int | None) -> Table:
        """`table` has one or two axes. An `axis` of None reduces all."""
        function = f"builtins.{builtin}"
        if not isinstance(table.element, TableAxis):
            return map_table(build_table_code(table), function)
        if axis == 0:
            column = self._create_variable("column", "other_column")
            source = build_expression(t"zip(*{build_table_code(table)}, strict=True)")
            self._release_variables(table)
            return TableAxis(map_table(column, function), column, source)
        by_row = replace(table, element=map_table(build_table_code(table.element), function))
        return by_row if axis else self.reduce_table(by_row, builtin, None)

    def index_table(self, table: TableAxis, index: ast.expr) -> Table:
        """`index` is an integer or a slice."""
        rank = get_table_rank(table) - (0 if isinstance(index, ast.Slice) else 1)
        return self.wrap_list(ast.Subscript(build_table_code(table), index), rank)

    def gather_table(self, table: TableAxis, indices: ast.expr) -> TableAxis:
        index = self._create_variable("index", "other_index")
        return TableAxis(self.index_table(table, index), index, indices)

    def _create_variable(self, *preferred: str) -> ast.Name:
        numbered = (f"{preferred[-1]}_{number}" for number in itertools.count(2))
        used = {*self._scope.nodes_by_name, *self._scope.bindings, *self._variables}
        name = next(n for n in itertools.chain(preferred, numbered) if n not in used)
        self._variables.add(name)
        return build_name(name)

    def _release_variables(self, table: Table) -> None:
        """The variables of a finished comprehension are local to it, and so can be reused."""
        while isinstance(table, TableAxis):
            self._variables -= {name.id for name in find_names(table.target)}
            table = table.element
