"""Finds every caller of a function. For `forward`, it tracks each instance of the class."""

import ast
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

from compilefix.analysis.module_tree import find_unnamed_uses
from compilefix.dataflow.definitions import resolve_value
from compilefix.project.call_graph import resolve_function
from compilefix.project.classes import NN_MODULE, Class
from compilefix.project.project import MODEL_WORDS, cache_per_project
from compilefix.project.references import TRANSPARENT_DECORATORS, find_references
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import (
    get_keyword,
    get_last_name,
    get_string,
    has_unpacking,
    is_none,
    is_super,
)
from compilefix.torch_model.layers import RETURNS_SELF

WRAPPERS = frozenset({"torch.compile", "copy.deepcopy"})
TRACERS = frozenset({"torch.export.export", "torch.onnx.export", "torch.jit.trace"})
NON_CALLING_FUNCTIONS = frozenset(
    {"torch.export.save", *(f"builtins.{f}" for f in ("print", "repr", "str", "isinstance", "len"))}
)
MODEL_RETURNING_METHODS = RETURNS_SELF | {"apply", "module"}
"""`module` is the method of an exported program."""
PER_INPUT_OPTIONS = ("dynamic_shapes", "dynamic_axes", "input_names", "example_kwarg_inputs")


@dataclass(frozen=True)
class CallSite:
    """A call, or a tuple of arguments that torch or compilefix will call the model with."""

    scope: Scope
    node: ast.expr
    positional: Sequence[ast.expr]
    named: Sequence[tuple[str, ast.expr]] = ()

    @classmethod
    def from_call(cls, scope: Scope, call: ast.Call) -> CallSite:
        return cls(scope, call, call.args, [(k.arg or "**", k.value) for k in call.keywords])

    def get_argument(self, function: Scope, parameter: ast.arg) -> ast.expr | None:
        """Return the expression passed for `parameter`, if it can be determined statically."""
        if parameter in function.positional_parameters:
            before = self.positional[: function.positional_parameters.index(parameter) + 1]
            if any(isinstance(argument, ast.Starred) for argument in before):
                return None
            if len(before) > function.positional_parameters.index(parameter):
                return before[-1]
        return dict(self.named).get(parameter.arg)

    def get_parameter(self, function: Scope, argument: ast.expr) -> ast.arg | None:
        return next(
            (p for p in function.parameters if self.get_argument(function, p) is argument), None
        )


@dataclass(frozen=True)
class Callers:
    sites: Sequence[CallSite]
    find_doubts: Callable[[], Sequence[str]]

    @cached_property
    def unresolved_uses(self) -> Sequence[str]:
        """The reasons why `sites` may be incomplete or may call other functions. Slow."""
        return self.find_doubts()


@cache_per_project
def find_callers(function: Scope) -> Callers:
    if function.owner and function.name == "forward":
        tracker = _InstanceTracker(function.owner, function)
        return Callers(list(tracker.sites), tracker.find_all_doubts)
    found = find_references(
        function.owner if function.owner and function.name == "__init__" else function
    )
    return Callers(
        [CallSite.from_call(*call) for call in found.calls], lambda: found.unresolved_uses
    )


@dataclass(frozen=True)
class _Reference:
    """An expression whose value is an instance."""

    scope: Scope
    node: ast.expr
    is_list: bool = False
    """Whether the value is a list of instances."""
    is_certain: bool = True
    """Whether the value is never anything else."""


