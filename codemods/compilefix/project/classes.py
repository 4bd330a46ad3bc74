"""A class of the project, with its class hierarchy and attributes."""

import ast
from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from compilefix.project import names
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import Function, is_super, split_method_call

if TYPE_CHECKING:
    from compilefix.project.module import Module

NN_MODULE = "torch.nn.Module"
INERT_BASES = frozenset({"builtins.object", "abc.ABC", "typing.Generic"})


class Class:
    def __init__(self, module: Module, node: ast.ClassDef) -> None:
        self.module, self.node, self.name = module, node, node.name
        self.project = module.project

    @cached_property
    def methods(self) -> dict[str, Scope]:
        definitions = (
            self.module.definitions[n] for n in self.node.body if isinstance(n, Function)
        )
        return {scope.name: scope for scope in definitions if isinstance(scope, Scope)}

    @cached_property
    def bases(self) -> list[Class | str]:
        """The base classes. An unresolved one is represented by its source text."""
        bases: list[Class | str] = []
        for node in self.node.bases:
            symbol = self.module.top.resolve_symbol(
                node.value if isinstance(node, ast.Subscript) else node
            )
            bases.append(symbol if isinstance(symbol, Class | str) else ast.unparse(node))
        return bases

    @cached_property
    def self_and_ancestors(self) -> list[Class]:
        """This class and its ancestors in the project, nearest first."""
        classes = [self]
        for cls in classes:
            classes += [b for b in cls.bases if isinstance(b, Class) and b not in classes]
        return classes

    @cached_property
    def external_bases(self) -> set[str]:
        """The ancestors outside the project, except `INERT_BASES`."""
        return {
            b for cls in self.self_and_ancestors for b in cls.bases if isinstance(b, str)
        } - INERT_BASES

    @cached_property
    def subclasses(self) -> list[Class]:
        candidates = (c for m in self.project.find_modules(rf"\b{self.name}\b") for c in m.classes)
        return [cls for cls in candidates if self in cls.bases]

    @cached_property
    def descendants(self) -> list[Class]:
        classes = list(self.subclasses)
        for cls in classes:
            classes += [child for child in cls.subclasses if child not in classes]
        return classes

    @cached_property
    def related_classes(self) -> list[Class]:
        """Every class whose methods may run on an instance of this one."""
        return list(
            dict.fromkeys(c for cls in (self, *self.descendants) for c in cls.self_and_ancestors)
        )

    @cached_property
    def is_autograd_function(self) -> bool:
        return any(base.startswith("torch.autograd.") for base in self.external_bases)

    @cached_property
    def is_module(self) -> bool:
        """Whether this is an `nn.Module`. Under an unknown base, having `forward` decides."""
        if any(base.startswith("torch.nn.") for base in self.external_bases):
            return True
        if not self.external_bases or self.is_autograd_function:
            return False
        return self.get_method("forward") is not None and self.module.uses_torch

    def get_method(self, name: str, inherited: bool = False) -> Scope | None:
        owners = self.self_and_ancestors[inherited:]
        return next((cls.methods[name] for cls in owners if name in cls.methods), None)

    def resolve_member(self, name: str, visited: names.Visited) -> Scope | None:
        return self.get_method(name)

    def find_stores(self, attribute: str) -> Iterator[tuple[Scope, ast.Attribute]]:
        """Yield each assignment to `self.<attribute>` in this class or an ancestor."""
        for cls in self.self_and_ancestors:
            yield from cls._stores_by_attribute.get(attribute, ())

    @cached_property
    def _stores_by_attribute(self) -> dict[str, list[tuple[Scope, ast.Attribute]]]:
        stores: dict[str, list[tuple[Scope, ast.Attribute]]] = {}
        for scope in self.methods.values():
            for node in scope.find_nodes(ast.Attribute):
                if not isinstance(node.ctx, ast.Load) and scope.get_own_attribute(node):
                    stores.setdefault(node.attr, []).append((scope, node))
        return stores


def find_base_initialisation(init: Scope) -> ast.stmt | None:
    """Return the statement of `init` that unconditionally calls a base class's `__init__`."""
    for statement in init.node.body:
        call = split_method_call(statement.value) if isinstance(statement, ast.Expr) else None
        if call and call[1] == "__init__" and (is_super(call[0]) or init.resolve_symbol(call[0])):
            return statement
    return None
