"""The Python arithmetic around a number, and the tensor that its result is combined with."""

import ast
import math
import re

from compilefix.dataflow.definitions import resolve_value
from compilefix.dataflow.observations import (
    is_observed_as,
    is_observed_floating,
    is_observed_number,
)
from compilefix.dataflow.operations import get_operation
from compilefix.dataflow.scalars import MATH_METHODS, get_scalar_conversion, strip_transfers
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import (
    get_keyword,
    get_method_name,
    get_number,
    has_unpacking,
    split_method_call,
)
from compilefix.torch_model.types import TENSOR

ARITHMETIC_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Div, ast.Pow, ast.FloorDiv, ast.Mod)
ORDER_COMPARISONS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq, ast.NotEq)
NUMBER_BUILTINS = {f"builtins.{name}" for name in ("min", "max", "abs", "float", "int", "bool")}
ROUNDINGS = ("builtins.int", "math.floor", "math.ceil")
FILLING_FACTORIES = ("full", "full_like", "new_full", "tensor", "new_tensor")
# They take a tensor without dimensions where they take a number, with the same result.
SCALAR_OPERAND_METHODS = re.compile(
    r"(add|sub|mul|div|lt|le|gt|ge|eq|ne|clamp_min|clamp_max|masked_fill|fill|lerp)_?"
)


def is_not_negative(scope: Scope, node: ast.expr) -> bool:
    """Return whether the source proves that each element of `node` is NaN or at least 0."""
    value = resolve_value(scope, strip_transfers(node))
    if found := get_scalar_conversion(scope, value):
        return found.method not in MATH_METHODS and is_not_negative(scope, found.tensor)
    match value:
        case ast.Constant(int() | float() as number):
            return number >= 0
        case ast.BinOp(_, ast.Pow(), ast.Constant(2)):
            return True
        case ast.BinOp(left, ast.Add() | ast.Mult() | ast.Div(), right):
            return is_not_negative(scope, left) and is_not_negative(scope, right)
        case ast.Call() if (operation := get_operation(scope, value)).name:
            tensor, *options = operation.operands or [value]
            is_square = operation.name == "pow" and list(map(get_number, options)) == [2]
            if is_square or operation.name in ("abs", "square", "var", "std", "norm"):
                return True
            return operation.name in ("sum", "mean") and is_not_negative(scope, tensor)
    return False


def is_positive(scope: Scope, node: ast.expr) -> bool:
    match resolve_value(scope, node):
        case ast.BinOp(left, ast.Add(), right):
            offsets = (n.value for n in (left, right) if isinstance(n, ast.Constant))
            return any(offsets) and is_not_negative(scope, node)
    return False


def get_enclosing_arithmetic(scope: Scope, node: ast.expr) -> ast.expr:
    """Return the largest expression that computes a number from `node` and other numbers."""
    while isinstance(
        parent := scope.get_parent(node), ast.expr
    ) and node in get_arithmetic_operands(scope, parent):
        if not all(
            is_observed_number(scope, part) for part in get_arithmetic_operands(scope, parent)
        ):
            break
        node = parent
    return node


def get_arithmetic_operands(scope: Scope, node: ast.expr) -> list[ast.expr]:
    match node:
        case ast.UnaryOp(ast.USub(), operand):
            return [operand]
        case ast.BinOp(left, operator, right) if type(operator) in ARITHMETIC_OPERATORS:
            return [left, right]
        case ast.Compare(left, [comparison], [right]) if type(comparison) in ORDER_COMPARISONS:
            return [left, right]
        case ast.Call(function, [given], []) if scope.get_qualified_name(function) in MATH_METHODS:
            return [given]
        case ast.Call(ast.Name(name) as function, given, []) if not has_unpacking(node):
            fits = len(given) == (2 if name in ("min", "max") else 1)
            is_builtin = (meaning := scope.get_qualified_name(function)) in NUMBER_BUILTINS
            return given if fits and is_builtin and meaning == f"builtins.{name}" else []
    return []


