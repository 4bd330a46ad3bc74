"""Evaluates the body of a loop or callback abstractly, for one additional child of a module.

The additional child is a leaf without parameters, of a type that the project never selects by.
A construct that is not listed here is unsafe.
"""

import ast
import enum
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from compilefix.dataflow.definitions import resolve_value
from compilefix.project.call_graph import resolve_function
from compilefix.project.classes import NN_MODULE, Class
from compilefix.project.scope import Scope
from compilefix.source.file import Span
from compilefix.syntax.nodes import (
    Function,
    find_names,
    get_arguments,
    get_last_name,
    get_method_name,
    get_number,
    get_string,
    has_unpacking,
    is_name,
    is_super,
)
from compilefix.torch_model.layers import RETURNS_SELF

EMPTY_FOR_LEAF = frozenset(
    {"parameters", "named_parameters", "children", "named_children", "_modules", "_parameters"}
)
MODULE_ATTRIBUTES = EMPTY_FOR_LEAF | {"forward", "training", "__class__"}
HARMLESS_METHODS = RETURNS_SELF | {"zero_grad"}
ABSENT_ATTRIBUTES = frozenset(
    {"weight", "bias", "reset_parameters", "reset_running_stats", "running_mean", "running_var"}
    | {"weight_g", "weight_v", "weight_orig", "gradient_checkpointing", "init_weights"}
)
"""`is_layer_selected` covers a layer that has one of these, as a loss has `weight`."""
PARAMETRIC_CLASS_NAME = re.compile(r"Conv|Linear|(Batch|Layer|Group|Instance)Norm|Embed|LSTM|GRU")
PURE_FUNCTIONS = frozenset(
    {"isinstance", "issubclass", "hasattr", "type", "len", "list", "tuple", "any", "all", "sum"}
)
PURE_METHODS = EMPTY_FOR_LEAF | {"startswith", "endswith", "find", "lower", "split", "numel"}


class ChildRole(enum.Enum):
    """The relation of a value to the additional child."""

    CHILD = enum.auto()
    NAME = enum.auto()
    NAME_AND_CHILD = enum.auto()
    CLASS_NAME = enum.auto()


