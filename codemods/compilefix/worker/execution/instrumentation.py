"""Observes which expressions of the project run inside the model, and what values they have."""

from __future__ import annotations

import ast
import builtins
import contextlib
import copy
import gc
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch import Tensor, nn

from compilefix.protocol.observations import Observations, Value
from compilefix.worker.execution.behaviour import Wrapper
from compilefix.worker.execution.facts import Behaviour
from compilefix.worker.imports.importer import Importer
from compilefix.worker.values.structures import get_type_name, walk_value

PROBE = "__compilefix_probe__"
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
MODE_QUERIES = ("is_compiling", "is_dynamo_compiling")
Site = tuple[str, tuple[int, int, int, int]]
Values = dict[tuple[int, type, Any], Value]
ModeAnswers = Callable[[int], bool]
"""Gives the result of a call's `is_compiling()` tests, by their index."""


class Instrumentation:
    """Swaps the code of each project function that runs for a copy that reports its values."""

    def __init__(self, importer: Importer) -> None:
        self._importer = importer
        self._sites: list[Site] = []
        self._tests: set[int] = set()
        self._mode_queries: set[int] = set()
        self._eager_values: Values = {}
        self._captured_values: Values = {}
        self._unreported_values: Values = {}
        self._known: Values = {}
        self._pending: Values = {}
        self._reached: set[int] = set()
        self._called: set[CodeType] = set()
        self._handled: set[CodeType] = set()
        self._swaps: dict[CodeType, CodeType | None] = {}
        self._makes_closures = False
        """Whether building the model makes new functions, with the code that reports nothing."""
        self._is_in_call = False
        self._answer_query: ModeAnswers | None = None
        self._query_index = 0
        self.query_count = 0
        """The most `is_compiling()` tests that one call of the last run evaluated."""
        self.has_reached_new_code = False
        """Whether the last run evaluated an expression that no earlier one did."""
        setattr(builtins, PROBE, self._probe_value)

    def run_instrumented(
        self,
        run: Callable[[Wrapper], Behaviour],
        is_reported: bool,
        answer_query: ModeAnswers | None = None,
    ) -> Behaviour:
        """Call `run` until all that it runs is instrumented.

        The values of a valid run that `is_reported` join `get_observations`.
        """
        reported = self._captured_values if answer_query else self._eager_values
        self._known = reported if is_reported else self._unreported_values
        self._answer_query = answer_query
        messages: set[str] = set()  # some are written only once
        while True:
            self._pending, self.query_count = {}, 0
            behaviour = run(self._wrap_model)
            messages = behaviour.messages = behaviour.messages | messages
            if not self._instrument_functions():
                break
        sites = {site for site, _, _ in self._pending} if behaviour.is_valid else set()
        self.has_reached_new_code = not sites <= self._reached
        self._reached |= sites
        if behaviour.is_valid:
            self._known.update(self._pending)
        return behaviour

    def get_observations(self) -> dict[str, Observations]:
        """A simulated capture counts only for the code that nothing else reaches."""
        found: dict[str, Observations] = {}
        reached = {site for site, _, _ in self._eager_values}
        captured = {k: value for k, value in self._captured_values.items() if k[0] not in reached}
        for (site, _, _), value in {**self._eager_values, **captured}.items():
            path, span = self._sites[site]
            values = found.setdefault(path, {}).get(span, ())
            found[path][span] = values if value in values else (*values, value)
        return found

    def _wrap_model(self, model: nn.Module) -> Callable[..., Any]:
        outer = sys.gettrace()
        if self._makes_closures:
            self._swap_code()

        def note_call(frame: FrameType, event: Any, value: Any) -> Any:
            self._called.add(frame.f_code)
            return outer and outer(frame, event, value)

        def call_model(*args: Any, **kwargs: Any) -> Any:
            self._is_in_call, self._query_index = True, 0
            sys.settrace(note_call)
            try:
                return model(*args, **kwargs)
            finally:
                sys.settrace(outer)
                self._is_in_call = False
                self.query_count = max(self.query_count, self._query_index)

        return call_model

    def _probe_value(self, site: int, value: Any) -> Any:
        """Runs for every expression, so the usual case makes no further call."""
        if not self._is_in_call:
            return value
        kind, is_test = type(value), site in self._tests
        variety: Any = None  # what tells apart values of one type that are each worth describing
        if kind is Tensor:
            variety = value.dtype, value.ndim, value.requires_grad
        elif kind is nn.Sequential:
            variety = frozenset(map(type, value.modules()))
        truth = _get_truth(value) if is_test else None
        key = site, kind, (variety, truth)
        if key not in self._known and key not in self._pending:
            self._is_in_call = False  # describing a value may run the project's code
            self._pending[key] = replace(_describe_value(value), truth=truth)
            self._is_in_call = True
        if site in self._mode_queries:
            self._query_index += 1
            return value or bool(self._answer_query and self._answer_query(self._query_index - 1))
        return value

    def _instrument_functions(self) -> bool:
        """Instrument the functions that ran for the first time. False if there were none."""
        new_codes, self._handled = self._called - self._handled, self._handled | self._called
        is_reverted = not self._makes_closures and any(map(self._swaps.get, self._called))
        self._makes_closures |= is_reverted
        self._called = set()
        by_file: dict[str, set[CodeType]] = {}
        for code in new_codes:
            by_file.setdefault(code.co_filename, set()).add(code)
        swaps = {}
        for filename, codes in by_file.items():
            if path := self._importer.resolve_project_file(filename):
                with _raise_recursion_limit():
                    compiled = self._compile_probed(path, filename, codes)
                probed = {_get_code_key(c): c for c in _walk_code(compiled)}
                self._handled |= {
                    c for code in codes for c in _walk_code(probed.get(_get_code_key(code), code))
                }
                # Lambdas on one line cannot be told apart. They come along with their function.
                named = (code for code in codes if not code.co_name.startswith("<"))
                swaps.update({code: probed.get(_get_code_key(code)) for code in named})
        self._swaps.update(swaps)
        return is_reverted or (bool(swaps) and self._swap_code())

    def _swap_code(self) -> bool:
        swapped = False
        for function in [f for f in gc.get_objects() if type(f) is FunctionType]:
            new = self._swaps.get(function.__code__)
            if new and new.co_freevars == function.__code__.co_freevars:
                function.__code__, swapped = new, True
        return swapped

    def _compile_probed(self, path: str, filename: str, codes: set[CodeType]) -> CodeType:
        tree, selected = self._importer.parse_file(path), {_get_code_key(code) for code in codes}
        subject = self._importer.subject
        is_edited = path in subject.edited or path in subject.watched
        probes = _ProbeInserter(path, self._sites, self._tests, self._mode_queries, is_edited)
        pending: list[ast.AST] = [tree]
        while pending:
            node = pending.pop()
            if isinstance(node, FUNCTIONS):
                first = min(part.lineno for part in (node, *node.decorator_list))
                if (node.name, first) in selected:
                    probes.visit(node)
                    continue
            pending += [
                part for part in ast.iter_child_nodes(node) if not isinstance(part, ast.expr)
            ]
        return compile(tree, filename, "exec", dont_inherit=True)


