"""The call graph of the functions that run while a model is captured."""

import ast
import math
import re
from collections.abc import Container, Iterable, Iterator

from compilefix.project.classes import Class
from compilefix.project.module import Module
from compilefix.project.project import Project, cache_per_project
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import find_names, get_arguments, get_last_name, is_super

CAPTURE_FUNCTIONS = frozenset({"torch.compile", "torch.jit.trace"})
CAPTURE_NAMES = ("compile", "trace")
DISABLE_DECORATORS = frozenset({"torch.compiler.disable", "torch._dynamo.disable"})
ALIAS_SUFFIX = r"(\s+as\b|[ \t]*[\r\n#;])"
"""Matches the text after a function name that an import or an assignment aliases."""


@cache_per_project
def find_captured_scopes(project: Project) -> list[Scope]:
    """Return the selected functions statically reachable from a `forward` or compiled function."""
    called, decorators = _find_model_scopes(project)
    selected = (
        scope for scope in called | decorators if scope.module.path in project.files.selected
    )
    return sorted(selected, key=lambda scope: (scope.module.path.parts, scope.first_line))


@cache_per_project
def find_executed_scopes(project: Project) -> list[Scope]:
    """Return the functions that ran in a model during validation, or whose closures did."""
    modules = [module for path in sorted(project.observed) if (module := project.get_module(path))]
    functions = (scope for module in modules for scope in module.functions)
    executed = (
        s
        for s in functions
        if any(map(s.get_observations, s.find_nodes(ast.FunctionDef))) or s.get_observations(s.node)
    )
    return [scope for scope in executed if not DISABLE_DECORATORS & {*scope.decorators}]


def has_run_in_model(scope: Scope, node: ast.AST) -> bool:
    """Return whether `scope`, or the closure around `node`, ran in a model during validation."""
    return bool(
        scope.get_observations(scope.node)
        or scope.get_observations(scope.get_enclosing_function(node))
    )


def is_in_model(scope: Scope, node: ast.AST) -> bool:
    """Return whether `node` is statically reachable from a model."""
    called, decorators = _find_model_scopes(scope.project)
    is_wrapper = scope in decorators and scope.get_enclosing_function(node) in _find_wrappers(scope)
    return scope in called or is_wrapper


@cache_per_project
def _find_model_scopes(project: Project) -> tuple[set[Scope], set[Scope]]:
    """Return the functions that models call, and the decorators that wrap any of them."""
    called: set[Scope] = set()
    decorators: set[Scope] = set()
    for module in filter(None, map(project.get_module, project.focus)):
        pending = list(_find_entry_points(module))
        while new_scopes := find_reachable_scopes(pending, called):
            called |= new_scopes
            new_decorators = {
                outer for scope in new_scopes for outer in _find_decorators(scope)
            } - decorators
            decorators |= new_decorators
            pending = [
                f for d in new_decorators for w in _find_wrappers(d) for f in _find_callees_in(d, w)
            ]
    return called, decorators


def _find_decorators(scope: Scope) -> Iterator[Scope]:
    for node in scope.function.decorator_list if scope.function else ():
        symbol = scope.module.top.resolve_symbol(node.func if isinstance(node, ast.Call) else node)
        if isinstance(symbol, Scope) and _find_wrappers(symbol):
            yield symbol


@cache_per_project
def _find_wrappers(decorator: Scope) -> list[ast.FunctionDef]:
    """Return the closures that call the decorated function, and the closures that they use."""
    closures = [
        node for node in decorator.find_nodes(ast.FunctionDef) if node is not decorator.node
    ]
    wrappers = []
    for call in decorator.find_nodes(ast.Call):
        bindings = (
            decorator.bindings.get(call.func.id, []) if isinstance(call.func, ast.Name) else []
        )
        parameters = [binding for binding in bindings if isinstance(binding, ast.arg)]
        caller = next((outer for outer in decorator.get_ancestors(call) if outer in closures), None)
        if parameters and isinstance(caller, ast.FunctionDef):
            wrappers += [caller] if set(ast.walk(caller)).isdisjoint(parameters) else []
    for wrapper in wrappers:
        used_names = {name.id for name in find_names(wrapper)}
        wrappers += [
            other for other in closures if other.name in used_names and other not in wrappers
        ]
    return wrappers