@dataclass(frozen=True)
class ChildEvaluator:
    """Evaluates the body of a loop, comprehension or callback for the additional child."""

    scope: Scope
    region: ast.AST
    roles: dict[str, ChildRole]
    """By variable name. Evaluating an assignment updates it."""
    callers: frozenset[tuple[ast.AST, tuple[tuple[str, ChildRole], ...]]] = frozenset()
    """The calls that are being evaluated, with their `roles`."""

    def is_block_harmless(self, block: Iterable[ast.stmt]) -> bool:
        for statement in block:
            if not self._is_statement_harmless(statement):
                return False
            if self._is_exit(statement):
                break
        return True

    def _is_exit(self, statement: ast.stmt) -> bool:
        if (
            isinstance(statement, ast.If)
            and (value := self.evaluate_test(statement.test)) is not None
        ):
            return any(map(self._is_exit, statement.body if value else statement.orelse))
        return isinstance(statement, ast.Continue | ast.Return)

    def _is_statement_harmless(self, statement: ast.stmt) -> bool:
        match statement:
            case ast.Pass() | ast.Continue() | ast.Expr(ast.Constant()):
                return True
            case ast.Return(value) if isinstance(self.region, Function):
                return value is None or self.is_pure(value)
            case ast.If(test, body, orelse):
                if (result := self.evaluate_test(test)) is not None:
                    return self.is_block_harmless(body if result else orelse)
                return self.is_pure(test) and all(map(self.is_block_harmless, (body, orelse)))
            case ast.For(iter=iterable, orelse=[]):
                return self.is_empty(iterable)
            case ast.With([ast.withitem(ast.Call(manager), None)], body):
                is_no_grad = self.scope.get_qualified_name(manager) == "torch.no_grad"
                return is_no_grad and self.is_block_harmless(body)
            case ast.Assign([ast.Name(name)], value):
                return self._is_assignment_harmless(statement, name, value)
            case ast.Expr(value):
                return self.is_effect_harmless(value)
        return False

    def _is_assignment_harmless(self, statement: ast.Assign, name: str, value: ast.expr) -> bool:
        """Accept a temporary variable, whose value reaches no other iteration."""
        if name in self.roles or not self.is_pure(value):
            return False
        if any(isinstance(b, ast.Global | ast.Nonlocal) for b in self.scope.bindings[name]):
            return False
        reads = (read for read in find_names(self.region) if read.id == name)
        later = (read for read in reads if read is not statement.targets[0])
        is_temporary = all(self.scope.dominates(statement, read) for read in later)
        if not is_temporary or is_read_outside(self.scope, name, self.region):
            return False
        if role := self.get_role(value):
            self.roles[name] = role
        return True

    def is_effect_harmless(self, node: ast.expr) -> bool:
        """`node` is evaluated, and its value is discarded."""
        if isinstance(node, ast.IfExp) and (result := self.evaluate_test(node.test)) is not None:
            return self.is_effect_harmless(node.body if result else node.orelse)
        if self.is_pure(node):
            return True
        if not isinstance(node, ast.Call) or has_unpacking(node):
            return False
        if not all(map(self.is_pure, get_arguments(node))):
            return False
        if (
            isinstance(node.func, ast.Attribute)
            and self.get_role(node.func.value) is ChildRole.CHILD
        ):
            # `apply` is a traversal, and is judged separately.
            return node.func.attr in HARMLESS_METHODS | {"apply"}
        positional = [self.get_role(argument) for argument in node.args]
        named = {k.arg: role for k in node.keywords if k.arg and (role := self.get_role(k.value))}
        return self.is_call_harmless(node.func, positional, named)

    def is_call_harmless(
        self, callee: ast.expr, positional: list[ChildRole | None], named: Mapping[str, ChildRole]
    ) -> bool:
        """`positional` and `named` give the roles of the arguments."""
        callee = resolve_value(self.scope, callee)
        if isinstance(callee, ast.Call) and callee.args:
            is_partial = self.scope.get_qualified_name(callee.func) == "functools.partial"
            bound: list[ChildRole | None] = [None for _ in callee.args[1:]]
            return is_partial and self.is_call_harmless(callee.args[0], bound + positional, named)
        functions = list(_resolve_callee(self.scope, callee))
        for scope, function, parameters in functions:
            roles = {p.arg: role for p, role in zip(parameters, positional, strict=False) if role}
            roles |= named
            if (call := (function, tuple(roles.items()))) in self.callers:
                continue
            inner = ChildEvaluator(scope, function, roles, self.callers | {call})
            if isinstance(function, ast.Lambda):
                if not inner.is_effect_harmless(function.body):
                    return False
            elif not inner.is_block_harmless(function.body):
                return False
        return bool(functions)

    def get_role(self, node: ast.expr) -> ChildRole | None:
        match node:
            case ast.Name(name):
                return self.roles.get(name)
            case ast.Attribute(value, "__name__") if self._is_child_type(value):
                return ChildRole.CLASS_NAME
        return None

    def _is_child_type(self, node: ast.expr) -> bool:
        match node:
            case ast.Call(ast.Name("type"), [value]) | ast.Attribute(value, "__class__"):
                return self.get_role(value) is ChildRole.CHILD
        return False

    def is_empty(self, node: ast.expr) -> bool:
        """Return whether `node` is a collection that is empty for a leaf without parameters."""
        match node:
            case ast.Call(ast.Name("list" | "tuple"), [value]):
                return self.is_empty(value)
            case ast.Call(ast.Attribute(value, "items" | "values" | "keys")):
                return self.is_empty(value)
            case ast.Call(ast.Attribute(value, attribute)) | ast.Attribute(value, attribute):
                return attribute in EMPTY_FOR_LEAF and self.get_role(value) is ChildRole.CHILD
        return False

    def evaluate_test(self, test: ast.expr) -> bool | None:
        """Return the truth value of `test`, or None if it is unknown or may have an effect."""
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                result = self.evaluate_test(operand)
                return None if result is None else not result
            case ast.BoolOp(operator, values):
                deciding, is_known = isinstance(operator, ast.Or), True
                for value in values:
                    if (result := self.evaluate_test(value)) is deciding:
                        return deciding
                    if result is None and not self.is_pure(value):
                        return None
                    is_known = is_known and result is not None
                return not deciding if is_known else None
            case ast.Compare(left, [comparison], [right]):
                return self._evaluate_comparison(left, comparison, right)
        return False if self._is_false_call(test) else None

    def _is_false_call(self, test: ast.expr) -> bool:
        match test:
            case ast.Call(ast.Name("isinstance"), [value, types]):
                return self.get_role(value) is ChildRole.CHILD and _is_specific_type(
                    self.scope, types
                )
            case ast.Call(ast.Name("hasattr"), [value, name]):
                return (
                    self.get_role(value) is ChildRole.CHILD
                    and get_string(name) in ABSENT_ATTRIBUTES
                )
            case ast.Call(ast.Attribute(value, "startswith" | "endswith"), [text]):
                return self._is_absent_from_class_name(text, value)
        return False

    def _evaluate_comparison(
        self, left: ast.expr, comparison: ast.cmpop, right: ast.expr
    ) -> bool | None:
        bound = get_number(right)
        match left, right:
            case ast.Call(ast.Attribute(value, "find"), [text]), _ if bound in (-1, 0):
                if self._is_absent_from_class_name(text, value):
                    return _compare_numbers(-1, comparison, bound)
            case ast.Call(ast.Name("len"), [value]), _ if bound == 0 and self.is_empty(value):
                return _compare_numbers(0, comparison, 0)
            case ast.Call(ast.Name("getattr"), [value, name, ast.Constant(None)]), ast.Constant(
                None
            ):
                if (
                    self.get_role(value) is ChildRole.CHILD
                    and get_string(name) in ABSENT_ATTRIBUTES
                ):
                    return isinstance(comparison, ast.Is | ast.Eq)
        is_negated = isinstance(comparison, ast.NotEq | ast.IsNot | ast.NotIn)
        is_membership = isinstance(comparison, ast.In | ast.NotIn)
        if not (is_negated or is_membership or isinstance(comparison, ast.Eq | ast.Is)):
            return None
        if is_membership and self._is_absent_from_class_name(left, right):
            return is_negated
        if self._is_child_type(left) and _is_specific_type(self.scope, right):
            return is_negated
        # `is_layer_selected` covers a string that is the class name of the additional child.
        options = getattr(right, "elts", [None]) if is_membership else [right]
        if self.get_role(left) is ChildRole.CLASS_NAME and all(map(get_string, options)):
            return is_negated
        return None

    def _is_absent_from_class_name(self, text: ast.expr, value: ast.expr) -> bool:
        is_class_name = self.get_role(value) is ChildRole.CLASS_NAME
        return is_class_name and bool(PARAMETRIC_CLASS_NAME.match(get_string(text) or ""))

    def is_pure(self, node: ast.expr) -> bool:
        """Return whether `node` has no effect, and does not fail for the additional child."""
        for part in ast.walk(node):
            match part:
                case ast.Call(function):
                    is_builtin = isinstance(function, ast.Name) and function.id in PURE_FUNCTIONS
                    if not (is_builtin or get_method_name(part) in PURE_METHODS):
                        return False
                    is_iterated = is_builtin and get_last_name(function) in ("len", "list", "tuple")
                    if is_iterated and ChildRole.CHILD in map(self.get_role, part.args):
                        return False
                case ast.Attribute(value, attribute) if self.get_role(value) is ChildRole.CHILD:
                    if attribute not in MODULE_ATTRIBUTES:
                        return False
                case ast.Subscript() if any(name.id in self.roles for name in find_names(part)):
                    return False
                case ast.NamedExpr() | ast.Await() | ast.Yield() | ast.YieldFrom():
                    return False
        return True