def is_discontinuous(scope: Scope, node: ast.AST) -> bool:
    """Return whether a rounding error in an operand can change `node` by a whole step."""
    name = scope.get_qualified_name(node.func) if isinstance(node, ast.Call) else None
    is_whole_part = isinstance(getattr(node, "op", None), ast.FloorDiv | ast.Mod)
    return isinstance(node, ast.Compare) or is_whole_part or name in ROUNDINGS


def may_round_differently(scope: Scope, node: ast.expr) -> bool:
    """Return whether a device may round `node` differently from Python."""
    match node:
        case ast.BinOp(_, ast.Div(), ast.Constant(int() | float() as divisor)):
            return math.frexp(divisor)[0] != 0.5
        case ast.BinOp(op=ast.Div() | ast.Pow()):
            return True
        case ast.Call(function):
            return scope.get_qualified_name(function) in MATH_METHODS.keys() - {
                *ROUNDINGS,
                "math.sqrt",
                "math.fabs",
            }
    return False


def find_tensor_operand(scope: Scope, node: ast.expr) -> tuple[ast.expr, bool]:
    """Return the tensor that `node` is combined with, and whether the result has its dtype."""
    parent, other, keeps_dtype = scope.get_parent(node), None, True
    if isinstance(parent, ast.keyword) and parent.arg in ("min", "max"):
        parent = scope.get_parent(parent)
    match parent:
        case ast.Assign([ast.Subscript(tensor)]):
            other, keeps_dtype = tensor, False
        case ast.Call(ast.Attribute(receiver, "clamp" | "clip"), given) if not has_unpacking(
            parent
        ):
            is_function = scope.get_qualified_name(receiver) == "torch" and bool(given)
            other, keeps_dtype = given[0] if is_function else receiver, False
        case ast.Call(function, [_, left, right], []) if (
            scope.get_qualified_name(function) == "torch.where"
        ):
            other, keeps_dtype = left if node is right else right, False
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div(), right):
            other, keeps_dtype = left if node is right else right, False
        case ast.Compare(left, [operator], [right]) if type(operator) in ORDER_COMPARISONS:
            other, keeps_dtype = left if node is right else right, False
        case ast.AugAssign(ast.Name() as target, ast.Add() | ast.Sub() | ast.Mult() | ast.Div()):
            reads = [read for read in scope.find_reads(target.id) if scope.get_observations(read)]
            if reads and all(is_observed_floating(scope, read) for read in reads):
                other = reads[0]
        case ast.Call(ast.Attribute(receiver, method), [*_, last], []) if last is node:
            if SCALAR_OPERAND_METHODS.fullmatch(method):
                is_function = scope.get_qualified_name(receiver) == "torch"
                other = parent.args[0] if is_function else receiver
                keeps_dtype = method.endswith("_") or method == "masked_fill"
    if other is None or not is_observed_as(scope, other, TENSOR):
        raise RewriteDeclinedError(f"line {node.lineno} needs it as a Python number")
    return other, keeps_dtype


def is_truth_tested(scope: Scope, node: ast.expr) -> bool:
    """Return whether `node` is only tested for truth, which a tensor supports too."""
    while isinstance(outer := scope.get_parent(node), ast.BoolOp | ast.UnaryOp):
        if not isinstance(outer.op, ast.And | ast.Or | ast.Not):
            return False
        node = outer
    return isinstance(outer, ast.If | ast.IfExp | ast.Assert) and outer.test is node


def find_filled_factory(scope: Scope, node: ast.expr) -> ast.Call | None:
    """Return the call, such as `torch.full(size, node)`, that fills a tensor with `node`."""
    call = scope.get_parent(node)
    if (
        not isinstance(call, ast.Call)
        or call.args[-1:] != [node]
        or get_keyword(call, "requires_grad")
    ):
        return None
    receiver, name = split_method_call(call) or (call, "")
    is_torch = scope.get_qualified_name(receiver) == "torch" or is_observed_as(
        scope, receiver, TENSOR
    )
    return call if is_torch and name in FILLING_FACTORIES else None


def is_factor(scope: Scope, node: ast.expr) -> bool:
    outer = scope.get_parent(node)
    is_operator = isinstance(outer, ast.BinOp | ast.AugAssign) and isinstance(
        outer.op, ast.Mult | ast.Div
    )
    return is_operator or get_method_name(outer).removesuffix("_") in ("mul", "div")