def find_reachable_scopes(entries: Iterable[Scope], known: Container[Scope] = ()) -> set[Scope]:
    reached: set[Scope] = set()
    pending = list(entries)
    while pending:
        scope = pending.pop()
        if not (scope in reached or scope in known or DISABLE_DECORATORS & {*scope.decorators}):
            reached.add(scope)
            pending += find_callees(scope)
    return reached


@cache_per_project
def find_callees(scope: Scope) -> list[Scope]:
    """Return the project's functions that `scope` calls or passes as arguments."""
    return _find_callees_in(scope, scope.node)


@cache_per_project
def find_call_tree(scope: Scope) -> list[Scope]:
    """Return the functions that may run in one captured call with `scope`, including itself."""
    trees = (_find_descendants(root) for root in (scope, *find_executed_scopes(scope.project)))
    members = {member for tree in trees if scope in tree for member in tree}
    return sorted(members, key=lambda member: (member.module.path, member.first_line))


def find_layer_types(scope: Scope) -> set[str]:
    """Return the observed classes of all that `scope` calls, with those of their submodules."""
    values = (
        value for call in scope.find_nodes(ast.Call) for value in scope.get_observations(call.func)
    )
    return {name for value in values for name in (value.type, *value.holds)}


@cache_per_project
def _find_descendants(root: Scope) -> set[Scope]:
    descendants = [root]
    for scope in descendants:
        classes = (
            scope.project.resolve_class(name, scope.module.path) for name in find_layer_types(scope)
        )
        forwards = [cls.get_method("forward") for cls in classes if isinstance(cls, Class)]
        descendants += {other for other in (*find_callees(scope), *forwards) if other} - {
            *descendants
        }
    return set(descendants)


def _find_callees_in(scope: Scope, part: ast.AST) -> list[Scope]:
    """Return the callees in `part`. Decorators are excluded, since they run on import."""
    first, last = getattr(part, "lineno", 1), getattr(part, "end_lineno", math.inf)
    calls = [call for call in scope.find_nodes(ast.Call) if first <= call.lineno <= last]
    nodes = [call.func for call in calls] + [node for call in calls for node in get_arguments(call)]
    names = (node for node in nodes if type(node) in (ast.Name, ast.Attribute))
    return [callee for node in names if (callee := resolve_function(scope, node))]


def resolve_function(scope: Scope, node: ast.expr) -> Scope | None:
    """Resolve `node` to a function: `helper`, `self.helper`, `super().helper` or `Op.apply`."""
    if isinstance(node, ast.Attribute):
        if scope.owner and (scope.get_own_attribute(node) or is_super(node.value)):
            return scope.owner.get_method(node.attr, inherited=is_super(node.value))
        if node.attr == "apply" and isinstance(cls := scope.resolve_symbol(node.value), Class):
            return cls.get_method("forward")
    symbol = scope.resolve_symbol(node)
    return symbol if isinstance(symbol, Scope) else None


def get_backward_method(forward: Scope) -> Scope | None:
    """Return the `backward` of an autograd function, which Dynamo traces with `forward`."""
    cls = forward.owner
    is_forward = forward.name == "forward" and forward.positional_parameters
    return cls.get_method("backward") if cls and is_forward and cls.is_autograd_function else None


def _find_entry_points(module: Module) -> Iterator[Scope]:
    for cls in module.classes:
        if "forward" in cls.methods and cls.is_module:
            yield cls.methods["forward"]
    scopes = {scope for name in CAPTURE_NAMES for scope in module.find_scopes(name)}
    if scopes and any(re.search(name + ALIAS_SUFFIX, module.source.text) for name in CAPTURE_NAMES):
        scopes = {module.top, *module.functions}
    for scope in scopes:
        for node in scope.function.decorator_list if scope.function else ():
            if _is_capture_function(module.top, node.func if isinstance(node, ast.Call) else node):
                yield scope
        for call in scope.find_nodes(ast.Call):
            if call.args and _is_capture_function(scope, call.func):
                yield from filter(None, [resolve_function(scope, call.args[0])])


def _is_capture_function(scope: Scope, node: ast.expr) -> bool:
    """An alias counts only if the file's code defines one, since a comment can select `scope`."""
    if scope.get_qualified_name(node) not in CAPTURE_FUNCTIONS:
        return False
    is_aliased = get_last_name(node) not in CAPTURE_NAMES
    return not is_aliased or any(scope.module.has_code(n + ALIAS_SUFFIX) for n in CAPTURE_NAMES)