def is_callback_harmless(scope: Scope, callback: ast.expr) -> bool:
    """Return whether the argument `callback` of `Module.apply` ignores the additional child."""
    return ChildEvaluator(scope, callback, {}).is_call_harmless(callback, [ChildRole.CHILD], {})


def is_read_outside(scope: Scope, name: str, region: ast.AST) -> bool:
    """Return whether code outside `region` may read the value that `name` gets in it."""
    if isinstance(region, Function | ast.Lambda):
        return False

    def is_rebound_in(outer: ast.AST, read: ast.Name) -> bool:
        clauses = [outer] if isinstance(outer, ast.For) else getattr(outer, "generators", [])
        binds = any(is_name(n, name) for clause in clauses for n in find_names(clause.target))
        is_enclosing = binds and Span.from_node(outer).contains(Span.from_node(region))
        return binds and not is_enclosing and read not in find_names(clauses[0].iter)

    outside = (
        read
        for read in scope.find_reads(name)
        if not Span.from_node(region).contains(Span.from_node(read))
    )
    return any(
        not any(is_rebound_in(o, read) for o in scope.get_ancestors(read)) for read in outside
    )


def _resolve_callee(
    scope: Scope, callee: ast.expr
) -> Iterable[tuple[Scope, Function | ast.Lambda, list[ast.arg]]]:
    """Return every function that `callee` may be, with its positional parameters, or none."""
    bindings = scope.bindings.get(callee.id, []) if isinstance(callee, ast.Name) else []
    local = bindings[0] if scope.function and len(bindings) == 1 else callee
    if isinstance(local, ast.Lambda | ast.FunctionDef):
        is_decorated = getattr(local, "decorator_list", None)
        return [] if is_decorated else [(scope, local, [*local.args.posonlyargs, *local.args.args])]
    if not (function := resolve_function(scope, callee)):
        return []
    functions = [function]
    if function.owner and isinstance(callee, ast.Attribute):
        if scope.owner and scope.get_own_attribute(callee):
            family = scope.owner.related_classes
            functions = [cls.methods[callee.attr] for cls in family if callee.attr in cls.methods]
        elif function.self_name and not is_super(callee.value):
            return []
    transparent = {"builtins.staticmethod", "builtins.classmethod", "torch.no_grad"}
    if any(set(function.decorators) - transparent for function in functions):
        return []
    return [(f, f.function, f.positional_parameters) for f in functions if f.function]


def _is_specific_type(scope: Scope, node: ast.expr) -> bool:
    """Return whether `node` names only classes that are not a generic base of layers."""
    match resolve_value(scope, node):
        case ast.Tuple(elements) | ast.List(elements) | ast.Set(elements):
            return all(_is_specific_type(scope, element) for element in elements)
        case ast.BinOp(left, ast.BitOr(), right):
            return _is_specific_type(scope, left) and _is_specific_type(scope, right)
    symbol = scope.resolve_symbol(node)
    if not isinstance(symbol, str):
        return isinstance(symbol, Class)
    name = symbol.rpartition(".")[2]
    if name.startswith("_"):
        return name.endswith(("ConvNd", "Norm", "NormBase"))
    return symbol.startswith("torch.") and symbol != NN_MODULE


def _compare_numbers(left: int, comparison: ast.cmpop, right: float) -> bool | None:
    results: dict[type[ast.cmpop], bool] = {
        ast.Eq: left == right,
        ast.NotEq: left != right,
        ast.Gt: left > right,
        ast.GtE: left >= right,
        ast.Lt: left < right,
    }
    return results.get(type(comparison))
