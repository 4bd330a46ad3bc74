"""One parsed file of the project."""

import ast
import bisect
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from compilefix.project import names
from compilefix.project.classes import Class
from compilefix.project.files import compile_search
from compilefix.project.scope import Scope
from compilefix.source.discover import get_dotted_name
from compilefix.source.file import SourceFile, Span
from compilefix.syntax.index import SyntaxTree
from compilefix.syntax.nodes import Function, get_blocks, get_string, is_docstring

if TYPE_CHECKING:
    from compilefix.project.project import Project


class Module:
    def __init__(self, project: Project, source: SourceFile, syntax: SyntaxTree) -> None:
        self.project, self.source, self.syntax = project, source, syntax
        self.path, self.tree = source.path, syntax.root
        self.observed = project.observed.get(self.path, {})
        self.top = Scope(self, self.tree)

    @cached_property
    def name(self) -> str:
        return get_dotted_name(self.path)

    @cached_property
    def definitions(self) -> dict[ast.AST, Class | Scope]:
        """The classes, functions and methods that are not inside a function."""
        definitions: dict[ast.AST, Class | Scope] = {}
        pending: list[tuple[ast.stmt, Class | None]] = [(n, None) for n in self.tree.body[::-1]]
        while pending:
            node, owner = pending.pop()
            if isinstance(node, Function):
                definitions[node] = Scope(self, node, owner)
            elif "body" in node._fields or isinstance(node, ast.Match):
                if isinstance(node, ast.ClassDef):
                    definitions[node] = owner = Class(self, node)
                pending += [
                    (submodule, owner) for block in get_blocks(node) for submodule in block
                ][::-1]
        return definitions

    @cached_property
    def classes(self) -> list[Class]:
        return [
            definition for definition in self.definitions.values() if isinstance(definition, Class)
        ]

    @cached_property
    def functions(self) -> list[Scope]:
        definition = (
            definition for definition in self.definitions.values() if isinstance(definition, Scope)
        )
        return sorted(definition, key=lambda scope: scope.first_line)

    def get_function_at(self, line: int) -> Scope | None:
        index = bisect.bisect_right(self.functions, line, key=lambda scope: scope.first_line) - 1
        is_inside = index >= 0 and line <= Span.from_node(self.functions[index].node).end_line
        return self.functions[index] if is_inside else None

    def find_scopes(self, pattern: str) -> Iterable[Scope]:
        lines = self.source.get_line_numbers(
            match.start() for match in compile_search(pattern)(self.source.text)
        )
        return dict.fromkeys(self.get_function_at(line) or self.top for line in lines)

    def has_code(self, pattern: str) -> bool:
        """Return whether `pattern` matches outside comments and docstrings."""
        search = compile_search(pattern)
        return any(search(self.source.text)) and any(search(self._code))

    @cached_property
    def uses_torch(self) -> bool:
        """Whether the file's code mentions torch, or a library such as `pytorch_lightning`."""
        imported = [node.module or "" for node in self.top.find_nodes(ast.ImportFrom)]
        imported += [alias.name for alias in self.top.find_nodes(ast.alias)]
        return any("torch" in name for name in imported) or self.has_code("torch")

    @cached_property
    def _code(self) -> str:
        tree = self.source.parse()  # much faster than a deep copy of `self.tree`
        for node in ast.walk(tree):
            if isinstance(node, ast.Expr) and is_docstring(node):
                node.value = ast.Constant("")
        return ast.unparse(tree)

    def resolve_import(self, dotted: str | None, level: int = 0) -> Module | str | None:
        """Resolve an import in this file to a module of the project or a library name."""
        return self.project.resolve_import(self.path, dotted or "", level)

    @cached_property
    def _star_imports(self) -> list[ast.ImportFrom]:
        return [node for node in self.top.find_nodes(ast.ImportFrom) if node.names[0].name == "*"]

    def find_star_sources(self, name: str) -> Iterator[Module | str | None]:
        """Yield the sources of this file's `import *` statements that may define `name`."""
        for star in self._star_imports:
            path = self.project.files.resolve_import(self.path, star.module or "", star.level)
            source = path and self.project.get_source(path)
            if not source or _may_export(source.text, name):
                yield self.resolve_import(star.module, star.level)

    @property
    def has_export_list(self) -> bool:
        return "__all__" in self.top.bindings

    @cached_property
    def _export_list(self) -> set[str]:
        statements = map(self.top.get_statement, self.top.bindings["__all__"])
        return {name for s in statements for n in ast.walk(s) if (name := get_string(n))}

    def is_exported(self, name: str, visited: frozenset[Module] = frozenset()) -> bool:
        """Return whether `import *` from this file binds `name`."""
        if self.has_export_list:
            return name in self._export_list
        if name in self.top.bindings and not name.startswith("_"):
            return True
        origins = (
            o for o in self.find_star_sources(name) if isinstance(o, Module) and o not in visited
        )
        return any(origin.is_exported(name, visited | {self}) for origin in origins)

    def resolve_member(self, name: str, visited: names.Visited) -> names.Symbol | None:
        is_package = self.path.stem == "__init__"
        submodule = self.resolve_import(name, level=1) if is_package else None
        if submodule and name not in self.top.bindings:
            return submodule
        return names.resolve_name(self.top, name, visited) or submodule


def _may_export(text: str, name: str) -> bool:
    """Test `text` without parsing it, since one `import *` can reach a whole package."""
    prefix, declaration, _ = text.partition("\n__all__ =")
    may_be_in_string = prefix.count('"""') % 2 or prefix.count("'''") % 2
    if declaration and not may_be_in_string:
        return f'{name}"' in text or f"{name}'" in text
    return name in text or bool(re.search(r"import[\s\\]*\*", text))
