"""The statements that make a tensor from Python values alone, such as a mask from `torch.eye`."""

import ast

from compilefix.analysis.modes import is_captured_only, is_eager_only
from compilefix.dataflow.aliases import find_mutated_values
from compilefix.dataflow.definitions import get_definition, is_rebound
from compilefix.dataflow.effects import is_pure_call
from compilefix.dataflow.observations import is_observed_as
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.source.file import Span
from compilefix.syntax.nodes import find_names, get_last_name, is_literal, is_name, is_pure
from compilefix.torch_model.types import NUMBERS

UNKNOWN_COUNT = "the number of rows is not known beforehand"
PLAIN_TYPES = (
    *NUMBERS,
    "builtins.bool",
    "builtins.str",
    "torch.Size",
    "torch.device",
    "torch.dtype",
)
DETERMINISTIC_WRITES = ("fill_", "fill_diagonal_", "triu_", "tril_")


class ConstantTensor:
    """Declines if the value of `node` depends on a tensor from elsewhere, or on random numbers."""

    def __init__(self, scope: Scope, node: ast.expr) -> None:
        self._scope, self._end = scope, scope.get_statement(node)
        self.inputs: list[ast.expr] = []
        """The Python values that it needs. Each is unchanged when `node` is evaluated."""
        self._statements: set[ast.stmt] = set()
        self._visit(node)
        self.statements = sorted(self._statements, key=Span.from_node)

    def _visit(self, node: ast.AST) -> None:
        scope = self._scope
        if isinstance(node, ast.expr) and (is_literal(node) or scope.get_qualified_name(node)):
            return
        if isinstance(node, ast.expr) and self._is_input(node):
            self.inputs.append(node)
        elif isinstance(node, ast.Name):
            self._add_statements(node)
        elif isinstance(node, ast.Call) and not self._is_deterministic(node):
            raise RewriteDeclinedError(UNKNOWN_COUNT)
        else:
            for part in ast.iter_child_nodes(node):
                self._visit(part)

    def _is_deterministic(self, call: ast.Call) -> bool:
        name = get_last_name(call.func)
        return name in DETERMINISTIC_WRITES or (
            is_pure_call(self._scope, call) and name != "empty_like"
        )

    def _is_input(self, node: ast.expr) -> bool:
        scope, names = self._scope, list(find_names(node))
        if (
            isinstance(node, ast.Attribute)
            and isinstance(node.value, ast.Name)
            and node.attr == "device"
        ):
            return True  # no count depends on it, even if the name has another tensor by now
        return (
            is_observed_as(scope, node, *PLAIN_TYPES)
            and is_pure(node)
            and not isinstance(node, ast.BinOp)
            and all(get_definition(scope, name) or scope.get_qualified_name(name) for name in names)
            and not any(is_rebound(scope, name.id, node, self._end) for name in names)
        )

    def _add_statements(self, name: ast.Name) -> None:
        scope, end = self._scope, self._end
        bindings = scope.bindings.get(name.id, [])
        if not bindings or not all(isinstance(binding, ast.Name) for binding in bindings):
            raise RewriteDeclinedError(UNKNOWN_COUNT)
        writes = (node for node in find_mutated_values(scope) if is_name(node, name.id))
        for statement in map(scope.get_statement, (*bindings, *writes)):
            is_later = Span.from_node(statement) >= Span.from_node(end) and not scope.is_in_loop(
                statement
            )
            if statement in self._statements or is_later or is_captured_only(scope, statement):
                continue
            outer = scope.get_parent(statement) if is_eager_only(scope, statement) else statement
            is_simple = isinstance(statement, ast.Assign | ast.AugAssign | ast.Expr)
            if not (is_simple and scope.dominates(scope.get_statement(outer), end)):
                raise RewriteDeclinedError(UNKNOWN_COUNT)
            self._statements.add(statement)
            self._visit(statement)
