"""Moves the construction of a module from a method to `__init__`."""

import ast
import re

from compilefix.analysis.constructions import Construction, get_construction
from compilefix.analysis.module_tree import is_layer_selected, require_child_addable
from compilefix.errors import RewriteDeclinedError
from compilefix.project.call_graph import find_reachable_scopes
from compilefix.project.classes import Class, find_base_initialisation
from compilefix.project.project import cache_per_project
from compilefix.project.scope import Scope
from compilefix.project.visibility import require_private
from compilefix.source.file import Span
from compilefix.syntax.nodes import (
    Function,
    find_names,
    get_arguments,
    get_last_name,
    get_string,
    is_literal,
    quote_code,
)
from compilefix.syntax.templates import VerbatimStatement
from compilefix.transforms.draft import Draft

CLASS_NAME_WORD = re.compile(r"ReLU6?|[A-Z][a-z]?LU|\d[dD]|[A-Z]+\d?(?![a-z])|[A-Z][a-z]+")
MODULE_MEMBERS = frozenset(
    {"apply", "buffers", "children", "compile", "cpu", "cuda", "double", "eval", "float"}
    | {"forward", "half", "module", "modules", "parameters", "train", "training", "type"}
)


def hoist_construction(
    draft: Draft, construction: Construction, with_settings: bool = False
) -> str:
    """Construct the module in `__init__`, and return the code of its new attribute.

    `with_settings` lets its arguments read attributes that only `__init__` assigns.
    """
    scope, applications = draft.scope, construction.find_applications()
    require_movable(construction, with_settings)
    name = _reserve_attribute(construction)
    store_in_constructor(draft, construction, name)
    attribute = t"{scope.self_name}.{name}"
    if construction.variable and all(map(construction.is_sole_callee, applications)):
        draft.remove(scope.get_statement(construction.call))
        for application in applications:
            draft.replace(application.func, attribute)
    else:
        draft.replace(construction.expression, attribute)
    return f"{scope.self_name}.{name}"


def store_in_constructor(draft: Draft, construction: Construction, name: str) -> None:
    cls = _get_owner(draft.scope)
    init = cls.methods.get("__init__")
    instance = init.self_name if init else "self"
    # Equal constructions share one statement only as text: a node refers to its own position.
    code = VerbatimStatement(f"{instance}.{name} = {_get_source_text(construction)}")
    draft.add_to_constructor(cls, code, after=_find_last_initialisation(init) if init else None)


def require_movable(construction: Construction, with_settings: bool) -> None:
    scope, cls = construction.scope, _get_owner(construction.scope)
    require_child_addable(cls)
    if construction.is_stateless:  # a layer with weights has no functional form to fall back on
        require_private(cls)
    if is_layer_selected(scope.project, construction.name):
        raise RewriteDeclinedError(f"the project selects {construction.name} modules by their type")
    inits = [init for relative in cls.related_classes if (init := relative.methods.get("__init__"))]
    if scope in find_reachable_scopes(inits) or any(map(_has_self_call, inits)):
        raise RewriteDeclinedError(f"{scope} may run before {cls.name} is fully constructed")
    if _is_used_unbound(scope):
        raise RewriteDeclinedError(f"{scope} is also used without an instance of {cls.name}")
    init = cls.methods.get("__init__")
    for argument in get_arguments(construction.call):
        if not _is_fixed_at_construction(scope, argument, with_settings):
            raise RewriteDeclinedError(
                f"the argument {quote_code(argument)} is not fixed at construction"
            )
    for name in find_names(construction.call):
        if name.id == scope.self_name and init and init.self_name == name.id:
            continue
        if name.id in scope.bindings or (init and name.id in init.bindings):
            raise RewriteDeclinedError(f"the name {name.id} has another meaning in __init__")
        if _may_be_undefined(cls, name.id):
            raise RewriteDeclinedError(
                f"{name.id} may not be defined yet when {cls.name} is constructed"
            )


def _get_owner(scope: Scope) -> Class:
    if not (scope.owner and scope.owner.is_module and scope.self_name):
        raise RewriteDeclinedError(f"{scope} is not a method of a module")
    return scope.owner


def _is_fixed_at_construction(scope: Scope, node: ast.expr, with_settings: bool) -> bool:
    match node:
        case ast.Tuple(parts) | ast.List(parts):
            return all(_is_fixed_at_construction(scope, part, with_settings) for part in parts)
        case ast.BinOp(left, _, right):
            return all(
                _is_fixed_at_construction(scope, part, with_settings) for part in (left, right)
            )
        case ast.Call() if get_construction(scope, node) and with_settings:
            return all(
                _is_fixed_at_construction(scope, part, with_settings)
                for part in get_arguments(node)
            )
        case ast.Attribute() if attribute := scope.get_own_attribute(node):
            return with_settings and _is_set_once(scope, attribute)
        case ast.Name(name) if name.isupper() and name not in scope.bindings:
            return _is_constant(scope, name)
    return is_literal(node)


