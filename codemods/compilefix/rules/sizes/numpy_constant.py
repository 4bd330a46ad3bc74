"""A constant such as `np.sqrt(2)` is a numpy scalar, and Python code reads it during the call.

Dynamo traces numpy scalars as tensors, so `float(gain)` or `if gain != 1` breaks the graph.

The file's constants are computed with `math`, which gives the same number as a Python float.
"""

import ast
from collections.abc import Iterator

from compilefix.analysis.sizes import is_call_of
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.syntax.nodes import find_names, get_keyword, get_last_name, is_name, is_none
from compilefix.transforms.draft import Draft

EXAMPLE = """
import numpy as np
import torch
from torch import nn


class Scale(nn.Module):
    def forward(self, x, gain=np.sqrt(2)):
        return x * gain if gain != 1 else x


def example():
    return Scale(), (torch.randn(2, 4),), {}
"""

ARRAY_CREATION = (
    r"\.(numpy|astype)\(|\b(np|numpy)\.(\w*array|zeros|ones|full|empty|load|random|from)"
    r"""|(\bnp\.|\bnumpy\.|["'])(float16|float32|complex64)\b"""
)
"""The code that may create an array of less than double precision."""


def find(scope: Scope) -> Iterator[Match]:
    calls = scope.find_nodes(ast.Call)
    reads = [call.args[0] for call in calls if is_name(call.func, "float") and call.args]
    reads += [c.left for c in scope.find_nodes(ast.Compare) if not is_none(c.comparators[0])]
    for read in reads:
        if any(value.type == "numpy.float64" for value in scope.get_observations(read)):
            yield Match(
                read,
                f"{ast.unparse(read)} is a numpy scalar, whose value Dynamo does not know",
                "convert it with float() where it is made",
                [_use_math],
            )


def _use_math(draft: Draft) -> str:
    module = draft.module
    scopes = (module.top, *module.functions)
    calls = [(scope, call) for scope in scopes for call in scope.find_nodes(ast.Call)]
    constants = [(scope, call) for scope, call in calls if _is_stored_constant(scope, call)]
    if not constants:
        raise RewriteDeclinedError("it is not one of the file's constants")
    if module.has_code(ARRAY_CREATION):
        raise RewriteDeclinedError(
            "the file has numpy arrays, whose dtype the constants may decide"
        )
    for scope, call in calls:
        is_factory = is_call_of(scope, call, "torch.tensor", "torch.as_tensor")
        if is_factory and not get_keyword(call, "dtype") and any(find_names(ast.Tuple(call.args))):
            raise RewriteDeclinedError(
                f"the constants may decide the dtype at {scope.get_location(call)}"
            )
    for scope, call in constants:
        _require_no_member_access(scope, call)
        draft.enter_scope(scope).replace(call.func, t"math.{get_last_name(call.func)}")
    return "the file's constants are Python floats"


def _require_no_member_access(scope: Scope, constant: ast.Call) -> None:
    name = get_last_name(scope.get_assignment_target(constant) or constant)
    for other, mention in scope.project.find_mentions(name) if name else ():
        if isinstance(other.get_parent(mention), ast.Attribute | ast.Subscript):
            raise RewriteDeclinedError(
                f"{other.get_location(mention)} may use a member that a Python float lacks"
            )


def _is_stored_constant(scope: Scope, call: ast.Call) -> bool:
    """It has to be stored or passed directly: in arithmetic with an array it sets the dtype."""
    match call:
        case ast.Call(ast.Attribute(), [ast.Constant(int() | float() as number)], []):
            parent = scope.get_parent(call)
            is_stored = isinstance(parent, ast.keyword | ast.arguments | ast.Assign | ast.Dict)
            return is_stored and number > 0 and is_call_of(scope, call, "numpy.sqrt", "numpy.log")
    return False
