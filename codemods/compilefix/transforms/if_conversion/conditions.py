"""Translates a Python test into a boolean tensor of rank 0."""

import ast
import functools
from collections.abc import Iterable, Sequence
from itertools import pairwise

from compilefix.analysis.conditions import (
    NUMBER_TESTS,
    depends_on_values,
    get_converted_tensor,
    get_python_reduction,
)
from compilefix.dataflow.effects import require_speculatable
from compilefix.dataflow.observations import (
    get_observed_rank,
    has_observed_dtype,
    is_observed_as,
    is_observed_integer,
)
from compilefix.dataflow.operations import (
    Operation,
    get_operation,
    is_observed_boolean,
    is_observed_tensor,
)
from compilefix.errors import RewriteDeclinedError
from compilefix.syntax.nodes import get_child_expressions, get_number, quote_code
from compilefix.syntax.templates import build_expression
from compilefix.transforms.draft import Draft
from compilefix.transforms.simplifier import negate_condition

TENSOR_COMPARISONS = ("equal", "allclose")
MAX_EXACT_INTEGER = 127
"""Every dtype holds the integers from 0 to this one exactly."""


def combine_conditions(
    conditions: Iterable[ast.expr], operator: ast.operator | None = None
) -> ast.expr:
    """Join boolean tensors with `operator`, by default `&`."""
    return functools.reduce(lambda a, b: ast.BinOp(a, operator or ast.BitAnd(), b), conditions)


class ConditionBuilder:
    def __init__(self, draft: Draft) -> None:
        self.draft, self.scope = draft, draft.scope

    def translate_operand(self, node: ast.expr) -> ast.expr:
        """Return the code for a part of the test that keeps its type."""
        return node

    def speculate(self, node: ast.expr) -> None:
        """Record an operand that Python would have short-circuited."""
        self.draft.speculate([node])

    def is_scalar(self, tensor: ast.expr) -> bool:
        operation = get_operation(self.scope, tensor)
        is_reduced = operation.name in ("any", "all") and len(operation.operands) == 1
        return is_reduced or get_observed_rank(self.scope, tensor) == 0

    def build_condition(self, test: ast.expr) -> ast.expr:
        scope, operation = self.scope, get_operation(self.scope, test)
        if reduction := get_python_reduction(scope, test):
            return self._build_reduction(test, *reduction)
        match test:
            case ast.Call() if operation.name in TENSOR_COMPARISONS:
                return self._build_tensor_comparison(test, operation)
            case ast.BoolOp(operator, parts):
                return self.join_tests(parts, ast.BitOr() if isinstance(operator, ast.Or) else None)
            case ast.UnaryOp(ast.Not(), operand):
                return negate_condition(self.build_condition(operand))
            case ast.Call(function, [operand], []):
                name = scope.get_qualified_name(function) or ""
                if name == "builtins.bool":
                    return self.build_condition(operand)
                if name in NUMBER_TESTS:
                    method = name.removeprefix("math.")
                    return build_expression(t"{self._build_scalar(operand)}.{method}()")
            case ast.Compare(_, _, others) if others[1:] or not is_observed_tensor(scope, test):
                return self._build_comparisons(test)
        scalar = self._build_scalar(test)
        is_boolean = is_observed_boolean(scope, get_converted_tensor(scope, test) or test)
        return scalar if is_boolean else build_expression(t"{scalar} != 0")

    def join_tests(
        self, tests: Sequence[ast.expr], operator: ast.operator | None = None
    ) -> ast.expr:
        """Unlike `and` and `or`, `&` and `|` evaluate every operand."""
        for later in tests[1:]:
            self.require_skippable(later)
            self.speculate(later)
        for test in tests:
            # `mask is not None` and the like protect the operands that follow them.
            if not depends_on_values(self.scope, test):
                raise RewriteDeclinedError(
                    f"{quote_code(test)} is not known to be a tensor, as the other operands are"
                )
        return combine_conditions(map(self.build_condition, tests), operator)

    def require_skippable(self, test: ast.expr) -> None:
        """Decline unless `test` may be evaluated where Python would have short-circuited it."""
        is_comparison = get_operation(self.scope, test).name in TENSOR_COMPARISONS
        is_negation = isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not)
        if isinstance(test, ast.BoolOp | ast.Compare) or is_negation:
            parts = get_child_expressions(test)
        elif is_comparison:
            parts = list(get_operation(self.scope, test).operands)
        else:
            require_speculatable(self.scope, get_converted_tensor(self.scope, test) or test)
            return
        for part in parts:
            self.require_skippable(part)

    def _build_tensor_comparison(self, test: ast.Call, operation: Operation) -> ast.expr:
        positional = operation.operands[: len(operation.operands) - len(test.keywords)]
        arguments = [
            *map(self.translate_operand, positional),
            *(ast.keyword(k.arg, self.translate_operand(k.value)) for k in test.keywords),
        ]
        if operation.name == "allclose":
            return build_expression(t"torch.isclose({arguments}).all()")
        return build_expression(t"helpers.compare_tensors({arguments})")

    def _build_reduction(self, test: ast.expr, tensor: ast.expr, method: str) -> ast.expr:
        code = self.translate_operand(tensor)
        if not isinstance(test, ast.Compare):
            mask = code if is_observed_boolean(self.scope, tensor) else t"{code}.bool()"
            return build_expression(t"{mask}.{method}()")
        is_found = build_expression(t"({code} == {self.translate_operand(test.left)}).any()")
        return is_found if isinstance(test.ops[0], ast.In) else negate_condition(is_found)

    def _build_scalar(self, node: ast.expr) -> ast.expr:
        tensor = get_converted_tensor(self.scope, node) or node
        if not is_observed_tensor(self.scope, tensor):
            raise RewriteDeclinedError(f"{quote_code(node)} is not always a tensor")
        code = self.translate_operand(tensor)
        return code if self.is_scalar(tensor) else build_expression(t"{code}.reshape([])")

    def _build_comparisons(self, chain: ast.Compare) -> ast.expr:
        for operand in chain.comparators:
            self.require_skippable(operand)
        for later in chain.comparators[1:]:
            self.speculate(later)
        comparisons: list[ast.expr] = []
        pairs = pairwise([chain.left, *chain.comparators])
        for (left, right), operator in zip(pairs, chain.ops, strict=True):
            if not any(depends_on_values(self.scope, side) for side in (left, right)):
                raise RewriteDeclinedError("a part of the comparison has no tensor in it")
            first, second = self._build_compared(left, right), self._build_compared(right, left)
            comparisons.append(ast.Compare(first, [operator], [second]))
        return combine_conditions(comparisons)

    def _build_compared(self, side: ast.expr, other: ast.expr) -> ast.expr:
        """Python compares in full precision, whereas a tensor rounds `other` to its dtype."""
        scope = self.scope
        if not depends_on_values(scope, side):
            return self.translate_operand(side)
        code, tensor = self._build_scalar(side), get_converted_tensor(scope, side)
        is_exact = get_number(other) in range(MAX_EXACT_INTEGER + 1)
        is_integer = is_observed_integer(scope, other)
        if not tensor or is_exact or (is_integer and has_observed_dtype(scope, tensor, "int64")):
            return code
        method = "long" if is_integer and is_observed_as(scope, side, "builtins.int") else "double"
        return build_expression(t"{code}.{method}()")
