"""numpy computes with plain Python numbers, and the result is turned back into one.

Dynamo traces numpy values as tensors, so it loses track of a number that it knew, such as
`int(np.prod(x.shape))`.

Python or its `math` module computes it, in the same double precision. `np.finfo` of a tensor's
dtype becomes `torch.finfo`.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.analysis.sizes import is_call_of
from compilefix.dataflow.definitions import find_exclusive_reads
from compilefix.dataflow.observations import is_observed_as, is_observed_floating
from compilefix.dataflow.operations import is_factory_result
from compilefix.project.scope import Scope
from compilefix.protocol.blockers import Blocker
from compilefix.rules.rule import Match
from compilefix.source.file import Span
from compilefix.syntax.nodes import get_arguments, get_keyword, is_pure
from compilefix.syntax.templates import Expression
from compilefix.torch_model.types import NUMBERS, SEQUENCES
from compilefix.transforms.draft import Draft
from compilefix.transforms.sizes.numpy_scalars import (
    PYTHON_EQUIVALENTS,
    ROUNDING_FUNCTIONS,
    SEQUENCE_REDUCTIONS,
    convert_numpy_scalar,
)

EXAMPLE = """
import numpy as np
import torch
from torch import nn


class Flatten(nn.Module):
    def forward(self, x):
        return x.view(-1, int(np.prod(x.shape[1:])))


def example():
    return Flatten(), (torch.randn(2, 3, 4),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    for call in scope.find_nodes(ast.Call):
        if len(call.args) != 1 or call.keywords or not scope.get_observations(call):
            continue
        name = scope.get_qualified_name(call.func) or ""
        if name == "numpy.finfo" and (tensor := _get_dtype_source(scope, call)):
            message = "a tensor goes to numpy for the limits of its dtype"
            yield Match(call, message, "use torch.finfo", [partial(_use_finfo, call, tensor)])
        elif name in PYTHON_EQUIVALENTS and _has_python_operand(scope, call, name):
            yield Match(
                call,
                f"{name} makes a number that Dynamo cannot use as a size",
                "use the math module",
                [partial(convert_numpy_scalar, call)],
                symptom=partial(_is_stopped_at_use, scope, call),
            )


def _is_stopped_at_use(scope: Scope, call: ast.Call, blocker: Blocker) -> bool:
    """Torch reports the line that uses the number."""
    uses = (call, *(find_exclusive_reads(scope, call) or ()))
    spans = (Span.from_node(scope.get_statement(use)) for use in uses)
    return any(scope.has_blocker_at(range(s.line, s.end_line + 1), blocker) for s in spans)


def _has_python_operand(scope: Scope, call: ast.Call, name: str) -> bool:
    [operand] = call.args
    if name in SEQUENCE_REDUCTIONS:
        has_integers = all(v.holds == {"builtins.int"} for v in scope.get_observations(operand))
        return has_integers and is_observed_as(scope, operand, *SEQUENCES)
    if name in ROUNDING_FUNCTIONS:
        return is_observed_as(scope, operand, *NUMBERS)
    return is_observed_as(scope, operand, "builtins.int")  # `math` does not raise for a count


def _get_dtype_source(scope: Scope, call: ast.Call) -> ast.expr | None:
    """Return the `t` of `float(np.finfo(t.numpy().dtype).min)`."""
    match call.args[0], scope.get_parent(call):
        case (
            ast.Attribute(ast.Call(ast.Attribute(tensor, "numpy"), [], []), "dtype"),
            ast.Attribute(_, "min" | "max" | "eps" | "tiny") as limit,
        ) if is_observed_floating(scope, tensor):
            return tensor if is_call_of(scope, scope.get_parent(limit), "builtins.float") else None
    return None


def _use_finfo(call: ast.Call, tensor: ast.expr, draft: Draft) -> str:
    dtype: Expression = t"{tensor}.dtype"
    is_created = isinstance(tensor, ast.Call) and is_factory_result(draft.scope, tensor)
    if isinstance(tensor, ast.Call) and is_created and all(map(is_pure, get_arguments(tensor))):
        dtype = get_keyword(tensor, "dtype") or dtype
    draft.replace(call, t"torch.finfo({dtype})")
    return "the limit comes from torch.finfo"
