"""Finds the references to a function or class of the project."""

import ast
import re
from collections.abc import Iterator
from functools import cached_property

from compilefix.project import names
from compilefix.project.classes import Class
from compilefix.project.project import cache_per_project
from compilefix.project.scope import Scope
from compilefix.source.file import format_path
from compilefix.syntax.nodes import get_last_name, get_string, is_docstring, is_name, is_super

TRANSPARENT_DECORATORS = frozenset(
    {"builtins.staticmethod", "torch.no_grad", "torch.inference_mode", "torch.compile"}
)


class References:
    """The calls of a function, of a method other than `forward`, or of a class."""

    def __init__(self, subject: Scope | Class) -> None:
        self.subject = subject
        self._aliases = _find_aliases(subject)
        self.calls = [  # the parenthesis avoids parsing files that have the name only in text
            (scope, call)
            for name in self._aliases
            for scope in subject.project.find_scopes(rf"\b{name}\s*\(")
            for node in scope.nodes_by_name.get(name, ())
            if (call := scope.get_call(node)) and _is_reference(scope, node, subject)
        ]

    def _find_unresolved_uses(self) -> Iterator[str]:
        callees = {call.func for _, call in self.calls}
        for name in self._aliases:
            for scope, node in self.subject.project.find_mentions(name):
                is_reference = node not in callees and _is_reference(scope, node, self.subject)
                if is_reference is None or (is_reference and not _is_type_reference(scope, node)):
                    yield f"{scope.get_location(node)} has an unresolved use of {name}"

    @cached_property
    def unresolved_uses(self) -> list[str]:
        """The reasons why `calls` may be incomplete."""
        subject = self.subject
        if isinstance(subject, Class):
            is_wrapped = bool(subject.node.decorator_list or subject.node.keywords)
        else:
            is_wrapped = bool(
                set(subject.decorators) - TRANSPARENT_DECORATORS - {"torch.jit.script"}
            )
        if is_wrapped:
            return [f"a decorator may pass {subject.name} to other callers"]
        return list(self._find_unresolved_uses()) or _find_string_references(subject)


@cache_per_project
def find_references(subject: Scope | Class) -> References:
    return References(subject)


def _find_aliases(subject: Scope | Class) -> list[str]:
    aliases = {subject.name}
    for scope in subject.project.find_scopes(rf"\b{subject.name}\s+as\b"):
        aliases |= {
            a.asname for a in scope.find_nodes(ast.alias) if a.name == subject.name and a.asname
        }
    return sorted(aliases)


def _is_reference(scope: Scope, node: ast.expr, subject: Scope | Class) -> bool | None:
    """Return whether `node` refers to `subject`, or None if that cannot be resolved."""
    if owner := getattr(subject, "owner", None):
        if not isinstance(node, ast.Attribute):
            return False
        if scope.owner and (scope.get_own_attribute(node) or is_super(node.value)):
            if scope.owner not in owner.related_classes:
                return False
            overridden = sum(subject.name in cls.methods for cls in owner.related_classes) > 1
            return None if overridden else True
        return False if isinstance(scope.resolve_symbol(node), str) else None
    symbol: names.Symbol | None = scope.resolve_symbol(node)
    if symbol is None and isinstance(node, ast.Name) and scope.function:
        bindings = scope.bindings.get(node.id, [])
        if bindings and not any(isinstance(binding, ast.alias) for binding in bindings):
            return False
    if isinstance(symbol, str) and subject.module.path.stem in symbol.split("."):
        return None  # an import of this file that could not be traced to it
    return None if symbol is None else symbol is subject


def _is_type_reference(scope: Scope, node: ast.expr) -> bool:
    parent = scope.get_parent(node)
    if isinstance(parent, ast.Call) and parent.func is not node:
        return is_name(parent.func, "isinstance") or is_super(parent)
    if get_last_name(parent) == "__name__":
        return True
    return node in (getattr(parent, "annotation", None), getattr(parent, "returns", None))


def _find_string_references(subject: Scope | Class) -> list[str]:
    """Find references by name, as in registries, `getattr` and configuration files."""
    project, name = subject.project, subject.name
    for scope in project.find_scopes(rf"""{name}["']"""):
        for node in scope.find_nodes(ast.Constant):
            if (get_string(node) or "").replace(":", ".").split(".")[-1] == name:
                statement = scope.get_statement(node)
                is_export = any(is_name(part, "__all__") for part in ast.walk(statement))
                if not (is_export or is_docstring(statement)):
                    return [f"{scope.get_location(node)} names {name} in a string"]
    lookups = r"getattr\(|globals\(|eval\(|__dict__\[|import_module\("
    module_names = map(re.escape, subject.module.name.split("."))
    relevance = rf"\b({'|'.join(module_names)}|import_module)\b"
    for scope in project.find_scopes(lookups, relevance):
        for lookup in _find_dynamic_lookups(scope, subject):
            return [f"{scope.get_location(lookup)} may look {name} up by its name"]
    opaque = project.files.find_opaque_mention(name)
    return [f"{format_path(opaque)} mentions {name}"] if opaque else []


def _find_dynamic_lookups(scope: Scope, subject: Scope | Class) -> list[ast.expr]:
    if getattr(subject, "owner", None):
        return []

    def has_subject(container: ast.expr) -> bool:
        return names.resolve_member(scope.resolve_symbol(container), subject.name) is subject

    lookups: list[ast.expr] = [
        node
        for node in scope.find_nodes(ast.Attribute)
        if node.attr == "__dict__" and has_subject(node.value)
    ]
    for call in scope.find_nodes(ast.Call):
        match scope.get_qualified_name(call.func):
            case "builtins.getattr" if call.args and has_subject(call.args[0]):
                lookups.append(call)
            case "builtins.globals" | "builtins.eval" if _is_global_name(scope, subject):
                lookups.append(call)
            case "importlib.import_module":
                lookups.append(call)
    return lookups


def _is_global_name(scope: Scope, subject: Scope | Class) -> bool:
    return names.resolve_name(scope.module.top, subject.name) is subject
