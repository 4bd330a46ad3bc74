"""The call queries how torch was built, or tries an optional import.

Dynamo cannot trace probes such as `torch.backends.mps.is_available()`, or an import that fails.

The result cannot change while the process runs, so a probe is marked as a constant, which Dynamo
evaluates as it traces, and an import is tried once, when the file is imported. Probes that depend
on the current CUDA device are reported and left.
"""

import ast
import re
from collections.abc import Iterator
from functools import partial

from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.syntax.templates import build_name
from compilefix.transforms.draft import Draft
from compilefix.transforms.hoisting.optional_imports import hoist_optional_import
from compilefix.transforms.outlining.operators import define_for_tracing

EXAMPLE = """
import torch
from torch import nn


class Net(nn.Module):
    def forward(self, x):
        try:
            import fused_kernels
        except ModuleNotFoundError:
            fused_kernels = None
        return fused_kernels.tanh(x) if fused_kernels else x.tanh()


def example():
    return Net(), (torch.randn(2, 4),), {}
"""

CONSTANT_PROBE = re.compile(r"torch\.backends\.(\w+)\.is_(available|built)")
DEVICE_PROBE = re.compile(r"torch\.cuda\.(device_count|is_bf16_supported|get_device_\w+)")


def find(scope: Scope) -> Iterator[Match]:
    for call in scope.find_nodes(ast.Call):
        name = (scope.get_qualified_name(call.func) or "") if scope.get_observations(call) else ""
        if (probe := CONSTANT_PROBE.fullmatch(name)) or DEVICE_PROBE.fullmatch(name):
            yield Match(
                call,
                f"Dynamo cannot trace {name}",
                "call it once, in __init__ or at the top of the file",
                [partial(_mark_constant, call, probe)] if probe else [],
            )
    for try_statement in scope.find_nodes(ast.Try):
        starts_with_import = isinstance(try_statement.body[0], ast.Import | ast.ImportFrom)
        if starts_with_import and scope.get_observations(scope.node):
            yield Match(
                try_statement,
                "an import that fails breaks the graph",
                "try the import at the top of the file",
                [partial(hoist_optional_import, try_statement)],
            )


def _mark_constant(call: ast.Call, probe: re.Match[str], draft: Draft) -> str:
    """Wrap the probe in a function. At import time, the tests around `call` would not guard it."""
    name = f"_{probe[1]}_is_{probe[2]}"
    define_for_tracing(draft, name, ast.arguments(), t"return {probe[0]}()")
    draft.replace(call.func, build_name(name))
    return "the probe's result is marked as a constant for Dynamo"
