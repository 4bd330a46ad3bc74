"""`forward` takes or returns a dataclass, or another class that only holds values.

`torch.export` accepts only the containers that torch knows.

The class is registered as a pytree, below its definition. Export builds the objects again from
their fields, so a class whose constructor computes anything is left. So is an input that the model
writes to, because an exported program would lose the write.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.project.classes import Class
from compilefix.project.scope import Scope
from compilefix.protocol.blockers import Blocker
from compilefix.rules.rule import Match
from compilefix.syntax.nodes import find_names
from compilefix.transforms.signatures.containers import get_observed_containers, register_container
from compilefix.transforms.signatures.pytrees import is_registered

EXAMPLE = """
from dataclasses import dataclass

import torch
from torch import nn


@dataclass
class Output:
    logits: torch.Tensor


class Net(nn.Linear):
    def forward(self, x):
        return Output(super().forward(x))


def example():
    return Net(4, 2), (torch.randn(2, 4),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    if scope.name != "forward" or not scope.get_observations(scope.node):
        return
    results = (statement.value for statement in scope.find_nodes(ast.Return) if statement.value)
    found: dict[Class, ast.AST] = {}
    for node in (*scope.parameters, *results):
        for cls in get_observed_containers(scope, node):
            found.setdefault(cls, node)
            for inner in _find_nested_classes(cls):
                found.setdefault(inner, node)
    for cls, location in found.items():
        if not is_registered(scope, cls):
            yield Match(
                location,
                f"torch.export does not know the type {cls.name}",
                "use a tuple, a NamedTuple or a dict, or register the type as a pytree",
                [partial(register_container, cls)],
                symptom=partial(_is_unsupported_type, cls),
            )


def _is_unsupported_type(cls: Class, blocker: Blocker) -> bool:
    return blocker.target != "compile" and cls.name in blocker.names


def _find_nested_classes(cls: Class) -> list[Class]:
    """Return the classes in the field annotations of `cls`, at any depth."""
    found = [cls]
    for outer in found:
        annotations = (s.annotation for s in outer.node.body if isinstance(s, ast.AnnAssign))
        named = (outer.module.top.resolve_symbol(n) for a in annotations for n in find_names(a))
        found += [inner for inner in named if isinstance(inner, Class) and inner not in found]
    return found[1:]
