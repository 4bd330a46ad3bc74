"""A tensor is created on the host and then moved to a device.

The copy waits for the device, and keeps `torch.compile` from using CUDA graphs.

The tensor is created on the device. Random tensors are skipped, because each device has its own
random stream, and so are `linspace` and `arange` of floats, which devices round differently.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.dataflow.facts import is_proven_tensor
from compilefix.dataflow.observations import (
    is_device_by_source,
    is_observed_as,
    is_observed_device,
    is_observed_integer,
)
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.syntax.nodes import (
    get_arguments,
    get_keyword,
    has_unpacking,
    is_pure,
    quote_code,
    split_method_call,
)
from compilefix.syntax.templates import Expression, build_keywords
from compilefix.torch_model.types import TENSOR
from compilefix.transforms.draft import Draft

IS_FREE = True
EXAMPLE = """
import torch
from torch import nn


class Positions(nn.Module):
    def forward(self, x):
        return x + torch.arange(x.shape[1]).to(x.device)


def example():
    return Positions(), (torch.randn(2, 4),), {}
"""

EXACT_FACTORIES = frozenset({"torch.zeros", "torch.ones", "torch.eye"})
"""Their values are the same in every dtype."""
FACTORIES = EXACT_FACTORIES | {"torch.empty", "torch.full", "torch.arange", "torch.tensor"}
# Not `expand` or `t`: the copy that is removed would have given their result another layout.
DEVICE_INDEPENDENT_METHODS = frozenset(
    {"float", "long", "int", "bool", "unsqueeze", "view", "reshape", "repeat", "triu", "tril"}
)


def find(scope: Scope) -> Iterator[Match]:
    for transfer in scope.find_nodes(ast.Call):
        receiver, method = split_method_call(transfer) or (None, "")
        if method not in ("to", "cuda", "type_as") or not receiver:
            continue
        if (factory := _get_factory_call(scope, receiver)) and _is_device_transfer(
            scope, transfer, method
        ):
            yield Match(
                transfer,
                "a tensor is created on the host and then copied to the device",
                "pass device= where it is created",
                [partial(_create_on_device, factory, transfer)],
            )


def _get_factory_call(scope: Scope, node: ast.expr) -> ast.Call | None:
    factory = node
    while (method_call := split_method_call(factory)) and method_call[
        1
    ] in DEVICE_INDEPENDENT_METHODS:
        factory = method_call[0]
    if not (
        isinstance(factory, ast.Call)
        and (name := scope.get_qualified_name(factory.func)) in FACTORIES
    ):
        return None
    if any(argument.arg not in ("dtype", "size", "fill_value") for argument in factory.keywords):
        return None
    if name == "torch.arange":
        return (
            factory
            if all(is_observed_integer(scope, argument) for argument in factory.args)
            else None
        )
    # Their dtype comes from their data, and a device may lack the one that a later step leaves.
    return (
        factory
        if factory is node or (name in EXACT_FACTORIES and not get_keyword(factory, "dtype"))
        else None
    )


def _is_device_transfer(scope: Scope, transfer: ast.Call, method: str) -> bool:
    target = next(iter(transfer.args), None) or get_keyword(transfer, "device")
    if method == "cuda" or not target:
        return method == "cuda" and not get_arguments(transfer)
    return (
        method == "type_as"
        or is_observed_device(scope, target)
        or is_observed_as(scope, target, TENSOR)
    )


def _create_on_device(factory: ast.Call, transfer: ast.Call, draft: Draft) -> str:
    scope = draft.scope
    receiver, method = split_method_call(transfer) or (transfer, "")
    if has_unpacking(transfer) or not all(map(is_pure, get_arguments(transfer))):
        raise RewriteDeclinedError("the device would be evaluated earlier")
    target = next(iter(transfer.args), None) or get_keyword(transfer, "device")
    dtype = transfer.args[1] if len(transfer.args) > 1 else get_keyword(transfer, "dtype")
    if len(get_arguments(transfer)) > bool(target) + bool(dtype):
        raise RewriteDeclinedError("the copy has other arguments than a device and a dtype")

    device: Expression
    dtype_code: Expression | None = None
    if not target:
        device = ast.Constant("cuda")
    elif method == "to" and is_observed_device(scope, target):
        if not is_device_by_source(scope, target):
            raise RewriteDeclinedError(
                f"{quote_code(target)} may be a dtype or a tensor in another call"
            )
        dtype_code, device = dtype, target
    elif method == "to" and not is_proven_tensor(scope, target):
        raise RewriteDeclinedError(
            f"{quote_code(target)} may be a device or a dtype in another call"
        )
    else:
        dtype_code, device = t"{target}.dtype", t"{target}.device"

    is_exact = factory is receiver and scope.get_qualified_name(factory.func) in EXACT_FACTORIES
    if dtype_code is not None and (not is_exact or get_keyword(factory, "dtype")):
        raise RewriteDeclinedError("it is also converted, from a dtype that the device may lack")
    draft.replace(transfer, receiver)
    draft.add_arguments(factory, build_keywords(dtype=dtype_code, device=device))
    return "the tensor is created on the device"
