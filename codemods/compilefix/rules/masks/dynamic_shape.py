"""`unique`, `nonzero`, `bincount` or the like gives a result whose size depends on the data.

By default `torch.compile` breaks the graph there.

A `bincount` of positions that `argmax` or `topk` found becomes a `scatter_add` of fixed size,
whenever `minlength` covers them. A `nonzero` that is only counted becomes `count_nonzero`, and one
of a mask that is made from sizes alone gets its length while compiling.

`fullgraph=True` and export take any other such size as it is. `--unsafe-fixes` turns on
`capture_dynamic_output_shape_ops`, with which default mode does too. That is not safe in general:
Inductor takes the size to be more than 1 at a `squeeze` or a `max`, and fails on a convolution.
"""

import ast
from collections.abc import Callable, Iterator
from functools import partial

from compilefix.analysis.rows import find_selection_groups
from compilefix.dataflow.operations import get_operation, is_observed_tensor, split_call
from compilefix.dataflow.selections import is_mask
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.syntax.nodes import get_arguments, get_keyword, get_last_name
from compilefix.torch_model.operators import Trait, has_trait
from compilefix.transforms.draft import Draft
from compilefix.transforms.dynamo_settings import capture_dynamic_shapes
from compilefix.transforms.masking.counts import count_at_fixed_size, count_nonzero_in_tensor
from compilefix.transforms.masking.known_counts import list_known_count

EXAMPLE = """
import torch
from torch import nn


class Votes(nn.Module):
    def forward(self, scores):
        return torch.bincount(scores.argmax(-1), minlength=scores.shape[-1])


def example():
    return Votes(), (torch.randn(8, 3),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    nodes: list[ast.expr] = [*scope.find_nodes(ast.Call), *scope.find_nodes(ast.Subscript)]
    dynamic = [node for node in nodes if _is_dynamic(scope, node)]
    masked = (
        {statement for group in find_selection_groups(scope) for statement in group}
        if dynamic
        else ()
    )
    exact: dict[str, list[Callable[[ast.expr, Draft], str]]] = {
        "bincount": [count_at_fixed_size],
        "nonzero": [count_nonzero_in_tensor, list_known_count],
    }
    for node in dynamic:
        if scope.get_statement(node) not in masked:
            name = get_operation(scope, node).name
            fixes = [partial(fix, node) for fix in exact.get(name, ())]
            yield Match(
                node,
                f"the size of `{ast.unparse(node)}` depends on the data, which breaks the graph",
                "compute it at a fixed size, or compile with fullgraph=True",
                [*fixes, capture_dynamic_shapes],
            )


def _is_dynamic(scope: Scope, node: ast.expr) -> bool:
    if isinstance(node, ast.Subscript):
        is_read = isinstance(node.ctx, ast.Load) or isinstance(
            scope.get_parent(node), ast.AugAssign
        )
        later = getattr(node.slice, "elts", ())
        return is_read and any(is_mask(scope, index) for index in later)
    assert isinstance(node, ast.Call)
    name = split_call(scope, node)[0]
    if get_last_name(node.func) == "one_hot":  # without `num_classes`, the largest value decides
        return len(get_arguments(node)) == 1 and bool(name)
    if name not in ("", "where", "repeat_interleave") and not has_trait(name, Trait.DYNAMIC_SHAPE):
        return False  # avoids inferring the receiver type of every method call
    operation = get_operation(scope, node)
    if operation.name == "repeat_interleave":
        repeats = operation.operands[:2][-1]
        return not get_keyword(node, "output_size") and is_observed_tensor(scope, repeats)
    return operation.has(Trait.DYNAMIC_SHAPE)
