"""Registers a class as a pytree, if export can rebuild its instances from their fields."""

import ast
from collections.abc import Iterator

from compilefix.analysis.attribute_dicts import is_attribute_dict
from compilefix.analysis.fields import is_written
from compilefix.dataflow.definitions import resolve_value
from compilefix.errors import RewriteDeclinedError
from compilefix.project.call_graph import find_executed_scopes
from compilefix.project.classes import Class
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import get_last_name, is_docstring, is_same_code
from compilefix.syntax.templates import build_name
from compilefix.transforms.draft import Draft
from compilefix.transforms.signatures.pytrees import register_dataclass, register_pytree

CUSTOMISING_METHODS = frozenset(
    {"__post_init__", "__new__", "__setattr__", "__getattr__", "__getattribute__"}
)


def get_observed_containers(scope: Scope, node: ast.AST) -> list[Class]:
    types = {name for value in scope.get_observations(node) for name in (value.type, *value.holds)}
    project_types = (name for name in sorted(types) if not name.startswith(("builtins.", "torch.")))
    found = (scope.project.resolve_class(name, scope.module.path) for name in project_types)
    return [c for c in found if isinstance(c, Class) and not (c.is_module or is_attribute_dict(c))]


def register_container(cls: Class, draft: Draft) -> str:
    if cls.external_bases or any(
        CUSTOMISING_METHODS & relative.methods.keys() for relative in cls.self_and_ancestors
    ):
        raise RewriteDeclinedError(f"{cls.name} may do more than hold its fields")
    if cls.node not in cls.module.tree.body:
        raise RewriteDeclinedError(f"{cls.name} is not defined at the top level of its file")
    _require_read_only(cls)
    decorators = (getattr(node, "func", node) for node in cls.node.decorator_list)
    if list(map(cls.module.top.get_qualified_name, decorators)) == ["dataclasses.dataclass"]:
        if cls.get_method("__init__") or any(map(_has_init_options, cls.self_and_ancestors)):
            raise RewriteDeclinedError(f"{cls.name} cannot be built from its fields")
        _require_no_other_fields(cls, _get_declared_fields(cls))
        register_dataclass(draft, cls)
    else:
        _require_no_other_fields(cls, _get_stored_fields(cls))
        register_pytree(draft, cls, by_attribute=True)
    return f"{cls.name} is registered as a pytree"


def _has_init_options(cls: Class) -> bool:
    """Return whether `init=False` or `InitVar` makes the parameters differ from the fields."""
    for node in ast.walk(cls.node):
        match node:
            case ast.keyword("init", ast.Constant(False)):
                return True
            case ast.AnnAssign(annotation=ast.Constant(str(annotation))) if "InitVar" in annotation:
                return True
            case ast.Name("InitVar") | ast.Attribute(attr="InitVar"):
                return True
    return False


def _get_declared_fields(cls: Class) -> set[str | None]:
    statements = (
        statement for relative in cls.self_and_ancestors for statement in relative.node.body
    )
    return {get_last_name(s.target) for s in statements if isinstance(s, ast.AnnAssign)}


def _get_stored_fields(cls: Class) -> set[str | None]:
    """Return the fields of `cls`, whose constructor has to store each argument unchanged."""
    init = cls.get_method("__init__")
    if init and init.function and not (cls.node.decorator_list or init.function.args.posonlyargs):
        fields = {_get_stored_field(init, s) for s in init.node.body if not is_docstring(s)}
        if fields == {parameter.arg for parameter in init.parameters}:
            return fields
    raise RewriteDeclinedError(f"the constructor of {cls.name} does more than store its arguments")


def _get_stored_field(init: Scope, statement: ast.stmt) -> str | None:
    """Return `name` if `statement` is `self.name = name`."""
    match statement:
        case ast.Assign([target], ast.Name(name)) if init.get_own_attribute(target) == name:
            return name
    return None


def _find_instances(cls: Class) -> Iterator[tuple[Scope, ast.expr]]:
    """Yield the expressions that were instances of `cls`, also where they did not run."""
    for scope in find_executed_scopes(cls.project):
        if not (scope.name == "__init__" and scope.owner in cls.self_and_ancestors):
            nodes: list[ast.expr] = [*scope.find_nodes(ast.Name), *scope.find_nodes(ast.Attribute)]
            instances = [node for node in nodes if cls in get_observed_containers(scope, node)]
            parameters = (p for p in scope.parameters if cls in get_observed_containers(scope, p))
            known = [*instances, *(build_name(parameter.arg) for parameter in parameters)]
            for node in nodes if known else ():
                if scope.get_observations(node):
                    is_instance = node in instances
                else:
                    is_instance = any(is_same_code(node, other) for other in known)
                if is_instance:
                    yield scope, node


def _require_read_only(cls: Class) -> None:
    for scope, node in _find_instances(cls):
        value = resolve_value(scope, node)
        is_local_instance = isinstance(value, ast.Call) and scope.resolve_symbol(value.func) is cls
        if is_written(scope, node) and not is_local_instance:
            raise RewriteDeclinedError(
                f"{scope.get_location(node)} writes to it, and an exported program would lose that"
            )


def _require_no_other_fields(cls: Class, fields: set[str | None]) -> None:
    for scope, node in _find_instances(cls):
        use = scope.get_parent(node)
        if isinstance(use, ast.Attribute) and is_written(scope, node) and use.attr not in fields:
            raise RewriteDeclinedError(
                f"{scope.get_location(use)} adds {use.attr}, which export would drop"
            )
