"""A tensor is wrapped in `torch.autograd.Variable`.

Dynamo cannot trace `Variable`, and export takes its result for a constant.

`Variable(t)` detaches `t`, so it becomes `t.detach()`, or just `t` where that is new and has no
gradient. `requires_grad=True` becomes `.requires_grad_()`. `Variable(None)` is an empty tensor, so
an argument that may be None keeps the wrapper for that case.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.dataflow.definitions import resolve_value
from compilefix.dataflow.facts import is_proven_tensor
from compilefix.dataflow.observations import is_observed_as
from compilefix.dataflow.operations import get_operation, is_observed_tensor
from compilefix.errors import RewriteDeclinedError
from compilefix.project.call_graph import get_backward_method
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.syntax.nodes import (
    bind_arguments,
    get_arguments,
    get_indices,
    get_keyword,
    get_method_name,
    has_unpacking,
    is_literal,
    is_none,
    is_pure,
    is_same_code,
    quote_code,
    split_method_call,
)
from compilefix.torch_model.operators import Trait
from compilefix.torch_model.types import TENSOR, TENSOR_FACTORIES
from compilefix.transforms.draft import Draft

IS_FREE = True
EXAMPLE = """
import torch
from torch import nn
from torch.autograd import Variable


class Centre(nn.Module):
    def forward(self, x):
        return x - Variable(x.mean(0))


def example():
    return Centre(), (torch.randn(2, 4),), {}
"""

VARIABLE_CLASSES = ("torch.autograd.Variable", "torch.autograd.variable.Variable")
ADVICE = "use the tensor's detach(), which does the same"
TENSOR_MEMBERS = {"cuda", "cpu", "new", "zero_", "normal_", "uniform_", "fill_"}
ALIASING_FACTORIES = frozenset({"torch.as_tensor", "torch.Tensor", "torch.FloatTensor"})


def find(scope: Scope) -> Iterator[Match]:
    for call in _find_wrappers(scope):
        message = "the Variable wrapper breaks the graph"
        yield Match(call, message, ADVICE, [partial(_remove_wrapper, call)])
    if (backward := get_backward_method(scope)) and _find_wrappers(backward):
        message = f"the Variable wrapper in {backward} breaks the graph"
        yield Match(
            scope.positional_parameters[0],
            message,
            ADVICE,
            [partial(_remove_all_wrappers, backward)],
        )


def _find_wrappers(scope: Scope) -> list[ast.Call]:
    calls = (
        call
        for call in scope.find_nodes(ast.Call)
        if scope.get_qualified_name(call.func) in VARIABLE_CLASSES
    )
    return [call for call in calls if not _is_none_fallback(scope, call)]


def _remove_all_wrappers(backward: Scope, draft: Draft) -> str:
    for call in _find_wrappers(backward):
        _remove_wrapper(call, draft.enter_scope(backward))
    return f"{backward} uses its tensors without the wrapper"


def _remove_wrapper(call: ast.Call, draft: Draft) -> str:
    scope = draft.scope
    arguments = bind_arguments(call, ("data", "requires_grad", "volatile"))
    data, requires_grad = arguments.pop("data", None), arguments.pop("requires_grad", None)
    if not all(map(_is_false, arguments.values())):
        raise RewriteDeclinedError("it has options that a tensor lacks")
    if (
        not data
        or is_none(data)
        or (scope.get_observations(data) and not is_observed_as(scope, data, TENSOR))
    ):
        raise RewriteDeclinedError("it is not always given a tensor")
    code = data if _is_new_leaf(scope, data) else t"{data}.detach()"
    if requires_grad and not _is_false(requires_grad):
        flag = requires_grad if _is_boolean(scope, requires_grad) else t"bool({requires_grad})"
        flags = [] if is_same_code(requires_grad, ast.Constant(True)) else [flag]
        code = t"{code}.requires_grad_({flags})"
    if not _is_never_none(scope, data):
        if not is_pure(data):
            raise RewriteDeclinedError(
                f"{quote_code(data)} may be None, which gives an empty tensor"
            )
        code = t"{call} if {data} is None else {code}"
    draft.replace(call, code)
    return "the tensor is used without the wrapper"


def _is_never_none(scope: Scope, node: ast.expr) -> bool:
    """None is the only value other than a tensor that `Variable` accepts."""
    value = resolve_value(scope, node)
    is_computed = isinstance(value, ast.BinOp | ast.UnaryOp | ast.Compare)
    if isinstance(value, ast.Subscript):
        is_computed = any(isinstance(index, ast.Slice) for index in get_indices(value))
    root = value
    while isinstance(root, ast.Call | ast.Attribute) and not scope.get_qualified_name(root):
        root = root.func if isinstance(root, ast.Call) else root.value
    is_from_torch = root is not value and (scope.get_qualified_name(root) or "").startswith(
        "torch."
    )
    is_member = get_method_name(value) in TENSOR_MEMBERS
    is_member |= get_operation(scope, value).has(Trait.RETURNS_TENSOR)
    return is_computed or is_from_torch or is_member or is_proven_tensor(scope, node)


def _is_none_fallback(scope: Scope, call: ast.Call) -> bool:
    """Return whether `call` is the `Variable(x)` of `Variable(x) if x is None else ...`."""
    match scope.get_parent(call):
        case ast.IfExp(ast.Compare(_, [ast.Is()], [ast.Constant(None)]), body):
            return body is call
    return False


def _is_boolean(scope: Scope, node: ast.expr) -> bool:
    """`Variable` accepts an int for `requires_grad`, and `requires_grad_` does not."""
    match resolve_value(scope, node):
        case ast.UnaryOp(ast.Not()) | ast.Attribute(attr="training" | "requires_grad"):
            return True
    return False


def _is_false(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and node.value is False


def _is_new_leaf(scope: Scope, node: ast.expr) -> bool:
    """Return whether `node` is a tensor that nothing else refers to, and that has no gradient."""
    if isinstance(node, ast.Attribute):
        return node.attr == "data" and is_observed_tensor(scope, node.value)
    if not isinstance(node, ast.Call) or has_unpacking(node):
        return False
    if get_keyword(node, "requires_grad") or get_keyword(node, "out"):
        return False
    if scope.get_qualified_name(node.func) in TENSOR_FACTORIES - ALIASING_FACTORIES:
        return True
    receiver, method = split_method_call(node) or (node, "requires_grad_")
    if method in ("detach", "new_zeros", "new_ones", "new_empty"):
        return True
    adds_no_gradient = method != "requires_grad_" and all(map(is_literal, get_arguments(node)))
    return adds_no_gradient and _is_new_leaf(scope, receiver)
