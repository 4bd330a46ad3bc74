"""Finds the conditions on shapes under which code that the original skips is cheap and cannot fail.

Only elementwise operations, reductions and views that add or drop an axis are understood. A
placeholder such as an empty tensor fails the conditions, and so takes the original code.
"""

import ast
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from compilefix.analysis.messages import get_message_channel
from compilefix.analysis.modes import is_mode_test
from compilefix.dataflow.aliases import get_view_base, may_alias_input
from compilefix.dataflow.axes import get_axis_arguments, get_literal_axes
from compilefix.dataflow.definitions import resolve_value
from compilefix.dataflow.facts import is_infinity
from compilefix.dataflow.observations import (
    find_observations,
    get_observed_rank,
    has_observed_dtype,
    is_shape_query,
)
from compilefix.dataflow.operations import get_operation, is_observed_tensor
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import (
    get_arguments,
    get_assignments,
    get_indices,
    get_number,
    is_ellipsis,
    is_full_slice,
    is_literal,
    is_none,
    is_same_code,
    quote_code,
    split_method_call,
)
from compilefix.torch_model.operators import Trait, has_trait
from compilefix.torch_model.types import TENSOR

FLOAT16_MAX = 65504
TOTAL_FUNCTIONS = frozenset(
    {
        "builtins.float",
        "builtins.bool",
        "builtins.abs",
        "builtins.min",
        "builtins.max",
        "builtins.any",
        "builtins.all",
        "math.isnan",
        "math.isinf",
        "math.isfinite",
        "torch.finfo",
    }
)
CONVERT_SCALARS = frozenset(
    {
        "masked_fill",
        "fill",
        "full_like",
        "new_full",
        "clamp",
        "clip",
        "clamp_min",
        "clamp_max",
        "where",
    }
)


@dataclass(frozen=True, order=True)
class Axis:
    tensor: str
    """The code of the input that has this axis; empty for a constant size."""
    index: int
    """Negative for the rows that the mask `tensor` selects."""
    size: int
    """As observed."""


type Shape = tuple[Axis, ...]
"""Empty for a Python value too."""
UNIT_AXIS = Axis("", 0, 1)


