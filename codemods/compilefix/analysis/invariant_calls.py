"""Calls that build a value from settings alone, and so may run earlier, or again."""

import ast
import re

from compilefix.analysis.messages import get_message_channel
from compilefix.dataflow.effects import is_pure_call
from compilefix.dataflow.observations import is_observed_as
from compilefix.project.call_graph import find_reachable_scopes, resolve_function
from compilefix.project.classes import Class
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import get_arguments, get_last_name, is_same_code
from compilefix.torch_model.operators import Trait, has_trait, is_in_place
from compilefix.torch_model.types import TENSOR

LIBRARIES = ("torch.", "math.", "builtins.")
RANDOM_NAME = re.compile(r"rand|normal|uniform|bernoulli|multinomial|poisson|dropout|sample|seed")
"""Covers what the operator table lacks: other libraries, distributions and the user's functions."""
EFFECTFUL_NAME = re.compile(
    r".*(empty|load|save).*|(set|del)attr|open|next"
    r"|append|extend|insert|update|pop|remove|clear|setdefault"
)


def is_invariant_call(scope: Scope, call: ast.expr, holder: ast.expr) -> bool:
    """Return whether `call` depends only on constants and on attributes of `holder`."""
    if not isinstance(call, ast.Call):
        return False
    if not all(_is_setting(scope, argument, holder) for argument in get_arguments(call)):
        return False
    if name := scope.get_qualified_name(call.func):
        return is_pure_call(scope, call) and not _may_have_effect(name.rpartition(".")[2])
    functions = _resolve_callees(scope, call.func, holder)
    return bool(functions) and all(map(_is_effect_free, find_reachable_scopes(functions)))


def may_be_random(name: str) -> bool:
    """Return whether a function or method called `name` may use a random number generator."""
    return has_trait(name, Trait.RANDOM) or bool(RANDOM_NAME.search(name))


def _may_have_effect(name: str) -> bool:
    return may_be_random(name) or is_in_place(name) or bool(EFFECTFUL_NAME.fullmatch(name))


def _is_setting(scope: Scope, node: ast.expr, holder: ast.expr) -> bool:
    """Return whether `node` is the same on every call. A device does not affect values."""
    if any(TENSOR in (v.type, *v.holds) for v in scope.get_observations(node)):
        return False
    match node:
        case ast.Constant():
            return True
        case _ if is_observed_as(scope, node, "torch.device"):
            return True
        case ast.BinOp(left, _, right):
            return _is_setting(scope, left, holder) and _is_setting(scope, right, holder)
        case ast.Attribute(value, name):
            is_changed = any(
                n.attr == name and isinstance(n.ctx, ast.Store)
                for n in scope.find_nodes(ast.Attribute)
            )
            return not is_changed and (
                is_same_code(value, holder) or _is_setting(scope, value, holder)
            )
        case ast.Name(name) if name in scope.bindings:
            values = map(scope.get_assigned_value, scope.bindings[name])
            return all(
                isinstance(v, ast.Attribute | ast.Constant) and _is_setting(scope, v, holder)
                for v in values
            )
    return False


def _resolve_callees(scope: Scope, callee: ast.expr, holder: ast.expr) -> list[Scope]:
    """Return the functions that `callee` may be; none if one is unknown or a method."""
    if isinstance(callee, ast.Attribute) and is_same_code(callee.value, holder):
        classes = (
            scope.project.resolve_class(v.type, scope.module.path)
            for v in scope.get_observations(holder)
        )
        family = (c for cls in classes if isinstance(cls, Class) for c in cls.related_classes)
        stores = {store for cls in family for store in cls.find_stores(callee.attr)}
        found = [
            f
            for method, store in stores
            for f in _resolve_alternatives(method, method.get_assigned_value(store))
        ]
    else:
        found = _resolve_alternatives(scope, callee)
    return [f for f in found if f] if all(f and not f.self_name for f in found) else []


def _resolve_alternatives(scope: Scope, node: ast.expr | None) -> list[Scope | None]:
    """Resolve the function `node`, or each entry of the dict if `node` is `TABLE[key]`."""
    if isinstance(node, ast.Subscript) and isinstance(node.value, ast.Name):
        name = node.value.id
        tops = [module.top for module in scope.project.find_modules(rf"\n{name} = \{{")]
        tables = [
            (top, top.get_assigned_value(binding))
            for top in tops
            for binding in top.bindings.get(name, ())
        ]
        entries = [
            (top, entry) for top, table in tables for entry in getattr(table, "values", [None])
        ]
        return [entry and resolve_function(top, entry) for top, entry in entries] or [None]
    return [resolve_function(scope, node) if node else None]


def _is_effect_free(function: Scope) -> bool:
    accesses: list[ast.Attribute | ast.Subscript] = [
        *function.find_nodes(ast.Attribute),
        *function.find_nodes(ast.Subscript),
    ]
    callees = [call.func for call in function.find_nodes(ast.Call)]
    qualified_names = filter(None, map(function.get_qualified_name, callees))
    return not (
        function.decorators
        or function.find_nodes(ast.Global)
        or any(not isinstance(access.ctx, ast.Load) for access in accesses)
        or any(get_message_channel(function, s) for s in function.find_nodes(ast.Expr))
        or any(_may_have_effect(get_last_name(callee) or "") for callee in callees)
        or any(not name.startswith(LIBRARIES) for name in qualified_names)
    )
