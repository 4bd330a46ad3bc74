"""Finds the functions that give a model and its inputs."""

import ast
import re
from pathlib import Path

from compilefix.dataflow.definitions import resolve_value
from compilefix.errors import CompilefixError
from compilefix.project.classes import Class
from compilefix.project.project import Project
from compilefix.project.scope import Scope
from compilefix.protocol.examples import Example, GuessedExample, RecordedExample
from compilefix.source.discover import find_import_root
from compilefix.source.file import Place, format_path

DEFAULT_NAME = "example"
RELATIVE_IMPORT = re.compile(r"^[ \t]*(?:lazy +)?from +(\.+)([\w.]*) +import\b", re.MULTILINE)


def parse_example(text: str, directory: Path = Path()) -> Example:
    file, _, function = text.rpartition(":")
    if not (file and function.isidentifier()):
        raise CompilefixError(f"--example takes FILE:FUNC, such as model.py:example, not {text!r}")
    if not (directory / file).is_file():
        raise CompilefixError(f"--example {text}: there is no file {format_path(directory / file)}")
    return Example(str((directory / file).resolve()), function)


def find_default_examples(project: Project) -> list[Example]:
    """Each selected file's `example()`, unless it is plainly some other kind of function."""
    texts = (source for path in project.files.selected if (source := project.get_source(path)))
    modules = (project.get_module(s.path) for s in texts if f"def {DEFAULT_NAME}(" in s.text)
    functions = (module.top.resolve_symbol(ast.Name(DEFAULT_NAME)) for module in modules if module)
    return [
        Example(str(function.module.path), function.name)
        for function in dict.fromkeys(functions)
        if isinstance(function, Scope) and _may_return_example(function)
    ]


def _may_return_example(function: Scope) -> bool:
    results = (resolve_value(function, r.value) for r in function.find_nodes(ast.Return) if r.value)
    fits = any(isinstance(r, ast.Call) or len(getattr(r, "elts", ())) == 3 for r in results)
    return fits and all(map(function.get_default, function.parameters))


def describe_example(example: Example) -> str:
    """Says where the model and its inputs came from."""
    if isinstance(example, GuessedExample):
        inputs = (
            example.inputs[4:] if example.inputs.startswith("dict(") else f"(**{example.inputs})"
        )
        call = example.model + ".train()" * example.training + inputs
        return f"the guess {call}"
    if isinstance(example, RecordedExample):
        return f"the recorded call of {example.name}.{example.method}"
    return f"{format_path(Path(example.path))}:{example.name}"


def locate_example(example: Example, project: Project) -> Place:
    module = project.get_module(Path(example.path))
    named = module and module.top.resolve_symbol(ast.Name(example.name))
    if isinstance(named, Class | Scope):
        return named.module.source.get_location(named.node)
    return Place(Path(example.path))


def resolve_import(
    example: Example, project: Project, working_directory: Path
) -> tuple[str, tuple[str, ...]]:
    """Return the example's module name, and the directories to prepend to `sys.path`."""
    path, roots = Path(example.path), project.files.roots
    source_roots = [*map(find_import_root, roots), *(root / "src" for root in roots)]
    own_root = _find_namespace_root(path, project, source_roots) or find_import_root(path)
    directories = [own_root, find_import_root(path), *source_roots]
    directories += [
        working_directory,
        *(find_import_root(given) for given in project.files.input_paths),
    ]
    parts = path.relative_to(own_root).with_suffix("").parts
    name = ".".join(part.replace(".", "_") for part in parts).removesuffix(".__init__")
    return name, tuple(str(d) for d in dict.fromkeys(directories) if d.is_dir())


def _find_namespace_root(path: Path, project: Project, source_roots: list[Path]) -> Path | None:
    """Return the `sys.path` entry for `path` if relative imports put it in a namespace package."""
    regular_root = find_import_root(path)
    if regular_root != path.parent and regular_root in source_roots:
        return None
    packages = (p for p in _find_relative_bases(path, project) if regular_root.is_relative_to(p))
    if not (outermost := min(packages, key=lambda package: len(package.parts), default=None)):
        return None
    # The project's absolute imports have to give the same modules as the relative ones.
    enclosing = (
        root
        for root in outermost.parents
        if root in source_roots and all(map(str.isidentifier, outermost.relative_to(root).parts))
    )
    return next(enclosing, find_import_root(outermost.parent))


def _find_relative_bases(path: Path, project: Project) -> set[Path]:
    """Return the directories at which the relative imports of `path` start, transitively."""
    bases = set()
    files = [
        path,
        *(p / "__init__.py" for p in path.parents if find_import_root(path) in p.parents),
    ]
    for file in files:
        source = project.get_source(file)
        for dots, dotted in RELATIVE_IMPORT.findall(source.text if source else ""):
            bases.add(file.parents[min(len(dots), len(file.parents)) - 1])
            imported = project.files.resolve_import(file, dotted, len(dots))
            if imported and imported not in files:
                files.append(imported)
    return bases
