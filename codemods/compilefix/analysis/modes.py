"""Detects code that runs in only one mode: eagerly, captured, or outside an export."""

import ast

from compilefix.dataflow.definitions import resolve_value
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.project.scripting import may_be_scripted
from compilefix.syntax.nodes import get_last_name

IS_COMPILING = "torch.compiler.is_compiling"
IS_DYNAMO_COMPILING = "torch.compiler.is_dynamo_compiling"
IS_SCRIPTING = "torch.jit.is_scripting"
IS_EXPORTING = "torch.compiler.is_exporting"
PROBES = (IS_COMPILING, IS_DYNAMO_COMPILING, "torch._dynamo.is_compiling")
TYPE_TESTS = ("isinstance", "hasattr", "is_tensor", "_is_tensor", "is_floating_point")
RUN_AS_PYTHON = ("torch.compiler.assume_constant_result", "torch.library.custom_op")


def is_eager_only(scope: Scope, node: ast.AST) -> bool:
    """Return whether `node` is never traced, for example under `if not is_compiling():`."""
    if set(RUN_AS_PYTHON) & set(scope.decorators):
        return True
    while node is not scope.node:
        outer = scope.get_parent(node)
        if isinstance(outer, ast.If) and node in outer.orelse and is_mode_test(scope, outer.test):
            return True
        if isinstance(outer, ast.If) and node not in outer.orelse and _is_eager_test(scope, outer):
            return True
        if (
            isinstance(outer, ast.If)
            and node not in outer.body
            and _is_true_when_captured(scope, outer.test)
        ):
            return True
        if isinstance(node, ast.stmt) and _follows_captured_return(scope, node):
            return True
        node = outer
    return False


def is_captured_only(scope: Scope, node: ast.AST) -> bool:
    """Return whether `node` is in the body of `if is_compiling():`."""
    return any(
        isinstance(outer := scope.get_parent(inner), ast.If)
        and inner in outer.body
        and is_mode_test(scope, outer.test)
        for inner in (node, *scope.get_ancestors(node))
    )


def _follows_captured_return(scope: Scope, statement: ast.stmt) -> bool:
    siblings = scope.get_block(statement)
    return any(
        isinstance(earlier, ast.If)
        and isinstance(earlier.body[-1], ast.Return | ast.Continue)
        and is_mode_test(scope, earlier.test)
        for earlier in siblings[: siblings.index(statement)]
    )


def _is_eager_test(scope: Scope, branch: ast.If) -> bool:
    """Return whether the test of `branch` starts with `not is_compiling()`."""
    match resolve_value(scope, branch.test):
        case ast.UnaryOp(ast.Not(), probe) | ast.BoolOp(ast.And(), [ast.UnaryOp(_, probe), *_]):
            return is_mode_test(scope, probe)
    return False


def _is_true_when_captured(scope: Scope, test: ast.expr) -> bool:
    """Return whether `test` starts with `is_compiling() or`."""
    match test:
        case ast.BoolOp(ast.Or(), [probe, *_]):
            return is_mode_test(scope, probe)
    return False


def is_outside_export(scope: Scope, node: ast.AST) -> bool:
    """Return whether `node` is on the other side of `if is_exporting():`."""
    return any(
        isinstance(outer := scope.get_parent(inner), ast.If)
        and inner in outer.orelse
        and is_mode_test(scope, outer.test, IS_EXPORTING)
        for inner in (node, *scope.get_ancestors(node))
    )


def require_no_script(scope: Scope) -> None:
    if may_be_scripted(scope):
        raise RewriteDeclinedError("the project uses TorchScript, which could not read the result")


def is_mode_test(scope: Scope, node: ast.expr, *probes: str) -> bool:
    """Return whether `node` asks for one of `probes`, and otherwise only tests types and shapes."""
    is_conjunction = isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And)
    parts = node.values if isinstance(node, ast.BoolOp) and is_conjunction else [node]
    match [part for part in parts if not _is_runtime_guard(scope, part)]:
        case [ast.Call(function)]:
            return scope.get_qualified_name(function) in (probes or PROBES)
    return False


def _is_runtime_guard(scope: Scope, node: ast.expr) -> bool:
    """Return whether `node` has a form that `transforms.forks` writes beside the probe."""
    match node:
        case ast.Call(function):
            return get_last_name(function) in TYPE_TESTS
        case ast.BoolOp(_, parts):
            return all(_is_runtime_guard(scope, part) for part in parts)
        case ast.UnaryOp(ast.Not(), ast.Call(function)):
            return scope.get_qualified_name(function) in (IS_SCRIPTING, IS_EXPORTING)
        case (
            ast.UnaryOp(ast.Not(), ast.Attribute(_, "requires_grad"))
            | ast.Compare(ast.Attribute(_, "shape") | ast.Subscript(ast.Attribute(_, "shape")))
            | ast.Compare(ast.Attribute(_, "dtype" | "ndim" | "reduction"))
            | ast.Compare(ast.Call(ast.Attribute(_, "numel") | ast.Name("type" | "len")))
            | ast.Compare(_, [ast.Is()], [ast.Constant(None)])
            | ast.Compare(ast.Call(ast.Name("getattr")), [ast.IsNot()], [ast.Constant(None)])
            | ast.Name("__debug__")
        ):
            return True
    return False
