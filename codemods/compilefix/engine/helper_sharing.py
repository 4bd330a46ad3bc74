"""Moves the helpers that several files of a package need into one module of that package."""

import ast
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from compilefix.editing.builder import EditBuilder
from compilefix.editing.edits import Edit, ReplaceLines
from compilefix.engine.proposals import apply_edits, clean_imports
from compilefix.engine.snapshot import ProjectSnapshot
from compilefix.errors import RewriteDeclinedError
from compilefix.helpers.catalog import is_helper_definition
from compilefix.project.lazy_imports import has_lazy_import
from compilefix.project.module import Module
from compilefix.project.project import Project
from compilefix.source.file import SourceFile, Span
from compilefix.syntax.nodes import find_names
from compilefix.syntax.templates import VerbatimStatement
from compilefix.validation.validator import Validator
from compilefix.validation.verdicts import Trial

MODULE_NAME = "_capture_helpers"
DOCSTRING = (
    '"""Functions that let torch.compile and torch.export capture this package\'s models."""'
)


def share_helpers(snapshot: ProjectSnapshot, validator: Validator | None) -> ProjectSnapshot:
    """Return `snapshot` without duplicate helpers, or unchanged if that does not validate."""
    project, edited = snapshot.project, dict(snapshot.edited)
    try:
        for directory, modules in _group_by_package(project).items():
            edited |= _share_in_package(Project(project.files, edited), directory, modules)
    except RewriteDeclinedError:
        return snapshot
    result = replace(snapshot, edited=edited)
    if validator and edited != snapshot.edited:
        earlier = {example: snapshot.trials[example] for example in snapshot.find_affected(edited)}
        trials = validator.run_trials(result.edit, earlier).values()
        return result if all(isinstance(trial, Trial) for trial in trials) else snapshot
    return result


def _group_by_package(project: Project) -> dict[Path, list[Module]]:
    """Return the edited package members, in the directories that the user gave."""
    packages: dict[Path, list[Module]] = {}
    for module in filter(None, map(project.get_module, sorted(project.edited))):
        directory = module.path.parent
        is_given = any(map(directory.is_relative_to, project.files.input_paths))
        if is_given and module.path.suffix == ".py" and _get_package_prefix(module):
            packages.setdefault(directory, []).append(module)
    return packages


def _get_package_prefix(module: Module) -> str | None:
    """Return how `module` imports from its own package. Any other file may run on its own."""
    # An eager import of the helpers would load a torch that the file loads lazily.
    if has_lazy_import(module, "torch") or not module.path.with_name("__init__.py").exists():
        return None
    package = module.name if module.path.stem == "__init__" else module.name.rpartition(".")[0]
    for statement in module.tree.body:
        if isinstance(statement, ast.ImportFrom):
            if statement.level:
                return "."
            if f"{statement.module}.".startswith(f"{package}."):
                return f"{package}."
    return None


def _share_in_package(
    project: Project, directory: Path, modules: list[Module]
) -> dict[Path, SourceFile]:
    path = directory / f"{MODULE_NAME}.py"
    existing = project.get_module(path) if path in project.files.selected else None
    if path.exists() and not (existing and "torch" in existing.top.bindings):
        return {}
    copies = {module: _find_new_helpers(module) for module in modules}
    present = _find_helpers(existing) if existing else {}
    counts = Counter(item for helpers in (present, *copies.values()) for item in helpers.items())
    taken = existing.top.bindings.keys() - present.keys() if existing else set()
    shared = {name: text for (name, text), count in counts.items() if count > 1} | present
    shared = _select_self_contained({n: text for n, text in shared.items() if n not in taken})
    edits = [
        edit
        for module, helpers in copies.items()
        for edit in _import_helpers(module, {name for name, _ in helpers.items() & shared.items()})
    ]
    if not edits:
        return {}
    edited = clean_imports(project, apply_edits(project, edits))
    if added := [text for name, text in shared.items() if name not in present]:
        old = existing.source if existing else project.files.add_absent_file(path)
        edited[path] = _append_definitions(old, added, modules[0].source)
    return edited


def _find_helpers(module: Module) -> dict[str, str]:
    """Return the text of each helper that `module` defines, by name."""
    return {
        node.name: module.source.get_segment(Span.from_node(node))
        for node in module.tree.body
        if isinstance(node, ast.FunctionDef) and is_helper_definition(node)
    }


def _find_new_helpers(module: Module) -> dict[str, str]:
    original = Project(module.project.files).get_module(module.path)
    known = original.top.bindings if original else {}
    return {name: text for name, text in _find_helpers(module).items() if name not in known}


def _select_self_contained(helpers: dict[str, str]) -> dict[str, str]:
    """Return the helpers that need only torch and each other."""

    def is_self_contained(text: str) -> bool:
        names = {name.id for name in find_names(ast.parse(text))}
        return all(name in helpers for name in names if name == "math" or name.startswith("_"))

    selected = {name: text for name, text in helpers.items() if is_self_contained(text)}
    return selected if selected == helpers else _select_self_contained(selected)


def _import_helpers(module: Module, names: set[str]) -> Iterator[Edit]:
    """Replace the definitions of `names` with an import of those that the other code uses."""
    body, builder = module.tree.body, EditBuilder(module.top)
    definitions = [s for s in body if isinstance(s, ast.FunctionDef) and s.name in names]
    if not definitions:
        return
    used = {name.id for s in body if s not in definitions for name in find_names(s)} & names
    source = f"{_get_package_prefix(module)}{MODULE_NAME}"
    for statement in body:
        if isinstance(statement, ast.ImportFrom) and (
            "." * statement.level + (statement.module or "") == source
        ):
            items = ", ".join(sorted({*map(ast.unparse, statement.names), *used}))
            code = VerbatimStatement(f"from {source} import {items}")
            builder.replace_statement(statement, code)
            break
    else:
        builder.add_import(f"from {source} import {', '.join(sorted(used))}")
    yield from builder.edits
    for definition in definitions:
        end = Span.from_node(definition).end_line
        while module.source.lines[end:] and not module.source.lines[end].strip():
            end += 1
        yield ReplaceLines(module.path, Span(definition.lineno, 0, end, 0), "")


def _append_definitions(old: SourceFile, definitions: list[str], model: SourceFile) -> SourceFile:
    """A new file takes the line endings of `model`."""
    newline = "\r\n" if "\r\n" in (old.text or model.text) else "\n"
    head = old.text.rstrip() or f"{DOCSTRING}{newline * 2}import torch"
    return SourceFile(old.path, (newline * 3).join([head, *definitions]) + newline, old.encoding)
