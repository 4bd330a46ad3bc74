"""What the source proves about a value for every caller and configuration. None means unknown.

A fact follows from an operator's meaning, an annotation, a constructor, or a use that raises for
any other value. Generated nodes have facts too. An observation serves only to tell which
overload of an operator is meant.
"""

import ast
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from compilefix.dataflow.attributes import (
    constructs_weighted_layer,
    find_attribute_values,
    get_layer_class,
    is_constructed_with_weights,
)
from compilefix.dataflow.definitions import (
    find_variable_uses,
    get_bound_value,
    get_definition,
    get_variable_value,
    resolve_value,
)
from compilefix.dataflow.observations import is_shape_query
from compilefix.dataflow.operations import (
    Operation,
    get_operation,
    get_user,
    is_observed_tensor,
    may_be_tensor,
    split_call,
)
from compilefix.project.project import cache_per_project
from compilefix.project.scope import Scope
from compilefix.source.file import Span
from compilefix.syntax.exits import may_exit
from compilefix.syntax.nodes import (
    get_keyword,
    get_method_name,
    is_none,
    is_store,
    split_method_call,
    walk_expressions,
)
from compilefix.torch_model.layers import has_weights
from compilefix.torch_model.operators import INDEX_OPERAND_POSITIONS, Trait
from compilefix.torch_model.types import ARRAY, TENSOR

TENSOR_ONLY_MEMBERS = frozenset(
    """unsqueeze detach contiguous permute clamp softmax log_softmax masked_fill masked_fill_ gather
    scatter view_as expand expand_as type_as new_zeros new_ones new_full new_tensor numel dim isnan
    isinf isfinite relu sigmoid is_floating_point is_cuda narrow index_select topk""".split()  # noqa: SIM905
)
"""Numpy arrays, numbers and containers lack these."""
ARRAY_MEMBERS = TENSOR_ONLY_MEMBERS | {"shape", "size", "view", "reshape", "device", "dtype"}
METADATA_MUTATIONS = (
    *("unsqueeze_", "squeeze_", "t_", "transpose_", "swapaxes_", "swapdims_", "as_strided_"),
    *("resize_", "resize_as_", "set_", "requires_grad_"),
)
COMPLEX_NUMBERS = r"complex|cfloat|cdouble|fft|polar|\dj\b"
CAST_DTYPES = {"long": "int64", "int": "int32", "bool": "bool", "byte": "uint8"} | {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "bfloat16": "bfloat16",
}
INTEGER_OPERATORS = ast.Add | ast.Sub | ast.Mult | ast.FloorDiv | ast.Mod


@dataclass(frozen=True)
class ProvenTensor:
    dtype: Hashable
    """A name such as `int64`, or else an opaque key. Equal values imply equal dtypes."""
    shape: frozenset[Hashable]
    """The keys of the tensors that broadcast to this shape. Equal sets imply equal shapes."""
    rank: int | None = None
    is_floating: bool = False
    is_integral: bool = False
    """Whether its dtype is an integer or `bool`."""
    is_detached: bool = False

    def cast_to(self, dtype: str) -> ProvenTensor:
        is_floating = "float" in dtype
        is_detached = self.is_detached or not is_floating
        return ProvenTensor(dtype, self.shape, self.rank, is_floating, not is_floating, is_detached)


def is_proven_tensor(scope: Scope, node: ast.expr) -> bool:
    return prove_tensor(scope, node) is not None


def has_proven_dtype(scope: Scope, node: ast.expr, dtype: str) -> bool:
    fact = prove_tensor(scope, node)
    return fact is not None and fact.dtype == dtype


def have_same_shape(scope: Scope, *nodes: ast.expr) -> bool:
    facts = [prove_tensor(scope, node) for node in nodes]
    return all(facts) and len({fact.shape for fact in facts if fact}) == 1


def have_same_dtype(scope: Scope, *nodes: ast.expr) -> bool:
    facts = [prove_tensor(scope, node) for node in nodes]
    return all(facts) and len({fact.dtype for fact in facts if fact}) == 1


