"""Imports the project, with edited files taken from memory and scripts' work left out."""

from __future__ import annotations

import ast
import builtins
import contextlib
import functools
import importlib
import io
import linecache
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import (
    cache_from_source,
    decode_source,
    module_from_spec,
    spec_from_file_location,
)
from types import CodeType, ModuleType
from typing import Any

from compilefix.protocol.jobs import Subject
from compilefix.worker.imports.missing_packages import tolerate_missing_packages
from compilefix.worker.imports.slicing import find_imported_names, slice_script, trains_on_import
from compilefix.worker.imports.statements import guard_statements

ON_FAILURE = "__compilefix_failed__"
TOP_LEVEL_WORK = re.compile(r"^((for|while|with) |([\w, ]+= *)?[\w.]*(train|fit|main)\w*\()", re.M)
"""Selects the files of packages that are worth parsing to see whether they are scripts."""
_LOADED: set[str] = set()
"""The modules of any version of the project that this process has imported."""
_PACKAGES: set[str] = set()
"""The top-level packages that importing the project has brought into this process."""
_GET_CODE_FROM_DISK = SourceFileLoader.get_code


class _NewModuleFinder:
    """Finds a module that an edit adds to a package, and that is not on disk yet."""

    paths: Collection[str] = ()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        files = (os.path.join(entry, f"{name.rpartition('.')[2]}.py") for entry in path or ())
        file = next((file for file in files if os.path.realpath(file) in self.paths), None)
        return spec_from_file_location(name, file) if file else None


_NEW_MODULE_FINDER = _NewModuleFinder()


def find_imported_modules() -> dict[str, list[str]]:
    """Return the loaded modules of each package that the project was the first to import."""
    modules: dict[str, list[str]] = {}
    for name in list(sys.modules):
        if (package := name.partition(".")[0]) in _PACKAGES:
            modules.setdefault(package, []).append(name)
    return modules


