"""einops loads its torch backend during the first call, which may be a trace.

The backend imports `torch._dynamo`. In the middle of a trace, that crashes `torch.onnx.export` on
torch 2.3 and costs a recompile on later versions.

The backend is loaded when the model is constructed, so importing the file stays cheap. An
`allow_ops_in_compiled_graph()` at import time moves there too, and einops imports move out of the
function. Where no constructor owns the call, the file's imports load the backend.
"""

from collections.abc import Iterator
from functools import partial

from compilefix.analysis.einops_usage import (
    find_einops_calls,
    find_einops_imports,
    find_movable_registration,
    has_backend_import,
    is_loaded_by_owners,
)
from compilefix.project.module import Module
from compilefix.project.project import cache_per_project
from compilefix.project.scope import Scope
from compilefix.rules.rule import Fix, Match
from compilefix.transforms.hoisting.einops_imports import (
    load_at_top,
    load_in_constructors,
    move_imports_to_top,
    register_in_constructors,
)

IS_FREE = True
EXAMPLE = """
import torch
from einops import rearrange
from torch import nn


class Patches(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(4, 8)

    def forward(self, x):
        return self.proj(rearrange(x, "b (n p) -> b n p", p=4))


def example():
    return Patches(), (torch.randn(2, 8),), {}
"""

ADVICE = "import einops.layers.torch in __init__, and the rest of einops at the top of the file"


def find(scope: Scope) -> Iterator[Match]:
    if not _may_use_einops(scope.module) or not (calls := find_einops_calls(scope)):
        return
    if statement := next(iter(find_einops_imports(scope)), None):
        yield Match(statement, "einops is imported during the call", ADVICE, [move_imports_to_top])
    elif registration := find_movable_registration(scope.module):
        message = "the einops backend is loaded when the file is imported"
        yield Match(calls[0], message, ADVICE, [partial(register_in_constructors, registration)])
    elif not has_backend_import(scope.module.top) and not is_loaded_by_owners(scope):
        fixes: list[Fix] = [load_in_constructors, load_at_top]
        yield Match(calls[0], "einops loads its backend during the first call", ADVICE, fixes)


@cache_per_project
def _may_use_einops(module: Module) -> bool:
    return "einops" in module.source.text
