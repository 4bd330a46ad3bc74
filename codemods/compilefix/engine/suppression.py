"""Suppression of findings by comments and settings."""

import contextlib
import functools
import io
import re
import tokenize
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from compilefix.errors import CompilefixError
from compilefix.report import BLOCKER, Problem
from compilefix.rules import require_rule
from compilefix.settings import Settings
from compilefix.source.discover import find_project_root
from compilefix.source.file import SourceFile
from compilefix.source.patterns import anchor_patterns, compile_setting

DIRECTIVE = re.compile(
    r"#\s*compilefix:\s*ignore(?P<file>-file)?(?![\w-])\s*(?:\[(?P<rules>[^\]]*)\])?"
)


@dataclass(frozen=True)
class _Directive:
    line: int
    is_for_file: bool
    rules: tuple[str, ...]
    """Empty means all."""


def is_excluded(path: Path, settings: Settings) -> bool:
    return _is_matched(tuple(settings.exclude), path, settings)


def is_file_ignored(source: SourceFile) -> bool:
    return any(
        directive.is_for_file and not directive.rules for directive in _get_directives(source)
    )


def is_suppressed(rule: str, source: SourceFile, lines: Iterable[int], settings: Settings) -> bool:
    patterns = tuple(p for p, rules in settings.per_file_ignores.items() if rule in rules)
    directives = (d for d in _get_directives(source) if rule in d.rules or not d.rules)
    in_comment = any(directive.is_for_file or directive.line in lines for directive in directives)
    return in_comment or _is_matched(patterns, source.path, settings)


def find_misspelt_rules(source: SourceFile) -> Iterator[Problem]:
    for directive in _get_directives(source):
        for name in (name for name in directive.rules if name != BLOCKER):
            try:
                require_rule(name)
            except CompilefixError as error:
                yield Problem(source.get_line_start(directive.line), str(error))


def _is_matched(patterns: tuple[str, ...], path: Path, settings: Settings) -> bool:
    if not patterns:
        return False
    root = settings.root or Path.cwd()
    if not path.is_relative_to(root):
        patterns, root = tuple(anchor_patterns(patterns, root)), find_project_root(path)
    return compile_setting(patterns, root).match_file(path.relative_to(root))


def _get_directives(source: SourceFile) -> list[_Directive]:
    return _parse_directives(source.text) if "compilefix:" in source.text else []


@functools.lru_cache(maxsize=64)
def _parse_directives(text: str) -> list[_Directive]:
    directives = []
    with contextlib.suppress(tokenize.TokenError, SyntaxError):  # the parser will name the cause
        for token in tokenize.generate_tokens(io.StringIO(text, newline=None).readline):
            if token.type == tokenize.COMMENT and (match := DIRECTIVE.search(token.string)):
                rules = tuple(re.findall(r"[\w-]+", match["rules"] or ""))
                directives.append(_Directive(token.start[0], bool(match["file"]), rules))
    return directives
