"""`if`, `elif` or a conditional expression branches on the value in a tensor.

Python has to read the value to pick a side, which breaks the graph and stops export.

Both sides are computed and `torch.where` picks the result, if each side is elementwise work or a
reduction that gives the same shape and dtype. Inputs are masked before any operation whose
derivative may be infinite, so the side that is not taken sends back no NaN. Where the source does
not prove the types and shapes on which the skipped side cannot fail, a fork tests them, and eager
runs keep the branch. A side with a layer or a matrix product, one that alone uses some weights, and
one that passes on a tensor which other code could write to, need `--unsafe-fixes`.

`torch.cond` is not written. It raises where the sides differ in shape or strides, its gradients are
wrong where a side draws random numbers, and it also gives unused weights gradients of zero.

LayerDrop's `torch.rand([]) < rate` breaks the graph even at a rate of 0, so there the test first
asks for `rate > 0`. At another rate, `--unsafe-fixes` lets captured runs compute the dropped layer
and discard its result, which costs the time that dropping saved.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.project.scope import Scope
from compilefix.rules.rule import Fix, Match
from compilefix.source.file import Span
from compilefix.transforms.if_conversion.layer_drop import (
    find_random_tests,
    run_dropped_layer,
    short_circuit_zero_rate,
)
from compilefix.transforms.if_conversion.statements import (
    convert_if_expression,
    convert_if_statement,
    find_merged_tests,
    is_tensor_branch,
)

EXAMPLE = """
import torch
from torch import nn


class Limit(nn.Module):
    def forward(self, x):
        h = x * 2
        peak = h.abs().max()
        if peak > 1:
            h = h / peak
        return h


def example():
    return Limit(), (torch.randn(4, 4),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    branches: list[ast.If | ast.IfExp] = [*scope.find_nodes(ast.If), *scope.find_nodes(ast.IfExp)]
    for branch in filter(partial(is_tensor_branch, scope), branches):
        outer = scope.get_parent(branch)
        if (
            isinstance(outer, ast.If)
            and outer.orelse == [branch]
            and is_tensor_branch(scope, outer)
        ):
            continue  # an `elif` is converted with its `if`
        spans = map(Span.from_node, find_merged_tests(scope, branch))
        lines = {branch.lineno, *(n for s in spans for n in range(s.line, s.end_line + 1))}
        yield Match(
            branch.test,
            f"branching on `{ast.unparse(branch.test)}` reads a tensor and breaks the graph",
            "use torch.where if both sides are safe to run, or else torch.cond",
            list(_list_fixes(scope, branch)),
            symptom=partial(scope.has_blocker_at, lines),
        )


def _list_fixes(scope: Scope, branch: ast.If | ast.IfExp) -> Iterator[Fix]:
    random_tests = list(find_random_tests(scope, branch.test))
    yield from (partial(short_circuit_zero_rate, test) for test in random_tests)
    if isinstance(branch, ast.IfExp):
        yield partial(convert_if_expression, branch)
        return
    yield partial(convert_if_statement, branch)
    if random_tests and isinstance(branch.body[0], ast.Continue):
        yield partial(run_dropped_layer, branch)
