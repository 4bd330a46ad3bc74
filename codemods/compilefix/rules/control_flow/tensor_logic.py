"""`and`, `or` or `not` computes a value from tensors.

Python reads each tensor to do so, which breaks the graph and stops export.

In captured runs they become `&`, `|` and `~`, if every operand is one boolean and the later ones
are safe to run.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.dataflow.operations import is_observed_tensor
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.transforms.if_conversion.expressions import convert_logic

EXAMPLE = """
import torch
from torch import nn


class InRange(nn.Module):
    def forward(self, x):
        fits = x.min() > -5 and x.max() < 5
        return x * fits


def example():
    return InRange(), (torch.randn(2, 4),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    nodes: list[ast.expr] = [*scope.find_nodes(ast.BoolOp), *scope.find_nodes(ast.UnaryOp)]
    for node in nodes:
        outer = scope.get_parent(node)
        is_test = node is getattr(outer, "test", None) or node in getattr(outer, "ifs", ())
        if is_test or _get_logic_operands(outer) or not _reads_a_tensor(scope, node):
            continue
        yield Match(
            node,
            f"`{ast.unparse(node)}` reads a tensor's value and breaks the graph",
            "use &, | and ~ on booleans, or torch.where",
            [partial(convert_logic, node)],
        )


def _get_logic_operands(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.BoolOp(_, parts):
            return parts
        case ast.UnaryOp(ast.Not(), operand):
            return [operand]
    return []


def _reads_a_tensor(scope: Scope, node: ast.expr) -> bool:
    """The last operand of `and` and `or` is passed on unread."""
    parts = _get_logic_operands(node)
    read = parts[:-1] if isinstance(node, ast.BoolOp) else parts
    return any(is_observed_tensor(scope, part) for part in read) or any(
        _reads_a_tensor(scope, part) for part in parts
    )
