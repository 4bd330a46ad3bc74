"""Tests that depend on the values in a tensor."""

import ast

from compilefix.dataflow.operations import get_operation, is_observed_tensor, may_be_tensor
from compilefix.project.scope import Scope

CONVERSIONS = ("builtins.bool", "builtins.float")
NUMBER_TESTS = ("math.isnan", "math.isinf", "math.isfinite")


def get_converted_tensor(scope: Scope, node: ast.expr) -> ast.expr | None:
    """Return the `t` of `t.item()` or `float(t)`."""
    operation = get_operation(scope, node)
    if operation.name == "item":
        return operation.operands[0]
    match node:
        case ast.Call(function, [tensor], []) if (
            scope.get_qualified_name(function) == "builtins.float"
        ):
            return get_converted_tensor(scope, tensor) or (
                tensor if is_observed_tensor(scope, tensor) else None
            )
    return None


def get_python_reduction(scope: Scope, test: ast.expr) -> tuple[ast.expr, str] | None:
    """Return `t` and the equivalent method for `all(t)`, `any(t)` and `value in t`."""
    match test:
        case ast.Call(f, [tensor], []) if scope.get_qualified_name(f) in (
            "builtins.all",
            "builtins.any",
        ):
            return (tensor, ast.unparse(f)) if is_observed_tensor(scope, tensor) else None
        case ast.Compare(_, [ast.In() | ast.NotIn()], [tensor]) if is_observed_tensor(
            scope, tensor
        ):
            return tensor, "any"
    return None


def depends_on_values(scope: Scope, test: ast.expr) -> bool:
    if get_python_reduction(scope, test):
        return True
    match test:
        case ast.BoolOp(_, parts):
            return any(depends_on_values(scope, part) for part in parts)
        case ast.UnaryOp(ast.Not(), operand):
            return depends_on_values(scope, operand)
        case ast.Call(f, [given]) if scope.get_qualified_name(f) in (*CONVERSIONS, *NUMBER_TESTS):
            return depends_on_values(scope, given)
        case ast.Compare(left, ops, others):
            if any(isinstance(op, ast.Is | ast.IsNot | ast.In | ast.NotIn) for op in ops):
                return False
            return any(depends_on_values(scope, part) for part in (left, *others))
    reads_values = get_operation(scope, test).name in ("item", "equal", "allclose")
    return reads_values or may_be_tensor(scope, test)


def split_conjunction(scope: Scope, test: ast.expr) -> tuple[list[ast.expr], list[ast.expr]]:
    """Split the operands of an `and` before the first one that reads a tensor."""
    parts = test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]
    first = next(n for n, part in enumerate(parts) if depends_on_values(scope, part))
    return parts[:first], parts[first:]


def split_disjunction(scope: Scope, test: ast.expr) -> tuple[list[ast.expr], ast.expr]:
    """Split an `or` before the first operand that reads a tensor. The rest is one test."""
    if not (isinstance(test, ast.BoolOp) and isinstance(test.op, ast.Or)):
        return [], test
    first = next(n for n, part in enumerate(test.values) if depends_on_values(scope, part))
    rest = test.values[first:]
    if not first:
        return [], test
    return test.values[:first], ast.BoolOp(ast.Or(), rest) if rest[1:] else rest[0]