@cache_per_project
def prove_tensor(scope: Scope, node: ast.expr) -> ProvenTensor | None:
    """Return what is proven about `node`, if that includes its being a tensor."""
    if isinstance(node, ast.Name):
        return _prove_variable(scope, node)
    unknown = ProvenTensor(node, frozenset([node]))
    operation = get_operation(scope, node)
    facts = [prove_tensor(scope, operand) for operand in operation.operands]
    match node:
        case ast.Call(function) if is_observed_tensor(scope, node):
            receiver, method = split_method_call(node) or (node, "")
            if not operation.name and get_layer_class(scope, function):
                values = find_attribute_values(scope, function)
                if all(constructs_weighted_layer(*value) for value in values):
                    return replace(unknown, is_floating=_is_real(scope))
                is_container = get_layer_class(scope, function) in ("Identity", "Sequential")
                return None if is_container else unknown
            is_proven = (
                (scope.get_qualified_name(function) or "").startswith(("torch.", "helpers."))
                or method in TENSOR_ONLY_MEMBERS
                or (receiver is not node and is_proven_tensor(scope, receiver))
            )
            return _transfer(scope, node, operation, facts) if is_proven else None
        case ast.BinOp() | ast.UnaryOp() | ast.Compare() if operation.name and any(facts):
            return _transfer(scope, node, operation, facts)
        case ast.Attribute(tensor, "T" | "mT" | "data") | ast.Subscript(tensor):
            if fact := prove_tensor(scope, tensor):
                is_data = operation.name == "data"
                reshaped = replace(fact, shape=unknown.shape, rank=None)
                return replace(fact, is_detached=True) if is_data else reshaped
    return None


def _prove_variable(scope: Scope, variable: ast.Name) -> ProvenTensor | None:
    if not (definition := get_definition(scope, variable)):
        generated = get_variable_value(scope, variable)
        return prove_tensor(scope, generated) if generated else None
    value = get_bound_value(scope, definition)
    fact = prove_tensor(scope, value) if value else None
    uses = _find_certain_uses(scope, variable)
    is_tensor = get_annotation(scope, variable) == TENSOR
    if not fact and (is_tensor or any(_requires_tensor(scope, use) for use in uses)):
        fact = ProvenTensor(definition, frozenset([definition]))
    if fact and any(_requires_index(scope, use) for use in uses):
        fact = replace(fact, is_integral=True, is_detached=True)
    if fact and any(_requires_float(scope, use) for use in uses):
        fact = replace(fact, is_floating=_is_real(scope))
    if fact and _has_metadata_mutation(scope):
        return ProvenTensor(variable, frozenset([variable]))
    # An in-place operation may attach it to the autograd graph.
    if fact and fact.is_detached and not fact.is_integral:
        return replace(fact, is_detached=False)
    return fact


@cache_per_project
def _has_metadata_mutation(scope: Scope) -> bool:
    has_data_store = any(map(is_store, scope.nodes_by_name.get("data", ())))
    return has_data_store or any(name in scope.nodes_by_name for name in METADATA_MUTATIONS)


def _find_certain_uses(scope: Scope, variable: ast.Name) -> list[ast.Name]:
    """Return the reads of the same value that every call evaluates which evaluates `variable`."""
    definition, statement = get_definition(scope, variable), scope.get_statement(variable)

    def is_certain(read: ast.Name) -> bool:
        if scope.may_be_skipped(read) or scope.is_in_try(read) or scope.is_in_closure(read):
            return False
        if any(span.contains(Span.from_node(read)) for span in _find_speculable_spans(scope)):
            return False
        other = scope.get_statement(read)
        return (
            other is statement
            or scope.dominates(other, variable)
            or scope.is_always_evaluated(read)
        )

    reads = scope.find_reads(variable.id) if definition else []
    return [r for r in reads if get_definition(scope, r) is definition and is_certain(r)]


