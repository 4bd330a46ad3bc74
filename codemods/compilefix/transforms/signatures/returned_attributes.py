"""Makes a checkpointed method return the attributes that it stored, for its callers to store."""

import ast
from collections.abc import Iterator

from compilefix.errors import RewriteDeclinedError
from compilefix.project.call_graph import find_reachable_scopes
from compilefix.project.scope import Scope
from compilefix.project.visibility import require_private
from compilefix.source.file import Span
from compilefix.syntax.nodes import get_keyword
from compilefix.syntax.templates import build_name
from compilefix.transforms.draft import Draft

CHECKPOINT = "torch.utils.checkpoint.checkpoint"


def find_attribute_stores(region: Scope) -> list[ast.Attribute]:
    attributes = region.find_nodes(ast.Attribute)
    return [
        n for n in attributes if region.get_own_attribute(n) and not isinstance(n.ctx, ast.Load)
    ]


def return_stored_attributes(region: Scope, draft: Draft) -> str:
    stores, last = find_attribute_stores(region), region.node.body[-1]
    if region.find_nodes(ast.Return) != [last] or not (isinstance(last, ast.Return) and last.value):
        raise RewriteDeclinedError(f"{region} does not end in its only return")
    if region.name == "forward" or region.decorators:
        raise RewriteDeclinedError(f"{region} has callers that cannot be followed")
    require_private(region)
    region_draft = draft.enter_scope(region)
    results = [last.value]
    for store in stores:
        _require_unread_inside(region, store)
        results.append(build_name(region_draft.create_variable(store.attr)))
        region_draft.replace(store, results[-1])
    region_draft.replace_statement(last, ast.Return(ast.Tuple(results)))
    for scope, call in _find_calls(region):
        _store_results(draft.enter_scope(scope), call, [store.attr for store in stores])
    return f"{region} returns what it stored, and its callers store it"


def _require_unread_inside(region: Scope, store: ast.Attribute) -> None:
    if not (region.get_assigned_value(store) and region.get_statement(store) in region.node.body):
        raise RewriteDeclinedError(f"{store.attr} is not always set by a plain assignment")
    for scope, node in region.project.find_mentions(store.attr):
        is_reached = scope in find_reachable_scopes([region])
        is_outside = scope.owner is region.owner and not is_reached
        if (
            isinstance(node, ast.Attribute)
            and node is not store
            and not is_outside
            and (is_reached or scope.get_observations(scope.node))
        ):
            raise RewriteDeclinedError(
                f"{scope.get_location(node)} may use {store.attr} inside the checkpoint"
            )


def _find_calls(region: Scope) -> Iterator[tuple[Scope, ast.Call]]:
    """Yield each call of `region`, direct or through a non-reentrant checkpoint."""
    owner, project = region.owner, region.project
    assert owner
    is_overridden = sum(region.name in cls.methods for cls in owner.related_classes) > 1
    if is_overridden or project.find_code(rf"[\"']{region.name}[\"']"):
        raise RewriteDeclinedError(f"{region} has callers that cannot be followed")
    for scope, node in project.find_mentions(region.name):
        if not isinstance(node, ast.Attribute) or (
            scope.get_own_attribute(node) and scope.owner not in owner.related_classes
        ):
            continue
        call = scope.get_parent(node)
        if not (scope.get_own_attribute(node) and isinstance(call, ast.Call)):
            raise RewriteDeclinedError(
                f"{scope.get_location(node)} uses {region.name} in a way that is not followed"
            )
        reentrant = get_keyword(call, "use_reentrant")
        keeps_gradients = isinstance(reentrant, ast.Constant) and reentrant.value is False
        if not (
            call.func is node
            or (scope.get_qualified_name(call.func) == CHECKPOINT and keeps_gradients)
        ):
            raise RewriteDeclinedError(
                f"at {scope.get_location(call)}, returned values would get other gradients"
            )
        yield scope, call


def _store_results(draft: Draft, call: ast.Call, attributes: list[str]) -> None:
    scope = draft.scope
    targets = [t"{scope.self_name}.{attribute}" for attribute in attributes]
    if isinstance(target := scope.get_assignment_target(call), ast.Name):
        draft.replace_statement(scope.get_statement(call), t"{target}, {targets} = {call}")
    elif any(
        scope.get_own_attribute(node) in attributes and Span.from_node(node) < Span.from_node(call)
        for node in ast.walk(scope.get_statement(call))
    ):
        raise RewriteDeclinedError("the statement reads the attribute before the call stores it")
    else:
        result = draft.create_variable("result")
        draft.compute_before(call, t"{result}, {targets} = {call}", result)
