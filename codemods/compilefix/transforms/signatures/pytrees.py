"""Registers a type as a pytree, so that `torch.export` can take and return it."""

import ast
import re

from compilefix.analysis.attribute_dicts import ContainerType, get_type_name
from compilefix.errors import RewriteDeclinedError
from compilefix.project.classes import Class
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import get_last_name
from compilefix.syntax.templates import Statements, VerbatimStatement
from compilefix.transforms.draft import Draft
from compilefix.transforms.optional_dependencies import require_hard_dependency

REGISTRATION_FUNCTION = re.compile(r"register_(pytree_node|dataclass)")


def is_registered(scope: Scope, container_type: ContainerType) -> bool:
    """Return whether importing the file of `scope` registers `container_type`."""
    tops = [
        scope.module.top,
        *([container_type.module.top] if isinstance(container_type, Class) else []),
    ]
    return any(_has_registration(top, container_type) for top in tops)


def _has_registration(scope: Scope, container_type: ContainerType) -> bool:
    return any(
        REGISTRATION_FUNCTION.search(get_last_name(call.func) or "")
        and scope.resolve_symbol(call.args[0]) == container_type
        for call in scope.find_nodes(ast.Call)
        if call.args
    )


def register_pytree(draft: Draft, container_type: ContainerType, by_attribute: bool) -> None:
    """The type is rebuilt from a dict, or with `by_attribute` from its attributes as keywords."""
    top = _enter_defining_module(draft, container_type)
    cls = container_type.name if isinstance(container_type, Class) else container_type
    fields = t"dict(zip(keys, values))"
    if by_attribute:
        items, key_type, instance = t"vars(d)", "GetAttrKey", t"{cls}(**{fields})"
    else:
        items, key_type, instance = t"d", "MappingKey", t"{cls}({fields})"
    registration = t"""
    if {cls} not in torch.utils._pytree.SUPPORTED_NODES:
        torch.utils._pytree.register_pytree_node(
            {cls},
            lambda d: (list({items}.values()), list({items})),
            lambda values, keys: {instance},
            serialized_type_name={_get_serialized_name(container_type)!r},
            flatten_with_keys_fn=lambda d: (
                [(torch.utils._pytree.{key_type}(k), v) for k, v in {items}.items()],
                list({items}),
            ),
        )
    """
    _add_registration(top, container_type, registration)


def register_dataclass(draft: Draft, cls: Class) -> None:
    top, name = _enter_defining_module(draft, cls), _get_serialized_name(cls)
    _add_registration(
        top, cls, t"torch.export.register_dataclass({cls.name}, serialized_type_name={name!r})"
    )


def _enter_defining_module(draft: Draft, container_type: ContainerType) -> Draft:
    draft.require_torch((2, 4), "export ignores a registered pytree")
    for scope in draft.scope.project.find_scopes(REGISTRATION_FUNCTION.pattern):
        if isinstance(container_type, Class) and _has_registration(scope, container_type):
            raise RewriteDeclinedError(
                f"{scope.module.path.name} registers it, and would fail the second time"
            )
    module = container_type.module if isinstance(container_type, Class) else draft.scope.module
    require_hard_dependency(module, "torch")
    if not isinstance(container_type, Class):
        require_hard_dependency(module, container_type.partition(".")[0])
    return draft.enter_scope(module.top)


def _get_serialized_name(container_type: ContainerType) -> str:
    return (
        f"{container_type.module.name}.{container_type.name}"
        if isinstance(container_type, Class)
        else container_type
    )


def _add_registration(top: Draft, container_type: ContainerType, code: Statements) -> None:
    comment = f"# Lets torch.export take and return {get_type_name(container_type)}."
    code = [VerbatimStatement(comment), code]
    if isinstance(container_type, Class):
        top.insert_after(container_type.node, code, once=True, blank_lines=2)
    else:
        top.add_top_level_code(code)
