"""Keeps export from caching a fake tensor in an object that is not a module."""

import ast

from compilefix.analysis.invariant_calls import may_be_random
from compilefix.analysis.modes import IS_EXPORTING, require_no_script
from compilefix.dataflow.observations import is_observed_as
from compilefix.errors import RewriteDeclinedError
from compilefix.project.call_graph import (
    find_executed_scopes,
    find_reachable_scopes,
    resolve_function,
)
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import find_names, get_last_name, is_docstring, is_store
from compilefix.syntax.templates import VerbatimStatement, build_if
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.mode_tests import build_mode_query


def copy_instance_on_export(branch: ast.If, name: str, draft: Draft) -> str:
    scope, instance = draft.scope, draft.scope.self_name
    require_no_script(scope)
    is_exporting = build_mode_query(draft, IS_EXPORTING)
    if scope.owner and scope.owner.external_bases:
        raise RewriteDeclinedError(f"a copy of {scope.owner.name} may share more than its fields")
    if find_stored_attributes(scope, scope.node) != {name}:
        raise RewriteDeclinedError(f"{scope} also sets other attributes")
    for other in find_executed_scopes(scope.project):
        is_relative = scope.owner and other.owner in scope.owner.related_classes
        reads = (n for n in other.nodes_by_name.get(name, ()) if isinstance(n, ast.Attribute))
        if other is not scope and any(is_relative or not other.get_own_attribute(n) for n in reads):
            raise RewriteDeclinedError(f"{other} uses {name} too")
    _require_settings_only(scope, branch)
    first = next(statement for statement in scope.node.body if not is_docstring(statement))
    comment = VerbatimStatement(
        f"# Export would otherwise leave a fake tensor in {instance}.{name}."
    )
    draft.insert_before(
        first, build_if(is_exporting, [comment, t"{instance} = copy.copy({instance})"])
    )
    return "export works on a copy of the object"


def find_stored_attributes(scope: Scope, part: ast.AST) -> set[str | None]:
    stores = (n for n in ast.walk(part) if is_store(n))
    return {scope.get_own_attribute(node) for node in stores if isinstance(node, ast.Attribute)}


def _require_settings_only(scope: Scope, branch: ast.If) -> None:
    """Decline unless `branch` builds the same table each time, as export may now repeat it."""
    nodes = [node for statement in branch.body for node in ast.walk(statement)]
    local_names = {
        name.id for s in branch.body for name in find_names(s) if isinstance(name.ctx, ast.Store)
    }
    for read in (node for node in nodes if isinstance(node, ast.Name)):
        is_input = read.id in scope.bindings and read.id not in {scope.self_name, *local_names}
        use = outer if isinstance(outer := scope.get_parent(read), ast.Attribute) else read
        if is_input and not is_observed_as(scope, use, "torch.device"):
            raise RewriteDeclinedError(f"the table depends on the {read.id} of its first call")
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    callees = find_reachable_scopes(
        filter(None, (resolve_function(scope, call.func) for call in calls))
    )
    calls += [call for function in callees for call in function.find_nodes(ast.Call)]
    if any(may_be_random(get_last_name(call.func) or "") for call in calls):
        raise RewriteDeclinedError("the table may hold random numbers")
