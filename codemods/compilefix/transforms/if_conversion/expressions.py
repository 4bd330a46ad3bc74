"""If-conversion of the branches inside Python's `max`, `min`, `and`, `or` and `not`."""

import ast
from itertools import pairwise

from compilefix.dataflow.aliases import find_aliases
from compilefix.dataflow.numbers import accepts_tensor
from compilefix.dataflow.observations import get_observed_rank, has_observed_dtype
from compilefix.dataflow.operations import is_observed_tensor
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import is_literal, quote_code
from compilefix.syntax.templates import build_expression
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.regions import add_fork, add_fork_unless_proven
from compilefix.transforms.if_conversion.branches import MergedCode
from compilefix.transforms.if_conversion.conditions import ConditionBuilder
from compilefix.transforms.if_conversion.requirements import allow_copy, allow_unused, require_alike
from compilefix.transforms.if_conversion.statements import write_expression


def convert_extremum(call: ast.Call, name: str, draft: Draft) -> str:
    scope = draft.scope
    if call.keywords:
        raise RewriteDeclinedError("it has a key or a default")
    draft.assume(call)
    first, *others = call.args
    if not others:
        if not has_observed_dtype(scope, first, "int") or get_observed_rank(scope, first) != 1:
            raise RewriteDeclinedError(f"the tensor's own {name}() treats NaNs and ties otherwise")
        draft.replace(call, t"{first}.{name}()")
        add_fork(draft, [call])
        return f"the tensor's own {name}() is called"
    require_alike(scope, call.args, [call])
    allow_copy(draft, call.args, [call])
    if not any(is_observed_tensor(scope, argument) for argument in call.args[:2]):
        raise RewriteDeclinedError("its first two arguments are Python numbers")
    for one, other in pairwise(call.args):
        allow_unused(draft, call, ([one], [other]), [])
    output = MergedCode(draft)
    are_tensors = all(is_observed_tensor(scope, argument) for argument in call.args)
    where = "helpers.where_alike" if are_tensors else "torch.where"

    def make_reusable(code: ast.expr, preferred_name: str) -> ast.expr:
        is_cheap = is_literal(code) or isinstance(code, ast.Name)
        return code if is_cheap else output.add_variable(preferred_name, code)

    best, *rest = (make_reusable(argument, "value") for argument in call.args)
    for value in rest:
        best = make_reusable(best, "best")
        wins = t"{value} > {best}" if name == "max" else t"{value} < {best}"
        best = build_expression(t"{where}({wins}, {value}, {best})")
    write_expression(output, call, best)
    (add_fork_unless_proven if are_tensors else add_fork)(draft, [call])
    return "the comparisons became torch.where"


def convert_logic(node: ast.expr, draft: Draft) -> str:
    _require_booleans(draft.scope, node, node)
    draft.replace(node, ConditionBuilder(draft).build_condition(node))
    draft.assume(node)
    add_fork(draft, [node])
    return "captured runs combine the tensors without reading them"


def _require_booleans(scope: Scope, part: ast.expr, whole: ast.expr) -> None:
    match part:
        case ast.UnaryOp(ast.Not()):
            has_python_use = any(_is_python_operand(scope, a) for a in find_aliases(scope, whole))
            if has_python_use or not accepts_tensor(scope, whole):
                raise RewriteDeclinedError("its result is needed as a Python bool")
        case ast.BoolOp(_, operands):
            for operand in operands:
                _require_booleans(scope, operand, whole)
        case _ if (
            not has_observed_dtype(scope, part, "bool") or get_observed_rank(scope, part) != 0
        ):
            raise RewriteDeclinedError(
                f"{quote_code(part)} was not seen to be one boolean in a tensor"
            )


def _is_python_operand(scope: Scope, node: ast.expr) -> bool:
    """A boolean tensor differs from a bool there: `True + True` is true, and `is True` false."""
    parent = scope.get_parent(node)
    if isinstance(parent, ast.BinOp):
        return not is_observed_tensor(scope, parent.left if node is parent.right else parent.right)
    return isinstance(parent, ast.Compare | ast.Call)
