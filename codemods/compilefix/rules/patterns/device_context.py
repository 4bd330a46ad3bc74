"""Tensors are created inside `with torch.device(...)`.

Dynamo cannot enter that context.

Each tensor that the block creates is given `device=`, and the `with` is removed. A block that calls
anything but torch and `math` is not rewritten, because the context also applies to the callee.
"""

import ast
import re
from collections.abc import Iterator
from functools import partial

from compilefix.dataflow.definitions import resolve_value
from compilefix.dataflow.observations import is_observed_as
from compilefix.editing.rendering import get_statement_text, is_comment
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.syntax.nodes import (
    CLOSURES,
    find_names,
    get_arguments,
    get_keyword,
    get_string,
    has_unpacking,
    is_pure,
    split_method_call,
)
from compilefix.syntax.templates import build_keywords, copy_tree
from compilefix.torch_model.types import TENSOR
from compilefix.transforms.draft import Draft

EXAMPLE = """
import torch
from torch import nn


class Ramp(nn.Module):
    def forward(self, x):
        with torch.device("cpu"):
            ramp = torch.arange(x.shape[-1]).sqrt()
        return x + ramp.to(x.device)


def example():
    return Ramp(), (torch.randn(2, 4),), {}
"""

FACTORIES = re.compile(
    r"torch\.(arange|as_tensor|asarray|empty|eye|full|linspace|logspace|ones|rand|randint|randn"
    r"|randperm|scalar_tensor|tensor|tri[lu]_indices|zeros)"
)
# The context also applies to these functions, or to their callees.
OTHER_FACTORIES = re.compile(
    r"torch\.(\w+\..*|[A-Z].*|sparse.*|empty_[^l].*|.*_window|range|vander|.*_device)"
)
BUILTINS = re.compile(r"builtins\.(len|int|float|range|zip|enumerate|list|tuple|sum|abs|min|max)")
UNSUPPORTED_NODES = CLOSURES | ast.With | ast.ClassDef | ast.Yield | ast.YieldFrom | ast.alias
GENERATOR = "builtins.generator"


def find(scope: Scope) -> Iterator[Match]:
    for block in scope.find_nodes(ast.With):
        for item in block.items:
            manager = item.context_expr
            if (
                isinstance(manager, ast.Call)
                and scope.get_qualified_name(manager.func) == "torch.device"
            ):
                yield Match(
                    manager,
                    "with torch.device(...) breaks the graph",
                    "pass device= to each call that creates a tensor",
                    [partial(_pass_device, block, manager)],
                )


def _pass_device(block: ast.With, manager: ast.Call, draft: Draft) -> str:
    if len(block.items) > 1 or block.items[0].optional_vars:
        raise RewriteDeclinedError("the with statement does more than set the device")
    device = manager.args[0] if len(get_arguments(manager)) == len(manager.args) == 1 else manager
    scope, nodes = draft.scope, [node for statement in block.body for node in ast.walk(statement)]
    is_lazy = any(isinstance(n, ast.expr) and is_observed_as(scope, n, GENERATOR) for n in nodes)
    if is_lazy or any(isinstance(node, UNSUPPORTED_NODES) for node in nodes):
        raise RewriteDeclinedError("the block has code that runs elsewhere or later")
    assigned = {n.id for n in find_names(block) if isinstance(n.ctx, ast.Store)}
    if not is_pure(device) or assigned & {name.id for name in find_names(device)}:
        raise RewriteDeclinedError("the device may change within the block")
    for statement in block.body:
        get_statement_text(draft.module, statement)  # declines what cannot be dedented
    for call in nodes:
        if isinstance(call, ast.Call) and _needs_device(scope, call):
            draft.add_arguments(call, build_keywords(device=copy_tree(device)))
    first_line = block.body[0].lineno
    while is_comment(draft.module.source.lines[first_line - 2]):
        first_line -= 1
    draft.replace_statement(block, draft.take_edited(block.body, first_line))
    return "each new tensor is given the device"


def _is_never_none(scope: Scope, device: ast.expr) -> bool:
    match resolve_value(scope, device):
        case ast.Attribute(tensor, "device"):
            return is_observed_as(scope, tensor, TENSOR)
    return bool(get_string(device))


def _needs_device(scope: Scope, call: ast.Call) -> bool:
    name = scope.get_qualified_name(call.func) or ""
    if FACTORIES.fullmatch(name) and not has_unpacking(call):
        device = get_keyword(call, "device")
        if device and not _is_never_none(scope, device):
            raise RewriteDeclinedError(f"{name} is given a device that may be None")
        return device is None
    is_library_call = (
        name.startswith(("torch.", "math.")) or BUILTINS.fullmatch(name)
    ) and not has_unpacking(call)
    method_call = split_method_call(call)
    if (is_library_call and not OTHER_FACTORIES.fullmatch(name)) or (
        method_call and is_observed_as(scope, method_call[0], TENSOR, "builtins.list")
    ):
        return False
    raise RewriteDeclinedError(f"{ast.unparse(call.func)} may create tensors itself")
