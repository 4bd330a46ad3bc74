"""Moves a check of tensor values into the graph.

Compiled runs raise the original exception from a custom operator, on the host. An exported program
gets `torch._assert_async`, so that it loads without the source.
"""

import ast
import re
from collections.abc import Callable, Iterator, Sequence

from compilefix.analysis.conditions import depends_on_values
from compilefix.analysis.handlers import find_exception_handler
from compilefix.analysis.modes import IS_EXPORTING
from compilefix.dataflow.aliases import find_mutated_values, may_alias_input
from compilefix.dataflow.definitions import get_variable_value, walk_through_variables
from compilefix.dataflow.observations import has_observed_dtype
from compilefix.dataflow.operations import get_operation
from compilefix.errors import RewriteDeclinedError
from compilefix.project.call_graph import find_call_tree, find_layer_types
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import get_string, quote_code, split_method_call
from compilefix.syntax.templates import (
    Expression,
    Statements,
    build_if,
    build_name,
    build_statements,
)
from compilefix.transforms.assertions import build_device_assertion
from compilefix.transforms.draft import Draft
from compilefix.transforms.effects.messages import build_operator_call, require_observations
from compilefix.transforms.forks.assumptions import Aspect
from compilefix.transforms.forks.mode_tests import build_mode_query
from compilefix.transforms.if_conversion.conditions import ConditionBuilder
from compilefix.transforms.simplifier import negate_condition

INTEGER_CASTS = ("long", "int", "bucketize", "searchsorted")
CONTAINER_MUTATIONS = ("append", "appendleft", "extend", "insert", "update", "setdefault", "clear")
STATEFUL_NORMS = re.compile(r"BatchNorm|batch_norm|SpectralNorm|spectral_norm")

type FailureBuilder = Callable[[ast.expr], list[ast.stmt]]
"""Takes a boolean tensor, and returns statements that fail if it is true."""


def build_outlined_raise(
    draft: Draft, failed: Expression, statements: Statements, export_message: str
) -> list[ast.stmt]:
    """Return code that runs `statements`, which end in `raise`, in an operator if `failed`."""
    name = draft.create_variable("failed")
    call = build_operator_call(
        draft, build_statements(statements), condition=build_name(name), stem="_raise_if"
    )
    assertion = build_device_assertion(draft, t"~{name}", export_message)
    fork = build_if(build_mode_query(draft, IS_EXPORTING), assertion, call)
    return build_statements([t"{name} = {failed}", fork])


def require_no_handler(scope: Scope, statement: ast.stmt, error: ast.expr) -> None:
    """Decline if the project may catch the exception class `error` from `statement`."""
    if handler := find_exception_handler(scope, statement, error):
        raise RewriteDeclinedError(f"{handler} may catch its {ast.unparse(error)}")


def require_host_check(draft: Draft, test: ast.expr) -> None:
    """Decline unless an operator can replace the check of `test` without a difference."""
    scope = draft.scope
    require_observations(scope)
    draft.require_torch((2, 13), "operators with effects are not known to work")
    tree = find_call_tree(scope)
    if _reads_integers(scope, test) or any(map(_may_compute_indices, tree)):
        raise RewriteDeclinedError(
            "it may protect an index, which Inductor can use before the check has run"
        )
    if state := next(filter(None, map(_find_written_state, tree)), None):
        raise RewriteDeclinedError(
            f"a graph that raises may lose a write to {state}, or make it too early"
        )


def _may_compute_indices(scope: Scope) -> bool:
    """Return whether `scope` may cast floats to integers."""
    for call in scope.find_nodes(ast.Call):
        receiver, method = split_method_call(call) or (call, "")
        is_cast = method in ("to", "type") and has_observed_dtype(scope, call, "int")
        if (is_cast or method in INTEGER_CASTS) and not has_observed_dtype(
            scope, receiver, "int", "bool"
        ):
            return True
    return False


def _find_written_state(scope: Scope) -> str | None:
    """Return a description of state that `scope` mutates and that outlives the call."""
    stores = [node for node in scope.find_nodes(ast.Attribute) if isinstance(node.ctx, ast.Store)]
    method_calls = filter(None, map(split_method_call, scope.find_nodes(ast.Call)))
    containers = [receiver for receiver, method in method_calls if method in CONTAINER_MUTATIONS]
    for target in (*stores, *containers, *find_mutated_values(scope)):
        if may_alias_input(scope, target):
            return quote_code(target)
    for declaration in scope.find_nodes(ast.Global):
        return f"the global variable {declaration.names[0]}"
    constructor = scope.owner.get_method("__init__") if scope.owner else None
    names = [*find_layer_types(scope), *scope.nodes_by_name]
    if constructor:  # it may choose the class by a string, or pass it to another constructor
        names += [
            *constructor.nodes_by_name,
            *filter(None, map(get_string, ast.walk(constructor.node))),
        ]
    norm = next(filter(None, map(STATEFUL_NORMS.search, names)), None)
    return f"the running statistics of a {norm[0]}" if norm else None


def _reads_integers(scope: Scope, test: ast.expr) -> bool:
    """Return whether `test` depends on an integer tensor. A count of booleans is no index."""
    return any(
        has_observed_dtype(scope, node, "int")
        and not get_variable_value(scope, node)
        and get_operation(scope, node).name not in ("sum", "count_nonzero")
        for node in walk_through_variables(scope, [test])
    )


def _negate_test(test: ast.expr) -> Expression:
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            return operand
        case ast.Compare(left, [ast.Is()], [right]):
            return t"{left} is not {right}"
        case ast.Compare(left, [ast.IsNot()], [right]):
            return t"{left} is {right}"
    return t"not {test}"


class CheckWriter(ConditionBuilder):
    """Splits a test into what Python can decide while tracing, and what stays in the graph."""

    def __init__(
        self, draft: Draft, python_failure: Sequence[ast.stmt], build_failure: FailureBuilder
    ) -> None:
        super().__init__(draft)
        self._python_failure, self._build_failure = python_failure, build_failure

    def build_checks(self, test: ast.expr, expected: bool) -> Iterator[ast.stmt]:
        """Yield statements that fail unless the truth value of `test` is `expected`."""
        match test:
            case _ if not depends_on_values(self.scope, test):
                yield build_if(_negate_test(test) if expected else test, self._python_failure)
            case ast.UnaryOp(ast.Not(), operand):
                yield from self.build_checks(operand, not expected)
            case ast.BoolOp(operator, parts) if isinstance(operator, ast.And) == expected:
                for index, part in enumerate(parts):
                    if any(depends_on_values(self.scope, earlier) for earlier in parts[:index]):
                        self.require_skippable(part)
                    yield from self.build_checks(part, expected)
            case ast.BoolOp(operator, [first, *rest]) if not depends_on_values(self.scope, first):
                if not self.scope.get_observations(first) and not isinstance(first, ast.Compare):
                    raise RewriteDeclinedError(f"{quote_code(first)} may be a tensor")
                remainder = ast.BoolOp(operator, rest) if rest[1:] else rest[0]
                is_undecided = _negate_test(first) if expected else first
                yield build_if(is_undecided, self.build_checks(remainder, expected))
            case _:
                self.draft.assume(test, aspects=Aspect.DTYPE)
                condition = self.build_condition(test)
                yield from self._build_failure(
                    negate_condition(condition) if expected else condition
                )

    def is_scalar(self, tensor: ast.expr) -> bool:
        """A check takes one element in any shape, unless the test converts it to a number."""
        is_converted = isinstance(self.scope.get_parent(tensor), ast.Attribute | ast.Call)
        return not is_converted or super().is_scalar(tensor)
