"""Classifies the calls in a script as process set-up, work, or free of side effects."""

from __future__ import annotations

import ast
import builtins
import re
from collections.abc import Callable, Iterable, Iterator

from compilefix.worker.imports.variables import (
    FUNCTIONS,
    IMPORTS,
    find_declared_globals,
    find_locals,
    find_mutations,
    get_root_name,
    walk_executed,
)

FunctionFinder = Callable[[str], "list[ast.FunctionDef]"]
"""Returns the top-level functions of a name in the other files of the project."""

IMPORT_PATH = re.compile(r"sys\.path\.\w+|site\.addsitedir")
REGISTRATION = re.compile(r"(.*\.)?_?register(_\w+)?")
SET_UP = re.compile(
    rf"{IMPORT_PATH.pattern}|{REGISTRATION.pattern}|os\.environ\.(update|setdefault|pop)"
    r"|(.*\.)?((manual_|set_)?seed(_all|_everything)?|allow_\w+|add_safe_globals)"
    r"|torch\.(set_|use_|backends\.|_dynamo\.|library\.).*|(globals|locals|vars)\(\)\.update"
)
"""Calls on which the definitions may depend without naming their result."""
TRAINING = re.compile(
    r"(.*\.)?(backward|step|fit|train(_(one_)?(epoch|step|model|loop))?)|torch\.save"
)
WORK = re.compile(rf"{TRAINING.pattern}|(.*\.)?(main|save(_\w+)?|rmtree|system)|subprocess\..*")
HARMLESS = re.compile(
    r"(os\.path|math|logging|warnings|importlib\.util|argparse|pathlib|packaging)\..*|os\.getenv"
    r"|(re|typing|collections|functools|dataclasses)\.\w+|(json|yaml|tomllib)\.\w*loads?"
    r"|os\.getcwd|contextlib\.suppress|torch\.(device|no_grad|cuda\.device_count)"
    r"|.*\.(is_\w+|get|items|keys|values|append|update|split|lower|startswith|format|resolve"
    r"|absolute|add_argument|parse_args|parse_known_args)"
)
HARMLESS_BUILTINS = frozenset(dir(builtins)) - {"open", "exec", "eval", "input", "exit", "quit"}