@cache_per_project
def _find_speculable_spans(scope: Scope) -> list[Span]:
    """Return the code that a branch on a tensor may skip.

    If-conversion may run it on values that the original never passes to it.
    """
    branches: list[ast.If | ast.While] = [*scope.find_nodes(ast.If), *scope.find_nodes(ast.While)]
    return [
        Span(
            *Span.from_node(branch.test)[2:],
            *Span.from_node(scope.node if may_exit([branch]) else branch)[2:],
        )
        for branch in branches
        if any(_may_read_values(scope, part) for part in walk_expressions(branch.test))
    ]


def _may_read_values(scope: Scope, node: ast.expr) -> bool:
    user = get_user(scope, node)
    is_identity_test = isinstance(user, ast.Compare) and is_none(user.comparators[0])
    reads_metadata = is_identity_test or get_operation(scope, user).has(Trait.METADATA)
    return may_be_tensor(scope, node) and not reads_metadata


def has_member_access(scope: Scope, variable: ast.Name, members: frozenset[str]) -> bool:
    """Return whether each call that reads `variable` also reads one of `members` from it."""
    uses = _find_certain_uses(scope, variable)
    return any(getattr(scope.get_parent(use), "attr", None) in members for use in uses)


def _requires_tensor(scope: Scope, use: ast.Name) -> bool:
    parent = scope.get_parent(use)
    if isinstance(parent, ast.Attribute):
        return parent.attr in TENSOR_ONLY_MEMBERS
    if not (isinstance(parent, ast.Call) and use in parent.args):
        return False
    if is_constructed_with_weights(scope, parent.func):
        return get_layer_class(scope, parent.func) is not None
    operation = get_operation(scope, parent)
    takes_tensor = operation.has(Trait.REDUCTION | Trait.RESHAPE | Trait.AXIS_WISE | Trait.LIKE)
    takes_tensor |= operation.has(Trait.POINTWISE) and len(operation.operands) == 1
    tensor_count = (
        2 if operation.has(Trait.LOSS) else takes_tensor and not operation.has(Trait.CAST)
    )
    return use in operation.operands[:tensor_count] or _requires_index(scope, use)


def _requires_float(scope: Scope, use: ast.Name) -> bool:
    call = scope.get_parent(use)
    is_input = isinstance(call, ast.Call) and call.args[:1] == [use]
    layer = get_layer_class(scope, call.func) if is_input and isinstance(call, ast.Call) else None
    return has_weights(layer) and layer not in ("Embedding", "EmbeddingBag")


def _requires_index(scope: Scope, use: ast.Name) -> bool:
    call = scope.get_parent(use)
    if not (isinstance(call, ast.Call) and use in call.args):
        return False
    name, operands = split_call(scope, call)
    is_index = operands.index(use) == INDEX_OPERAND_POSITIONS.get(name.removesuffix("_"))
    return is_index and is_observed_tensor(scope, operands[0])


@cache_per_project
def _is_real(scope: Scope) -> bool:
    """Return whether an inexact dtype can be taken for a real one in the file of `scope`."""
    return not scope.module.has_code(COMPLEX_NUMBERS)


