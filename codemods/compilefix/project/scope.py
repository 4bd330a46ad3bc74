"""The code of one function, or the top level of one file."""

import ast
from collections.abc import Container, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar, get_args

from compilefix.project import names
from compilefix.source.file import Place, Span
from compilefix.syntax.nodes import (
    CLOSURES,
    LOOPS,
    Comprehension,
    Function,
    get_last_name,
    is_generated,
    is_name,
)

if TYPE_CHECKING:
    from compilefix.project.classes import Class
    from compilefix.project.module import Module
    from compilefix.protocol.blockers import Blocker, Frame
    from compilefix.protocol.observations import Value
    from compilefix.syntax.index import NodeIndex

Node = TypeVar("Node", bound=ast.AST)


class Scope:
    """A function with everything nested in it, or a file without its functions' bodies.

    Nested functions and comprehensions share the outer table of bindings. That can only make a
    name look less certain than it is.
    """

    def __init__(self, module: Module, node: Function | ast.Module, owner: Class | None = None):
        self.module, self.node, self.owner = module, node, owner
        self.project = module.project
        self.function = None if isinstance(node, ast.Module) else node
        self.name = self.function.name if self.function else ""
        self._symbols: dict[ast.expr, names.Symbol | None] = {}
        self.resolved_names: dict[str, names.Symbol | None] = {}

    def __str__(self) -> str:
        return f"{self.owner.name}.{self.name}" if self.owner else self.name or self.module.name

    @cached_property
    def first_line(self) -> int:
        """The first line, including decorators."""
        nodes = (self.function, *self.function.decorator_list) if self.function else ()
        return min((node.lineno for node in nodes), default=1)

    # The tree

    @cached_property
    def _index(self) -> NodeIndex:
        return self.module.syntax.get_index(self.node)

    def find_nodes(self, kind: type[Node]) -> list[Node]:
        """Return the nodes of type `kind` in pre-order."""
        return self._index.by_type.get(kind) or []

    def contains_node(self, node: ast.AST) -> bool:
        return node in self._index.parents

    def get_parent(self, node: ast.AST) -> ast.AST:
        return self._index.parents[node]

    def get_ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        """Yield the ancestors of `node` within this scope, innermost first."""
        parents = self._index.parents
        while (node := parents[node]) is not self.node:
            yield node

    def get_statement(self, node: ast.AST) -> ast.stmt:
        while not isinstance(node, ast.stmt):
            node = self.get_parent(node)
        return node

    def get_block(self, statement: ast.stmt) -> list[ast.stmt]:
        return self._index.blocks[statement]

    def get_enclosing_function(self, node: ast.AST) -> ast.AST:
        """Return the innermost `def` around `node`, which may be nested in this scope."""
        ancestors = () if node is self.node else self.get_ancestors(node)
        return next((outer for outer in ancestors if isinstance(outer, Function)), self.node)

    def is_deeper_than(self, levels: int) -> bool:
        return len(self._index.parents) > levels and self._index.depth > levels

    def get_call(self, node: ast.AST) -> ast.Call | None:
        """Return the call whose callee is `node`."""
        parent = self.get_parent(node)
        return parent if isinstance(parent, ast.Call) and parent.func is node else None

    def get_location(self, node: ast.AST) -> Place:
        return self.module.source.get_location(node)

    # Control flow

    def dominates(self, statement: ast.stmt, node: ast.AST) -> bool:
        """Return whether `statement` is executed on every path to `node`."""
        start, end = (
            Span.from_node(statement)[2:],
            Span.from_node(self.get_block(statement)[-1])[2:],
        )
        return start <= Span.from_node(self.get_statement(node))[:2] < end

    def is_in_closure(self, node: ast.AST) -> bool:
        return node in self._closure_nodes

    @cached_property
    def _closure_nodes(self) -> set[ast.AST]:
        closures = (
            c for kind in get_args(CLOSURES) for c in self.find_nodes(kind) if c is not self.node
        )
        return {
            node for c in closures for part in ast.iter_child_nodes(c) for node in ast.walk(part)
        }

    def is_in_try(self, node: ast.AST) -> bool:
        return any(hasattr(outer, "finalbody") for outer in self.get_ancestors(node))

    def is_in_loop(self, node: ast.AST) -> bool:
        return any(isinstance(outer, LOOPS) for outer in self.get_ancestors(node))

    def is_evaluated_first(self, node: ast.expr) -> bool:
        """Return whether `node` can be hoisted before its statement without reordering effects."""
        statement, start = self.get_statement(node), Span.from_node(node)[:2]
        parts = (part for part in ast.walk(statement) if isinstance(part, ast.expr))
        earlier = (part for part in parts if Span.from_node(part)[2:] <= start)
        plain = ast.Name | ast.Attribute | ast.Constant | ast.Tuple
        is_header = isinstance(statement, Function | ast.ClassDef)
        return not (is_header or self.may_be_skipped(node)) and all(
            isinstance(part, plain) for part in earlier
        )

    def may_be_skipped(self, node: ast.AST) -> bool:
        """Return whether the statement of `node` can run without evaluating it exactly once."""
        for outer in self.get_ancestors(node):
            if isinstance(outer, ast.Lambda | Comprehension | ast.While):
                return True
            if isinstance(outer, ast.IfExp | ast.Assert) and node is not outer.test:
                return True
            if isinstance(outer, ast.BoolOp) and node is not outer.values[0]:
                return True
            if isinstance(outer, ast.Compare) and node in outer.comparators[1:]:
                return True
            if isinstance(outer, ast.stmt):
                break
            node = outer
        return False

    def is_always_evaluated(self, node: ast.AST) -> bool:
        """Return whether every call that returns has evaluated `node`."""
        statement = self.get_statement(node)
        if self.get_parent(statement) is not self.node or self.may_be_skipped(node):
            return False
        return not any(
            Span.from_node(return_statement) < Span.from_node(statement)
            for return_statement in self.find_nodes(ast.Return)
        )

    # Parameters

    @cached_property
    def decorators(self) -> list[str]:
        nodes = self.function.decorator_list if self.function else []
        called = (node.func if isinstance(node, ast.Call) else node for node in nodes)
        return [
            self.module.top.get_qualified_name(node) or get_last_name(node) or "" for node in called
        ]

    @cached_property
    def positional_parameters(self) -> list[ast.arg]:
        """The positional parameters, without `self`."""
        if not self.function:
            return []
        bound = self.owner is not None and "builtins.staticmethod" not in self.decorators
        return [*self.function.args.posonlyargs, *self.function.args.args][bound:]

    @cached_property
    def parameters(self) -> list[ast.arg]:
        return (
            [*self.positional_parameters, *self.function.args.kwonlyargs] if self.function else []
        )

    def get_default(self, parameter: ast.arg) -> ast.expr | None:
        assert self.function
        arguments = self.function.args
        reversed_parameters = reversed([*arguments.posonlyargs, *arguments.args])
        defaults = dict(zip(reversed_parameters, reversed(arguments.defaults), strict=False))
        return (defaults | dict(zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True))).get(
            parameter
        )

    @cached_property
    def self_name(self) -> str | None:
        """The name of a method's instance parameter, if it is never rebound."""
        if not (self.function and self.owner):
            return None
        if {"builtins.staticmethod", "builtins.classmethod"} & set(self.decorators):
            return None
        first = [*self.function.args.posonlyargs, *self.function.args.args][:1]
        return first[0].arg if first and len(self.bindings[first[0].arg]) == 1 else None

    def get_own_attribute(self, node: ast.AST | None) -> str | None:
        """Return `x` if `node` is `self.x`."""
        if isinstance(node, ast.Attribute) and is_name(node.value, self.self_name):
            return node.attr
        return None

    # Names

    @property
    def bindings(self) -> dict[str, list[ast.AST]]:
        """The nodes that bind or delete each name."""
        return self._index.bindings

    @property
    def nodes_by_name(self) -> dict[str, list[ast.Name | ast.Attribute]]:
        """The variable and attribute nodes, by identifier."""
        return self._index.nodes_by_name

    def find_reads(self, name: str) -> list[ast.Name]:
        variables = (
            node for node in self.nodes_by_name.get(name, ()) if isinstance(node, ast.Name)
        )
        return [node for node in variables if isinstance(node.ctx, ast.Load)]

    def get_assigned_value(self, target: ast.AST | None) -> ast.expr | None:
        """Return the assigned value if `target` is the only target of an assignment."""
        statement = self.get_parent(target) if target else None
        if isinstance(statement, ast.Assign) and statement.targets == [target]:
            return statement.value
        if isinstance(statement, ast.AnnAssign) and statement.target is target:
            return statement.value
        return None

    def get_assignment_target(self, value: ast.expr) -> ast.expr | None:
        """Return the target if `value` is the value of an assignment with one target."""
        statement = self.get_parent(value)
        if isinstance(statement, ast.Assign) and len(statement.targets) == 1:
            return statement.targets[0] if statement.value is value else None
        if isinstance(statement, ast.AnnAssign) and statement.value is value:
            return statement.target
        return None

    def resolve_symbol(self, node: ast.expr) -> names.Symbol | None:
        """Return the symbol that the name or dotted name `node` refers to."""
        if node not in self._symbols:
            self._symbols[node] = names.resolve_expression(self, node)
        return self._symbols[node]

    def get_qualified_name(self, node: ast.expr) -> str | None:
        """Return the dotted name of a library symbol, such as `torch.nn.ReLU`."""
        symbol = self._symbols[node] if node in self._symbols else self.resolve_symbol(node)
        return symbol if isinstance(symbol, str) else None

    # Run-time observations

    def contains_frame(self, frame: Frame) -> bool:
        """Return whether the traceback `frame` is in this function."""
        is_within = self.first_line <= frame.line <= Span.from_node(self.node).end_line
        return is_within and frame.path == str(self.module.path)

    def contains_blocker(self, blocker: Blocker) -> bool:
        return any(map(self.contains_frame, blocker.stack[-1:]))

    def has_blocker_at(self, lines: Container[int], blocker: Blocker) -> bool:
        """Return whether the innermost frame of `blocker` is on one of `lines` of this function."""
        return any(
            self.contains_frame(frame) and frame.line in lines for frame in blocker.stack[-1:]
        )

    def has_run(self, node: ast.AST, observed: Container[tuple[int, int, int, int]]) -> bool:
        """Return whether `node` is in `observed`.

        A statement is represented by its first computed expression, or else by its function.
        """
        if isinstance(node, ast.stmt):
            parts = (part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr))
            values = (
                p for p in parts if not isinstance(getattr(p, "ctx", None), ast.Store | ast.Del)
            )
            computed = (p for p in values if not isinstance(p, ast.Constant | ast.JoinedStr))
            node = next(computed, None) or self.get_enclosing_function(node)
        return hasattr(node, "lineno") and Span.from_node(node) in observed

    def get_observations(self, node: ast.AST) -> tuple[Value, ...]:
        """Return the values that were observed at `node` in validation; empty if it did not run."""
        observed = self.module.observed
        return observed.get(Span.from_node(node), ()) if observed and not is_generated(node) else ()
