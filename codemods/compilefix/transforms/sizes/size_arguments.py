"""Passes a list in place of a tensor to a function that uses the elements only as sizes."""

import ast
from collections.abc import Iterator

from compilefix.analysis.callers import CallSite, find_callers
from compilefix.analysis.modes import require_no_script
from compilefix.analysis.sizes import get_integer_data, has_inferred_dtype, is_size_parameter
from compilefix.dataflow.aliases import find_mutated_values
from compilefix.dataflow.definitions import (
    find_exclusive_reads,
    get_definition,
    get_variable_value,
    is_rebound,
    resolve_value,
)
from compilefix.dataflow.facts import is_proven_integer, is_proven_size_table
from compilefix.dataflow.observations import get_observed_dtypes
from compilefix.errors import RewriteDeclinedError
from compilefix.project.call_graph import find_executed_scopes, resolve_function
from compilefix.project.classes import Class
from compilefix.project.scope import Scope
from compilefix.project.visibility import require_private
from compilefix.protocol.allowances import Allowance
from compilefix.source.file import Span
from compilefix.syntax.nodes import find_names, is_name, is_pure, quote_code
from compilefix.syntax.templates import build_expression, build_name
from compilefix.transforms.assertions import build_unsafe_assertion
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.assumptions import Aspect
from compilefix.transforms.forks.regions import add_fork


def get_size_parameter(
    scope: Scope, call: ast.Call, argument: ast.expr
) -> tuple[Scope, ast.arg] | None:
    """Return the callee and the parameter for `argument`, if it uses that only as sizes."""
    callee = resolve_function(scope, call.func)
    parameter = callee and CallSite.from_call(scope, call).get_parameter(callee, argument)
    is_supported = callee and parameter and is_size_parameter(callee, parameter)
    return (callee, parameter) if callee and parameter and is_supported else None


# A tensor that is created only to be passed


def get_boxed_list(scope: Scope, tensor: ast.expr) -> ast.List | None:
    """Return the `[n]` of `torch.IntTensor([n])`."""
    dtypes = get_observed_dtypes(scope, tensor)
    if not (dtypes and dtypes <= {"int32", "int64"}):
        return None
    sizes = get_integer_data(scope, resolve_value(scope, tensor))
    if not (isinstance(sizes, ast.List) and is_pure(sizes)):
        return None
    is_flat = all(value.holds == {"builtins.int"} for value in scope.get_observations(sizes))
    return sizes if is_flat else None


def unbox_arguments(callee: Scope, parameter: ast.arg, draft: Draft) -> str:
    require_private(callee)
    callers = find_callers(callee)
    for doubt in callers.unresolved_uses:
        raise RewriteDeclinedError(doubt)
    arguments = {s.get_argument(callee, parameter) or s.node: s.scope for s in callers.sites}
    assigned_values: dict[ast.expr, Scope] = {}
    for tensor, scope in arguments.items():
        _unbox_argument(draft.enter_scope(scope), tensor)
        if value := get_variable_value(scope, tensor):
            assigned_values[value] = scope
    for value, scope in assigned_values.items():
        if not (reads := find_exclusive_reads(scope, value)) or not arguments.keys() >= set(reads):
            raise RewriteDeclinedError(f"the tensor of {scope.get_location(value)} has other uses")
        draft.enter_scope(scope).remove(scope.get_statement(value))
    if parameter.annotation or "torch.jit.script" in callee.decorators:
        annotated = ast.arg(parameter.arg, build_expression(t"typing.List[int]"))
        draft.enter_scope(callee.module.top).replace_item(parameter, [annotated])
    return f"{callee} is given a list, by every caller"


def _unbox_argument(draft: Draft, tensor: ast.expr) -> None:
    scope, creation = draft.scope, resolve_value(draft.scope, tensor)
    if not (sizes := get_boxed_list(scope, tensor)):
        raise RewriteDeclinedError(
            f"{scope.get_location(tensor)} was not observed to pass a list in a tensor"
        )
    unproven = [size for size in sizes.elts if not is_proven_integer(scope, size)]
    if unproven and has_inferred_dtype(scope, creation):
        raise RewriteDeclinedError(
            f"{quote_code(unproven[0])} may be a float, which the tensor would keep"
        )
    if creation is not tensor:
        _require_unchanged(scope, sizes, tensor)
    # An integer tensor truncates a float.
    elements = [t"int({size})" if size in unproven else size for size in sizes.elts]
    draft.replace(tensor, t"[{elements}]")


