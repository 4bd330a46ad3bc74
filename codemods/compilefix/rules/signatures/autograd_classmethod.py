"""The `forward` or `backward` of an autograd function is a class method.

Dynamo calls both as static methods, and fails to bind their arguments.

They become static methods, if they do not use their class.
"""

from collections.abc import Iterator
from functools import partial

from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.transforms.draft import Draft

IS_FREE = True
EXAMPLE = """
import torch
from torch import nn


class Reverse(torch.autograd.Function):
    @classmethod
    def forward(cls, ctx, x):
        return x.clone()

    @classmethod
    def backward(cls, ctx, grad):
        return -grad


class Net(nn.Linear):
    def forward(self, x):
        return Reverse.apply(super().forward(x))


def example():
    return Net(4, 4), (torch.randn(2, 4),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    if scope.name != "forward" or not (scope.owner and scope.owner.is_autograd_function):
        return
    methods = (scope.owner.methods.get(name) for name in ("forward", "backward"))
    class_methods = [
        method for method in methods if method and method.decorators == ["builtins.classmethod"]
    ]
    if class_methods and scope.positional_parameters:
        yield Match(
            scope.positional_parameters[0],
            f"Dynamo cannot call the class methods of {scope.owner.name}",
            "make them static methods",
            [partial(_make_static, class_methods)],
        )


def _make_static(methods: list[Scope], draft: Draft) -> str:
    for method in methods:
        assert method.function
        parameters = method.function.args
        cls = [*parameters.posonlyargs, *parameters.args][0]
        if method.find_reads(cls.arg) or method.find_reads("super") or parameters.posonlyargs:
            raise RewriteDeclinedError(f"{method} uses its class")
        method_draft = draft.enter_scope(method)
        method_draft.replace(method.function.decorator_list[0], t"staticmethod")
        method_draft.replace_item(cls, [])
    return "the methods are static"
