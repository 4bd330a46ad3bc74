"""Recognises an operator of the table, as a function, method, attribute or Python operator."""

import ast
from typing import NamedTuple

from compilefix.dataflow.attributes import is_constructed_with_weights
from compilefix.dataflow.definitions import get_definition, get_variable_value, resolve_value
from compilefix.dataflow.observations import has_observed_dtype, is_observed_as
from compilefix.helpers.catalog import HELPER_OPERATIONS, is_helper_definition
from compilefix.project.project import cache_per_project
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import (
    get_arguments,
    get_keyword,
    get_last_name,
    has_unpacking,
    is_literal,
    split_method_call,
)
from compilefix.torch_model.operators import Trait, has_trait
from compilefix.torch_model.types import TENSOR, TENSOR_FACTORIES

NAMESPACES = frozenset({"torch", "torch.nn.functional", "torch.linalg", "torch.special"})
PYTHON_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.FloorDiv: "floor_divide",
    ast.Mod: "remainder",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.USub: "neg",
    ast.Invert: "invert",
    **dict.fromkeys((ast.BitAnd, ast.BitOr, ast.BitXor), "bitwise"),
    **dict.fromkeys((ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE), "compare"),
}
TENSOR_PROPERTIES = frozenset({"shape", "ndim", "dtype", "device", "data", "T", "mT"})


class Operation(NamedTuple):
    name: str
    """Empty unless the operator is known to be pure."""
    operands: tuple[ast.expr, ...] = ()
    """A method's receiver comes first, and keyword arguments come last."""

    def has(self, traits: Trait) -> bool:
        return has_trait(self.name, traits)


UNKNOWN_OPERATION = Operation("")


def get_operation(scope: Scope, node: ast.AST) -> Operation:
    match node:
        case ast.Call():
            return _parse_call(scope, node)
        case ast.Name() | ast.Constant():
            return UNKNOWN_OPERATION
        case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
            return Operation(PYTHON_OPERATORS.get(type(operator), ""), (left, right))
        case ast.UnaryOp(unary, operand):
            return Operation(PYTHON_OPERATORS.get(type(unary), ""), (operand,))
        case ast.Attribute(tensor, name) if name in TENSOR_PROPERTIES:
            return Operation(name if is_observed_tensor(scope, tensor) else "", (tensor,))
        case ast.Subscript(tensor, index) if is_observed_tensor(scope, tensor):
            if any(v.dtype in ("torch.bool", "torch.uint8") for v in scope.get_observations(index)):
                return Operation("mask_index", (tensor, index))
            return Operation("basic_index" if is_basic_index(scope, index) else "", (tensor,))
    return UNKNOWN_OPERATION


def split_call(scope: Scope, call: ast.Call) -> tuple[str, list[ast.expr]]:
    """Return the name and operands of a torch function, or of a method of any receiver."""
    namespace, _, name = (scope.get_qualified_name(call.func) or "").rpartition(".")
    if namespace.partition(".")[0] == "torch":
        return name, get_arguments(call)
    if not namespace and (method := split_method_call(call)):
        return method[1], [method[0], *get_arguments(call)]
    return "", get_arguments(call)


def has_in_place_flag(scope: Scope, call: ast.Call) -> bool:
    """Return whether `call` passes `inplace`, by keyword or to a function of `torch.nn`."""
    is_functional = (scope.get_qualified_name(call.func) or "").startswith("torch.nn.functional.")
    has_true = any(isinstance(a, ast.Constant) and a.value is True for a in call.args)
    return bool(get_keyword(call, "inplace")) or (is_functional and has_true)


def _parse_call(scope: Scope, call: ast.Call) -> Operation:
    if isinstance(call.func, ast.Name) and (name := _get_helper_operation(scope, call.func)):
        return Operation(name, tuple(get_arguments(call)))
    namespace, _, name = (scope.get_qualified_name(call.func) or "").rpartition(".")
    operands = get_arguments(call)
    if namespace not in NAMESPACES:
        receiver, name = split_method_call(call) or (call, "")
        if not has_trait(name, Trait.PURE):
            return UNKNOWN_OPERATION
        # Without a run, `.item()` is the best sign of a tensor that model code gives.
        is_item = name == "item" and not (operands or scope.project.observed)
        if not (is_item or is_observed_tensor(scope, receiver)):
            return UNKNOWN_OPERATION
        operands.insert(0, receiver)
    if has_unpacking(call) or get_keyword(call, "out") or has_in_place_flag(scope, call):
        return UNKNOWN_OPERATION
    if name in ("max", "min") and len(operands) == 2 and is_observed_tensor(scope, operands[1]):
        name += "imum"
    elif name == "where" and len(operands) == 1:
        name = "nonzero"
    elif name == "div" and get_keyword(call, "rounding_mode"):
        name = "floor_divide"
    return Operation(name if has_trait(name, Trait.PURE) else "", tuple(operands))


