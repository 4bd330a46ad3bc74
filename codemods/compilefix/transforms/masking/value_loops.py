"""Turns a loop over the distinct values of a tensor into one over all possible values."""

import ast

from compilefix.dataflow.aliases import is_mutated_by_name
from compilefix.dataflow.definitions import find_live_uses, is_rebound
from compilefix.dataflow.observations import is_observed_as
from compilefix.errors import RewriteDeclinedError
from compilefix.protocol.allowances import Allowance
from compilefix.syntax.nodes import is_name, is_same_code, quote_code
from compilefix.syntax.templates import build_expression
from compilefix.torch_model.types import MODULE_LIST
from compilefix.transforms.assertions import build_unsafe_assertion
from compilefix.transforms.draft import Draft
from compilefix.transforms.dynamo_settings import capture_dynamic_shapes
from compilefix.transforms.forks.regions import replace_with_fork
from compilefix.transforms.if_conversion.guarded_writes import find_written_indices, resolve_mask
from compilefix.transforms.if_conversion.requirements import allow_empty_writes


def iterate_over_all_values(loop: ast.For, values: ast.expr, draft: Draft) -> str:
    scope, number = draft.scope, loop.target
    if (
        not isinstance(values, ast.Name)
        or is_mutated_by_name(scope, values)
        or is_rebound(scope, values.id, loop, loop.body[-1])
    ):
        raise RewriteDeclinedError(f"{quote_code(values)} may change during the loop")
    expected = build_expression(t"{values} == {number}")
    masks = [resolve_mask(scope, index) for index in find_written_indices(scope, loop.body)]
    is_masked = masks and all(is_same_code(mask, expected) for mask in masks) and not loop.orelse
    if not (is_masked and isinstance(number, ast.Name)) or find_live_uses(scope, number.id, loop):
        raise RewriteDeclinedError(
            f"an iteration does more than write the rows where {ast.unparse(expected)}"
        )
    items = (node for node in ast.walk(loop) if isinstance(node, ast.Subscript))
    modules = next((item.value for item in items if is_name(item.slice, number.id)), None)
    if not (
        modules and scope.get_own_attribute(modules) and is_observed_as(scope, modules, MODULE_LIST)
    ):
        raise RewriteDeclinedError("cannot infer the possible values from a list of modules")
    allow_empty_writes(draft, loop.iter, loop.body)
    draft.allow(Allowance.SKIPPED_CODE, "every module of the list runs")
    capture_dynamic_shapes(draft)
    is_in_range = t"(({values} >= 0) & ({values} < len({modules}))).all()"
    check = build_unsafe_assertion(draft, is_in_range, f"{values.id} is out of range")
    replace_with_fork(
        draft, loop, [check, t"for {number} in range(len({modules})):\n    {loop.body}"]
    )
    return "captured runs iterate over every module of the list"
