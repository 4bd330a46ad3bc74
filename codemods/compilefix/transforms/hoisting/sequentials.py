"""Replaces a temporary `nn.Sequential` with direct calls of its layers."""

import ast

from compilefix.analysis.constructions import Construction, get_construction
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import find_names, has_unpacking, is_name, is_pure
from compilefix.transforms.draft import Draft


def inline_sequential(construction: Construction, draft: Draft) -> str:
    scope, call = construction.scope, _get_only_application(construction)
    match construction.call.args:
        case [ast.Starred(members)]:
            if not (is_pure(members) or is_pure(call.args[0])):
                raise RewriteDeclinedError(
                    "its layers would be evaluated after its input is computed"
                )
            _write_loop(draft, call, members)
        case [_, _, *_] as members if not has_unpacking(construction.call):
            if not all(is_pure(m) or get_construction(scope, m) for m in members):
                raise RewriteDeclinedError("its layers would be evaluated in another order")
            code = call.args[0]
            for member in members:
                code = ast.Call(member, [code])
            draft.replace(call, code)
        case _:
            raise RewriteDeclinedError("its layers cannot be determined statically")
    if construction.variable:
        draft.remove(scope.get_statement(construction.call))
    return "the layers are called without a Sequential"


def _get_only_application(construction: Construction) -> ast.Call:
    scope, calls = construction.scope, construction.find_applications()
    if construction.moves:
        raise RewriteDeclinedError("the Sequential also moves its layers")
    if len(calls) != 1 or len(calls[0].args) != 1 or calls[0].keywords or has_unpacking(calls[0]):
        raise RewriteDeclinedError("it is not called exactly once, with one input")
    if construction.variable:
        definition, use = scope.get_statement(construction.call), scope.get_statement(calls[0])
        block = scope.get_block(definition)
        is_adjacent = block[block.index(definition) + 1 :][:1] == [use]
        if not (
            is_adjacent
            and construction.is_sole_callee(calls[0])
            and scope.is_evaluated_first(calls[0])
        ):
            raise RewriteDeclinedError("its layers may change before it is called")
    return calls[0]


def _write_loop(draft: Draft, call: ast.Call, members: ast.expr) -> None:
    scope, argument = draft.scope, call.args[0]
    statement, target = scope.get_statement(call), scope.get_assignment_target(call)
    is_returned = isinstance(scope.get_parent(call), ast.Return)
    reusable = argument if is_returned else target
    if isinstance(reusable, ast.Name) and _can_hold_intermediates(scope, reusable, members):
        value = reusable.id
    else:
        value = draft.create_variable("out")
    layer = draft.create_variable("layer")
    code = [] if is_name(argument, value) else [t"{value} = {argument}"]
    code.append(t"for {layer} in {members}:\n    {value} = {layer}({value})")
    if is_name(target, value) and isinstance(statement, ast.Assign):
        draft.replace_statement(statement, code)
    else:
        draft.compute_before(call, code, value)


def _can_hold_intermediates(scope: Scope, variable: ast.Name, members: ast.expr) -> bool:
    """Return whether no other code can read `variable` while it holds the output of a layer."""
    bindings = scope.bindings.get(variable.id, [])
    is_local = bindings and not any(isinstance(b, ast.Global | ast.Nonlocal) for b in bindings)
    is_observable = scope.is_in_try(variable) or any(
        map(scope.is_in_closure, scope.find_reads(variable.id))
    )
    is_read_by_members = any(name.id == variable.id for name in find_names(members))
    return bool(is_local) and not (is_observable or is_read_by_members)