class _InstanceTracker:
    def __init__(self, cls: Class, forward: Scope) -> None:
        self.cls, self.forward, self.project = cls, forward, cls.project
        self.sites: list[CallSite] = []
        self.doubts: list[str] = []
        self.followed: set[_Reference] = set()
        self.sources: list[tuple[Scope, ast.AST, ast.expr | None]] = []
        """The other values of the followed variables, which all have to be instances."""
        self.is_tracking_unknown_models = False
        self.deferred_checks: list[Callable[[], Sequence[str]]] = []
        """Each returns doubts that are slow to find."""
        self.uncertain_references: list[Iterable[_Reference]] = []
        """Following these is slow, and can only add doubts."""
        constructions = [_Reference(scope, call) for scope, call in find_references(cls).calls]
        self._follow_references(
            [*constructions, *self._find_self_references()], with_uncertain=False
        )

    def find_all_doubts(self) -> list[str]:
        self._follow_uncertain()
        self.doubts += find_references(self.cls).unresolved_uses
        self.doubts += (doubt for find in self.deferred_checks for doubt in find())
        if other := sorted(self.cls.external_bases - {NN_MODULE}):
            self.doubts.append(f"the base class {other[0]} may call forward itself")
        if set(self.forward.decorators) - TRANSPARENT_DECORATORS:
            self.doubts.append("a decorator may depend on the signature of forward")
        known = {reference.node for reference in self.followed}
        for scope, target, value in self.sources:
            if value not in known and not is_none(value):
                self._add_doubt(scope, target, "may hold another model too")
        self.is_tracking_unknown_models = True
        if not self.doubts:
            self.uncertain_references.append(self._find_unknown_models())
            self._follow_uncertain()
        return self.doubts

    def _find_self_references(self) -> Iterator[_Reference]:
        for cls in self.cls.self_and_ancestors:
            for method in cls.methods.values():
                for read in method.find_reads(method.self_name or ""):
                    if not is_super(method.get_parent(read)):
                        yield _Reference(method, read, is_certain=cls is self.cls)

    def _find_unknown_models(self) -> Iterator[_Reference]:
        """Yield the values that are unpickled, or passed to a function without a known caller."""
        modules = self.project.find_modules(r"\(", MODEL_WORDS)
        calls = (c for m in modules for s in (m.top, *m.functions) for c in s.find_nodes(ast.Call))
        called = {"forward", *(get_last_name(call.func) for call in calls)}
        for module in modules:
            for scope in (module.top, *module.functions):
                for call in scope.find_nodes(ast.Call):
                    if get_last_name(call.func) == "load" and scope.get_qualified_name(call.func):
                        yield _Reference(scope, call, is_certain=False)
                used = [
                    read
                    for parameter in scope.parameters
                    for read in scope.find_reads(parameter.arg)
                    if not isinstance(scope.get_parent(read), ast.Subscript | ast.BinOp)
                ]
                name = scope.owner.name if scope.owner and scope.name == "__init__" else scope.name
                if name not in called:
                    yield from (_Reference(scope, read, is_certain=False) for read in used)

    def _follow_uncertain(self) -> None:
        while self.uncertain_references:
            self._follow_references([*self.uncertain_references.pop()], with_uncertain=True)

    def _follow_references(self, pending: list[_Reference], with_uncertain: bool) -> None:
        while pending:
            reference = pending.pop()
            if not (reference.is_certain or with_uncertain):
                self.uncertain_references.append([reference])
            elif reference not in self.followed:
                self.followed.add(reference)
                for successor in self._find_successors(reference):
                    is_certain = successor.is_certain and reference.is_certain
                    pending.append(replace(successor, is_certain=is_certain))

    def _add_doubt(self, scope: Scope, node: ast.AST, reason: str) -> None:
        self.doubts.append(f"{scope.get_location(node)} {reason}")

    def _record_escape(self, reference: _Reference) -> None:
        if not self.is_tracking_unknown_models:
            self._add_doubt(
                reference.scope, reference.node, "passes the model to code that is not followed"
            )

    def _record_call(self, reference: _Reference, site: CallSite) -> None:
        required = [p for p in self.forward.parameters if not self.forward.get_default(p)]
        if reference.is_certain:
            self.sites.append(site)
        elif len(required) <= len(site.positional) + len(site.named) or (
            isinstance(site.node, ast.Call) and has_unpacking(site.node)
        ):
            self._add_doubt(site.scope, site.node, "may call this model or another")

    def _find_successors(self, reference: _Reference) -> Iterator[_Reference]:
        """Yield the expressions that the value of `reference` flows to."""
        scope, node = reference.scope, reference.node
        parent = scope.get_parent(node)
        if call := scope.get_call(node):
            self._record_call(reference, CallSite.from_call(scope, call))
        elif target := scope.get_assignment_target(node):
            yield from self._follow_store(reference, target, reference.is_list)
        elif isinstance(parent, ast.Attribute) and not reference.is_list:
            yield from self._follow_member(reference, parent)
        elif isinstance(parent, ast.Call | ast.keyword):
            yield from self._follow_argument(reference)
        elif isinstance(parent, ast.Return):
            self._expect_instances(
                reference, [(scope, r, r.value) for r in scope.find_nodes(ast.Return)]
            )
            if scope.name == "forward":
                self._record_escape(reference)
                return
            self._defer_check(find_callers(scope).find_doubts)
            yield from (
                _Reference(site.scope, site.node, reference.is_list)
                for site in find_callers(scope).sites
            )
        elif isinstance(parent, ast.Tuple) and self._is_example(reference, parent):
            self._record_tuple_call(reference, *parent.elts[1:])
        elif (
            isinstance(parent, ast.List | ast.ListComp | ast.GeneratorExp) and not reference.is_list
        ):
            self._expect_instances(reference, [(scope, e, e) for e in getattr(parent, "elts", [])])
            yield _Reference(scope, parent, is_list=True)
        elif reference.is_list and isinstance(parent, ast.For | ast.comprehension):
            yield from self._follow_loop_target(reference, parent.target)
        elif (
            reference.is_list
            and isinstance(parent, ast.Subscript)
            and isinstance(parent.ctx, ast.Load)
        ):
            yield _Reference(scope, parent, is_list=isinstance(parent.slice, ast.Slice))
        elif not isinstance(parent, ast.Expr | ast.Compare | ast.If | ast.FormattedValue):
            self._record_escape(reference)

    def _expect_instances(
        self, reference: _Reference, sources: Sequence[tuple[Scope, ast.AST, ast.expr | None]]
    ) -> None:
        if reference.is_certain:
            self.sources += sources

    def _defer_check(self, find_doubts: Callable[[], Sequence[str]]) -> None:
        if not self.is_tracking_unknown_models:
            self.deferred_checks.append(find_doubts)

    def _follow_member(self, reference: _Reference, member: ast.Attribute) -> Iterator[_Reference]:
        call = reference.scope.get_call(member)
        if call and member.attr in MODEL_RETURNING_METHODS:
            yield _Reference(reference.scope, call)
        elif call and member.attr in ("forward", "__call__"):
            self._record_call(reference, CallSite.from_call(reference.scope, call))
        elif "forward" in member.attr or member.attr in ("__call__", "__class__"):
            is_named_only = get_last_name(reference.scope.get_parent(member)) == "__name__"
            if not is_named_only:
                self._record_escape(reference)

    def _follow_loop_target(self, reference: _Reference, target: ast.expr) -> Iterator[_Reference]:
        if not isinstance(target, ast.Name):
            self._record_escape(reference)
            return
        is_only_binding = len(reference.scope.bindings[target.id]) == 1
        yield from (
            _Reference(reference.scope, read, is_certain=is_only_binding)
            for read in reference.scope.find_reads(target.id)
        )

    def _follow_store(
        self, reference: _Reference, target: ast.AST, is_list: bool
    ) -> Iterator[_Reference]:
        scope = reference.scope
        name = getattr(target, "arg", None) or get_last_name(target)
        if isinstance(target, ast.Name | ast.arg) and name in scope.bindings:
            others = [binding for binding in scope.bindings[name] if binding is not target]
            self._expect_instances(
                reference, [(scope, other, scope.get_assigned_value(other)) for other in others]
            )
            yield from (_Reference(scope, read, is_list) for read in scope.find_reads(name))
            if not scope.function:
                for user, node in self.project.find_mentions(name):
                    is_local = (
                        isinstance(node, ast.Name) and user.function and name in user.bindings
                    )
                    if user is not scope and not is_local and _may_be_global(user, node, scope):
                        yield _Reference(
                            user, node, is_list, is_certain=user.module is scope.module
                        )
        elif scope.owner and name and scope.get_own_attribute(target):
            self._defer_check(partial(find_unnamed_uses, scope.owner))
            self.uncertain_references.append(self._find_external_reads(reference, name, is_list))
            family = scope.owner.related_classes
            methods = (f for m in dict.fromkeys(c.module for c in family) for f in m.functions)
            for user in (method for method in methods if method.owner in family):
                own = (
                    node
                    for node in user.nodes_by_name.get(name, ())
                    if user.get_own_attribute(node)
                )
                yield from (
                    _Reference(user, node, is_list)
                    for node in own
                    if self._is_read(reference, user, node)
                )
        else:
            self._record_escape(reference)

    def _find_external_reads(
        self, reference: _Reference, name: str, is_list: bool
    ) -> Iterator[_Reference]:
        """Yield each read of `anything.name` other than `self.name`."""
        for user, node in self.project.find_mentions(name):
            is_other = isinstance(node, ast.Attribute) and not user.get_own_attribute(node)
            if is_other and not user.resolve_symbol(node) and self._is_read(reference, user, node):
                yield _Reference(user, node, is_list, is_certain=False)

    def _is_read(self, reference: _Reference, user: Scope, node: ast.Name | ast.Attribute) -> bool:
        """Return whether `node` is a read. For a store, expect its value to be an instance."""
        if not isinstance(node.ctx, ast.Load):
            self._expect_instances(reference, [(user, node, user.get_assigned_value(node))])
        return isinstance(node.ctx, ast.Load)

    def _follow_argument(self, reference: _Reference) -> Iterator[_Reference]:
        scope, node = reference.scope, reference.node
        call = next(outer for outer in scope.get_ancestors(node) if isinstance(outer, ast.Call))
        symbol, is_first = scope.resolve_symbol(call.func), node in call.args[:1]
        function = symbol.get_method("__init__") if isinstance(symbol, Class) else None
        function = function or resolve_function(scope, call.func)
        if is_first and (
            symbol == "torch.nn.ModuleList" if reference.is_list else symbol in WRAPPERS
        ):
            yield _Reference(scope, call, reference.is_list)
        elif (
            is_first
            and symbol in TRACERS
            and not any(get_keyword(call, o) for o in PER_INPUT_OPTIONS)
        ):
            args = call.args[1] if len(call.args) > 1 else get_keyword(call, "args")
            third = call.args[2:3] if symbol == "torch.export.export" else []
            self._record_tuple_call(
                reference, args, third[0] if third else get_keyword(call, "kwargs")
            )
            yield _Reference(scope, call)
        elif (
            function
            and function.name != "forward"
            and (parameter := CallSite.from_call(scope, call).get_parameter(function, node))
        ):
            found = find_callers(function)
            self._defer_check(found.find_doubts)
            passed = [(s.scope, s.node, s.get_argument(function, parameter)) for s in found.sites]
            self._expect_instances(reference, passed)
            yield from self._follow_store(
                _Reference(function, node, is_certain=reference.is_certain),
                parameter,
                reference.is_list,
            )
        elif symbol not in NON_CALLING_FUNCTIONS:
            self._record_escape(reference)

    def _is_example(self, reference: _Reference, triple: ast.Tuple) -> bool:
        """Return whether `triple` is `model, args, kwargs`, returned by an example function."""
        scope = reference.scope
        if not isinstance(scope.get_parent(triple), ast.Return) or scope.owner or scope.parameters:
            return False
        is_triple = len(triple.elts) == 3 and triple.elts[0] is reference.node
        return is_triple and not find_references(scope).calls

    def _record_tuple_call(
        self, reference: _Reference, args: ast.expr | None, kwargs: ast.expr | None
    ) -> None:
        scope = reference.scope

        def resolve_literal(node: ast.expr | None) -> ast.expr | None:
            is_used_once = isinstance(node, ast.Name) and len(scope.find_reads(node.id)) == 1
            return resolve_value(scope, node) if node and is_used_once else node

        match resolve_literal(args), resolve_literal(kwargs):
            case ast.Tuple(elements) as arguments, None | ast.Constant(None):
                self._record_call(reference, CallSite(scope, arguments, elements))
            case ast.Tuple(elements) as arguments, ast.Dict(keys, values) if all(
                map(get_string, keys)
            ):
                named = [(get_string(k) or "", v) for k, v in zip(keys, values, strict=True)]
                self._record_call(reference, CallSite(scope, arguments, elements, named))
            case _:
                self._add_doubt(
                    scope,
                    args or reference.node,
                    "passes arguments that are not a literal tuple and dict",
                )


def _may_be_global(scope: Scope, node: ast.expr, defining_scope: Scope) -> bool:
    """Return whether `node` may be a global variable of `defining_scope`."""
    if scope.module is defining_scope.module:
        return isinstance(node, ast.Name)
    if isinstance(node, ast.Attribute):
        return scope.resolve_symbol(node.value) is defining_scope.module
    bindings = scope.module.top.bindings.get(get_last_name(node) or "", [])
    return not bindings or any(isinstance(binding, ast.alias) for binding in bindings)
