"""The files, lines and rules that a command applies to."""

import ast
import copy
import itertools
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from compilefix.analysis.disabled_flags import is_disabled_by_flag
from compilefix.analysis.modes import is_eager_only
from compilefix.engine.candidates import Candidate
from compilefix.engine.suppression import (
    find_misspelt_rules,
    is_excluded,
    is_file_ignored,
    is_suppressed,
)
from compilefix.project.call_graph import has_run_in_model, is_in_model
from compilefix.project.files import Files
from compilefix.project.project import Project
from compilefix.project.scope import Scope
from compilefix.report import BLOCKER, Problem
from compilefix.rules import RUNTIME_ONLY_RULES, require_rule, rule_named, select_rules
from compilefix.rules.rule import Rule
from compilefix.settings import Settings
from compilefix.source.change import Change
from compilefix.source.file import SourceFile, Span
from compilefix.source.formats import get_file_format

MAX_SYNTAX_DEPTH = 1000
"""The maximum depth of a function's syntax tree. Each `elif` or `+` adds one level."""


@dataclass(frozen=True)
class Lines:
    """An inclusive range of lines in one file, counted from 1."""

    path: Path
    first: int
    last: int

    def overlaps(self, path: Path, lines: range) -> bool:
        return path == self.path.resolve() and lines.start <= self.last and self.first < lines.stop


class Request:
    def __init__(
        self,
        paths: Sequence[Path],
        settings: Settings,
        buffers: Mapping[Path, bytes],
        lines: Lines | None = None,
        extra_paths: Iterable[Path] = (),
    ) -> None:
        self.settings, self.lines = settings, lines
        self.rules = select_rules(settings.select, settings.ignore)
        for name in {n for names in settings.per_file_ignores.values() for n in names} - {BLOCKER}:
            require_rule(name)
        sys.setrecursionlimit(max(sys.getrecursionlimit(), 4 * MAX_SYNTAX_DEPTH))
        self.depth_problems: set[Problem] = set()
        self.files = Files(paths, extra_paths, _decode_buffers(buffers))
        self._included = [path for path in self.files.selected if not is_excluded(path, settings)]
        self._select_files()

    def update_buffers(self, buffers: Mapping[Path, bytes]) -> None:
        """Replace the content of the request's buffers."""
        self.files.update_buffers(_decode_buffers(buffers))
        self._select_files()

    def copy_without_selection(self) -> Request:
        request = copy.copy(self)
        request.lines, request.depth_problems = None, set()
        return request

    def _select_files(self) -> None:
        sources = ((path, self.files.get_source(path)) for path in self._included)
        self.files.select_paths(path for path, s in sources if not (s and is_file_ignored(s)))

    def find_candidates(self, project: Project, scopes: Sequence[Scope]) -> Iterator[Candidate]:
        names = (name for name in self.rules if project.observed or name not in RUNTIME_ONLY_RULES)
        by_rule: dict[Rule, list[Candidate]] = {rule_named(name): [] for name in names}
        model_rules = [
            (rule, candidates) for rule, candidates in by_rule.items() if not rule.scopes
        ]
        work = [(scope, model_rules) for scope in self._filter_scopes(scopes)]
        for rule, candidates in by_rule.items():
            others = self._filter_scopes(rule.scopes(project) if rule.scopes else ())
            work += [(scope, [(rule, candidates)]) for scope in others]
        for scope, rules in work:  # scope by scope, for CPU cache locality
            try:
                for rule, candidates in rules:
                    for match in rule.find(scope):
                        if self._is_reachable(rule, scope, match.node):
                            candidates.append(Candidate(rule, scope, match))
            except RecursionError:
                self.depth_problems.add(_create_depth_problem(scope))
        return itertools.chain(*by_rule.values())

    def _filter_scopes(self, scopes: Iterable[Scope]) -> Iterator[Scope]:
        for scope in (scope for scope in scopes if scope.module.path in self.files.selected):
            if scope.is_deeper_than(MAX_SYNTAX_DEPTH):
                self.depth_problems.add(_create_depth_problem(scope))
            else:
                yield scope

    def _is_reachable(self, rule: Rule, scope: Scope, node: ast.AST) -> bool:
        uses_static_reachability = not (
            self.settings.is_limited_to_examples and scope.project.observed
        )
        is_reached = rule.scopes or has_run_in_model(scope, node)
        is_reached = is_reached or (uses_static_reachability and is_in_model(scope, node))
        return bool(is_reached) and not is_eager_only(scope, node)

    def is_enabled(self, candidate: Candidate) -> bool:
        scope, node = candidate.scope, candidate.match.node
        statement = node if node is scope.node else scope.get_statement(node)
        lines = {Span.from_node(node).line, Span.from_node(statement).line}
        if not (hasattr(statement, "body") or isinstance(node, ast.arg)):
            lines.add(Span.from_node(statement).end_line)
        source = scope.module.source
        is_selected = self.is_selected(source, Span.from_node(node).line)
        is_ignored = is_suppressed(candidate.rule.name, source, lines, self.settings)
        return is_selected and not is_ignored and not is_disabled_by_flag(scope, node)

    def is_blocker_enabled(self, source: SourceFile, line: int) -> bool:
        is_ignored = is_suppressed(BLOCKER, source, [line], self.settings)
        return self.is_selected(source, line) and not is_ignored

    def is_selected(self, source: SourceFile, line: int) -> bool:
        """Return whether `line` is in the selection. `source` may be a rewritten version."""
        if not self.lines or not (original := self.files.get_source(source.path)):
            return True
        return self.lines.overlaps(source.path, Change(source, original).map_line(line))

    def list_problems(self, partition: Collection[Path] | None = None) -> list[Problem]:
        files = self.files
        paths = files.selected if partition is None else partition
        sources = list(filter(None, map(files.get_source, paths)))
        errors = filter(None, map(files.unreadable.get, paths))
        unreadable = [Problem(error.location, error.cause) for error in errors]
        comments = [problem for source in sources for problem in find_misspelt_rules(source)]
        return sorted([*unreadable, *comments, *self.depth_problems])


def _create_depth_problem(scope: Scope) -> Problem:
    location = scope.module.source.get_line_start(scope.first_line)
    return Problem(location, f"{scope} is skipped: its syntax tree is too deep to analyse")


def _decode_buffers(buffers: Mapping[Path, bytes]) -> list[SourceFile]:
    return [get_file_format(path).decode(path.resolve(), data) for path, data in buffers.items()]
