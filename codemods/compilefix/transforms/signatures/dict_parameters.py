"""Finds the attribute dicts in the signature of `forward`, and expands or registers them."""

import ast

from compilefix.analysis.attribute_dicts import (
    NAMESPACES,
    ContainerType,
    find_known_fields,
    get_observed_dict_types,
    get_type_name,
    is_attribute_dict,
)
from compilefix.analysis.callers import CallSite, find_callers
from compilefix.analysis.fields import get_usage, is_written
from compilefix.analysis.origins import infer_classes
from compilefix.dataflow.definitions import resolve_value
from compilefix.errors import RewriteDeclinedError
from compilefix.project.call_graph import find_executed_scopes, resolve_function
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import get_string
from compilefix.transforms.draft import Draft
from compilefix.transforms.signatures.explicit_arguments import expand_parameter
from compilefix.transforms.signatures.pytrees import is_registered, register_pytree

TENSOR_ATTRIBUTES = ("shape", "dtype", "device", "ndim", "requires_grad", "is_cuda")


def find_received_types(scope: Scope, parameter: ast.arg) -> list[ContainerType]:
    if scope.get_observations(scope.node):
        container_types = get_observed_dict_types(scope, parameter, with_contents=True)
    elif parameter.annotation and is_attribute_dict(
        annotated := scope.resolve_symbol(parameter.annotation)
    ):
        container_types = [annotated] if isinstance(annotated, ContainerType) else []
    elif _may_be_attribute_dict(scope, parameter):
        sites = ((site, site.get_argument(scope, parameter)) for site in find_callers(scope).sites)
        found = {
            container_type
            for site, argument in sites
            if argument
            for container_type in infer_classes(site.scope, argument)
        }
        container_types = sorted(filter(is_attribute_dict, found), key=get_type_name)
    else:
        return []
    return [
        container_type
        for container_type in container_types
        if not is_registered(scope, container_type)
    ]


def _may_be_attribute_dict(scope: Scope, parameter: ast.arg) -> bool:
    """Filter by the fields that are read, as finding the callers of every `forward` is slow."""
    receivers = [(scope, parameter)]
    for read in scope.find_reads(parameter.arg):
        call = scope.get_parent(read)
        call = scope.get_parent(call) if isinstance(call, ast.keyword) else call
        if isinstance(call, ast.Call) and (callee := resolve_function(scope, call.func)):
            bound = CallSite.from_call(scope, call).get_parameter(callee, read)
            receivers += [(callee, bound)] if bound else []
    keys, is_mapping = set[str | None](), False
    for function, receiver in receivers:
        for use in map(function.get_parent, function.find_reads(receiver.arg)):
            key = getattr(use, "attr", None) or get_string(getattr(use, "slice", None))
            is_mapping |= key in ("items", "values", "keys", "get")
            if key not in (None, *TENSOR_ATTRIBUTES) and not function.get_call(use):
                keys.add(key)
    # Only now is the whole project searched, which takes longer than the rest of a file's check.
    fields = find_known_fields(scope.project) if keys or is_mapping else None
    return fields is not None and (is_mapping or not fields.isdisjoint(keys))


def find_returned_types(scope: Scope, statement: ast.Return) -> list[ContainerType]:
    if not statement.value or scope.is_in_closure(statement):
        return []
    container_types = get_observed_dict_types(scope, statement.value, with_contents=True)
    if not scope.get_observations(statement.value):
        container_types = sorted(
            filter(is_attribute_dict, infer_classes(scope, statement.value)), key=get_type_name
        )
    return [
        container_type
        for container_type in container_types
        if not is_registered(scope, container_type)
    ]


def replace_with_fields(
    parameter: ast.arg, container_type: ContainerType, is_returned: bool, draft: Draft
) -> str:
    scope = draft.scope
    _require_read_only(scope)
    if is_returned:
        raise RewriteDeclinedError(f"{scope} returns the same type")
    if scope.get_observations(parameter) and get_observed_dict_types(scope, parameter) != [
        container_type
    ]:
        raise RewriteDeclinedError(f"the dict is inside {parameter.arg}")
    names = expand_parameter(draft, get_usage(scope, parameter), container_type)
    return f"{parameter.arg} became the arguments {', '.join(names)}, in every caller too"


def register_attribute_dict(container_type: ContainerType, draft: Draft) -> str:
    _require_read_only(draft.scope)
    register_pytree(draft, container_type, by_attribute=container_type in NAMESPACES)
    return f"{get_type_name(container_type)} is registered as a pytree"


def _require_read_only(forward: Scope) -> None:
    usages = (
        u
        for p in forward.parameters
        if find_received_types(forward, p)
        for u in get_usage(forward, p).walk_usages()
    )
    writes = [write for usage in usages for write in usage.writes]
    # Observations also reveal the writes through aliases.
    for scope in find_executed_scopes(forward.project):
        for node in (*scope.find_nodes(ast.Name), *scope.find_nodes(ast.Attribute)):
            if (
                get_observed_dict_types(scope, node)
                and is_written(scope, node)
                and not _is_local_instance(scope, node)
            ):
                writes.append(f"{scope.get_location(node)} writes to it")
    if writes:
        raise RewriteDeclinedError(f"{writes[0]}, and an exported program would lose that")


def _is_local_instance(scope: Scope, node: ast.expr) -> bool:
    """Return whether the dict `node` was created during the call, so that no caller has it."""
    value = resolve_value(scope, node)
    is_new = isinstance(value, ast.Call) and is_attribute_dict(scope.resolve_symbol(value.func))
    return is_new or is_attribute_dict(scope.owner)
