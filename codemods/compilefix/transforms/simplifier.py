"""Removes from generated code the steps that proven facts make redundant."""

import ast
from typing import cast

from compilefix.dataflow.aliases import is_new_tensor
from compilefix.dataflow.definitions import get_variable_value
from compilefix.dataflow.facts import (
    CAST_DTYPES,
    has_proven_dtype,
    have_same_dtype,
    have_same_shape,
    prove_tensor,
)
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import find_names, is_generated
from compilefix.syntax.templates import Expression, build_expression, substitute, unparse_tree

MAX_INLINED_LENGTH = 72


def simplify_tree[Node: ast.AST](scope: Scope, node: Node) -> Node:
    """Return `node` with its generated expressions simplified. The user's code stays as it is."""

    def simplify_part(part: ast.expr) -> ast.expr:
        if not is_generated(part):
            return part
        return _simplify_expression(scope, substitute(part, simplify_part))

    result = simplify_part(node) if isinstance(node, ast.expr) else substitute(node, simplify_part)
    return cast(Node, result)


def negate_condition(condition: Expression) -> ast.expr:
    """Return the complement of a boolean tensor."""
    match tree := build_expression(condition):
        case ast.UnaryOp(ast.Invert(), operand):
            return operand
    return ast.UnaryOp(ast.Invert(), tree)


def _simplify_expression(scope: Scope, node: ast.expr) -> ast.expr:
    match node:
        case ast.Call(ast.Attribute(tensor, method), arguments, []):
            return tensor if _is_identity(scope, tensor, method, arguments) else node
        case ast.UnaryOp(ast.Invert(), ast.UnaryOp(ast.Invert(), operand)):
            return operand
        case ast.Compare(tensor, [ast.NotEq()], [ast.Constant(0)]):
            return tensor if has_proven_dtype(scope, tensor, "bool") else node
        case ast.Call(ast.Name("helpers.where_alike"), [condition, first, second]) if (
            have_same_shape(scope, first, second) and have_same_dtype(scope, first, second)
        ):
            where = build_expression(t"torch.where({condition}, {first}, {second})")
            return _simplify_expression(scope, where)
        case ast.Call(
            ast.Name("torch.where" | "helpers.where_alike") as function,
            [ast.UnaryOp(ast.Invert(), condition), first, second],
        ):
            return ast.Call(function, [condition, second, first])
    return node


def _is_identity(scope: Scope, tensor: ast.expr, method: str, arguments: list[ast.expr]) -> bool:
    if not (fact := prove_tensor(scope, tensor)):
        return False
    match method, arguments:
        case "detach", []:
            return fact.is_detached
        case "reshape", [ast.List([]) | ast.Tuple([])]:
            return fact.rank == 0
        case "to", [ast.Attribute(other, "dtype")]:
            return have_same_dtype(scope, tensor, other)
        case _, []:
            return fact.dtype == CAST_DTYPES.get(method)
    return False


def clone_if_aliased(scope: Scope, code: Expression) -> ast.expr:
    """Return code for a tensor with the same values that no later write can change."""
    tensor = build_expression(code)
    return tensor if is_new_tensor(scope, tensor) else build_expression(t"{tensor}.clone()")


def inline_temporaries(scope: Scope, statements: list[ast.stmt]) -> list[ast.stmt]:
    """Substitute each new variable that only the next statement reads, once, if the line is short.

    All expressions in `statements` have to be pure.
    """
    result: list[ast.stmt] = []
    for statement in reversed(statements):
        merged = result and _inline_assignment(scope, statement, result)
        result = [merged, *result[1:]] if merged else [statement, *result]
    return result


def _inline_assignment(
    scope: Scope, assignment: ast.stmt, following: list[ast.stmt]
) -> ast.stmt | None:
    match assignment, following[0]:
        case ast.Assign([ast.Name(name)], value), ast.Assign() | ast.Return() | ast.Expr() as user:
            reads = [read for other in following for read in find_names(other) if read.id == name]
            is_temporary = name not in scope.bindings and len(reads) == 1
            if is_temporary and get_variable_value(scope, reads[0]) is value:
                merged = substitute(user, lambda node: value if node is reads[0] else None)
                is_short = len(unparse_tree(merged)) <= MAX_INLINED_LENGTH
                return merged if merged is not user and is_short else None
    return None
