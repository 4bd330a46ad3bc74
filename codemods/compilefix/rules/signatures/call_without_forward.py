"""A module defines `__call__` and no `forward`.

`torch.export` reads the model's arguments from `forward`, and fails.

`forward` becomes another name for `__call__`. Calls of the module run the same code as before.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.errors import RewriteDeclinedError
from compilefix.project.classes import NN_MODULE, Class
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.syntax.nodes import get_last_name, is_name
from compilefix.transforms.draft import Draft

EXAMPLE = """
import torch
from torch import nn


class Error(nn.Module):
    def __call__(self, y, target):
        return (y - target).abs().mean()


def example():
    return Error(), (), {"y": torch.randn(4), "target": torch.randn(4)}
"""


def find(scope: Scope) -> Iterator[Match]:
    cls = scope.owner
    if scope.name != "__call__" or not (cls and scope.positional_parameters):
        return
    has_forward = cls.get_method("forward") or any(
        is_name(name, "forward")
        for s in cls.node.body
        if isinstance(s, ast.Assign)
        for name in s.targets
    )
    if cls.external_bases == {NN_MODULE} and not has_forward:
        yield Match(
            scope.positional_parameters[0],
            f"{cls.name} has no forward, from which torch.export reads the arguments",
            "rename __call__ to forward",
            [partial(_add_alias, cls)],
            symptom=lambda blocker: blocker.target == "export" and not blocker.stack,
        )


def _add_alias(cls: Class, draft: Draft) -> str:
    scope = draft.scope
    if any(
        get_last_name(node) in ("forward", "__call__") for node in scope.find_nodes(ast.Attribute)
    ):
        raise RewriteDeclinedError("__call__ delegates to another forward or __call__")
    if any("__call__" in child.methods for child in cls.descendants):
        raise RewriteDeclinedError("a subclass has another __call__")
    for child in cls.descendants:
        if len(child.bases) > 1 and "forward" not in child.methods:
            raise RewriteDeclinedError(f"{child.name} may inherit forward from another base class")
    assert scope.function
    draft.enter_scope(cls.module.top).insert_after(
        scope.function, t"forward = __call__", blank_lines=1
    )
    return "forward is another name for __call__"