def _is_set_once(scope: Scope, attribute: str) -> bool:
    cls = _get_owner(scope)
    stores = [
        (user, node)
        for user, node in scope.project.find_mentions(attribute)
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load)
        if user.owner in cls.related_classes or not user.get_own_attribute(node)
    ]
    return len(stores) == 1 and stores[0][0] is cls.methods.get("__init__")


def _is_constant(scope: Scope, name: str) -> bool:
    top = scope.module.top
    value = top.get_assigned_value(top.bindings[name][0]) if name in top.bindings else None
    stores = (
        node for _, node in scope.project.find_mentions(name) if isinstance(node.ctx, ast.Store)
    )
    return bool(value and is_literal(value)) and len([*stores]) == 1


def _may_be_undefined(cls: Class, name: str) -> bool:
    """Return whether code may run between the class statement and the definition of `name`."""
    top = cls.module.top
    last = max((Span.from_node(binding).line for binding in top.bindings.get(name, [])), default=0)
    end = Span.from_node(cls.node).end_line
    between = (s for s in top.node.body if end < s.lineno < last)
    return end < last and any(
        not isinstance(statement, Function | ast.ClassDef) for statement in between
    )


def _has_self_call(init: Scope) -> bool:
    return any(init.get_call(read) for read in init.find_reads(init.self_name or ""))


def _is_used_unbound(scope: Scope) -> bool:
    """Return whether `Class.method` occurs, which accepts any object as `self`."""
    cls = _get_owner(scope)
    pattern = rf"\b{cls.name}\.{scope.name}\b"
    users = (
        user for module in scope.project.find_code(pattern) for user in module.find_scopes(pattern)
    )
    return any(user.owner not in cls.related_classes for user in users)


def _find_last_initialisation(init: Scope) -> ast.stmt:
    """Return the last statement of `init` that initialises the base or assigns an attribute."""
    if (
        not (start := find_base_initialisation(init))
        or not init.self_name
        or init.find_nodes(ast.Return)
    ):
        raise RewriteDeclinedError(
            "its __init__ may not reach a new statement with nn.Module initialised"
        )
    stores = [n for n in init.find_nodes(ast.Attribute) if isinstance(n.ctx, ast.Store)]
    assigning = {
        outer for n in stores if init.get_own_attribute(n) for outer in init.get_ancestors(n)
    }
    return [s for s in init.node.body if s is start or s in assigning][-1]


def _get_source_text(construction: Construction) -> str:
    return construction.scope.module.source.get_segment(Span.from_node(construction.call)).replace(
        "\r\n", "\n"
    )


def _reserve_attribute(construction: Construction) -> str:
    """Return an unused attribute name. Equal stateless constructions in a class get the same."""
    cls, variable = _get_owner(construction.scope), construction.variable
    words = CLASS_NAME_WORD.findall(construction.name)
    stems = [re.sub(r"_([123]d)", r"\1", "_".join(words).lower())]
    if variable and len(variable.id) > 2 and len(construction.scope.bindings[variable.id]) == 1:
        stems.insert(0, variable.id)
    # Two layers with weights stay two layers, even if they are written alike.
    identity = (
        cls,
        _get_source_text(construction) if construction.is_stateless else construction.call,
    )
    reservations = _get_reservations(cls.project)
    for stem in (stem for stem in stems if not _is_taken(cls, stem)):
        for name in (stem, *(f"{stem}_{number}" for number in range(2, 99))):
            is_reserved = any(
                reservations.get((c, name), identity) != identity for c in cls.related_classes
            )
            if not (is_reserved or _is_taken(cls, name)):
                reservations[cls, name] = identity
                return name
    raise RewriteDeclinedError(f"{cls.name} already uses the name {stems[-1]}")


@cache_per_project
def _get_reservations(project: object) -> dict[tuple[Class, str], object]:
    """Return the attributes that rewrites of this snapshot of `project` have reserved."""
    return {}


@cache_per_project
def _is_taken(cls: Class, name: str) -> bool:
    if name in MODULE_MEMBERS or name.startswith("__"):
        return True
    for relative in cls.related_classes:
        declared = (
            n for s in relative.node.body if not isinstance(s, Function) for n in find_names(s)
        )
        if name in relative.methods or any(node.id == name for node in declared):
            return True
    for scope in cls.project.find_scopes(rf"\b{name}\b"):
        for node in (node for node in scope.find_nodes(ast.Attribute) if node.attr == name):
            is_own = scope.get_own_attribute(node)
            if scope.owner in cls.related_classes if is_own else isinstance(node.ctx, ast.Store):
                return True
        for call in scope.find_nodes(ast.Call):
            is_reflective = re.search(r"attr$|_module$|^register_", get_last_name(call.func) or "")
            if is_reflective and name in map(get_string, call.args[:2]):
                return True
    return False
