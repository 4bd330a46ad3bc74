"""A tensor's `.data` is read or written.

Export takes `.data` for a constant that it does not have, and fails without naming a line.

A read becomes `.detach()`, in export only if other code could write to the tensor. A write through
`.data` is hidden from autograd, and one through `.detach()` would make a pending backward pass
fail. So the write stays as it is, and only export runs a version with `.detach()`. An assignment
becomes `copy_` there, after a check that the shape and dtype stay the same.
"""

import ast
from collections.abc import Iterable, Iterator
from functools import partial

from compilefix.dataflow.aliases import find_aliases, is_mutated
from compilefix.dataflow.observations import is_observed_as
from compilefix.project.scope import Scope
from compilefix.protocol.blockers import BlockerKind
from compilefix.rules.rule import Fix, Match
from compilefix.syntax.nodes import get_last_name
from compilefix.torch_model.types import TENSOR
from compilefix.transforms.patterns.data_accesses import fork_data_writes, replace_data_read

EXAMPLE = """
import torch
from torch import nn


class Focal(nn.Module):
    def forward(self, log_p):
        return -((1 - log_p.data.exp()) ** 2) * log_p


def example():
    return Focal(), (-torch.rand(2, 4),), {}
"""

METADATA_MEMBERS = frozenset({"shape", "size", "dim", "device", "dtype", "numel", "is_cuda"})


def find(scope: Scope) -> Iterator[Match]:
    uses = [
        node
        for node in scope.find_nodes(ast.Attribute)
        if node.attr == "data" and is_observed_as(scope, node.value, TENSOR)
    ]
    writes = dict.fromkeys(scope.get_statement(use) for use in uses if _is_written(scope, use))
    for use in uses:
        is_metadata = get_last_name(scope.get_parent(use)) in METADATA_MEMBERS
        if scope.get_statement(use) not in writes and not (
            is_metadata or _is_in_export_fork(scope, use)
        ):
            yield _create_match(use, partial(replace_data_read, use))
    for group in _group_consecutive(scope, writes):
        group_uses = [use for use in uses if scope.get_statement(use) in group]
        yield _create_match(group_uses[0].value, partial(fork_data_writes, group, group_uses))


def _create_match(node: ast.expr, fix: Fix) -> Match:
    return Match(
        node,
        "torch.export cannot follow .data",
        "use .detach() to read, and torch.no_grad() to write",
        [fix],
        symptom=lambda blocker: blocker.kind is BlockerKind.FAKE_CONSTANT,
    )


def _is_written(scope: Scope, use: ast.Attribute) -> bool:
    """Return whether the statement of `use` assigns to it or changes it in place."""
    statement = scope.get_statement(use)
    aliases = (
        alias for alias in find_aliases(scope, use) if scope.get_statement(alias) is statement
    )
    return isinstance(use.ctx, ast.Store) or any(is_mutated(scope, alias) for alias in aliases)


def _group_consecutive(scope: Scope, statements: Iterable[ast.stmt]) -> list[list[ast.stmt]]:
    groups: list[list[ast.stmt]] = []
    for statement in statements:
        block = scope.get_block(statement)
        if groups and block[: block.index(statement)][-1:] == groups[-1][-1:]:
            groups[-1].append(statement)
        else:
            groups.append([statement])
    return [group for group in groups if not _is_in_export_fork(scope, group[0])]


def _is_in_export_fork(scope: Scope, node: ast.AST) -> bool:
    test = getattr(scope.get_parent(node), "test", None)
    return isinstance(test, ast.Call) and get_last_name(test.func) == "is_exporting"