def _get_helper_operation(scope: Scope, function: ast.Name) -> str:
    if function.id.startswith("helpers."):
        return HELPER_OPERATIONS.get(function.id.removeprefix("helpers."), "")
    name = function.id.removeprefix("_")
    helper = scope.resolve_symbol(function) if name in HELPER_OPERATIONS else None
    is_helper = isinstance(helper, Scope) and is_helper_definition(helper.node)
    return HELPER_OPERATIONS[name] if is_helper else ""


@cache_per_project
def is_observed_tensor(scope: Scope, node: ast.expr) -> bool:
    """Return whether `node` was always a tensor or, if it never ran, the source implies that."""
    if scope.get_observations(node):
        return is_observed_as(scope, node, TENSOR)
    match node:
        case ast.Name():
            if annotation := getattr(get_definition(scope, node), "annotation", None):
                return scope.get_qualified_name(annotation) == TENSOR
            value = get_variable_value(scope, node)
            return value is not None and is_observed_tensor(scope, value)
        case ast.BinOp() | ast.UnaryOp() | ast.Compare():
            operation = get_operation(scope, node)
            has_tensor = any(is_observed_tensor(scope, part) for part in operation.operands)
            return bool(operation.name) and has_tensor
        case ast.Call(function) if is_constructed_with_weights(scope, function):
            return True
    operation = get_operation(scope, node)
    is_pair = operation.name in ("max", "min") and len(operation.operands) > 1
    is_type_name = operation.name == "type" and len(operation.operands) == 1
    returns_tensor = operation.has(Trait.RETURNS_TENSOR) and not (is_pair or is_type_name)
    return returns_tensor or is_factory_result(scope, node)


def may_be_tensor(scope: Scope, node: ast.expr) -> bool:
    was_tensor = any(value.type == TENSOR for value in scope.get_observations(node))
    return was_tensor or is_observed_tensor(scope, node)


def is_factory_result(scope: Scope, node: ast.expr) -> bool:
    value = resolve_value(scope, node)
    return isinstance(value, ast.Call) and scope.get_qualified_name(value.func) in TENSOR_FACTORIES


def is_on_default_device(scope: Scope, node: ast.AST) -> bool:
    """Return whether `node` creates a tensor without `device`, and does not move it at once."""
    if not (isinstance(node, ast.Call) and is_factory_result(scope, node)):
        return False
    is_moved = get_last_name(scope.get_parent(node)) in ("to", "cuda", "type_as")
    return not (is_moved or get_keyword(node, "device"))


def is_basic_index(scope: Scope, index: ast.expr) -> bool:
    """Return whether indexing by `index` gives a view whose position no tensor determines."""
    match index:
        case ast.Tuple(parts):
            return all(is_basic_index(scope, part) for part in parts)
        case ast.Slice(lower, upper, step):
            return all(is_basic_index(scope, part) for part in (lower, upper, step) if part)
    return is_literal(index) or is_observed_as(scope, index, "builtins.int")


def is_observed_boolean(scope: Scope, node: ast.expr) -> bool:
    if scope.get_observations(node):
        return has_observed_dtype(scope, node, "bool")
    operation = get_operation(scope, resolve_value(scope, node))
    is_test = operation.has(Trait.BOOLEAN_RESULT) or operation.name in ("any", "all")
    return is_test and is_observed_tensor(scope, node)


def get_user(scope: Scope, node: ast.expr) -> ast.AST:
    """Return the node that consumes `node`: for a receiver or a keyword value, that is the call."""
    parent = scope.get_parent(node)
    if isinstance(parent, ast.keyword):
        return scope.get_parent(parent)
    return (isinstance(parent, ast.Attribute) and scope.get_call(parent)) or parent


def get_common_reduction(scope: Scope, reads: list[ast.Name]) -> str | None:
    """Return `sum` or `mean`, if that reduction over all elements is the only use of `reads`."""
    operations = (get_operation(scope, get_user(scope, read)) for read in reads)
    uses = {(operation.name, len(operation.operands)) for operation in operations}
    return uses.pop()[0] if uses in ({("sum", 1)}, {("mean", 1)}) else None
