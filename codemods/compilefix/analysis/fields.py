"""Finds the fields of a dict parameter that a function and its callees read."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from compilefix.analysis.attribute_dicts import get_observed_dict_types
from compilefix.analysis.callers import CallSite, find_callers
from compilefix.analysis.origins import infer_classes
from compilefix.errors import RewriteDeclinedError
from compilefix.project.call_graph import resolve_function
from compilefix.project.classes import Class
from compilefix.project.project import cache_per_project
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import get_string, is_literal, is_same_code
from compilefix.syntax.templates import copy_tree

Keys = tuple[str, ...]

MUTATING_METHODS = frozenset(
    {"update", "pop", "popitem", "setdefault", "clear", "__setitem__", "__setattr__"}
)
MAX_CALL_DEPTH = 8
NO_DEFAULT = ast.Constant(None)


@dataclass(frozen=True)
class Access:
    key: str
    style: str
    """How it is read: `attribute`, `item`, `get` or `getattr`."""


@dataclass(frozen=True)
class Field:
    accesses: tuple[Access, ...]
    is_required: bool
    """Whether every call reads it, and fails without it."""
    default: ast.expr = NO_DEFAULT

    @property
    def keys(self) -> Keys:
        return tuple(access.key for access in self.accesses)


@dataclass(frozen=True)
class Delegation:
    """The dict, or one nested in it at `keys`, is an argument of another function."""

    node: ast.expr
    keys: Keys
    usage: Usage


@dataclass(eq=False)
class Usage:
    function: Scope
    parameter: ast.arg
    fields: dict[Keys, Field] = field(default_factory=dict)
    reads: list[tuple[ast.expr, Keys]] = field(default_factory=list)
    delegations: list[Delegation] = field(default_factory=list)
    unpackings: list[tuple[ast.expr, list[Keys]]] = field(default_factory=list)
    escapes: list[str] = field(default_factory=list)
    """The reasons why the function may use more of the dict than `fields`."""
    writes: list[str] = field(default_factory=list)

    def walk_usages(self) -> Iterator[Usage]:
        yield self
        for delegation in self.delegations:
            yield from delegation.usage.walk_usages()


def get_usage(function: Scope, parameter: ast.arg) -> Usage:
    return _compute_usage(function, parameter, ())


def _compute_usage(function: Scope, parameter: ast.arg, callers: tuple[Scope, ...]) -> Usage:
    cache = _get_usage_cache(function)
    if parameter not in cache:
        usage = Usage(function, parameter)
        if len(function.bindings[parameter.arg]) > 1:
            usage.escapes.append(f"{function} reassigns {parameter.arg}")
        for read in function.find_reads(parameter.arg):
            try:
                _record_use(usage, read, (*callers, function))
            except RewriteDeclinedError as reason:
                usage.escapes.append(f"{function.get_location(read)} {reason}")
        _check_nested_dicts(usage)
        cache[parameter] = usage
    return cache[parameter]


def _check_nested_dicts(usage: Usage) -> None:
    """Record an escape for each nested dict that, being unobserved, was read as a plain field."""
    for node, keys in usage.reads:
        if any(other[: len(keys)] == keys and other != keys for other in usage.fields):
            location = usage.function.get_location(node)
            usage.escapes.append(f"{location} uses {keys[-1]} as a whole")
            if is_written(usage.function, node):
                usage.writes.append(f"{location} writes to it")


@cache_per_project
def _get_usage_cache(function: Scope) -> dict[ast.arg, Usage]:
    return {}


def is_written(scope: Scope, node: ast.expr) -> bool:
    """Return whether the parent of `node` mutates the dict `node`."""
    parent = scope.get_parent(node)
    if isinstance(parent, ast.Attribute | ast.Subscript) and parent.value is node:
        return (
            not isinstance(parent.ctx, ast.Load) or getattr(parent, "attr", "") in MUTATING_METHODS
        )
    if isinstance(parent, ast.Call) and parent.args[:1] == [node]:
        return scope.get_qualified_name(parent.func) in ("builtins.setattr", "builtins.delattr")
    return False


def _record_use(usage: Usage, node: ast.expr, callers: tuple[Scope, ...]) -> None:
    scope = usage.function
    accesses: tuple[Access, ...] = ()
    is_always_read = scope.is_always_evaluated(node)
    while not accesses or get_observed_dict_types(scope, node):
        if is_written(scope, node):
            usage.writes.append(f"{scope.get_location(node)} writes to it")
            return
        if not (found := _parse_access(scope, node)):
            _record_delegation(usage, node, accesses, callers)
            return
        node, access, default = found
        accesses += (access,)
    if scope.is_in_try(node):
        raise RewriteDeclinedError("reads a field inside a try")
    is_required = is_always_read and accesses[-1].style in ("attribute", "item")
    _add_field(usage, Field(accesses, is_required, default))
    usage.reads.append((node, tuple(access.key for access in accesses)))


def _parse_access(scope: Scope, node: ast.expr) -> tuple[ast.expr, Access, ast.expr] | None:
    """Return the expression that reads one field of `node`, the access, and its default."""
    parent = scope.get_parent(node)
    call = scope.get_call(parent) if isinstance(parent, ast.Attribute) else None
    match parent, call:
        case ast.Attribute(attr="get"), ast.Call(args=[key, *default], keywords=[]) as found:
            return found, Access(_get_key(key), "get"), _get_default(default)
        case ast.Attribute(attr=name) as read, None if (
            not hasattr(dict, name) and name != "__dict__"
        ):
            return read, Access(name, "attribute"), NO_DEFAULT
        case ast.Subscript(value, key) as item, _ if value is node:
            return item, Access(_get_key(key), "item"), NO_DEFAULT
        case ast.Call(function, [container, key, default]) as found, _ if container is node:
            if scope.get_qualified_name(function) == "builtins.getattr":
                return found, Access(_get_key(key), "getattr"), _get_default([default])
    return None


def _get_key(node: ast.expr) -> str:
    if (key := get_string(node)) is None:
        raise RewriteDeclinedError("reads a field whose name is computed")
    return key


def _get_default(arguments: list[ast.expr]) -> ast.expr:
    """Return a copy of the optional default in `arguments`, for use in any file."""
    if not all(map(is_literal, arguments)):
        raise RewriteDeclinedError("reads a field whose default is computed")
    return copy_tree(arguments[0]) if arguments else NO_DEFAULT


def _add_field(usage: Usage, new: Field) -> None:
    if any(access.style in ("get", "getattr") for access in new.accesses[:-1]):
        raise RewriteDeclinedError("reads a nested dict that may be missing")
    old = usage.fields.setdefault(new.keys, new)
    if not is_same_code(old.default, new.default):
        raise RewriteDeclinedError(f"reads {new.keys[-1]} with another default than elsewhere")
    if new.is_required and not old.is_required:
        usage.fields[new.keys] = new


def _record_delegation(
    usage: Usage, node: ast.expr, accesses: tuple[Access, ...], callers: tuple[Scope, ...]
) -> None:
    scope, keys = usage.function, tuple(access.key for access in accesses)
    parent = scope.get_parent(node)
    call = scope.get_parent(parent) if isinstance(parent, ast.keyword) else parent
    callee = _resolve_callee(scope, call) if isinstance(call, ast.Call) else None
    if (
        not (isinstance(call, ast.Call) and callee)
        or callee in callers
        or len(callers) > MAX_CALL_DEPTH
    ):
        raise RewriteDeclinedError("uses the dict as a whole")
    site = CallSite.from_call(scope, call)
    if isinstance(parent, ast.keyword) and parent.arg is None:
        callee_fields = _get_unpacked_fields(callee, site)
        usage.unpackings.append((node, [keys + found.keys for found in callee_fields]))
    elif parameter := site.get_parameter(callee, node):
        delegation = Delegation(node, keys, _compute_usage(callee, parameter, callers))
        usage.delegations.append(delegation)
        callee_fields = list(delegation.usage.fields.values())
    else:
        raise RewriteDeclinedError(f"passes the dict to an unresolved parameter of {callee}")
    if scope.is_in_try(node):
        raise RewriteDeclinedError("passes the dict on inside a try")
    for found in callee_fields:
        is_required = found.is_required and scope.is_always_evaluated(node)
        _add_field(
            usage, replace(found, accesses=accesses + found.accesses, is_required=is_required)
        )


def _get_unpacked_fields(callee: Scope, site: CallSite) -> list[Field]:
    """Return the fields that `**` can supply: the parameters that `site` does not pass."""
    assert callee.function
    callers = find_callers(callee)
    if callers.unresolved_uses or all(other.node is not site.node for other in callers.sites):
        raise RewriteDeclinedError(
            f"unpacks the dict into {callee}, or into a function with other parameters"
        )
    has_special_parameters = callee.function.args.kwarg or callee.function.args.posonlyargs
    starred = [n for n in site.positional if isinstance(n, ast.Starred)]
    if has_special_parameters or starred or [name for name, _ in site.named].count("**") > 1:
        raise RewriteDeclinedError(f"unpacks the dict into unresolved parameters of {callee}")
    return [
        Field((Access(p.arg, "get"),), False, _get_default([default]))
        if (default := callee.get_default(p))
        else Field((Access(p.arg, "item"),), True)
        for p in callee.parameters
        if not site.get_argument(callee, p)
    ]


def _resolve_callee(scope: Scope, call: ast.Call) -> Scope | None:
    if function := resolve_function(scope, call.func):
        return function
    container_types = infer_classes(scope, call.func)
    cls = next(iter(container_types)) if len(container_types) == 1 else None
    return cls.get_method("forward") if isinstance(cls, Class) and cls.is_module else None