def _transfer(
    scope: Scope, node: ast.expr, operation: Operation, facts: Sequence[ProvenTensor | None]
) -> ProvenTensor:
    """Derive the facts of the result of `operation` from the `facts` of its operands."""
    result = ProvenTensor(node, frozenset([node]))
    pairs = zip(operation.operands, facts, strict=True)
    operands = [(part, fact) for part, fact in pairs if not is_proven_number(scope, part)]
    if not operation.name or not operands:
        return result
    tensors = [fact for _, fact in operands]
    first = tensors[0] or ProvenTensor(operands[0][0], frozenset([operands[0][0]]))
    is_unary = len(operation.operands) == 1
    has_options = isinstance(node, ast.Call) and bool(get_keyword(node, "dtype"))
    if operation.has(Trait.CAST | Trait.LIKE):
        result = replace(result, shape=first.shape, rank=first.rank)
    elif operation.has(Trait.POINTWISE) and all(tensors):
        known = list(filter(None, tensors))
        ranks = [fact.rank for fact in known]
        rank = None if None in ranks else max(filter(None, ranks), default=0)
        result = replace(result, shape=frozenset().union(*(f.shape for f in known)), rank=rank)
    elif operation.has(Trait.REDUCTION) and is_unary:
        result = replace(result, shape=frozenset(), rank=0)
    if has_options:
        return result
    if dtype := _get_fixed_dtype(operation, tensors):
        return replace(result, is_detached=first.is_detached).cast_to(dtype)
    is_detached = operation.name == "detach" or all(f and f.is_detached for f in tensors)
    result = replace(result, is_detached=is_detached)
    if _keeps_dtype(scope, operation, first, tensors):
        return replace(first, shape=result.shape, rank=result.rank, is_detached=is_detached)
    has_float = any(fact and fact.is_floating for fact in tensors)
    promotes = operation.has(Trait.POINTWISE | Trait.REDUCTION | Trait.MATRIX_PRODUCT)
    is_floating = operation.has(Trait.FLOAT_RESULT) or operation.name == "div"
    is_floating |= has_float and promotes and not operation.has(Trait.CAST)
    is_floating &= operation.name not in ("any", "all")
    return replace(result, is_floating=is_floating and _is_real(scope))


def _get_fixed_dtype(operation: Operation, tensors: Sequence[ProvenTensor | None]) -> str | None:
    first = tensors[0]
    are_boolean = all(fact and fact.dtype == "bool" for fact in tensors)
    if operation.name in ("bitwise", "invert"):
        return "bool" if are_boolean and len(tensors) == len(operation.operands) else None
    if operation.name in ("any", "all"):
        return "bool" if first and (first.is_floating or first.dtype == "bool") else None
    if operation.name in ("sum", "cumsum") and first and first.is_integral:
        return "int64"
    if operation.has(Trait.INDEX_RESULT):
        return "int64"
    return "bool" if operation.has(Trait.BOOLEAN_RESULT) else CAST_DTYPES.get(operation.name)


def _keeps_dtype(
    scope: Scope, operation: Operation, first: ProvenTensor, tensors: Sequence[ProvenTensor | None]
) -> bool:
    """Return whether the result of `operation` has the dtype of `first`, its first tensor."""
    if operation.name in ("view", "where"):  # the first takes a dtype, the second a mask
        return False
    if operation.name == "masked_fill":
        return True
    copies_elements = ("detach", "clone", "contiguous", "cpu", "max", "min", "amax", "amin")
    if operation.has(Trait.RESHAPE | Trait.LIKE) or operation.name in copies_elements:
        return True
    if not (
        operation.has(Trait.KEEPS_DTYPE) and all(f and f.dtype == first.dtype for f in tensors)
    ):
        return False
    are_integers = all(
        is_proven_integer(scope, part) or is_proven_tensor(scope, part)
        for part in operation.operands
    )
    is_exact = first.dtype == "int64" and operation.has(Trait.EXACT) and are_integers
    return first.is_floating or is_exact


def is_proven_number(scope: Scope, node: ast.expr) -> bool:
    """Return whether `node` is a Python int or float."""
    match resolve_value(scope, node):
        case ast.UnaryOp(ast.USub(), operand):
            return is_proven_number(scope, operand)
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div(), right):
            return is_proven_number(scope, left) and is_proven_number(scope, right)
        case ast.Constant(float()):
            return True
        case ast.Attribute(ast.Call(function), "max" | "min" | "eps" | "tiny"):
            return scope.get_qualified_name(function) == "torch.finfo"
    return is_proven_integer(scope, node)


def is_proven_integer(scope: Scope, node: ast.expr) -> bool:
    match node:
        case ast.Constant(value):
            return type(value) is int
        case ast.Name():
            return _is_integer_variable(scope, node)
        case ast.Attribute(_, "ndim"):
            return True
        case ast.Attribute():
            values = find_attribute_values(scope, node)
            return bool(values) and all(_is_declared_integer(*value) for value in values)
        case ast.UnaryOp(ast.USub(), operand):
            return is_proven_integer(scope, operand)
        case ast.BinOp(left, operator, right) if isinstance(operator, INTEGER_OPERATORS):
            return is_proven_integer(scope, left) and is_proven_integer(scope, right)
        case ast.Subscript(sizes, index) if not isinstance(index, ast.Slice):
            return is_proven_shape(scope, sizes)
        case ast.Call(function, arguments):
            method = get_method_name(node)
            is_size = method in ("numel", "nelement", "dim") or (method == "size" and arguments)
            name = scope.get_qualified_name(function)
            return bool(is_size) or name in ("builtins.len", "builtins.int")
    return False


