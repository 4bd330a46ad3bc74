"""All the files that may use the code being rewritten. Each is parsed when first needed."""

import ast
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, cast

from compilefix.project import names
from compilefix.project.files import Files, find_matching_paths
from compilefix.project.module import Module
from compilefix.project.scope import Scope
from compilefix.protocol.observations import Observations
from compilefix.source.file import SourceFile, format_path

Mention = tuple[Scope, ast.Name | ast.Attribute]

MODEL_WORDS = r"(?i)torch|model|module|net|forward|load"
"""The `relevance` for a search whose pattern contains no specific identifier."""


class UnparsedCodeError(Exception):
    """A search of a strict project matched code that has no syntax tree."""


class Project:
    """The files with some edits made, and with what validation observed while running them."""

    def __init__(
        self,
        files: Files,
        edited: Mapping[Path, SourceFile] | None = None,
        observed: Mapping[Path, Observations] | None = None,
        torch: str | None = None,
        focus: Collection[Path] | None = None,
    ) -> None:
        self.focus = files.selected if focus is None else focus
        """The files whose models are analysed."""
        self._torch = torch
        self.files, self.edited, self.observed = files, dict(edited or {}), observed or {}
        self._modules: dict[Path, Module | None] = {}
        self._mentions: dict[str, list[Mention]] = {}
        self.cache: dict[Any, Any] = {}
        self.has_incomplete_search = False
        self._is_strict = False

    @cached_property
    def strict_copy(self) -> Project:
        """The same project with empty caches. A search that matches unparsed code raises."""
        copy = Project(self.files, self.edited, self.observed, self._torch, self.focus)
        copy._is_strict = True
        return copy

    @cached_property
    def overlay(self) -> dict[Path, SourceFile]:
        """The files whose Python text is not what is on disk."""
        notebooks = (
            self.files.get_source(path)
            for path in self.files.python_paths
            if path.suffix == ".ipynb"
        )
        return (
            {source.path: source for source in notebooks if source}
            | self.files.buffers
            | self.edited
        )

    @cached_property
    def torch_version(self) -> tuple[int, ...]:
        """That of the torch that ran the project, or else of the one that is installed here."""
        from importlib.metadata import version

        self.files.dependencies.torch = True
        return tuple(map(int, re.findall(r"\d+", self._torch or version("torch"))[:2]))

    def get_source(self, path: Path) -> SourceFile | None:
        return self.edited.get(path) or self.files.get_source(path)

    def get_module(self, path: Path) -> Module | None:
        if path not in self._modules:
            source = self.get_source(path)
            tree = source and self.files.get_tree(source)
            self._modules[path] = Module(self, source, tree) if source and tree else None
        return self._modules[path]

    def find_modules(self, pattern: str, relevance: str = "") -> list[Module]:
        """Return the files whose text matches `pattern`, without parsing the others.

        Code that cannot be parsed makes the search incomplete if it matches `relevance` too.
        """
        if (key := (pattern, relevance)) not in self.cache:
            self.files.dependencies.searches.add(key)
            paths = self.files.find_matches(pattern) - self.edited.keys()
            matching_paths = sorted([*paths, *find_matching_paths(pattern, self.edited.values())])
            modules = [module for path in matching_paths if (module := self.get_module(path))]
            if unparsed_path := self.files.find_unparsed_code(pattern, relevance):
                self._record_incomplete_search(unparsed_path)
            self.cache[key] = modules
        return cast(list[Module], self.cache[key])

    def find_code(self, pattern: str) -> list[Module]:
        """Return the files in which `pattern` matches outside comments and docstrings."""
        return [module for module in self.find_modules(pattern) if module.has_code(pattern)]

    def _record_incomplete_search(self, path: Path) -> None:
        self.has_incomplete_search = True
        if self._is_strict:
            error = self.files.unreadable.get(path)
            cause = error.cause if error else "IPython magics are not analysed"
            raise UnparsedCodeError(
                f"{format_path(path)} may use code that the rewrite changes ({cause})"
            )

    def find_scopes(self, pattern: str, relevance: str = "") -> Iterator[Scope]:
        for module in self.find_modules(pattern, relevance):
            yield from module.find_scopes(pattern)

    def find_mentions(self, name: str) -> list[Mention]:
        """Return every variable and attribute called `name` in the project."""
        if name not in self._mentions:
            scopes = self.find_scopes(rf"\b{name}\b")
            self._mentions[name] = [
                (s, node) for s in scopes for node in s.nodes_by_name.get(name, ())
            ]
        return self._mentions[name]

    def resolve_import(self, importer: Path, dotted: str, level: int = 0) -> Module | str | None:
        """Resolve an import in `importer` to a module of the project or a library name."""
        path = self.files.resolve_import(importer, dotted, level)
        module = path and self.get_module(path)
        if path and not module and self.files.may_match_unparsed(path, r"import\s*\*"):
            self._record_incomplete_search(path)  # it may re-export any name
        return module or (None if level else names.canonicalize_name(dotted))

    def resolve_class(self, dotted: str, importer: Path) -> names.Symbol | None:
        """Resolve `dotted`, a `module.Class` name that was observed at run time."""
        module, _, name = dotted.rpartition(".")
        return names.resolve_member(self.resolve_import(importer, module), name)

    def close(self) -> None:
        """Break reference cycles, so that memory is freed without the garbage collector."""
        for module in filter(None, self._modules.values()):
            for part in (module.top, *vars(module).get("definitions", {}).values(), module):
                vars(part).clear()
        vars(self).clear()


def cache_per_project[Answer](function: Callable[..., Answer]) -> Callable[..., Answer]:
    """Memoize `function` in the project that is, or that owns, its first argument."""

    @wraps(function)
    def get_cached(subject: Any, *arguments: Any) -> Answer:
        cache = getattr(subject, "project", subject).cache
        key = (function, subject, *arguments)
        result = cache.get(key, get_cached)
        if result is get_cached:
            result = cache[key] = function(subject, *arguments)
        return result  # type: ignore[no-any-return]

    return get_cached