def _require_unchanged(scope: Scope, sizes: ast.List, use: ast.expr) -> None:
    """The rewrite evaluates `sizes` at `use`."""
    stored = {a.attr for a in scope.find_nodes(ast.Attribute) if not isinstance(a.ctx, ast.Load)}
    is_stored = any(getattr(part, "attr", None) in stored for part in ast.walk(sizes))
    if is_stored or any(is_rebound(scope, name.id, sizes, use) for name in find_names(sizes)):
        raise RewriteDeclinedError(f"{quote_code(sizes)} may change before it is passed")


# A tensor whose source list is still in a variable


def find_source_list(scope: Scope, tensor: ast.Name) -> str | None:
    """Return the variable with the list from which `tensor` is created, here or in every caller."""
    if any(is_name(mutated, tensor.id) for mutated in find_mutated_values(scope)):
        return None
    if isinstance(sizes := get_integer_data(scope, resolve_value(scope, tensor)), ast.Name):
        return sizes.id if _is_list_unchanged(scope, sizes, tensor) else None
    definition = get_definition(scope, tensor)
    if not (isinstance(definition, ast.arg) and definition in scope.parameters):
        return None
    found = {_get_list_parameter(site, scope, definition) for site in _find_executed_calls(scope)}
    parameter = found.pop() if len(found) == 1 else None
    return parameter.arg if parameter and scope.bindings[parameter.arg] == [parameter] else None


def pass_source_list(
    tensor: ast.Name, sizes: str, callee: Scope, parameter: ast.arg, draft: Draft
) -> str:
    scope = draft.scope
    if callee.owner and any(callee.name in cls.methods for cls in callee.owner.descendants):
        raise RewriteDeclinedError(f"a subclass overrides {callee.name}")
    draft.replace(tensor, build_name(sizes))
    if isinstance(get_definition(scope, tensor), ast.arg):
        draft.allow(Allowance.CHECKED_ASSUMPTION, f"{tensor.id} and {sizes} agree")
        are_equal = t"({tensor} == {tensor}.new_tensor({sizes})).all()"
        assertion = build_unsafe_assertion(draft, are_equal, f"{tensor.id} and {sizes} differ")
        draft.insert_before(scope.get_statement(tensor), assertion)
        draft.assume(tensor, aspects=Aspect.TYPE)
        add_fork(draft, [tensor])
    else:
        require_no_script(scope)
        creation = resolve_value(scope, tensor)
        data = get_integer_data(scope, creation)
        accepts_floats = has_inferred_dtype(scope, creation) and is_size_parameter(
            callee, parameter, is_proven=False
        )
        if not (accepts_floats or (data and is_proven_size_table(scope, data))):
            raise RewriteDeclinedError(
                f"`{tensor.id}` may round or truncate floats in another call"
            )
    return f"{callee} is given the list {sizes}"


def _is_list_unchanged(scope: Scope, sizes: ast.Name, use: ast.Name) -> bool:
    """Return whether nothing can modify or rebind the list between `sizes` and `use`."""
    end = Span.from_node(scope.get_statement(use))[2:]
    for read in scope.find_reads(sizes.id):
        if scope.is_in_loop(use) or Span.from_node(sizes)[:2] < Span.from_node(read)[:2] < end:
            call = scope.get_parent(read)
            name = scope.get_qualified_name(call.func) if isinstance(call, ast.Call) else None
            if not (name or "").startswith(("torch.", "builtins.")):
                return False
    return not is_rebound(scope, sizes.id, sizes, use)


def _get_list_parameter(site: CallSite, function: Scope, tensor: ast.arg) -> ast.arg | None:
    """Return the parameter to which `site` passes the source list of the parameter `tensor`."""
    argument = site.get_argument(function, tensor)
    sizes = get_integer_data(site.scope, resolve_value(site.scope, argument)) if argument else None
    name = sizes.id if isinstance(sizes, ast.Name) else None
    return next(
        (p for p in function.parameters if is_name(site.get_argument(function, p), name)), None
    )


def _find_executed_calls(function: Scope) -> Iterator[CallSite]:
    for scope in find_executed_scopes(function.project):
        for call in filter(scope.get_observations, scope.find_nodes(ast.Call)):
            types = (value.type for value in scope.get_observations(call.func))
            classes = (scope.project.resolve_class(name, scope.module.path) for name in types)
            forwards = [cls.get_method("forward") for cls in classes if isinstance(cls, Class)]
            if function in (*forwards, resolve_function(scope, call.func)):
                yield CallSite.from_call(scope, call)
