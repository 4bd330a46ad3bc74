"""Finds the modules that a function constructs, and their uses."""

import ast
import re
from dataclasses import dataclass
from functools import cached_property

from compilefix.dataflow.definitions import get_definition
from compilefix.errors import RewriteDeclinedError
from compilefix.project.classes import NN_MODULE, Class, find_base_initialisation
from compilefix.project.project import Project, cache_per_project
from compilefix.project.scope import Scope
from compilefix.source.file import Place
from compilefix.syntax.nodes import (
    bind_arguments,
    get_arguments,
    get_last_name,
    is_docstring,
    is_literal,
    is_none,
)
from compilefix.torch_model import layers
from compilefix.torch_model.layers import MOVES, Layer


@dataclass(frozen=True)
class Construction:
    scope: Scope
    call: ast.Call
    kind: Class | str

    @property
    def name(self) -> str:
        return self.kind.name if isinstance(self.kind, Class) else self.kind.rpartition(".")[2]

    @property
    def layer(self) -> Layer | None:
        return layers.LAYERS.get(self.name) if self.kind == f"torch.nn.{self.name}" else None

    @cached_property
    def moves(self) -> list[ast.Call]:
        """The calls such as `.to(device)` that are chained to the constructor."""
        found = [self.call]
        while isinstance(method := self.scope.get_parent(found[-1]), ast.Attribute):
            if method.attr not in MOVES or not (call := self.scope.get_call(method)):
                break
            found.append(call)
        return found[1:]

    @property
    def expression(self) -> ast.Call:
        """The constructor call with its `moves`."""
        return self.moves[-1] if self.moves else self.call

    @property
    def variable(self) -> ast.Name | None:
        target = self.scope.get_assignment_target(self.expression)
        return target if isinstance(target, ast.Name) else None

    @cached_property
    def parts(self) -> list[Construction]:
        """The modules that are constructed in its arguments."""
        calls = (n for argument in get_arguments(self.call) for n in ast.walk(argument))
        return [part for call in calls if (part := get_construction(self.scope, call))]

    @property
    def has_random_weights(self) -> bool:
        if any(part.has_random_weights for part in self.parts):
            return True
        if isinstance(self.kind, str):
            return self.name.startswith(layers.RANDOM_WEIGHT_PREFIXES)
        inits = (
            init for cls in self.kind.self_and_ancestors if (init := cls.methods.get("__init__"))
        )
        callees = (
            init.get_qualified_name(call.func) or ""
            for init in inits
            for call in init.find_nodes(ast.Call)
        )
        prefixes = tuple(f"torch.nn.{n}" for n in (*layers.RANDOM_WEIGHT_PREFIXES, "Parameter"))
        return any(name.startswith(prefixes) for name in callees)

    @property
    def is_stateless(self) -> bool:
        """Whether one stored instance is equivalent to a new instance on each call."""
        if isinstance(self.kind, Class):
            return _has_only_settings(self.kind)
        if not (layer := self.layer):
            return self.kind in layers.EINOPS_LAYERS
        try:
            passed = {
                k for k, v in bind_arguments(self.call, layer.parameters).items() if not is_none(v)
            }
        except RewriteDeclinedError:
            return False
        return layer.is_stateless and passed <= {*layer.parameters} - layers.BUFFERS

    def find_applications(self) -> list[ast.Call]:
        """Return the calls that may call this module. Decline if it has any other use."""
        scope = self.scope
        if location := _find_reassignment(scope.project, get_last_name(self.call.func) or ""):
            raise RewriteDeclinedError(f"{location} reassigns the name of the class")
        if call := scope.get_call(self.expression):
            return [call]
        if not self.variable:
            raise RewriteDeclinedError("the module is stored or passed on, not only called")
        name = self.variable.id
        if any(isinstance(b, ast.Global | ast.Nonlocal) for b in scope.bindings[name]):
            raise RewriteDeclinedError(f"{name} is not a local variable")
        reads = [
            r for r in scope.find_reads(name) if get_definition(scope, r) in (self.variable, None)
        ]
        calls = [call for read in reads if (call := scope.get_call(read))]
        if len(calls) < len(reads) or any(
            isinstance(b, ast.Name) and isinstance(b.ctx, ast.Del) for b in scope.bindings[name]
        ):
            raise RewriteDeclinedError(f"{name} is used in other ways than by calling it")
        return calls

    def is_sole_callee(self, application: ast.Call) -> bool:
        """Return whether `application` calls this module on every path."""
        callee = application.func
        return (
            not isinstance(callee, ast.Name) or get_definition(self.scope, callee) is self.variable
        )


