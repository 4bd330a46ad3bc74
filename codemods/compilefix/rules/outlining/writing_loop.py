"""A loop whose iterations depend on the data fills in a mask or a table of indices.

Dynamo skips the whole function, and export stops.

A loop that assigns a constant to one slice of each row, such as `mask[row, : lengths[row]] = True`,
becomes one masked assignment in captured runs. Otherwise, if the loop only writes into tensors that
the function has created, and no gradient passes through it, compiled runs call a custom operator
that holds the same loop. It still runs in Python, but the graph around it stays whole.
Export stays blocked in that case: a saved program could not load the operator.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.project.scope import Scope
from compilefix.rules.rule import Fix, Match
from compilefix.source.file import Span
from compilefix.transforms.outlining.loops import find_loop_region, outline_loop
from compilefix.transforms.outlining.row_fills import find_row_fill, vectorise_row_fill

EXAMPLE = """
import torch
from torch import nn


class Sentences(nn.Module):
    def forward(self, tokens):
        numbers = torch.zeros_like(tokens)
        for row, column in torch.nonzero(tokens == 0):
            numbers[row, column + 1 :] += 1
        return numbers


def example():
    return Sentences(), (torch.tensor([[1, 0, 2, 0, 3], [4, 5, 0, 6, 7]]),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    for loop in scope.find_nodes(ast.For):
        has_run = scope.get_observations(loop.iter)
        if not has_run or scope.is_in_loop(loop) or scope.is_in_closure(loop):
            continue
        fixes: list[Fix] = []
        if fill := find_row_fill(scope, loop):
            fixes.append(partial(vectorise_row_fill, fill))
        if region := find_loop_region(scope, loop):
            fixes.append(partial(outline_loop, region))
        if fixes:
            spans = map(Span.from_node, [*region.prologue, loop] if region else [loop])
            lines = {line for span in spans for line in range(span.line, span.end_line + 1)}
            yield Match(
                loop,
                "the iterations of this loop depend on a tensor's values, which breaks the graph",
                "write it with tensor operations, or move it into a custom operator",
                fixes,
                symptom=partial(scope.has_blocker_at, lines),
            )
