"""Conversions of a tensor's value to a Python number."""

import ast
from dataclasses import dataclass
from itertools import pairwise

from compilefix.dataflow.observations import is_observed_as
from compilefix.project.scope import Scope
from compilefix.torch_model.types import TENSOR

PYTHON_TYPES = {"builtins.float": "float", "builtins.int": "int", "builtins.bool": "bool"}
MATH_FUNCTIONS = (
    "sqrt",
    "exp",
    "log",
    "log2",
    "log10",
    "log1p",
    "sin",
    "cos",
    "tanh",
    "floor",
    "ceil",
)
MATH_METHODS = {"math.fabs": "abs", **{f"math.{name}": name for name in MATH_FUNCTIONS}}
"""The tensor method that is equivalent to each function of `math`."""


@dataclass(frozen=True)
class ScalarConversion:
    node: ast.expr
    tensor: ast.expr
    method: str
    """`item`, `float`, `int`, `bool` or one of `MATH_METHODS`."""


def get_scalar_conversion(scope: Scope, node: ast.AST) -> ScalarConversion | None:
    """Parse `t.item()`, `float(t)`, `int(t)` or `math.sqrt(t)` of an observed tensor `t`."""
    match node:
        case ast.Call(ast.Attribute(tensor, "item"), [], []):
            method: str | None = "item"
        case ast.Call(function, [tensor], []) if scope.get_observations(tensor):
            name = scope.get_qualified_name(function) or ""
            method = name if name in MATH_METHODS else PYTHON_TYPES.get(name)
        case _:
            return None
    if not (method and is_observed_as(scope, tensor, TENSOR)):
        return None
    return ScalarConversion(node, tensor, method)


def find_scalar_conversions(scope: Scope) -> list[ScalarConversion]:
    return [
        found
        for call in scope.find_nodes(ast.Call)
        if (found := get_scalar_conversion(scope, call))
    ]


def strip_transfers(tensor: ast.expr) -> ast.expr:
    """Return the `t` of `t.detach().cpu()`, `t.clone()` or `t.data`."""
    while True:
        match tensor:
            case ast.Call(ast.Attribute(inner, "cpu" | "detach" | "clone"), [], []):
                tensor = inner
            case ast.Attribute(inner, "data"):
                tensor = inner
            case _:
                return tensor


def is_tested(scope: Scope, node: ast.expr) -> bool:
    """Return whether `node` is part of the test of a branch, a loop or an assertion."""
    chain = [node, *scope.get_ancestors(node)]
    return any(getattr(outer, "test", None) is inner for inner, outer in pairwise(chain))
