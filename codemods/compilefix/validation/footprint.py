"""What an edit touches in the original, and which values the project gives to that code."""

import ast
from collections.abc import Iterable, Iterator

from compilefix.project.classes import Class
from compilefix.project.module import Module
from compilefix.project.project import Project
from compilefix.project.scope import Scope
from compilefix.protocol.blockers import Frame
from compilefix.protocol.jobs import Footprint
from compilefix.syntax.nodes import get_last_name
from compilefix.validation.guessing import collect_hints

HOOK_REGISTRATION = r"register_(module_)?forward_(pre_)?hook\("
MAX_SEARCHED_DEFINITIONS = 8
MAX_VALUES = 4


def find_edited_functions(old: Module, new: Module | None) -> Iterator[Scope]:
    """Yield the functions of `old` that `new` changes or lacks."""
    kept = {(str(f), ast.dump(f.node)) for f in new.functions} if new else set()
    return (f for f in old.functions if (str(f), ast.dump(f.node)) not in kept)


def create_footprint(project: Project, functions: Iterable[Scope], model_name: str) -> Footprint:
    """`functions` belong to `project`, and `model_name` is the class of the example's model."""
    functions = sorted(functions, key=lambda f: (f.module.path, f.first_line))
    models = (c for m in project.find_modules(rf"\bclass {model_name}\b") for c in m.classes)
    definitions: list[Class | Scope] = [cls for cls in models if cls.name == model_name]
    definitions += (function.owner or function for function in functions)
    definitions = [d for d in definitions if isinstance(d, Scope) or "forward" in d.methods]
    values: dict[str, list[str]] = {}
    for definition in list(dict.fromkeys(definitions))[:MAX_SEARCHED_DEFINITIONS]:
        hints = collect_hints(definition)
        for parameter in _list_parameters(definition):
            found = [c for step in ("model.", "call.", "") for c in hints.get(step + parameter, ())]
            found += _find_compared_strings(definition.node, parameter)
            values[parameter] = list(dict.fromkeys([*values.get(parameter, ()), *found]))
    return Footprint(
        frozenset(Frame(str(function.module.path), function.first_line) for function in functions),
        frozenset(name for function in functions for name in function.nodes_by_name),
        {name: codes[:MAX_VALUES] for name, codes in values.items() if codes},
        tuple(dict.fromkeys(n for function in functions for n in _find_thresholds(function))),
        bool(project.files.find_matches(HOOK_REGISTRATION)),
    )


def _list_parameters(definition: Class | Scope) -> list[str]:
    if isinstance(definition, Scope):
        return [parameter.arg for parameter in definition.parameters]
    methods = filter(None, map(definition.get_method, ("__init__", "forward")))
    return [name for method in methods for name in _list_parameters(method)]


def _find_compared_strings(code: ast.AST, name: str) -> Iterator[str]:
    """Yield the options that `code` tests `name` for, or looks it up among."""
    for node in ast.walk(code):
        match node:
            case ast.Compare(left=subject, comparators=[options]):
                pass
            case ast.Subscript(value=ast.Dict(keys=keys), slice=subject):
                options = ast.Tuple([key for key in keys if key])
            case ast.Match(subject=subject, cases=cases):
                patterns = (p for case in cases for p in ast.walk(case.pattern))
                options = ast.Tuple([p.value for p in patterns if isinstance(p, ast.MatchValue)])
            case _:
                continue
        if get_last_name(subject) == name:
            constants = (c.value for c in ast.walk(options) if isinstance(c, ast.Constant))
            yield from (repr(value) for value in constants if isinstance(value, str))


def _find_thresholds(function: Scope) -> Iterator[float]:
    for comparison in function.find_nodes(ast.Compare):
        for operand in (comparison.left, *comparison.comparators):
            match operand:
                case ast.Constant(int(number) | float(number)):
                    yield float(number)
                case ast.UnaryOp(ast.USub(), ast.Constant(int(number) | float(number))):
                    yield -float(number)