@contextlib.contextmanager
def _raise_recursion_limit() -> Iterator[None]:
    """Each `elif` is a level of the tree."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, 6000))
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def _get_code_key(code: CodeType) -> tuple[str, int]:
    return code.co_name, code.co_firstlineno


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


def _get_truth(value: Any) -> bool | None:
    is_scalar = type(value) is bool or (isinstance(value, Tensor) and value.numel() == 1)
    return bool(value) if is_scalar and not getattr(value, "is_meta", False) else None


def _is_mode_query(node: ast.AST | None) -> bool:
    called = node.func if isinstance(node, ast.Call) else None
    return getattr(called, "attr", getattr(called, "id", None)) in MODE_QUERIES


def _is_in_place(layer: nn.Module) -> bool:
    if type(layer) is nn.Sequential and len(layer):
        return _is_in_place(layer[0])
    return vars(layer).get("inplace") is True


def _describe_value(value: Any) -> Value:
    if isinstance(value, Tensor):
        has_shape = not (value.is_nested or isinstance(value, nn.UninitializedParameter))
        shape = tuple(value.shape) if has_shape else None
        is_trainable = value.requires_grad or isinstance(value, nn.Parameter)
        return Value(get_type_name(value), str(value.dtype), shape, is_trainable=is_trainable)
    if isinstance(value, nn.Module):
        layers = value.modules() if type(value) is nn.Sequential else ()
        holds = frozenset(map(get_type_name, layers))
        return Value(get_type_name(value), holds=holds, is_in_place=_is_in_place(value))
    is_container = isinstance(value, (list, tuple, dict)) or "Namespace" in type(value).__name__
    inside = list(walk_value(value))[1:] if is_container else []
    return Value(get_type_name(value), holds=frozenset(get_type_name(item) for _, item in inside))


class _ProbeInserter(ast.NodeTransformer):
    """Wraps each expression `e` as `probe(site, e)`, and reports each parameter on entry."""

    def __init__(
        self, path: str, sites: list[Site], tests: set[int], forks: set[int], is_edited: bool
    ) -> None:
        """In an edited file each `is_compiling()` is a fork, elsewhere only one that is a test."""
        self.is_edited = is_edited
        self.path, self.sites, self.tests, self.forks = path, sites, tests, forks

    def visit(self, node: Any) -> Any:
        if isinstance(node, FUNCTIONS):
            given = [part for part in ast.iter_child_nodes(node.args) if isinstance(part, ast.arg)]
            entry = [self._insert_probe(node, ast.Constant(None))]
            entry += [self._insert_probe(part, ast.Name(part.arg, ast.Load())) for part in given]
            on_entry = [ast.copy_location(ast.Expr(call), node) for call in entry]
            body = ast.Module(node.body, [])
            self.generic_visit(body)
            node.body = on_entry + body.body
            return node
        # Node types are compared by name, because Python 3.9 lacks most of them.
        if type(node).__name__ in ("JoinedStr", "TemplateStr"):
            for field in (part for part in node.values if not isinstance(part, ast.Constant)):
                field.value = self.visit(field.value)
            return node
        is_pattern = isinstance(node, getattr(ast, "pattern", ()))
        if is_pattern or type(node).__name__ in ("Constant", "ClassDef", "TypeAlias"):
            return node
        if isinstance(node, ast.AugAssign) and isinstance(node.target, (ast.Name, ast.Attribute)):
            return [*self._probe_target(node.target), self.generic_visit(node)]
        test = getattr(node, "test", None)
        is_fork, tests_a_fork = self.is_edited and _is_mode_query(node), _is_mode_query(test)
        self.generic_visit(node)
        if test and node.test is not test:
            self.tests.add(node.test.args[0].value)
            if tests_a_fork:
                self.forks.add(node.test.args[0].value)
        if is_fork:
            self.forks.add(len(self.sites))
        is_value = isinstance(node, ast.expr) and not isinstance(node, (ast.Starred, ast.Slice))
        if isinstance(node, ast.Tuple) and any(isinstance(part, ast.Slice) for part in node.elts):
            return node
        is_read = isinstance(getattr(node, "ctx", ast.Load()), ast.Load)
        return self._insert_probe(node, node) if is_value and is_read else node

    def _probe_target(self, target: Any) -> Iterator[ast.stmt]:
        """Report the `x` of `x += 1`, unless reading it twice could be noticed."""
        if isinstance(target, ast.Name) or isinstance(target.value, ast.Name):
            read = copy.deepcopy(target)
            read.ctx = ast.Load()
            yield ast.copy_location(ast.Expr(self._insert_probe(target, read)), target)

    def _insert_probe(self, at: Any, value: ast.expr) -> ast.Call:
        self.sites.append((self.path, (at.lineno, at.col_offset, at.end_lineno, at.end_col_offset)))
        call = ast.Call(ast.Name(PROBE, ast.Load()), [ast.Constant(len(self.sites) - 1), value], [])
        for part in (call, call.func, *call.args):
            if not hasattr(part, "lineno"):
                ast.copy_location(part, at)
        return call
