"""A test evaluates `not is_compiling()` only after it has read a value from the data.

The branch is meant for eager runs, but Dynamo and export stop at that value first.

That operand moves to the front, so captured runs skip the operands that read data.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.analysis.modes import is_mode_test
from compilefix.dataflow.effects import require_speculatable
from compilefix.dataflow.observations import is_observed_as
from compilefix.project.call_graph import resolve_function
from compilefix.project.scope import Scope
from compilefix.rules.rule import Match
from compilefix.syntax.nodes import find_names, is_docstring, quote_code
from compilefix.syntax.templates import build_conjunction, copy_tree
from compilefix.transforms.draft import Draft

EXAMPLE = """
import torch
from torch import nn


class Sorted(nn.Module):
    def forward(self, x):
        if (x[1:] >= x[:-1]).all() and not torch.compiler.is_compiling():
            return x.clone()
        return x.sort().values


def example():
    return Sorted(), (torch.randn(4),), {}
"""


def find(scope: Scope) -> Iterator[Match]:
    for branch in scope.find_nodes(ast.If):
        match branch.test:
            case ast.BoolOp(ast.And(), parts) as test if scope.get_observations(parts[0]):
                probes = [part for part in parts if _is_eager_test(scope, part)]
                earlier = parts[: parts.index(probes[0])] if probes else []
                if not all(_is_flag(scope, part) for part in earlier):
                    yield Match(
                        test,
                        f"the test reads a value before it evaluates {quote_code(probes[0])}",
                        "evaluate that operand first",
                        [partial(_move_probe_first, test, probes[0])],
                    )


def _is_flag(scope: Scope, part: ast.expr) -> bool:
    """Return whether `part` is a setting of the module or of the file, and reads no data."""
    is_setting = bool(scope.get_own_attribute(part)) and is_observed_as(
        scope, part, "builtins.bool"
    )
    return is_setting or not any(name.id in scope.bindings for name in find_names(part))


def _is_eager_test(scope: Scope, part: ast.expr) -> bool:
    match part:
        case ast.UnaryOp(ast.Not(), ast.Call(function, [], []) as call):
            wrapper = resolve_function(scope, function)
            return is_mode_test(scope, call) or (wrapper is not None and _is_probe_wrapper(wrapper))
    return False


def _is_probe_wrapper(function: Scope) -> bool:
    """Return whether `function` only calls mode probes, as a shim for several torch versions."""
    calls = function.find_nodes(ast.Call)
    is_plain = all(
        isinstance(s, ast.If | ast.Return) or is_docstring(s) for s in function.node.body
    )
    return is_plain and bool(calls) and all(is_mode_test(function, call) for call in calls)


def _move_probe_first(test: ast.BoolOp, probe: ast.expr, draft: Draft) -> str:
    draft.require_torch((2, 3), "code cannot ask whether it is being compiled")
    parts = [part for part in test.values if part is not probe]
    # A leading flag stays in front, since it may test whether this torch has the probe.
    start = next((n for n, part in enumerate(parts) if not _is_flag(draft.scope, part)), 0)
    for skipped in test.values[start : test.values.index(probe)]:
        require_speculatable(draft.scope, skipped)
    parts.insert(start, probe)
    # An original `not` or comparison would be enclosed in parentheses, and a copy is not.
    operands = (copy_tree(p) if isinstance(p, ast.UnaryOp | ast.Compare) else p for p in parts)
    draft.replace(test, build_conjunction(operands))
    return "the test first checks whether the code is being captured"
