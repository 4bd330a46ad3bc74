"""Slices a script down to its definitions, so that importing it does none of its work.

The backward slice starts at the imports, the models and the names that other files use. Set-up and
the remaining definitions are added afterwards, each only if its own slice does no work.
"""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Iterable

from compilefix.worker.imports.calls import (
    IMPORT_PATH,
    TRAINING,
    WORK,
    CallClassifier,
    FunctionFinder,
)
from compilefix.worker.imports.statements import LOOPS, Statement, flatten_module, rebuild_block
from compilefix.worker.imports.variables import (
    DEFINITIONS,
    IMPORTS,
    find_bindings,
    find_executed_reads,
    find_mutations,
    find_reads,
    get_root_name,
)

END = sys.maxsize
"""The index of a read that happens after the import, as in the body of a function."""
Read = tuple[str, int]
"""A variable, and the index below which a statement's write can reach this read."""


def slice_script(tree: ast.Module, names: set[str], find_functions: FunctionFinder) -> ast.Module:
    """Return `tree` without the work on which neither its models nor `names` depend."""
    return _Slicer(tree, find_functions).slice(names)


def trains_on_import(tree: ast.Module) -> bool:
    """Return whether importing `tree` trains a model, so that it is a script even in a package."""
    code = (s.code for s in flatten_module(tree) if not isinstance(s.node, DEFINITIONS))
    nodes = [node for some in code for node in some]
    return CallClassifier(tree, lambda _: []).calls_any(TRAINING, nodes)


def find_imported_names(module: str, importers: Iterable[ast.Module]) -> set[str]:
    """Return an estimate of the names that `importers` take from `module`."""
    imported_names: set[str] = set()
    for tree in importers:
        nodes = list(ast.walk(tree))
        aliases = {
            alias.asname or alias.name.rpartition(".")[2]
            for alias in nodes
            if isinstance(alias, ast.alias) and alias.name.rpartition(".")[2] == module
        }
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[-1] == module:
                names = {alias.name for alias in node.names}
                imported_names |= find_reads(tree) if "*" in names else names
            elif isinstance(node, ast.Attribute):
                holder = getattr(node.value, "id", None) or getattr(node.value, "attr", None)
                imported_names |= {node.attr} if holder in aliases else set()
    return imported_names


