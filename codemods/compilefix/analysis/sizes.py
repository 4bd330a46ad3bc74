"""Finds integers that are used only as tensor sizes, where their Python type does not matter."""

import ast
import re
from collections.abc import Sequence

from compilefix.dataflow.definitions import find_exclusive_reads, get_definition, resolve_value
from compilefix.dataflow.facts import is_proven_integer, is_proven_shape, is_proven_size_table
from compilefix.dataflow.observations import (
    find_observations,
    get_observed_shapes,
    is_observed_as,
    is_observed_integer,
    is_shape_query,
)
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import (
    find_names,
    get_keyword,
    get_last_name,
    has_unpacking,
    quote_code,
    split_method_call,
)
from compilefix.torch_model.types import ARRAY, SEQUENCES, TENSOR

DATA_FACTORIES = ("torch.tensor", "torch.as_tensor", "numpy.array")
LEGACY_CONSTRUCTORS = ("torch.Tensor", "torch.FloatTensor", "torch.LongTensor", "torch.IntTensor")
# Every positional argument of these is a size, a list of sizes or an axis.
SIZE_METHODS = re.compile(
    r"view|reshape|expand|repeat|split|narrow|unflatten|new_(zeros|ones|empty)"
)
SIZE_FUNCTIONS = re.compile(
    r"torch\.(zeros|ones|empty|randn?|eye|arange|randperm)|numpy\.(zeros|ones|empty)|builtins\.range"
)
MAX_USE_DEPTH = 12


def is_call_of(scope: Scope, node: ast.AST | None, *qualified_names: str) -> bool:
    return isinstance(node, ast.Call) and scope.get_qualified_name(node.func) in qualified_names


def is_size_argument(scope: Scope, node: ast.expr) -> bool:
    parent = scope.get_parent(node)
    if isinstance(parent, ast.Tuple | ast.List):
        return is_size_argument(scope, parent)
    if not (isinstance(parent, ast.Call) and node in parent.args):
        return False
    receiver, method = split_method_call(parent) or (parent, "")
    if SIZE_METHODS.fullmatch(method) and is_observed_as(scope, receiver, TENSOR):
        return True
    name = scope.get_qualified_name(parent.func) or ""
    if name in ("numpy.linspace", "torch.linspace"):
        return parent.args.index(node) == 2
    # A float would decide the dtype of an `arange`.
    is_float = is_observed_as(scope, resolve_value(scope, node), "numpy.float64")
    return bool(SIZE_FUNCTIONS.fullmatch(name)) and not is_float


def is_used_as_sizes(
    scope: Scope, node: ast.expr, is_proven: bool = True, is_exact: bool = True, depth: int = 0
) -> bool:
    """Return whether `node`, an integer or a table of them, is only unpacked and used as sizes.

    Without `is_proven` the table may hold a float in another configuration. Without `is_exact`,
    `node` may be the result of arithmetic on a float. A tensor computes that in float32, which
    `int` may truncate to another size than Python's double.
    """
    if depth > MAX_USE_DEPTH:
        return False
    if is_size_argument(scope, node):
        return True
    parent = scope.get_parent(node)
    if isinstance(parent, ast.BinOp):
        other = parent.left if node is parent.right else parent.right
        has_dtype = is_observed_as(scope, other, TENSOR, "numpy.int64")
        is_exact &= is_proven and (has_dtype or is_proven_integer(scope, other))
    elif not is_exact and is_call_of(scope, parent, "builtins.int"):
        return False
    uses = _find_derived_values(scope, node)
    return uses is not None and all(
        is_used_as_sizes(scope, use, is_proven, is_exact, depth + 1) for use in uses
    )


def is_size_parameter(function: Scope, parameter: ast.arg, is_proven: bool = True) -> bool:
    """Return whether `function` never rebinds `parameter`, and uses it only as sizes."""
    is_final = function.bindings[parameter.arg] == [parameter]
    reads = function.find_reads(parameter.arg)
    return is_final and all(is_used_as_sizes(function, read, is_proven) for read in reads)


def _is_linspace_endpoint(scope: Scope, node: ast.expr) -> bool:
    """The endpoint may have a constant offset."""
    match parent := scope.get_parent(node):
        case ast.BinOp(_, ast.Add() | ast.Sub(), ast.Constant()):
            return _is_linspace_endpoint(scope, parent)
        case ast.Call(_, arguments):
            return is_call_of(scope, parent, "torch.linspace") and node in arguments[:2]
    return False


def _find_accumulator_reads(scope: Scope, name: str) -> list[ast.Name] | None:
    """Return None if `name` may have an alias, which would see the `+=` of a tensor."""
    updates = [update.target for update in scope.find_nodes(ast.AugAssign)]
    values = (scope.get_assigned_value(b) for b in scope.bindings[name] if b not in updates)
    reads = scope.find_reads(name)
    users = map(scope.get_parent, reads)
    is_unaliased = all(isinstance(user, ast.BinOp | ast.Slice | ast.Call) for user in users)
    return reads if is_unaliased and all(isinstance(v, ast.Constant) for v in values) else None


