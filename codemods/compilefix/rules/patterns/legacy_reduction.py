"""A loss that is built in `forward` is given `size_average` or `reduce`.

Torch warns about both on every call, and Dynamo cannot trace the warning.

They become the `reduction` that they stand for.
"""

import ast
import re
from collections.abc import Iterator
from functools import partial

from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.syntax.nodes import get_keyword, has_unpacking, is_none
from compilefix.syntax.templates import build_keywords
from compilefix.transforms.draft import Draft

IS_FREE = True
EXAMPLE = """
import torch
from torch import nn


class Error(nn.Module):
    def forward(self, x, target):
        return nn.MSELoss(size_average=False)(x, target)


def example():
    return Error(), (torch.randn(2, 4), torch.randn(2, 4)), {}
"""

LOSSES = re.compile(r"torch\.nn\.\w+Loss")


def find(scope: Scope) -> Iterator[Match]:
    for call in scope.find_nodes(ast.Call):
        legacy = [keyword for keyword in call.keywords if keyword.arg in ("size_average", "reduce")]
        is_used = not all(is_none(keyword.value) for keyword in legacy)
        if is_used and LOSSES.fullmatch(scope.get_qualified_name(call.func) or ""):
            yield Match(
                call,
                "size_average and reduce make torch warn, which breaks the graph",
                "pass reduction instead",
                [partial(_pass_reduction, call, legacy)],
            )


def _pass_reduction(call: ast.Call, legacy: list[ast.keyword], draft: Draft) -> str:
    if has_unpacking(call) or get_keyword(call, "reduction") or call.args:
        raise RewriteDeclinedError("other arguments may set the reduction too")
    constants = {k.arg: k.value.value for k in legacy if isinstance(k.value, ast.Constant)}
    if len(constants) < len(legacy):
        raise RewriteDeclinedError("an option that is not a constant may be None, which means True")
    disabled = {option for option, value in constants.items() if value is not None and not value}
    reduction = "none" if "reduce" in disabled else "sum" if disabled else "mean"
    others = [keyword for keyword in call.keywords if keyword not in legacy]
    keywords = [*others, *build_keywords(reduction=ast.Constant(reduction))]
    draft.replace(call, t"{call.func}({keywords})")
    return f"the loss is given reduction={reduction!r}"
