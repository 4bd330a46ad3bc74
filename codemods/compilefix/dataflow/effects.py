"""Which code has no effect, and which may also run where the original skips it."""

import ast

from compilefix.dataflow.attributes import find_attribute_values
from compilefix.dataflow.definitions import get_definition, resolve_value
from compilefix.dataflow.observations import is_observed_as, is_observed_floating
from compilefix.dataflow.operations import (
    get_operation,
    has_in_place_flag,
    is_observed_tensor,
    may_be_tensor,
    split_call,
)
from compilefix.dataflow.selections import get_selection
from compilefix.errors import RewriteDeclinedError
from compilefix.project.call_graph import resolve_function
from compilefix.project.classes import Class
from compilefix.project.scope import Scope
from compilefix.source.file import Span
from compilefix.syntax.nodes import (
    Function,
    get_arguments,
    get_assignments,
    get_keyword,
    has_unpacking,
    is_docstring,
    is_name,
    quote_code,
    walk_expressions,
)
from compilefix.torch_model.layers import PURE_LAYERS
from compilefix.torch_model.operators import Trait, has_trait
from compilefix.torch_model.types import MODULE_LIST

NUMBER_FUNCTIONS = frozenset(
    {"builtins.float", "builtins.int", "builtins.min", "builtins.max", "builtins.abs"}
    | {"torch.finfo", "torch.iinfo"}
)
PURE_BUILTINS = frozenset(
    f"builtins.{name}"
    for name in (
        *("range", "len", "int", "float", "bool", "min", "max", "abs", "round", "sum"),
        *("enumerate", "zip", "tuple", "list", "isinstance", "str", "repr", "type"),
    )
)


def is_pure_call(scope: Scope, call: ast.Call) -> bool:
    """Return whether `call` modifies nothing and draws no random numbers. It may raise.

    A method is judged by its name, so the caller has to know that the receiver is a tensor.
    """
    name = scope.get_qualified_name(call.func) or ""
    if name in PURE_BUILTINS or name.startswith("math."):
        return True
    may_write = get_keyword(call, "out") or has_in_place_flag(scope, call)
    return has_trait(split_call(scope, call)[0], Trait.PURE) and not may_write


def is_stateless_call(scope: Scope, node: ast.AST) -> bool:
    """Return whether `node` calls a layer or a function of the project that only computes."""
    if not isinstance(node, ast.Call) or has_unpacking(node):
        return False
    if _calls_pure_function(scope, node):
        return True
    layers = scope.get_observations(node.func)
    if not layers or _may_be_another_layer(scope, node.func):
        return False
    if any(layer.is_in_place for layer in layers) and not all(
        isinstance(argument, ast.BinOp) or is_stateless_call(scope, argument)
        for argument in node.args
    ):
        return False
    types = {name for layer in layers for name in (layer.type, *layer.holds)}
    return all(_is_stateless_class(scope, name) for name in types)


def _may_be_another_layer(scope: Scope, layer: ast.expr) -> bool:
    """Return whether a subclass or a setting may assign a layer that no run has shown."""
    values = find_attribute_values(scope, layer)
    return len(values) > 1 or not all(_is_fixed_construction(*value) for value in values)


def _is_fixed_construction(scope: Scope, value: ast.expr | None) -> bool:
    """Return whether the source names the class of the layer, and of each one in a Sequential."""
    cls = scope.resolve_symbol(value.func) if isinstance(value, ast.Call) else None
    if cls == "torch.nn.Sequential" and isinstance(value, ast.Call):
        return all(_is_fixed_construction(scope, member) for member in value.args)
    return isinstance(cls, Class) or str(cls).startswith("torch.nn.")


def _is_stateless_class(scope: Scope, qualified_name: str) -> bool:
    if qualified_name.startswith("torch.nn."):
        return qualified_name.rpartition(".")[2] in PURE_LAYERS
    cls = scope.project.resolve_class(qualified_name, scope.module.path)
    forward = cls.get_method("forward") if isinstance(cls, Class) and cls.is_module else None
    if not forward or not forward.function:
        return False
    answers = scope.project.cache
    if (key := (_is_stateless_class, forward)) not in answers:
        answers[key] = False  # ends the recursion for a module that holds one of its own class
        answers[key] = _has_total_body(forward, forward.function, with_layers=True)
    return bool(answers[key])


def _has_total_body(scope: Scope, function: Function, with_layers: bool) -> bool:
    body = [statement for statement in function.body if not is_docstring(statement)]
    return all(is_name(d, "staticmethod") for d in function.decorator_list) and all(
        (isinstance(statement, ast.Return) or get_assignments(statement))
        and not find_unsafe_expression(scope, statement, with_layers)
        for statement in body
    )


