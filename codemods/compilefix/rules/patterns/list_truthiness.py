"""`assert` tests a list of tensors for being non-empty.

Dynamo takes the test for one on tensor values. It breaks the graph, and torch 2.1 and 2.3 crash.

The test becomes `len(tensors) > 0` where the source proves that the value is a list or tuple. If it
may also be None, the test becomes `bool(tensors)`, which fails in the same way as before.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.dataflow.definitions import is_rebound, resolve_value
from compilefix.dataflow.observations import is_observed_as
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.syntax.nodes import is_name, is_pure
from compilefix.torch_model.types import SEQUENCES
from compilefix.transforms.draft import Draft

EXAMPLE = """
import torch
from torch import nn


class Mean(nn.Module):
    def forward(self, views):
        assert isinstance(views, list)
        assert views, "expected at least one view"
        return torch.stack(views).mean(0)


def example():
    return Mean(), ([torch.randn(3), torch.randn(3)],), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    for check in scope.find_nodes(ast.Assert):
        test = check.test
        is_proven = _is_proven_sequence(scope, test)
        if is_proven or is_observed_as(scope, test, *SEQUENCES):
            fixes = [_test_length] if is_proven else [_convert_to_bool, _test_length_if_list]
            yield Match(
                check,
                f"asserting the list {ast.unparse(test)} breaks the graph if it holds tensors",
                "test its length instead",
                [partial(fix, test) for fix in fixes],
            )


def _test_length(test: ast.expr, draft: Draft) -> str:
    draft.replace(test, t"len({test}) > 0")
    return "the assert tests the list's length"


def _convert_to_bool(test: ast.expr, draft: Draft) -> str:
    draft.replace(test, t"bool({test})")
    return "the assert converts the list with bool()"


def _test_length_if_list(test: ast.expr, draft: Draft) -> str:
    """The alternative for a torch that cannot trace `bool` of a list."""
    if not is_pure(test):
        raise RewriteDeclinedError("the list would be computed twice")
    draft.replace(test, t"len({test}) > 0 if isinstance({test}, list) else {test}")
    return "the assert tests the length of a list, and any other value as before"


def _is_proven_sequence(scope: Scope, node: ast.expr) -> bool:
    if not isinstance(node, ast.Name):
        return False
    if isinstance(resolve_value(scope, node), ast.List | ast.ListComp):
        return True
    for earlier in scope.find_nodes(ast.Assert):
        match earlier.test:
            case ast.Call(function, [subject, classes]) if is_name(subject, node.id):
                types = [
                    scope.get_qualified_name(cls) for cls in getattr(classes, "elts", [classes])
                ]
                if (
                    scope.get_qualified_name(function) == "builtins.isinstance"
                    and all(cls in SEQUENCES for cls in types)
                    and scope.dominates(earlier, node)
                    and not is_rebound(scope, node.id, earlier, node)
                ):
                    return True
    return False
