"""`requires_grad` is set, or an `nn.Parameter` is created, during the call.

Dynamo cannot assign to `requires_grad`, or create a leaf tensor that accumulates gradients.

`t.requires_grad = flag` becomes `t.requires_grad_(flag)`. Where nothing in the project can read
the gradient of a new tensor, `--unsafe-fixes` lets compiled runs leave that gradient out.
"""

import ast
import re
from collections.abc import Iterator
from functools import partial

from compilefix.analysis.callers import find_callers
from compilefix.dataflow.aliases import find_aliases, get_view_base
from compilefix.dataflow.definitions import resolve_value
from compilefix.dataflow.facts import is_proven_tensor
from compilefix.dataflow.observations import is_observed_as
from compilefix.dataflow.operations import get_user
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.protocol.allowances import Allowance
from compilefix.rules.rule import Match
from compilefix.syntax.nodes import (
    bind_arguments,
    get_keyword,
    get_last_name,
    is_literal,
    is_pure,
    is_same_code,
    quote_code,
    split_method_call,
)
from compilefix.syntax.templates import Expression
from compilefix.torch_model.types import TENSOR
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.mode_tests import build_mode_query

EXAMPLE = """
import torch
from torch import nn


class Cell(nn.RNNCell):
    def forward(self, x):
        state = torch.zeros(x.shape[0], self.hidden_size, requires_grad=True)
        return super().forward(x, state)


def example():
    return Cell(4, 4), (torch.randn(2, 4),), {}
"""

# A reentrant checkpoint computes no gradients at all unless one of its inputs has some.
GRADIENT_READERS = r"\.grad\b|\bgrad\(|import .*\bgrad\b|register_hook|retain_grad|checkpoint\("
FACTORIES = re.compile(
    r"torch\.(tensor|eye|arange|linspace|(zeros|ones|empty|full|randn?)(_like)?)"
)
TRUE, FALSE = ast.Constant(True), ast.Constant(False)
ADVICE = "create it in __init__ or before the call, or leave the gradient out if nothing reads it"


def find(scope: Scope) -> Iterator[Match]:
    for statement in scope.find_nodes(ast.Assign):
        match statement.targets:
            case [ast.Attribute(tensor, "requires_grad")] if is_observed_as(scope, tensor, TENSOR):
                yield Match(
                    tensor,
                    "assigning to requires_grad breaks the graph",
                    ADVICE,
                    [partial(_replace_assignment, statement, tensor)],
                )
    for call in scope.find_nodes(ast.Call):
        name = scope.get_qualified_name(call.func) or ""
        if name in ("torch.nn.Parameter", "torch.nn.parameter.Parameter"):
            message = "a parameter is created during the call, so no optimiser updates it"
            yield Match(call, message, ADVICE, [partial(_replace_parameter, call)])
        elif _enables_gradient(scope, call, name):
            message = "a leaf tensor that requires gradients is created during the call"
            yield Match(call, message, ADVICE, [partial(_restrict_gradient_to_eager_mode, call)])


def _enables_gradient(scope: Scope, call: ast.Call, name: str) -> bool:
    is_method = get_last_name(call.func) == "requires_grad_" and bool(scope.get_observations(call))
    flag = _get_gradient_flag(call)
    if flag is None:
        return is_method
    tests_mode = any((get_last_name(n) or "").endswith("is_compiling") for n in ast.walk(flag))
    if tests_mode or is_same_code(flag, FALSE):
        return False
    is_known = bool(scope.get_observations(flag)) or is_same_code(flag, TRUE)
    return (is_method or bool(FACTORIES.fullmatch(name))) and is_known


def _get_gradient_flag(call: ast.Call) -> ast.expr | None:
    is_method = get_last_name(call.func) == "requires_grad_"
    return call.args[0] if is_method and call.args else get_keyword(call, "requires_grad")


