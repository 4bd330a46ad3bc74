"""Node indexes for each function. They depend only on syntax, so project snapshots share them."""

import ast
from collections import defaultdict
from functools import cached_property
from typing import Any

from compilefix.syntax.nodes import Function, get_blocks

NAMED_BINDERS = (
    ast.FunctionDef,
    ast.AsyncFunctionDef,
    ast.ClassDef,
    ast.ExceptHandler,
    ast.MatchAs,
    ast.MatchStar,
)
LEAF_FIELDS = frozenset(
    {"ctx", "op", "ops", "id", "attr", "arg", "asname", "kind", "type_comment", "conversion"}
)
"""Fields that contain only strings, numbers or shared operator singletons."""


class _ChildFields(dict[type, tuple[str, ...]]):
    """Maps a node type to the names of its child fields, in reverse order."""

    def __missing__(self, kind: Any) -> tuple[str, ...]:
        fields = () if kind is ast.Constant else reversed(kind._fields)
        return self.setdefault(kind, tuple(name for name in fields if name not in LEAF_FIELDS))


FUNCTION_FIELDS = _ChildFields()
MODULE_FIELDS = _ChildFields({ast.FunctionDef: (), ast.AsyncFunctionDef: ()})


class SyntaxTree:
    """The syntax of one file."""

    def __init__(self, root: ast.Module) -> None:
        self.root = root
        self._indexes: dict[ast.AST, NodeIndex] = {}

    def get_index(self, node: Function | ast.Module) -> NodeIndex:
        return self._indexes.get(node) or self._indexes.setdefault(node, NodeIndex(node))


class NodeIndex:
    """A function with everything nested in it, or a file without its functions' bodies."""

    def __init__(self, root: Function | ast.Module) -> None:
        self.root = root
        parents: dict[ast.AST, ast.AST] = {}
        by_type: dict[type, list[Any]] = defaultdict(list)
        fields = MODULE_FIELDS if isinstance(root, ast.Module) else FUNCTION_FIELDS
        pending: list[ast.AST] = [root]
        while pending:  # `ast.iter_child_nodes` would take five times as long
            node = pending.pop()
            by_type[type(node)].append(node)
            for field in fields[type(node)]:
                value = getattr(node, field)
                if type(value) is list:
                    for child in reversed(value):
                        if isinstance(child, ast.AST):
                            parents[child] = node
                            pending.append(child)
                elif value is not None and isinstance(value, ast.AST):
                    parents[value] = node
                    pending.append(value)
        self.parents, self.by_type = parents, by_type

    @cached_property
    def depth(self) -> int:
        levels: dict[ast.AST, int] = {self.root: 0}
        for child, parent in self.parents.items():  # parents come first
            levels[child] = levels[parent] + 1
        return max(levels.values())

    @cached_property
    def blocks(self) -> dict[ast.AST, list[ast.stmt]]:
        """The block that contains each statement."""
        kinds = [kind for kind in self.by_type if issubclass(kind, ast.stmt | ast.Module)]
        nodes = (
            node
            for kind in kinds
            if "body" in kind._fields or kind is ast.Match
            for node in self.by_type[kind]
        )
        return {inner: block for node in nodes for block in get_blocks(node) for inner in block}

    @cached_property
    def bindings(self) -> dict[str, list[ast.AST]]:
        nodes = self.by_type.get
        pairs: list[tuple[str | None, ast.AST]]
        pairs = [(n.id, n) for n in nodes(ast.Name, ()) if type(n.ctx) is not ast.Load]
        pairs += [(n.arg, n) for n in nodes(ast.arg, ())]
        for n in nodes(ast.alias, ()):
            pairs.append((n.asname or n.name.partition(".")[0], n))
        for n in nodes(ast.MatchMapping, ()):
            pairs.append((n.rest, n))
        for n in (*nodes(ast.Global, ()), *nodes(ast.Nonlocal, ())):
            pairs += [(name, n) for name in n.names]
        pairs += [(n.name, n) for k in NAMED_BINDERS for n in nodes(k, ()) if n is not self.root]
        bindings: dict[str, list[ast.AST]] = {}
        is_function = not isinstance(self.root, ast.Module)
        for name, node in pairs:
            if name and (is_function or not self._is_in_class(node)):
                bindings.setdefault(name, []).append(node)
        return bindings

    def _is_in_class(self, node: ast.AST) -> bool:
        while (node := self.parents[node]) is not self.root:
            if isinstance(node, ast.ClassDef):
                return True
        return False

    @cached_property
    def nodes_by_name(self) -> dict[str, list[ast.Name | ast.Attribute]]:
        nodes: dict[str, list[ast.Name | ast.Attribute]] = {}
        for variable in self.by_type.get(ast.Name, ()):
            nodes.setdefault(variable.id, []).append(variable)
        for attribute in self.by_type.get(ast.Attribute, ()):
            nodes.setdefault(attribute.attr, []).append(attribute)
        return nodes
