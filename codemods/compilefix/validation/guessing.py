"""Which models to guess, and what the project's source and configuration say of their arguments."""

import ast
import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from compilefix.analysis.callers import CallSite, find_callers
from compilefix.dataflow.definitions import resolve_value
from compilefix.project.call_graph import CAPTURE_FUNCTIONS
from compilefix.project.classes import Class
from compilefix.project.project import Project, cache_per_project
from compilefix.project.references import find_references
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import get_keyword, get_string

MAX_CONFIGURATION_LENGTH = 200_000
MAX_HINTS = 3
READABLE = (".json", ".yaml", ".yml")
VALUE = r"""-?\d[\d.e-]*|[Tt]rue|[Ff]alse|\[[\d., ]+\]|"[\w-]+"|'[\w-]+'|[A-Za-z][\w-]*"""
SETTING = re.compile(rf"""\b(\w+)["']? *[:=] *({VALUE}) *(?:[,}}#\r\n]|$)""")
"""One `name: value` in YAML, JSON, TOML, INI or gin."""

Hints = dict[str, list[str]]


def find_guessable(project: Project) -> Iterator[Class | Scope]:
    """Return the compiled functions, and the selected modules with a project `forward`."""
    for module in filter(None, map(project.get_module, project.files.selected)):
        top_level = {*module.tree.body}
        for cls in (cls for cls in module.classes if cls.node in top_level and cls.is_module):
            if "forward" in cls.methods and not _is_abstract(cls.methods["forward"]):
                yield cls
        yield from (
            f
            for f in module.functions
            if f.node in top_level and CAPTURE_FUNCTIONS & {*f.decorators}
        )


def get_entry_point(subject: Class | Scope) -> Scope:
    """Return the function that a guess of `subject` calls."""
    return subject.methods["forward"] if isinstance(subject, Class) else subject


def _is_abstract(forward: Scope) -> bool:
    return not any(statement.value for statement in forward.find_nodes(ast.Return))


def collect_hints(subject: Class | Scope) -> Hints:
    """Literal values: under `model.name` and `call.name` from its callers, else by bare name."""
    hints = dict(_collect_settings(subject.project))
    sites = [CallSite.from_call(*call) for call in find_references(subject).calls]
    if isinstance(subject, Scope):
        return hints | _collect_literals("call", subject, sites)
    if init := subject.get_method("__init__"):
        hints |= _collect_literals("model", init, sites) | _match_configuration_files(init, subject)
    forward = subject.methods["forward"]
    return hints | _collect_literals("call", forward, list(find_callers(forward).sites))


def _collect_literals(step: str, function: Scope, sites: list[CallSite]) -> Hints:
    hints: Hints = {}
    for parameter in function.parameters:
        for site in sites:
            if given := site.get_argument(function, parameter):
                _add_hint(hints, f"{step}.{parameter.arg}", resolve_value(site.scope, given))
    return hints


def _match_configuration_files(init: Scope, cls: Class) -> Hints:
    """Under `file.name`, a file with each field that the constructor reads from a parameter."""
    hints: Hints = {}
    code = ast.unparse(init.node)
    for name in (parameter.arg for parameter in init.parameters):
        fields = set(re.findall(rf"\b{name}(?:\.|\[')(\w+)\b(?!\()", code))
        fitting = (
            p
            for p, keys in _index_configuration_keys(cls.project).items()
            if fields and fields <= keys
        )
        if path := next(fitting, None):
            hints[f"file.{name}"] = [
                f"fields_in({os.path.relpath(path, cls.module.path.parent)!r})"
            ]
    return hints


@cache_per_project
def _index_configuration_keys(project: Project) -> dict[Path, set[str]]:
    texts = ((p, text) for p, text in _read_configurations(project) if p.suffix in READABLE)
    return {path: set(re.findall(r"\b(\w+)[\"']? *:", text)) for path, text in texts}


def _read_configurations(project: Project) -> Iterator[tuple[Path, str]]:
    for path in project.files.configurations:
        with contextlib.suppress(OSError), path.open(encoding="utf-8", errors="replace") as stream:
            yield path, stream.read(MAX_CONFIGURATION_LENGTH)


@cache_per_project
def _collect_settings(project: Project) -> Hints:
    """From configuration files and the defaults of command-line options."""
    hints: Hints = {}
    for _, content in _read_configurations(project):
        for name, text in SETTING.findall(content):
            _add_hint(hints, name, _parse_value(text))
    for scope, node in project.find_mentions("add_argument"):
        if (call := scope.get_call(node)) and (default := get_keyword(call, "default")):
            flag = max((get_string(given) or "" for given in call.args), key=len, default="")
            _add_hint(hints, flag.lstrip("-").replace("-", "_"), default)
    return hints


def _parse_value(text: str) -> ast.expr:
    words = {"true": True, "false": False, "null": None, "none": None}
    with contextlib.suppress(SyntaxError):
        if not text[0].isalpha():
            return ast.parse(text, mode="eval").body
    return ast.Constant(words.get(text.lower(), text))


def _add_hint(hints: Hints, name: str, node: ast.expr) -> None:
    with contextlib.suppress(ValueError, TypeError):
        code, known = repr(ast.literal_eval(node)), hints.setdefault(name, [])
        if code not in known and len(known) < MAX_HINTS:
            known.append(code)