class CallClassifier:
    def __init__(self, tree: ast.Module, find_functions: FunctionFinder) -> None:
        self._find_functions = find_functions
        self._functions: dict[str, list[ast.FunctionDef]] = {}
        self._imports: dict[str, str] = {}
        for node in walk_executed(tree.body):
            if isinstance(node, ast.FunctionDef):
                self._functions.setdefault(node.name, []).append(node)
            elif isinstance(node, IMPORTS):
                origin = f"{node.module or ''}." if isinstance(node, ast.ImportFrom) else ""
                for alias in node.names:
                    name = alias.asname or alias.name.partition(".")[0]
                    self._imports[name] = origin + (alias.name if alias.asname else name)
        self._has_star_import = "*" in self._imports

    def is_imported(self, name: str | None) -> bool:
        return name in self._imports

    def qualify_name(self, node: ast.AST) -> str:
        """Return the source of `node`, with an imported first name replaced by its origin."""
        root, dot, rest = ast.unparse(node).partition(".")
        return self._imports.get(root, root) + dot + rest

    def calls_any(self, pattern: re.Pattern[str], nodes: Iterable[ast.AST]) -> bool:
        """Return whether `nodes` call a name in `pattern`, also through project functions."""
        return any(pattern.fullmatch(self.qualify_name(c.func)) for c in self._walk_calls(nodes))

    def is_harmless(self, nodes: Iterable[ast.AST]) -> bool:
        """Return whether all that `nodes` call, transitively, is set-up or has no side effect."""
        return all(
            self._resolve_call(call) or self._is_harmless_library_call(call)
            for call in self._walk_calls(nodes)
        )

    def may_do_work(self, nodes: Iterable[ast.AST]) -> bool:
        """Return whether `nodes` call `WORK`, or a project function that is not harmless."""
        nodes = list(nodes)
        calls = (c for c in _find_calls(nodes) if not REGISTRATION.fullmatch(ast.unparse(c.func)))
        project_calls = [call for call in calls if self._resolve_call(call)]
        return self.calls_any(WORK, nodes) or not self.is_harmless(project_calls)

    def is_set_up(self, call: ast.Call) -> bool:
        """Return whether `call` changes state of the process, or of another module."""
        if not (functions := self._resolve_call(call)):
            root = get_root_name(call.func)
            is_external = not isinstance(call.func, ast.Attribute) or (
                self.is_imported(root) or root in HARMLESS_BUILTINS or self._has_star_import
            )
            return is_external and bool(SET_UP.fullmatch(self.qualify_name(call.func)))
        if REGISTRATION.fullmatch(functions[0].name) and functions[0].name not in self._functions:
            return True
        body = [statement for function in functions for statement in function.body]
        return self.is_harmless(body) and bool(find_mutations(body) or self.calls_any(SET_UP, body))

    def find_indirect_writes(self, nodes: Iterable[ast.AST]) -> set[str]:
        """Return the globals that the functions which `nodes` call bind or mutate."""
        nodes = list(nodes)
        direct_calls = set(_find_calls(nodes))
        names: set[str] = set()
        for call in self._walk_calls(nodes):
            for function in self._resolve_call(call):
                mutated = find_mutations(function.body)
                if function in self._functions.get(function.name, ()):
                    names |= find_declared_globals(function) | (mutated - find_locals(function))
                if call in direct_calls:
                    arguments = _bind_arguments(call, function)
                    roots = (get_root_name(arguments[name]) for name in mutated & arguments.keys())
                    names.update(filter(None, roots))
        return {name for name in names if not self.is_imported(name)}

    def _is_harmless_library_call(self, call: ast.Call) -> bool:
        name = self.qualify_name(call.func)
        return (
            name in HARMLESS_BUILTINS
            or _opens_for_reading(call)
            or bool(HARMLESS.fullmatch(name) or SET_UP.fullmatch(name))
        )

    def _resolve_call(self, call: ast.Call) -> list[ast.FunctionDef]:
        """Return the project functions that `call` may run, going by their names."""
        name = self.qualify_name(call.func).rpartition(".")[2]
        root = get_root_name(call.func)
        if not self.is_imported(root) and name in self._functions:
            return self._functions[name]
        if not name.isidentifier() or self._is_builtin_or_torch(call):
            return []
        return self._find_functions(name) if self.is_imported(root) or root == name else []

    def _is_builtin_or_torch(self, call: ast.Call) -> bool:
        name = self.qualify_name(call.func)
        return name in HARMLESS_BUILTINS or name.startswith(("torch.", "os.", "sys."))

    def _walk_calls(self, nodes: Iterable[ast.AST]) -> Iterator[ast.Call]:
        pending, visited = list(_find_calls(nodes)), set()
        while pending:
            call = pending.pop()
            yield call
            for function in self._resolve_call(call):
                if function not in visited:
                    visited.add(function)
                    nested = (n for n in ast.walk(function) if isinstance(n, FUNCTIONS))
                    pending += _find_calls(statement for n in nested for statement in n.body)


def _bind_arguments(call: ast.Call, function: ast.FunctionDef) -> dict[str, ast.expr]:
    parameters = [arg.arg for arg in (*function.args.posonlyargs, *function.args.args)]
    receiver = [call.func] if parameters[:1] in (["self"], ["cls"]) else []
    keywords = {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    return {**dict(zip(parameters, (*receiver, *call.args))), **keywords}


def _opens_for_reading(call: ast.Call) -> bool:
    modes = (*call.args[1:2], *(k.value for k in call.keywords if k.arg in ("mode", None)))
    is_read_only = all(getattr(mode, "value", None) in ("r", "rb", "rt") for mode in modes)
    return getattr(call.func, "id", None) == "open" and is_read_only


def _find_calls(nodes: Iterable[ast.AST]) -> Iterator[ast.Call]:
    return (node for node in walk_executed(nodes) if isinstance(node, ast.Call))