class _Slicer:
    def __init__(self, tree: ast.Module, find_functions: FunctionFinder) -> None:
        self.tree, self.statements = tree, flatten_module(tree)
        self.calls = CallClassifier(tree, find_functions)
        self.bindings: dict[str, list[Statement]] = {}
        self.mutations: dict[str, list[Statement]] = {}
        for statement in self.statements:
            for name in find_bindings(statement.code):
                self.bindings.setdefault(name, []).append(statement)
            for name in self._find_mutated_names(statement):
                self.mutations.setdefault(name, []).append(statement)
        self.work_loops = {
            loop
            for loop in self.statements
            if isinstance(loop.node, LOOPS) and self.calls.calls_any(WORK, _get_all_code(loop))
        }
        self.kept: set[Statement] = set()
        self.resolved: set[Read] = set()

    def slice(self, names: set[str]) -> ast.Module:
        exports = (node for s in self.bindings.get("__all__", ()) for node in ast.walk(s.node))
        names = names | {str(node.value) for node in exports if isinstance(node, ast.Constant)}
        unconditional = [s for s in self.statements if not s.ancestors]
        roots = [s for s in unconditional if isinstance(s.node, IMPORTS)]
        roots += [s for s in unconditional if getattr(s.node, "decorator_list", None)]
        names |= find_bindings(s.node for s in self.statements if _is_model(s) and not s.loops)
        reads = [(name, END) for name in (*names, "__all__", "__lazy_modules__")]
        updates = self._add_slice(roots, reads, lambda _: True)
        updates += filter(self._extends_import_path, self.statements)
        self._add_optional(updates, self._is_not_known_work)
        self._add_optional(list(filter(self._is_set_up, self.statements)), self._does_no_work)
        for statement in self.statements:
            if isinstance(statement.node, ast.ClassDef) and statement in self.kept:
                updates = self._add_slice([], [(statement.node.name, END)], self._does_no_work)
                self._add_optional(updates, self._does_no_work)
        # The exit condition of a `while` loop may depend on what was left out.
        single_pass_loops = {
            loop.node
            for loop in self.statements
            if loop in self.work_loops
            or (isinstance(loop.node, ast.While) and self._lacks_an_exit(loop))
        }
        nodes = {statement.node for statement in self.kept}
        return ast.Module(list(rebuild_block(self.tree.body, nodes, single_pass_loops)), [])

    def _add_optional(
        self, candidates: list[Statement], is_allowed: Callable[[Statement], bool]
    ) -> None:
        """Keep each of `candidates` whose whole slice `is_allowed`, and then its updates."""
        visited = set()
        for candidate in candidates:
            if candidate not in visited and self.work_loops.isdisjoint(candidate.loops):
                visited.add(candidate)
                candidates += self._add_slice([candidate], [], is_allowed)

    def _add_slice(
        self, roots: list[Statement], reads: list[Read], is_allowed: Callable[[Statement], bool]
    ) -> list[Statement]:
        """Keep `roots` and the bindings that they and `reads` need, if each `is_allowed`.

        Return the other statements that may affect those values.
        """
        added: set[Statement] = set()
        resolved: set[Read] = set()
        updates: list[Statement] = []
        while roots or reads:
            if roots:
                statement = roots.pop()
                if statement in self.kept or statement in added:
                    continue
                if not is_allowed(statement):
                    return []
                added.add(statement)
                roots += statement.ancestors[-1:]
                roots += [s for s in statement.descendants if _is_clause_of(s, statement)]
                reads += _get_reads(statement)
                updates += self._find_control_statements(statement)
            elif (read := reads.pop()) not in self.resolved and read not in resolved:
                resolved.add(read)
                binding, later_writes = self._find_writes(*read)
                roots += filter(None, [binding])
                updates += later_writes
                for writer in filter(None, (binding, *later_writes)):
                    if isinstance(writer.node, DEFINITIONS):  # it may be called then, or later
                        names = find_reads(writer.node)
                        reads += [(name, index) for name in names for index in (read[1], END)]
        self.kept |= added
        self.resolved |= resolved
        return updates

    def _find_writes(self, name: str, limit: int) -> tuple[Statement | None, list[Statement]]:
        """Return the statement that gives `name` a value before `limit`, and its later updates."""
        bindings = [s for s in self.bindings.get(name, ()) if s.index < limit]
        mutations = [s for s in self.mutations.get(name, ()) if s.index < limit]
        if len(bindings) > 1:
            bindings = list(filter(self._is_not_known_work, bindings)) or bindings[:1]
        unconditional = [s for s in bindings if not (s.ancestors or s.descendants)]
        if not unconditional:
            return next(iter(bindings), None), [*bindings[1:], *mutations]
        last = unconditional[-1]
        return last, [s for s in (*bindings, *mutations) if s.index > last.index]

    def _find_mutated_names(self, statement: Statement) -> set[str]:
        if isinstance(statement.node, DEFINITIONS):
            return set()
        names = find_mutations(statement.code, with_modes=True)
        if self._sets_library_option(statement) or self._is_library_call(statement):
            names = set()
        return names | self.calls.find_indirect_writes(statement.code)

    def _find_control_statements(self, header: Statement) -> list[Statement]:
        """Return the statements in `header` that decide which of its other statements run."""
        if isinstance(header.node, LOOPS):
            jumps = (s for s in header.descendants if isinstance(s.node, (ast.Break, ast.Continue)))
            return [jump for jump in jumps if jump.loops[-1] is header]
        if isinstance(header.node, ast.With):
            items = (s for s in header.descendants if s.node in header.node.items)
            return [item for item in items if self.calls.is_harmless(item.code)]
        if hasattr(header.node, "handlers"):
            checks = (ast.Raise, ast.Assert, ast.Expr)
            candidates = (s for s in header.descendants if isinstance(s.node, checks))
            return [s for s in candidates if self.calls.is_harmless(s.code)]
        return []

    def _lacks_an_exit(self, loop: Statement) -> bool:
        if loop not in self.kept:
            return False
        omitted = [s for s in loop.descendants if s not in self.kept]
        test_names = {name for node in loop.code for name in find_reads(node)}
        return any(
            isinstance(s.node, (ast.Break, ast.Raise))
            or test_names & {name for node in s.code for name in find_reads(node)}
            for s in omitted
            if not self.calls.is_harmless(s.code) or not isinstance(s.node, ast.Expr)
        )

    def _is_not_known_work(self, statement: Statement) -> bool:
        is_in_work_loop = not self.work_loops.isdisjoint(statement.loops)
        return not (is_in_work_loop or self.calls.calls_any(WORK, statement.code))

    def _does_no_work(self, statement: Statement) -> bool:
        if isinstance(statement.node, ast.While) or self.calls.may_do_work(statement.code):
            return False
        if isinstance(statement.node, ast.For) and self.calls.may_do_work(_get_all_code(statement)):
            return False
        return self._is_set_up(statement) or self.calls.is_harmless(statement.code)

    def _extends_import_path(self, statement: Statement) -> bool:
        return (
            isinstance(statement.node, ast.Expr)
            and self._is_set_up(statement)
            and self.calls.calls_any(IMPORT_PATH, statement.code)
        )

    def _is_set_up(self, statement: Statement) -> bool:
        node = statement.node
        if isinstance(node, (*IMPORTS, *DEFINITIONS)):
            return not any(
                isinstance(s.node, (*LOOPS, ast.ExceptHandler)) for s in statement.ancestors
            )
        if isinstance(node, ast.Expr):
            return isinstance(node.value, ast.Call) and self.calls.is_set_up(node.value)
        is_metadata = any(name.startswith("__") for name in find_bindings(statement.code))
        return is_metadata or self._sets_library_option(statement)

    def _sets_library_option(self, statement: Statement) -> bool:
        node = statement.node
        targets = [node.target] if isinstance(node, ast.AugAssign) else getattr(node, "targets", [])
        names = (self.calls.qualify_name(t) for t in targets if not isinstance(t, ast.Name))
        return any(name.startswith(("torch.", "os.", "sys.path", "sys.modules")) for name in names)

    def _is_library_call(self, statement: Statement) -> bool:
        """Return whether `statement` calls a function of torch, `os` or `sys`, not a method."""
        call = statement.node.value if isinstance(statement.node, ast.Expr) else None
        return (
            isinstance(call, ast.Call)
            and self.calls.is_imported(get_root_name(call))
            and self.calls.qualify_name(call.func).startswith(("torch.", "os.", "sys."))
        )


def _is_model(statement: Statement) -> bool:
    """Return whether it is a class that a recording or a registry may use without naming it."""
    node = statement.node
    return isinstance(node, ast.ClassDef) and bool(
        "forward" in find_bindings(node.body) or (node.decorator_list and node.bases)
    )


def _is_clause_of(statement: Statement, header: Statement) -> bool:
    """Return whether `statement` is an `except` or `case` clause of `header`."""
    is_clause = not isinstance(statement.node, (ast.stmt, ast.withitem))
    return is_clause and statement.ancestors[-1] is header


def _get_reads(statement: Statement) -> list[Read]:
    reads = [
        (n, statement.read_limit) for node in statement.code for n in find_executed_reads(node)
    ]
    if not isinstance(statement.node, DEFINITIONS):
        lambdas = (
            n for node in statement.code for n in ast.walk(node) if isinstance(n, ast.Lambda)
        )
        reads += [(name, END) for function in lambdas for name in find_reads(function)]
    return reads


def _get_all_code(header: Statement) -> list[ast.AST]:
    return [node for statement in (header, *header.descendants) for node in statement.code]
