"""Moves a layer with random weights to `__init__`, which changes what the model computes."""

import ast

from compilefix.analysis.constructions import Construction
from compilefix.dataflow.observations import is_observed_device
from compilefix.errors import RewriteDeclinedError
from compilefix.protocol.allowances import Allowance
from compilefix.syntax.nodes import get_arguments, get_last_name, is_none
from compilefix.transforms.draft import Draft
from compilefix.transforms.hoisting.modules import (
    hoist_construction,
    require_movable,
    store_in_constructor,
)


def hoist_weighted_layer(construction: Construction, draft: Draft) -> str:
    draft.allow(Allowance.NEW_WEIGHTS)
    _require_single_layer(construction)
    attribute = hoist_construction(draft, construction, with_settings=True)
    return f"{construction.name} is built once, as {attribute}"


def hoist_lazy_layer(construction: Construction, guard: ast.If, draft: Draft) -> str:
    """Construct in `__init__` the layer that `guard` constructs on the first call."""
    scope = construction.scope
    attribute = scope.get_own_attribute(scope.get_assignment_target(construction.expression))
    assert scope.owner and attribute
    draft.allow(Allowance.NEW_WEIGHTS)
    if len(guard.body) > 1 or guard.orelse:
        raise RewriteDeclinedError("the first call does more than build the layer")
    _require_single_layer(construction)
    require_movable(construction, with_settings=True)
    for method, store in (
        s for cls in scope.owner.related_classes for s in cls.find_stores(attribute)
    ):
        if method.get_assigned_value(store) is construction.expression:
            continue
        is_in_constructor = method is scope.owner.methods.get("__init__")
        if not (is_in_constructor and is_none(method.get_assigned_value(store))):
            raise RewriteDeclinedError(f"{method.get_location(store)} assigns {attribute} too")
        draft.enter_scope(method).remove(method.get_statement(store))
    store_in_constructor(draft, construction, attribute)
    draft.remove(guard)
    return f"{construction.name} is built in __init__"


def _require_single_layer(construction: Construction) -> None:
    scope = construction.scope
    if scope.is_in_loop(construction.call):
        raise RewriteDeclinedError(
            "it is built in a loop, and one layer would tie the weights of all iterations"
        )
    for move in construction.moves:
        is_device_move = get_last_name(move.func) in ("to", "cuda", "cpu")
        if not (
            is_device_move
            and all(is_observed_device(scope, argument) for argument in get_arguments(move))
        ):
            raise RewriteDeclinedError("it is converted to another dtype")
