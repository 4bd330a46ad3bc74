"""A tensor is copied with `copy.deepcopy`.

Neither Dynamo nor export can trace that.

It becomes `t.clone()`. Other types keep the deep copy, and so do tensors that require gradients:
their copy is a new leaf, which a graph cannot return.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.dataflow.facts import prove_tensor
from compilefix.dataflow.observations import is_observed_as
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.syntax.nodes import is_pure, quote_code
from compilefix.torch_model.types import TENSOR
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.assumptions import Aspect
from compilefix.transforms.forks.regions import add_fork_unless_proven

EXAMPLE = """
import copy

import torch
from torch import nn


class Shift(nn.Module):
    def forward(self, x):
        first = copy.deepcopy(x)
        return x.roll(1, 0) - first


def example():
    return Shift(), (torch.randn(2, 4),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    for call in scope.find_nodes(ast.Call):
        is_copy = len(call.args) == 1 and scope.get_qualified_name(call.func) == "copy.deepcopy"
        if is_copy and not call.keywords and is_observed_as(scope, call.args[0], TENSOR):
            yield Match(
                call,
                "copy.deepcopy of a tensor cannot be traced",
                "use .clone()",
                [partial(_replace_with_clone, call)],
            )


def _replace_with_clone(call: ast.Call, draft: Draft) -> str:
    scope, [tensor] = draft.scope, call.args
    if isinstance(scope.get_assignment_target(call), ast.Attribute):
        raise RewriteDeclinedError("the copy of a parameter would be registered on the module")
    fact = prove_tensor(scope, tensor)
    if not (fact and fact.is_detached):
        if not is_pure(tensor):
            raise RewriteDeclinedError(f"{quote_code(tensor)} would be evaluated twice")
        draft.assume(tensor, aspects=Aspect.TYPE)
        draft.assume_condition(t"not {tensor}.requires_grad")
    draft.replace(call, t"{tensor}.clone()")
    add_fork_unless_proven(draft, [call])
    return "the tensor is copied with clone()"
