"""Containers whose fields are read as attributes, such as EasyDict and SimpleNamespace."""

import ast
from collections.abc import Iterator

from compilefix.dataflow.definitions import resolve_value
from compilefix.project.classes import Class
from compilefix.project.project import Project, cache_per_project
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import get_last_name, get_string, is_docstring, is_same_code, is_super
from compilefix.syntax.templates import build_expression, build_statements

ADDICT = "addict.Dict"
NAMESPACES = frozenset({"types.SimpleNamespace", "argparse.Namespace"})
LIBRARY_TYPES = NAMESPACES | {"easydict.EasyDict", ADDICT, "munch.Munch"}
SEARCH_PATTERNS = ("easydict", "addict", "munch", "SimpleNamespace", r"class \w+\(dict\):")


ALLOWED_MEMBERS = frozenset(
    {
        "__init__",
        "__getattr__",
        "__setattr__",
        "__delattr__",
        "__getstate__",
        "__setstate__",
        "__repr__",
    }
)

ContainerType = Class | str


def is_attribute_dict(container_type: object) -> bool:
    return (
        _is_user_defined_dict(container_type)
        if isinstance(container_type, Class)
        else container_type in LIBRARY_TYPES
    )


def get_type_name(container_type: ContainerType) -> str:
    return (
        container_type.name
        if isinstance(container_type, Class)
        else container_type.rpartition(".")[2]
    )


def get_observed_dict_types(
    scope: Scope, node: ast.AST, with_contents: bool = False
) -> list[ContainerType]:
    """Return the observed attribute dict types of `node`, or also of its contents."""
    types = {
        name
        for v in scope.get_observations(node)
        for name in (v.type, *(v.holds if with_contents else ()))
    }
    libraries = (name for name in sorted(types) if not name.startswith(("builtins.", "torch.")))
    found = (scope.project.resolve_class(name, scope.module.path) for name in libraries)
    return [
        container_type
        for container_type in found
        if isinstance(container_type, ContainerType) and is_attribute_dict(container_type)
    ]


@cache_per_project
def find_known_fields(project: Project) -> frozenset[str] | None:
    """Return the keys of the attribute dicts that `project` passes on; None without such dicts."""
    modules = [module for pattern in SEARCH_PATTERNS for module in project.find_modules(pattern)]
    names = {cls.name for module in modules for cls in module.classes if _is_user_defined_dict(cls)}
    users = {scope for name in names for scope, _ in project.find_mentions(name)}
    users |= {scope for module in modules for scope in (module.top, *module.functions)}
    fields: set[str | None] = set()
    for scope in users:
        for call in (
            call for call in _find_dict_constructions(scope, names) if not _is_confined(scope, call)
        ):
            fields |= {None, *(keyword.arg for keyword in call.keywords)}
            fields |= {
                get_string(k)
                for d in call.args
                for k in getattr(resolve_value(scope, d), "keys", ())
            }
            uses = map(
                scope.get_parent,
                scope.find_reads(getattr(scope.get_assignment_target(call), "id", "")),
            )
            fields |= {use.attr for use in uses if isinstance(use, ast.Attribute)}
    return frozenset(filter(None, fields)) if fields else None


def _find_dict_constructions(scope: Scope, user_defined_names: set[str]) -> Iterator[ast.Call]:
    """Resolve only likely names, because each import that is followed parses a file."""
    names = {*user_defined_names, *map(get_type_name, LIBRARY_TYPES)}
    aliases = (*scope.module.top.find_nodes(ast.alias), *scope.find_nodes(ast.alias))
    names |= {alias.asname for alias in aliases if alias.name in names and alias.asname}
    candidates = (call for call in scope.find_nodes(ast.Call) if get_last_name(call.func) in names)
    return (call for call in candidates if is_attribute_dict(scope.resolve_symbol(call.func)))


def _is_confined(scope: Scope, construction: ast.Call) -> bool:
    """Return whether `construction` is in a local variable that no model is seen to receive."""
    variable = scope.get_assignment_target(construction)
    if not (scope.function and isinstance(variable, ast.Name)):
        return False
    return all(
        isinstance(use := scope.get_parent(read), ast.Attribute)
        or isinstance(scope.get_assignment_target(read), ast.Subscript)
        or (isinstance(use, ast.Call) and _is_known_function(scope, use.func))
        for read in scope.find_reads(variable.id)
    )


def _is_known_function(scope: Scope, callee: ast.expr) -> bool:
    bindings = scope.bindings.get(getattr(callee, "id", ""), [])
    return any(isinstance(binding, ast.alias) for binding in bindings) or bool(
        scope.resolve_symbol(callee)
    )


@cache_per_project
def _is_user_defined_dict(cls: Class) -> bool:
    """Return whether `cls` is a dict whose attributes are its items, with no other behaviour."""
    if cls.bases != ["builtins.dict"] or cls.node.decorator_list:
        return False
    assignments = (s for s in cls.node.body if isinstance(s, ast.Assign))
    assigned = {getattr(t, "id", None): s.value for s in assignments for t in s.targets}
    if not {*assigned, *cls.methods} <= ALLOWED_MEMBERS or "__init__" in assigned:
        return False
    match _get_body(init) if (init := cls.methods.get("__init__")) else None:
        case None:
            is_own_namespace = False
        case [call] if _is_forwarding_call(call):
            is_own_namespace = False
        case [
            call,
            ast.Assign([ast.Attribute(ast.Name("self"), "__dict__")], ast.Name("self")),
        ] if _is_forwarding_call(call):
            is_own_namespace = True
        case _:
            return False
    match assigned.get("__getattr__"):
        case ast.Attribute(ast.Name("dict"), "get" | "__getitem__"):
            return True
        case None:
            getter = cls.methods.get("__getattr__")
            return _is_item_getter(getter) if getter else is_own_namespace
    return False


def _get_body(method: Scope) -> list[ast.stmt]:
    return [statement for statement in method.node.body if not is_docstring(statement)]


def _is_forwarding_call(statement: ast.stmt) -> bool:
    """Return whether `statement` is `super().__init__(*args, **kwargs)`."""
    match statement:
        case ast.Expr(
            ast.Call(
                ast.Attribute(base, "__init__"),
                [ast.Starred(ast.Name())],
                [ast.keyword(None, ast.Name())],
            )
        ):
            return is_super(base)
    return False


def _is_item_getter(method: Scope) -> bool:
    """Return whether the `__getattr__` in `method` only looks up the item of that name."""
    key = method.positional_parameters[0].arg if method.positional_parameters else "key"
    [return_item, return_get] = build_statements([t"return self[{key}]", t"return self.get({key})"])
    match _get_body(method):
        case [ast.Try([result], [ast.ExceptHandler(ast.Name("KeyError"), _, [failure])], [], [])]:
            pass
        case [ast.If(test, [result], [failure])] | [ast.If(test, [result], []), failure]:
            if not is_same_code(test, build_expression(t"{key} in self")):
                return False
        case [result]:
            return is_same_code(result, return_item) or is_same_code(result, return_get)
        case _:
            return False
    match failure:
        case ast.Raise(ast.Name("AttributeError") | ast.Call(ast.Name("AttributeError"))):
            return is_same_code(result, return_item)
    return False