def _replace_assignment(statement: ast.Assign, tensor: ast.expr, draft: Draft) -> str:
    if not (is_pure(tensor) and is_pure(statement.value)):
        raise RewriteDeclinedError("the two sides would be evaluated in another order")
    if not is_proven_tensor(draft.scope, tensor):
        raise RewriteDeclinedError(
            f"{quote_code(tensor)} may be a module, whose weights the call would set"
        )
    draft.replace_statement(statement, t"{tensor}.requires_grad_({statement.value})")
    return "the assignment became a call of requires_grad_"


def _restrict_gradient_to_eager_mode(call: ast.Call, draft: Draft) -> str:
    if (method_call := split_method_call(call)) and method_call[1] == "requires_grad_":
        value = resolve_value(draft.scope, method_call[0])
        if not (isinstance(value, ast.Call) and _creates_leaf(draft.scope, value)):
            raise RewriteDeclinedError(
                "the tensor may belong to the caller, who would see the change"
            )
    flag, eager = _get_gradient_flag(call), _build_eager_flag(draft, call)
    if flag is None:
        draft.add_arguments(call, [eager])
    else:
        draft.replace(flag, eager if is_literal(flag) else t"{flag} and {eager}")
    return "compiled runs leave out a gradient that nothing reads"


def _creates_leaf(scope: Scope, call: ast.Call) -> bool:
    return (
        bool(FACTORIES.fullmatch(scope.get_qualified_name(call.func) or ""))
        or get_last_name(call.func) == "detach"
    )


def _replace_parameter(call: ast.Call, draft: Draft) -> str:
    arguments = bind_arguments(call, ("data", "requires_grad"))
    if "data" not in arguments or not is_proven_tensor(draft.scope, arguments["data"]):
        raise RewriteDeclinedError("it may not be given a tensor in every call")
    code, flag = t"{arguments['data']}.detach()", arguments.get("requires_grad", TRUE)
    if is_same_code(flag, TRUE):
        code = t"{code}.requires_grad_({_build_eager_flag(draft, call)})"
    elif not is_same_code(flag, FALSE):
        raise RewriteDeclinedError("whether it requires gradients is not known")
    _require_local(draft.scope, call)
    draft.replace(call, code)
    return "a plain tensor replaces the parameter"


def _build_eager_flag(draft: Draft, call: ast.Call) -> Expression:
    _require_local(draft.scope, call)
    for module in draft.scope.project.find_code(GRADIENT_READERS):
        raise RewriteDeclinedError(f"{module.path.name} may read the tensor's gradient")
    draft.allow(Allowance.LOST_LEAF)
    return t"not {build_mode_query(draft)}"


def _require_local(scope: Scope, call: ast.expr, callees: tuple[Scope, ...] = ()) -> None:
    """Decline if the result of `call` is stored, also by a caller of `scope`, or is an output."""
    for user in (get_user(scope, alias) for alias in find_aliases(scope, call)):
        targets = _get_targets(user)
        callee = (get_last_name(user.func) or "") if isinstance(user, ast.Call) else ""
        is_stored = any(isinstance(get_view_base(scope, t), ast.Attribute) for t in targets)
        if is_stored or callee in ("setattr", "append") or callee.startswith("register_"):
            raise RewriteDeclinedError("the tensor outlives the call")
        if not (isinstance(user, ast.Return) or any(isinstance(t, ast.Subscript) for t in targets)):
            continue
        if scope.name == "forward":
            raise RewriteDeclinedError("it is a result, on which the caller may call backward()")
        for site in find_callers(scope).sites if scope.function and scope not in callees else ():
            _require_local(site.scope, site.node, (*callees, scope))


def _get_targets(statement: ast.AST) -> list[ast.expr]:
    """Return the targets of an assignment, with those inside a tuple."""
    match statement:
        case ast.Assign(targets):
            return [part for target in targets for part in getattr(target, "elts", [target])]
        case ast.AnnAssign(target):
            return [target]
    return []
