"""Where a Python number may be replaced with a tensor that holds it."""

import ast

from compilefix.dataflow.definitions import find_uses
from compilefix.dataflow.observations import is_observed_integer, is_observed_number
from compilefix.dataflow.operations import is_basic_index, is_observed_tensor
from compilefix.project.scope import Scope


def accepts_tensor(
    scope: Scope, number: ast.expr, visited: frozenset[ast.Name] = frozenset()
) -> bool:
    """Return whether every use of the Python number `number` works alike on a 0-d tensor."""
    match user := scope.get_parent(number):
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div() as operator, right):
            if is_observed_tensor(scope, right if left is number else left):
                return True
            return not isinstance(operator, ast.Div) and accepts_tensor(scope, user, visited)
        case ast.BinOp(left, ast.Mod() | ast.FloorDiv(), right) if left is number:
            return is_observed_integer(scope, right) and accepts_tensor(scope, user, visited)
        case ast.Assign([ast.Subscript(tensor, index)]):
            return is_observed_tensor(scope, tensor) and is_basic_index(scope, index)
        case ast.AugAssign(target, ast.Add() | ast.Sub() | ast.Mult() | ast.Div()):
            return target is not number and is_observed_tensor(scope, target)
        case ast.Compare() | ast.BoolOp() | ast.UnaryOp(ast.Not()):
            return accepts_tensor(scope, user, visited)
        case ast.Slice():
            return True
        case ast.Call(function, [_]) if scope.get_qualified_name(function) == "torch.arange":
            return True
        case ast.If(test) | ast.IfExp(test) | ast.Assert(test):
            return test is number
        case ast.Call(function):
            is_extremum = scope.get_qualified_name(function) in ("builtins.max", "builtins.min")
            return is_extremum and accepts_tensor(scope, user, visited)
        case ast.Assign([ast.Name() as variable]):
            uses = [] if variable in visited else find_uses(scope, variable)
            return all(accepts_tensor(scope, use, visited | {variable}) for use in uses)
    return False


def becomes_float(
    scope: Scope, number: ast.expr, visited: frozenset[ast.Name] = frozenset()
) -> bool:
    """Return whether Python arithmetic turns the integer `number` into a float."""
    match user := scope.get_parent(number):
        case ast.BinOp() | ast.Call() if is_observed_number(scope, user):
            return not is_observed_integer(scope, user) or becomes_float(scope, user, visited)
        case ast.Assign([ast.Name() as variable]) if variable not in visited:
            uses = find_uses(scope, variable)
            return any(becomes_float(scope, use, visited | {variable}) for use in uses)
    return False