def is_proven_shape(scope: Scope, node: ast.expr) -> bool:
    """Return whether `node` is a flat sequence of integers that nothing can have modified."""
    match value := resolve_value(scope, node):
        case ast.Subscript(sizes, ast.Slice()):
            return is_proven_shape(scope, sizes)
        case ast.Tuple(elements):
            return all(is_proven_integer(scope, element) for element in elements)
        case ast.List(elements) if value is node:
            return all(is_proven_integer(scope, element) for element in elements)
        case ast.Call(ast.Name("tuple" | "list" as kind), [sizes], []):
            return (kind == "tuple" or value is node) and is_proven_shape(scope, sizes)
        case ast.Attribute(owner, "shape"):
            types = {observed.type for observed in scope.get_observations(owner)}
            return not scope.get_own_attribute(value) and types <= {TENSOR, ARRAY}
    return is_shape_query(value)


def is_proven_size_table(scope: Scope, node: ast.expr) -> bool:
    """Return whether `node` is an integer, a shape, or a list display or comprehension of those."""
    if is_proven_integer(scope, node) or is_proven_shape(scope, node):
        return True
    uses = find_variable_uses(scope, node.id) if isinstance(node, ast.Name) else []
    if any(_may_change_list(scope, use) for use in uses):
        return False
    match resolve_value(scope, node):
        case ast.List(rows) | ast.Tuple(rows):
            return bool(rows) and all(is_proven_size_table(scope, row) for row in rows)
        case ast.ListComp(row):
            return is_proven_size_table(scope, row)
    return False


def _may_change_list(scope: Scope, use: ast.expr) -> bool:
    match parent := scope.get_parent(use):
        case ast.Subscript(value, _, context) if value is use:
            return not isinstance(context, ast.Load) or _may_change_list(scope, parent)
        case ast.AugAssign(target):
            return target is use
    return isinstance(parent, ast.Attribute)


def get_annotation(scope: Scope, variable: ast.Name) -> str | None:
    """Return the annotated type of a parameter, unless a default of None contradicts it."""
    parameter = get_definition(scope, variable)
    if not (isinstance(parameter, ast.arg) and parameter in scope.parameters):
        return None
    is_declared = parameter.annotation and not is_none(scope.get_default(parameter))
    return (
        scope.get_qualified_name(parameter.annotation)
        if is_declared and parameter.annotation
        else None
    )


def _is_integer_variable(scope: Scope, variable: ast.Name) -> bool:
    target = get_definition(scope, variable)
    if not isinstance(target, ast.Name):
        return get_annotation(scope, variable) == "builtins.int"
    if value := get_bound_value(scope, target):
        return is_proven_integer(scope, value)
    match scope.get_parent(target):
        case ast.Tuple() as targets if sizes := scope.get_assigned_value(targets):
            return is_proven_shape(scope, sizes)
        case ast.For(iter=ast.Call(function)):
            return scope.get_qualified_name(function) == "builtins.range"
    return False


def _is_declared_integer(scope: Scope, value: ast.expr | None) -> bool:
    if isinstance(value, ast.Name):
        return get_annotation(scope, value) == "builtins.int"
    return isinstance(value, ast.Constant) and type(value.value) is int


def is_infinity(scope: Scope, node: ast.expr) -> bool:
    match node:
        case ast.Call(function, [ast.Constant("inf" | "-inf")]):
            return scope.get_qualified_name(function) == "builtins.float"
    return scope.get_qualified_name(node) in ("math.inf", "torch.inf", "numpy.inf")