def _calls_pure_function(scope: Scope, call: ast.Call) -> bool:
    """Return whether a function of the project computes one tensor from the arguments of `call`."""
    owner = resolve_function(scope, call.func) or scope
    function = owner.function if owner is not scope else None
    if isinstance(call.func, ast.Name) and not function:
        nested = get_definition(scope, call.func)
        function = nested if isinstance(nested, ast.FunctionDef) else None
    if not function or not is_observed_tensor(scope, call):
        return False
    if owner.owner and any(function.name in cls.methods for cls in owner.owner.descendants):
        return False
    nodes = list(ast.walk(function))
    local_names = {node.arg for node in nodes if isinstance(node, ast.arg)}
    local_names |= {name.id for node in nodes for name, _ in get_assignments(node)}
    reads = (n for n in nodes if isinstance(n, ast.Name | ast.Attribute))
    external = (read for read in reads if getattr(read, "id", None) not in local_names)
    # The caller can mask only the arguments, so a NaN could reach the gradient of other weights.
    reads_weights = any(v.is_trainable for read in external for v in owner.get_observations(read))
    return not reads_weights and _has_total_body(owner, function, with_layers=False)


def find_unsafe_expression(
    scope: Scope, node: ast.AST, with_layers: bool = False
) -> ast.expr | None:
    """Return a part of `node` that may raise for some tensor values, or may have an effect."""
    if isinstance(node, ast.expr) and not _is_total(scope, node, with_layers):
        return node
    parts = (find_unsafe_expression(scope, p, with_layers) for p in ast.iter_child_nodes(node))
    return next(filter(None, parts), None)


def require_speculatable(scope: Scope, node: ast.expr, with_layers: bool = False) -> None:
    if found := find_unsafe_expression(scope, node, with_layers):
        raise RewriteDeclinedError(
            f"{quote_code(found)} may not be safe to run where it was skipped"
        )


def can_hoist(scope: Scope, node: ast.expr) -> bool:
    """Return whether the parts of `node` can be computed just before its statement."""
    ancestors = set(scope.get_ancestors(node))
    earlier_calls = (
        part
        for part in ast.walk(scope.get_statement(node))
        if isinstance(part, ast.Call | ast.NamedExpr)
        and Span.from_node(part)[:2] < Span.from_node(node)[:2]
        and part not in ancestors
    )
    return not scope.may_be_skipped(node) and all(
        get_operation(scope, call).name or _is_total(scope, call, with_layers=True)
        for call in earlier_calls
    )


def require_hoistable(scope: Scope, node: ast.expr) -> None:
    if not can_hoist(scope, node):
        raise RewriteDeclinedError(f"{quote_code(node)} cannot be computed before its statement")


def _is_total(scope: Scope, node: ast.expr, with_layers: bool) -> bool:
    operation = get_operation(scope, node)
    if operation.name in ("floor_divide", "remainder"):  # an integer divisor may be zero
        is_constant = isinstance(operation.operands[1], ast.Constant)
        return is_constant or is_observed_floating(scope, node)
    if operation.has(Trait.NEEDS_ELEMENTS):
        return not any(_may_be_empty(scope, part) for part in walk_expressions(node))
    if operation.has(Trait.TOTAL):
        return True
    match node:
        case ast.Call(function):
            name = scope.get_qualified_name(function)
            if name in NUMBER_FUNCTIONS:
                return not any(may_be_tensor(scope, argument) for argument in get_arguments(node))
            is_query = name in ("builtins.len", "builtins.isinstance")
            return is_query or (with_layers and is_stateless_call(scope, node))
        case ast.Subscript(container, index):
            if get_selection(scope, node) or _selects_module(scope, container, index):
                return True
            return not may_be_tensor(scope, index) and not is_observed_tensor(scope, container)
    return isinstance(
        node, ast.Constant | ast.Name | ast.Attribute | ast.Tuple | ast.List | ast.Slice
    )


def _may_be_empty(scope: Scope, node: ast.expr) -> bool:
    return get_selection(scope, resolve_value(scope, node)) is not None


def _selects_module(scope: Scope, modules: ast.expr, index: ast.expr) -> bool:
    target = get_definition(scope, index) if isinstance(index, ast.Name) else None
    is_loop_variable = target is not None and isinstance(scope.get_parent(target), ast.For)
    return is_loop_variable and is_observed_as(scope, modules, MODULE_LIST)