def _find_derived_values(scope: Scope, node: ast.expr) -> Sequence[ast.expr] | None:
    """Return the expressions that `node` flows into; None if a list and a tensor differ there."""
    parent = scope.get_parent(node)
    source = resolve_value(scope, node)
    observed = scope.get_observations(node) or find_observations(scope, source)
    is_scalar = all(
        value.type != ARRAY and value.shape in ((), None) and not value.holds for value in observed
    )
    # A value that never ran may be a table, which `*` and `+` would repeat and concatenate.
    if isinstance(parent, ast.BinOp | ast.AugAssign):
        is_scalar &= bool(observed) or isinstance(source, ast.BinOp)
    if is_scalar and _is_linspace_endpoint(scope, node):
        return []
    match parent:
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.FloorDiv(), right):
            other = left if node is right else right
            shapes = get_observed_shapes(scope, other)
            if is_scalar and is_observed_as(scope, other, TENSOR) and all(shapes):
                return []  # type promotion treats a 0-d tensor like a number here
            is_integer = is_observed_integer(scope, other) or (
                () in shapes and shapes <= {(), None}
            )
            return [parent] if is_scalar and is_integer else None
        case ast.AugAssign(ast.Name(name), ast.Add(), increment) if increment is node and is_scalar:
            return _find_accumulator_reads(scope, name)
        case ast.Call(_, [_], []) if is_call_of(scope, parent, "builtins.int"):
            return [] if is_scalar else None
        case ast.Call(_, [_], []) if is_call_of(scope, parent, "builtins.len"):
            return []
        case ast.Slice():
            return [] if is_scalar else None
        case ast.Subscript(table, index, ast.Load()) if table is node:
            return [parent] if is_observed_integer(scope, index) else None
        case ast.ListComp(element) if element is node:
            return [parent]
        case ast.For(target, rows) | ast.comprehension(target, rows) if rows is node:
            return _find_target_reads(scope, target)
        case ast.Call(_, arguments, []) if isinstance(
            loop := scope.get_parent(parent), ast.For | ast.comprehension
        ):
            targets = getattr(loop.target, "elts", [])
            is_zip = is_call_of(scope, parent, "builtins.zip") and not has_unpacking(parent)
            if is_zip and len(targets) == len(arguments):
                return _find_target_reads(scope, targets[arguments.index(node)])
            is_enumerate = is_call_of(scope, parent, "builtins.enumerate")
            if is_enumerate and len(targets) == 2 and arguments[0] is node:
                return _find_target_reads(scope, targets[1])
        case ast.Assign([ast.Tuple() as target]):
            return _find_target_reads(scope, target)
    return find_exclusive_reads(scope, node)


def _find_target_reads(scope: Scope, target: ast.expr) -> list[ast.Name] | None:
    """Return every read of the variables in `target`, a superset of the uses of this binding."""
    if not all(isinstance(part, ast.Name | ast.Tuple | ast.Store) for part in ast.walk(target)):
        return None
    names = {name.id for name in find_names(target)}
    if any(get_last_name(update.target) in names for update in scope.find_nodes(ast.AugAssign)):
        return None
    return [read for name in sorted(names) for read in scope.find_reads(name)]


def get_integer_data(scope: Scope, node: ast.expr) -> ast.expr | None:
    """Return the Python integers, or lists of them, from which `node` creates a tensor or array."""
    if not (isinstance(node, ast.Call) and len(node.args) == 1):
        return None
    name, [data] = scope.get_qualified_name(node.func), node.args
    if name not in (*DATA_FACTORIES, *LEGACY_CONSTRUCTORS):
        return None
    observed = scope.get_observations(data)
    options = ("dtype", "device") if is_observed_as(scope, node, TENSOR) else ()
    # A legacy constructor takes a number or a `torch.Size` as the shape of an uninitialised tensor.
    is_data = name in DATA_FACTORIES or is_observed_as(
        scope, data, "builtins.list", "builtins.tuple"
    )
    has_known_options = all(keyword.arg in options for keyword in node.keywords)
    are_integers = all({v.type, *v.holds} <= {"builtins.int", *SEQUENCES} for v in observed)
    return data if is_data and has_known_options and observed and are_integers else None


def has_inferred_dtype(scope: Scope, node: ast.expr) -> bool:
    """Return whether `node` creates a tensor with the dtype of its data, truncating no float."""
    has_dtype = isinstance(node, ast.Call) and get_keyword(node, "dtype")
    return is_call_of(scope, node, *DATA_FACTORIES) and not has_dtype


def is_proven_size(scope: Scope, node: ast.expr) -> bool:
    """Return whether `node` is a length or the size of an axis, and so a non-negative int."""
    binding = get_definition(scope, node) if isinstance(node, ast.Name) else None
    if binding and isinstance(targets := scope.get_parent(binding), ast.Tuple):
        return _is_tensor_shape(scope, scope.get_assigned_value(targets))
    match value := resolve_value(scope, node):
        case ast.Subscript(shape, index) if not isinstance(index, ast.Slice):
            return _is_tensor_shape(scope, shape)
        case ast.Call(ast.Attribute(tensor, "size"), [_]):
            return is_observed_as(scope, tensor, TENSOR)
    return is_call_of(scope, value, "builtins.len")


def _is_tensor_shape(scope: Scope, node: ast.expr | None) -> bool:
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Slice):
        node = node.value
    return node is not None and is_shape_query(node) and is_proven_shape(scope, node)


def require_proven_sizes(scope: Scope, *nodes: ast.expr) -> None:
    """A tensor would round or truncate a float that another configuration passes."""
    for node in nodes:
        if not is_proven_size_table(scope, node):
            raise RewriteDeclinedError(f"{quote_code(node)} may not hold integers in another call")