class ShapeAnalysis:
    """Declines code that may be expensive, or that may fail despite the conditions."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.inputs: dict[str, ast.expr] = {}
        """The variables and attributes that the code reads, by their code."""
        self.shapes: dict[str, Shape] = {}
        """Those of `inputs`, by their code."""
        self.equal_axes: set[tuple[Axis, Axis]] = set()
        self.nonempty_tensors: set[str] = set()
        self.refers_to_axes = False
        self.may_overflow_float16 = False
        self._variables: dict[str, Shape | None] = {}
        """None stands for a shape that depends on the path."""

    def add_block(self, nodes: Sequence[ast.AST]) -> None:
        """Analyse consecutive statements, or expressions, that start from the region's inputs."""
        self._variables = {}
        self._visit_all(nodes)

    def _visit_all(self, nodes: Iterable[ast.AST]) -> None:
        for node in nodes:
            if isinstance(node, ast.expr):
                self._infer(node)
            else:
                self._visit_statement(node)

    def _visit_statement(self, statement: ast.AST) -> None:
        match statement:
            case ast.Assign() if pairs := get_assignments(statement):
                self._variables |= {name.id: self._infer(value) for name, value in pairs}
            case ast.Assign([ast.Attribute() as target], value) if target.attr != "data":
                self._infer(value)
            case ast.Assign([target], value) | ast.AugAssign(target, _, value):
                self._check_scalars("fill" if isinstance(statement, ast.Assign) else "", [value])
                self._visit_write(target, [value])
            case ast.Expr(ast.Call() as call) if not get_message_channel(self.scope, statement):
                self._visit_in_place_call(call)
            case ast.Return(value) if value:
                self._infer(value)
            case ast.If(test, _, original) if is_mode_test(self.scope, test):
                self._visit_all(original)
            case ast.If(test, body, orelse):
                self._infer(test)
                self._visit_sides(body, orelse)
            case ast.With(_, body):
                self._visit_all(body)
            case ast.Expr() | ast.Pass() | ast.Continue():
                pass
            case _:
                raise _make_error(statement)

    def _visit_sides(self, body: list[ast.stmt], orelse: list[ast.stmt]) -> None:
        before = dict(self._variables)
        self._visit_all(body)
        first, self._variables = self._variables, before
        self._visit_all(orelse)
        for name in first | self._variables:
            shapes = {side.get(name, self.shapes.get(name)) for side in (first, self._variables)}
            self._variables[name] = shapes.pop() if len(shapes) == 1 else None

    def _visit_in_place_call(self, call: ast.expr) -> None:
        values: list[ast.expr] = []
        while (step := split_method_call(call)) and step[1].endswith("_"):
            name = step[1].removesuffix("_")
            is_elementwise = has_trait(name, Trait.POINTWISE) or name in ("fill", "zero", "copy")
            if not (is_elementwise and isinstance(call, ast.Call)):
                raise _make_error(call)
            self._check_scalars(name, get_arguments(call))
            values, call = [*values, *get_arguments(call)], step[0]
        self._visit_write(call, values)

    def _visit_write(self, target: ast.expr, values: list[ast.expr]) -> None:
        """Autograd notices even a write that changes nothing, so an argument must get none."""
        scope, base = self.scope, get_view_base(self.scope, target)
        is_tensor = any(value.type == TENSOR for value in find_observations(scope, base))
        if is_tensor and not scope.get_own_attribute(base) and may_alias_input(scope, base):
            raise _make_error(target)
        shape = self._infer(target)
        if self._broadcast(target, [shape, *map(self._infer, values)]) != shape and is_tensor:
            raise _make_error(target)

    def _infer(self, node: ast.expr) -> Shape:
        scope, operation = self.scope, get_operation(self.scope, node)
        if is_literal(node) or scope.get_qualified_name(node):
            return ()
        match node:
            case ast.Call(ast.Name()) if operation.name:
                raise _make_error(node)  # a helper function of an earlier rewrite
            case _ if operation.name:
                return self._infer_operation(node, operation.name, operation.operands)
            case ast.Name(name) if name in self._variables:
                if (shape := self._variables[name]) is None:
                    raise _make_error(node)
                return shape
            case ast.Subscript(sizes, index) if is_shape_query(sizes) and is_literal(index):
                self.refers_to_axes = True
                return self._infer(sizes)
            case ast.Subscript(tensor, ast.Name() as mask) if self._is_mask(mask):
                return self._infer_selection(node, mask, self._infer(tensor), self._infer(mask))
            case ast.Attribute(ast.Call() as limits):
                return self._infer(limits)
            case ast.Name() | ast.Attribute():
                return self._add_input(node)
            case ast.Call(function) if scope.get_qualified_name(function) in TOTAL_FUNCTIONS:
                self._visit_all(get_arguments(node))
                return ()
            case ast.BoolOp() | ast.UnaryOp() | ast.Compare() | ast.Tuple() | ast.List():
                self._visit_all(p for p in ast.iter_child_nodes(node) if isinstance(p, ast.expr))
                return ()
            case ast.IfExp(test, body, orelse):
                self._infer(test)
                return self._broadcast(node, [self._infer(body), self._infer(orelse)])
        raise _make_error(node)

    def _is_mask(self, node: ast.Name) -> bool:
        """Return whether another read saw a mask in the variable, if this one never ran."""
        return {value.dtype for value in find_observations(self.scope, node)} == {"torch.bool"}

    def _infer_operation(self, node: ast.expr, name: str, parts: Sequence[ast.expr]) -> Shape:
        shapes = [self._infer(part) for part in parts]
        self._check_scalars(name, parts)
        if has_trait(name, Trait.CAST | Trait.LIKE) or name == "item":
            return shapes[0]
        if has_trait(name, Trait.POINTWISE | Trait.LOSS) or name == "allclose":
            self._require_valid_values(node, name, parts)
            shape = self._broadcast(node, shapes)
            return shape if get_observed_rank(self.scope, node) != 0 else ()
        if has_trait(name, Trait.METADATA) or name == "equal":
            self.refers_to_axes |= name == "size"
            return ()
        if has_trait(name, Trait.FACTORY) and isinstance(node, ast.Call):
            observed = self.scope.get_observations(node)
            if observed and all(is_literal(a) or is_same_code(a, ast.List([])) for a in node.args):
                return tuple(Axis("", 0, size) for size in observed[0].shape or ())
        elif name == "mask_index":
            return self._infer_selection(node, parts[1], *shapes)
        elif name == "basic_index" and isinstance(node, ast.Subscript):
            return self._infer_index(node, shapes[0])
        elif is_observed_tensor(self.scope, node) and all(map(is_literal, parts[1:])):
            return self._infer_along_axes(node, name, shapes[0])
        raise _make_error(node)

    def _require_valid_values(self, node: ast.expr, name: str, parts: Sequence[ast.expr]) -> None:
        """Python's division and powers raise for some values."""
        values = [ast.literal_eval(part) if is_literal(part) else None for part in parts]
        numbers = [value if isinstance(value, int | float) else None for value in values]
        is_tensor = is_observed_tensor(self.scope, node)
        if name == "pow":
            is_float = has_observed_dtype(self.scope, node, "float")
            is_valid = is_float or (type(numbers[-1]) is int and numbers[-1] >= 0)
        elif name in ("div", "floor_divide", "remainder"):
            is_valid = is_tensor or bool(numbers[-1])
        else:
            is_valid = True
        if not is_valid:
            raise _make_error(node)

    def _check_scalars(self, name: str, parts: Sequence[ast.expr]) -> None:
        """These operations raise for a scalar that the tensor's dtype cannot hold."""
        if name in CONVERT_SCALARS:
            self.may_overflow_float16 |= not all(_fits_float16(self.scope, p) for p in parts)

    def _infer_along_axes(self, node: ast.expr, name: str, shape: Shape) -> Shape:
        has_axes = bool(get_axis_arguments(self.scope, node))
        self.refers_to_axes |= has_axes
        width = len(shape) + (name == "unsqueeze")
        indices = (
            get_literal_axes(self.scope, node, width) if has_axes and width else range(len(shape))
        )
        if name == "unsqueeze":
            return (*shape[: indices[0]], UNIT_AXIS, *shape[indices[0] :])
        if has_trait(name, Trait.AXIS_WISE):
            self.refers_to_axes = True
            return shape
        if not has_trait(name, Trait.REDUCTION):
            raise _make_error(node)
        if has_trait(name, Trait.NEEDS_ELEMENTS) or name in ("norm", "vector_norm"):
            self._require_nonempty(node, [shape[index] for index in indices])
        if get_observed_rank(self.scope, node) == len(shape):
            return tuple(UNIT_AXIS if n in indices else axis for n, axis in enumerate(shape))
        return tuple(axis for n, axis in enumerate(shape) if n not in indices)

    def _infer_index(self, node: ast.Subscript, shape: Shape) -> Shape:
        self.refers_to_axes = True
        indices = get_indices(node)
        indices = indices if any(map(is_ellipsis, indices)) else [*indices, ast.Constant(...)]
        remaining, result = list(shape), list[Axis]()
        for index in indices:
            if is_none(index):
                result.append(UNIT_AXIS)
            elif is_ellipsis(index):
                count = len(shape) - (len(indices) - 1 - sum(map(is_none, indices)))
                result, remaining = result + remaining[:count], remaining[count:]
            elif is_full_slice(index):
                result.append(remaining.pop(0))
            elif get_number(index) in (0, -1):
                self._require_nonempty(node, [remaining.pop(0)])
            else:
                raise _make_error(node)
        return tuple(result)

    def _infer_selection(self, node: ast.expr, mask: ast.expr, shape: Shape, span: Shape) -> Shape:
        if len(span) > len(shape) or any(axis.index < 0 for axis in shape + span):
            raise _make_error(node)
        self.equal_axes |= {pair for pair in zip(shape, span, strict=False) if pair[0] != pair[1]}
        return (Axis(ast.unparse(mask), -1, 0), *shape[len(span) :])

    def _require_nonempty(self, node: ast.expr, axes: Sequence[Axis]) -> None:
        if any(axis.index < 0 for axis in axes):
            raise _make_error(node)
        self.nonempty_tensors |= {axis.tensor for axis in axes if axis.tensor}

    def _broadcast(self, node: ast.expr, shapes: Sequence[Shape]) -> Shape:
        """Every operand has to fit the largest one, so that no result outgrows an input."""
        largest = max(shapes, key=lambda shape: (sum(a.size != 1 for a in shape), len(shape)))
        for shape in shapes:
            if len(shape) > len(largest):
                raise _make_error(node)
            for axis, full in zip(shape[::-1], largest[::-1], strict=False):
                if axis in (full, UNIT_AXIS):
                    continue
                if min(axis.index, full.index) < 0 or axis.size not in (1, full.size):
                    raise _make_error(node)
                self.equal_axes.add((axis, full if axis.size == full.size else UNIT_AXIS))
        return largest

    def _add_input(self, node: ast.expr) -> Shape:
        text, observed = ast.unparse(node), find_observations(self.scope, node)
        if not observed or len({len(value.shape or ()) for value in observed}) > 1:
            raise _make_error(node)
        self.inputs.setdefault(text, node)
        sizes = enumerate(observed[0].shape or ())
        return self.shapes.setdefault(text, tuple(Axis(text, n, size) for n, size in sizes))


def _fits_float16(scope: Scope, node: ast.expr) -> bool:
    value = resolve_value(scope, node)
    match value:
        case _ if is_literal(value):
            return abs(get_number(value) or 0) <= FLOAT16_MAX
        case ast.UnaryOp(_, operand):
            return _fits_float16(scope, operand)
        case ast.BinOp(limit, ast.Sub(), margin) if is_literal(margin):
            return _fits_float16(scope, limit) and _fits_float16(scope, margin)
        case ast.Attribute(ast.Call(function, [ast.Attribute(ast.Name(), "dtype")])):
            return scope.get_qualified_name(function) == "torch.finfo"
    return is_observed_tensor(scope, node) or is_infinity(scope, value)


def _make_error(node: ast.AST) -> RewriteDeclinedError:
    code = quote_code(node)
    return RewriteDeclinedError(f"{code} may be slow, or may fail, where the original skips it")