@cache_per_project
def _find_reassignment(project: Project, name: str) -> Place | None:
    for scope, node in project.find_mentions(name):
        is_patch = isinstance(node, ast.Attribute) and not scope.get_own_attribute(node)
        if isinstance(node.ctx, ast.Store) and (is_patch or _is_global(scope, node)):
            return scope.get_location(node)
    return None


def _is_global(scope: Scope, node: ast.expr) -> bool:
    return any(isinstance(b, ast.Global) for b in scope.bindings.get(get_last_name(node) or "", []))


def get_construction(scope: Scope, node: ast.AST) -> Construction | None:
    if not (
        isinstance(node, ast.Call) and (get_last_name(node.func) or "").lstrip("_")[:1].isupper()
    ):
        return None
    kind = scope.resolve_symbol(node.func)
    if isinstance(kind, Class):
        return Construction(scope, node, kind) if kind.is_module else None
    if not isinstance(kind, str):
        return None
    name_match = re.fullmatch(r"torch\.nn\.([A-Z]\w+)", kind)
    is_layer = kind in layers.EINOPS_LAYERS or (
        name_match and name_match[1] not in layers.NOT_LAYERS
    )
    return Construction(scope, node, kind) if is_layer else None


@cache_per_project
def find_constructions(scope: Scope) -> list[Construction]:
    """Return the outermost constructions in `scope`, unless it is a constructor."""
    if scope.name == "__init__":
        return []
    found = [
        construction
        for call in scope.find_nodes(ast.Call)
        if (construction := get_construction(scope, call))
    ]
    parts = {part.call for construction in found for part in construction.parts}
    # A default value or a decorator is evaluated once, with the `def`.
    return [
        b for b in found if b.call not in parts and scope.get_statement(b.call) is not scope.node
    ]


@cache_per_project
def _has_only_settings(cls: Class) -> bool:
    if cls.external_bases != {NN_MODULE} or any(
        c.node.decorator_list for c in cls.self_and_ancestors
    ):
        return False
    methods = [
        method for ancestor in cls.self_and_ancestors for method in ancestor.methods.values()
    ]
    inits = [method for method in methods if method.name == "__init__"]
    settings = {
        init.get_own_attribute(node) for init in inits for node in init.find_nodes(ast.Attribute)
    }
    known_attributes = (settings - {None, "training"}) | {method.name for method in methods}
    for method in methods:
        if method.name == "__init__":
            continue
        for use in map(method.get_parent, method.find_reads(method.self_name or "")):
            if not (isinstance(use, ast.Attribute) and isinstance(use.ctx, ast.Load)):
                return False
            if use.attr not in known_attributes:
                return False
    return all(map(_is_settings_constructor, inits))


def _is_settings_constructor(init: Scope) -> bool:
    """Return whether `init` stores only its arguments, constants and stateless layers."""
    defaults = filter(None, map(init.get_default, init.parameters))
    if not all(map(is_literal, defaults)):
        return False
    for statement in init.node.body:
        if is_docstring(statement) or statement is find_base_initialisation(init):
            continue
        if not (
            isinstance(statement, ast.Assign)
            and all(map(init.get_own_attribute, statement.targets))
        ):
            return False
        part = get_construction(init, statement.value)
        if part and not (isinstance(part.kind, str) and part.is_stateless):
            return False
        for value in get_arguments(part.call) if part else [statement.value]:
            constant_types = ast.Constant | ast.Tuple | ast.UnaryOp | ast.BinOp
            for node in (n for n in ast.walk(value) if isinstance(n, ast.expr)):
                is_argument = isinstance(node, ast.Name) and node.id in init.bindings
                if not (is_argument or isinstance(node, constant_types)):
                    return False
    return True