class Importer:
    def __init__(self, subject: Subject, is_lenient: bool) -> None:
        """Lenient loading passes over the statements of a script that fail."""
        self.subject, self.is_lenient = subject, is_lenient
        self._guards_all = False
        self._failures: list[BaseException] = []

    def resolve_project_file(self, filename: str) -> str | None:
        path = os.path.realpath(filename)
        return path if path in self.subject.files else None

    def parse_file(self, path: str) -> ast.Module:
        return ast.parse(self._read_source(path), path)

    def _read_source(self, path: str) -> str:
        if path in self.subject.edited:
            return self.subject.edited[path]
        with open(path, "rb") as stream:
            return decode_source(stream.read())

    def load(self) -> ModuleType:
        """Return the module that holds the example."""
        preloaded = set(sys.modules)
        try:
            return self._load_example_module()
        finally:
            _PACKAGES.update(name for name in sys.modules.keys() - preloaded if "." not in name)

    def _load_example_module(self) -> ModuleType:
        example = self.subject.example
        sys.dont_write_bytecode = True
        sys.path[:0] = self.subject.search_path
        sys.path += [
            entry for entry in getattr(example, "search_path", ()) if entry not in sys.path
        ]
        sys.argv[:] = getattr(example, "argv", [example.path])
        self._forget_project()
        self._install_loader()
        with tolerate_missing_packages(
            lambda name: self.parse_file(p) if (p := self.resolve_project_file(name)) else None
        ):
            try:
                return self._import_module(self.subject.module, example.path)
            except Exception:
                if not self.is_lenient:
                    raise
            # A package's __init__ may import much that the model does not need.
            self._forget_project()
            self._guards_all = True
            return self._import_module(self.subject.module, example.path)

    def get_example_member(self, module: ModuleType) -> Any:
        """Return the object that the example names, or raise the failure that left it undefined."""
        name = self.subject.example.name
        if self._failures and not hasattr(module, name):
            raise self._failures[0]
        return getattr(module, name)

    def _forget_project(self) -> None:
        """The project may be one of the packages that torch itself has imported."""
        file_names = set(map(os.path.basename, self.subject.files))

        def is_project_module(name: str) -> bool:
            file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
            return bool(
                file and os.path.basename(file) in file_names and self.resolve_project_file(file)
            )

        packages = {
            name for name in list(sys.modules) if "." not in name and is_project_module(name)
        }
        for name in list(sys.modules):
            if name in _LOADED or (name.partition(".")[0] in packages and is_project_module(name)):
                del sys.modules[name]

    def _import_module(self, name: str, path: str) -> ModuleType:
        location = path.removesuffix(".py").removesuffix(f"{os.sep}__init__")
        is_in_package = "." in name or os.path.basename(path) == "__init__.py"
        if is_in_package and location.endswith(os.sep + name.replace(".", os.sep)):
            return importlib.import_module(name)
        # By path: the file may be called `test.py`, `my-model.py` or `resnet_v1.5.py`.
        if package := name.rpartition(".")[0]:
            self._import_module(package, os.path.join(os.path.dirname(location), "__init__.py"))
        else:
            name = name if name not in sys.modules else f"_{name}_"
        _LOADED.add(name)
        loader = SourceFileLoader(name, path)
        spec = spec_from_file_location(name, path, loader=loader)
        assert isinstance(spec, ModuleSpec)
        module = sys.modules[name] = module_from_spec(spec)
        loader.exec_module(module)
        return module

    def _is_script(self, path: str) -> bool:
        in_package = os.path.exists(os.path.join(os.path.dirname(path), "__init__.py"))
        if path == self.subject.example.path or not in_package:
            return True
        return bool(TOP_LEVEL_WORK.search(self._read_source(path))) and trains_on_import(
            self.parse_file(path)
        )

    def _slice_script(self, path: str) -> ast.Module:
        location = os.path.splitext(path)[0].removesuffix(f"{os.sep}__init__")
        module = os.path.basename(location)
        names = find_imported_names(
            module, self._parse_files(lambda t: _may_import(t, module), path)
        )
        if path == self.subject.example.path:
            names.add(self.subject.example.name)

        @functools.cache
        def find_functions(name: str) -> list[ast.FunctionDef]:
            trees = self._parse_files(lambda text: f"\ndef {name}(" in f"\n{text}", path)
            nodes = (node for tree in trees for node in tree.body)
            return [n for n in nodes if isinstance(n, ast.FunctionDef) and n.name == name]

        return slice_script(self.parse_file(path), names, find_functions)

    def _parse_files(self, is_relevant: Callable[[str], bool], excluded: str) -> list[ast.Module]:
        """Return the trees of the project's files, except `excluded`, whose text `is_relevant`."""
        trees = []
        for path in sorted(self.subject.files - {excluded}):
            with contextlib.suppress(OSError, SyntaxError, ValueError):
                if is_relevant(self._read_source(path)):
                    trees.append(self.parse_file(path))
        return trees

    def _install_loader(self) -> None:
        setattr(builtins, ON_FAILURE, self._failures.append)

        def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
            if not (path := self.resolve_project_file(loader.path)):
                return _GET_CODE_FROM_DISK(loader, fullname)
            _LOADED.add(fullname)
            may_be_script = self._is_script(path)
            if text := self.subject.edited.get(path):
                # `inspect`, and so TorchScript and Dynamo, read source through this cache.
                lines = io.StringIO(text, newline=None).readlines()
                linecache.cache[loader.path] = (len(text), None, lines, loader.path)
            elif not (may_be_script or self._guards_all):
                with _redirect_bytecode(self.subject.scratch, loader.path):
                    return _GET_CODE_FROM_DISK(loader, fullname)
            tree = self._slice_script(path) if may_be_script else self.parse_file(path)
            if self._guards_all or (may_be_script and self.is_lenient):
                tree = guard_statements(tree, ON_FAILURE)
            return compile(tree, loader.path, "exec", dont_inherit=True)

        SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
        if _NEW_MODULE_FINDER not in sys.meta_path:
            sys.meta_path.append(_NEW_MODULE_FINDER)
        _NEW_MODULE_FINDER.paths = set(self.subject.edited)


def _may_import(text: str, name: str) -> bool:
    """Search the text for the name first, which is much faster than visiting each import."""
    starts = (found.start() for found in re.finditer(rf"{re.escape(name)}\b", text))
    heads = (text[text.rfind("\n", 0, start) + 1 : start] for start in starts)
    return any(re.search(r"(from|import) (.*\W)?$", head) for head in heads)


@contextlib.contextmanager
def _redirect_bytecode(scratch: str, path: str) -> Iterator[None]:
    """Later jobs need not compile a file again, and the project gets no `__pycache__`."""
    before = sys.pycache_prefix
    if not os.path.exists(cache_from_source(path)):
        sys.pycache_prefix, sys.dont_write_bytecode = scratch, False
    try:
        yield
    finally:
        sys.pycache_prefix, sys.dont_write_bytecode = before, True
