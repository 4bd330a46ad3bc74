"""Translates Python's arithmetic on numbers into arithmetic on tensors of rank 0.

A tensor is int64 or float64 wherever Python would have computed, so it neither wraps nor rounds.
"""

import ast
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from compilefix.analysis.arithmetic import (
    get_arithmetic_operands,
    is_discontinuous,
    is_not_negative,
    is_positive,
    may_round_differently,
)
from compilefix.analysis.handlers import find_exception_handler
from compilefix.dataflow.aliases import (
    is_mutated_by_name,
    is_new_tensor,
    is_passed_on,
    may_be_mutated,
)
from compilefix.dataflow.definitions import bind_generated_variable, resolve_value
from compilefix.dataflow.facts import is_proven_integer
from compilefix.dataflow.observations import (
    get_observed_shapes,
    has_observed_dtype,
    is_observed_as,
    is_observed_floating,
    is_observed_integer,
    is_observed_number,
)
from compilefix.dataflow.operations import get_operation
from compilefix.dataflow.scalars import MATH_METHODS, get_scalar_conversion, strip_transfers
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import get_last_name, get_number, is_literal, is_pure, quote_code
from compilefix.syntax.templates import (
    Expression,
    build_expression,
    build_keywords,
    build_name,
    build_statements,
)
from compilefix.torch_model.operators import Trait
from compilefix.transforms.assertions import build_unsafe_assertion
from compilefix.transforms.draft import Draft

DOMAIN_ERROR = ("ValueError", "math domain error")
RANGE_ERROR = ("OverflowError", "math range error")
ROUNDING_METHODS = ("floor", "ceil", "trunc")
DOMAINS: dict[str, Callable[[ast.expr], Expression]] = {
    "sqrt": lambda x: t"~({x} < 0)",
    "exp": lambda x: t"~({x}.exp().isinf() & {x}.isfinite())",
    "log1p": lambda x: t"~({x} <= -1)",
    **dict.fromkeys(("log", "log2", "log10"), lambda x: t"~({x} <= 0)"),
    **dict.fromkeys(("sin", "cos"), lambda x: t"~{x}.isinf()"),
    **dict.fromkeys(ROUNDING_METHODS, lambda x: t"{x}.abs() < 2.0**63"),
}
"""Outside these, Python raises where a tensor would give NaN, infinity or a wrong integer."""


@dataclass(frozen=True)
class PromotedScalar:
    code: ast.expr
    is_float: bool
    is_wide: bool = True
    """Whether it is int64 or float64."""
    is_from_integers: bool = False
    """If so, it may equal a threshold exactly."""
    may_differ: bool = False
    """Whether its last bit may differ from Python's: devices divide through the reciprocal."""
    may_be_integer: bool = False
    """Whether Python may compute an int although the tensor is a float, as for `max(value, 0)`."""

    @property
    def wide_code(self) -> ast.expr:
        method = "double" if self.is_float else "long"
        return self.code if self.is_wide else build_expression(t"{self.code}.{method}()")

    @property
    def double_code(self) -> ast.expr:
        return self.wide_code if self.is_float else build_expression(t"{self.code}.double()")


def create_scalar(code: Expression, is_float: bool, is_wide: bool = True) -> PromotedScalar:
    return PromotedScalar(build_expression(code), is_float, is_wide)


def promote_variable(code: Expression, is_float: bool) -> PromotedScalar:
    """Promote a value that is a tensor on some paths, and a Python number on others."""
    # An int gets no dtype, which would truncate a float that another configuration puts there.
    options = build_keywords(dtype=t"torch.float64" if is_float else None)
    return create_scalar(t"torch.as_tensor({code}, {options})", is_float)


class ArithmeticTranslator:
    """Translates one expression. `known` holds the parts that are tensors already."""

    def __init__(self, draft: Draft, known: Mapping[ast.expr, PromotedScalar]) -> None:
        self.draft, self.scope, self._known = draft, draft.scope, known
        self.setup: list[ast.stmt] = []
        """The statements that have to run first."""

    def translate(self, node: ast.expr) -> PromotedScalar | None:
        """Return None for a part that stays a Python number."""
        scope = self.scope
        if node in self._known:
            return self._known[node]
        if found := get_scalar_conversion(scope, node):
            return self._apply_function(found.method, found.tensor, self._read_tensor(found.tensor))
        parts = get_arithmetic_operands(scope, node)
        scalars = [self.translate(part) for part in parts]
        if not (promoted := list(filter(None, scalars))):
            return None
        if not all(
            new or is_observed_number(scope, p) for p, new in zip(parts, scalars, strict=True)
        ):
            raise RewriteDeclinedError(
                f"{quote_code(node)} has a part that is not known to be a number"
            )
        is_from_integers = any(new.is_from_integers or not new.is_float for new in promoted)
        may_differ = any(new.may_differ for new in promoted)
        if may_differ and is_discontinuous(scope, node):
            raise RewriteDeclinedError(
                f"{quote_code(node)} could have another result, by a rounding"
            )
        may_differ |= is_from_integers and may_round_differently(scope, node)
        result = self._translate_operation(node, parts, scalars)
        return replace(
            result,
            is_from_integers=is_from_integers,
            may_differ=may_differ,
            may_be_integer=result.is_float and self._may_be_integer(node, parts, scalars),
        )

    def _may_be_integer(
        self, node: ast.expr, parts: Sequence[ast.expr], scalars: Sequence[PromotedScalar | None]
    ) -> bool:
        are_integers = [
            (new.may_be_integer or not new.is_float)
            if new
            else is_observed_integer(self.scope, part)
            for part, new in zip(parts, scalars, strict=True)
        ]
        if isinstance(node, ast.Call):
            return get_last_name(node.func) in ("max", "min", "abs") and any(are_integers)
        return all(are_integers) and get_operation(self.scope, node).name != "div"

    def _translate_operation(
        self, node: ast.expr, parts: Sequence[ast.expr], scalars: Sequence[PromotedScalar | None]
    ) -> PromotedScalar:
        first = next(filter(None, scalars))
        match node:
            case ast.UnaryOp() if first.is_float:  # negating a float is exact in any dtype
                return create_scalar(t"-{first.code}", True, first.is_wide)
            case ast.UnaryOp():
                return create_scalar(t"-{first.wide_code}", False)
            case ast.BinOp():
                return self._translate_binary(node, scalars)
            case ast.Compare(_, operators):
                left, right = _widen_operands(parts, scalars, self._is_float(parts, scalars))
                return create_scalar(ast.Compare(left, operators, [right]), False, False)
            case ast.Call(ast.Name("max" | "min" as name)):
                return self._translate_extremum(name, parts, scalars)
        assert isinstance(node, ast.Call)
        function = self.scope.get_qualified_name(node.func) or ""
        return self._apply_function(function.removeprefix("builtins."), parts[0], first)

    def _apply_function(
        self, name: str, operand: ast.expr, scalar: PromotedScalar
    ) -> PromotedScalar:
        """`name` is `item`, a builtin, or a key of `MATH_METHODS`."""
        match name:
            case "item":
                return scalar
            case "float":
                return create_scalar(scalar.double_code, True)
            case "bool":
                return create_scalar(t"{scalar.code}.bool()", False, False)
            case "abs":
                return create_scalar(t"{scalar.wide_code}.abs()", scalar.is_float)
        method = "trunc" if name == "int" else MATH_METHODS[name]
        if method in ROUNDING_METHODS and not scalar.is_float:
            return scalar if name != "int" else replace(scalar, code=scalar.wide_code, is_wide=True)
        code = scalar.double_code
        is_in_domain = (method == "sqrt" and is_not_negative(self.scope, operand)) or (
            method.startswith("log") and is_positive(self.scope, operand)
        )
        if method in DOMAINS and not is_in_domain:
            code = self._add_variable("number", code)
            error = RANGE_ERROR if method == "exp" else DOMAIN_ERROR
            self._add_check(operand, DOMAINS[method](code), *error)
        if method in ROUNDING_METHODS:
            return create_scalar(t"{code}.{method}().long()", False)
        return create_scalar(t"{code}.{method}()", True)

    def _add_check(self, node: ast.expr, condition: Expression, error: str, message: str) -> None:
        """Assert `condition` where Python would have raised `error`."""
        statement = self.scope.get_statement(node)
        for raised in (error, "OverflowError"):
            if handler := find_exception_handler(self.scope, statement, build_name(raised)):
                raise RewriteDeclinedError(
                    f"{handler} may catch the {raised} of Python's arithmetic"
                )
        self.setup += build_unsafe_assertion(self.draft, condition, message)

    def _read_tensor(self, operand: ast.expr) -> PromotedScalar:
        scope, tensor = self.scope, strip_transfers(operand)
        is_float = is_observed_floating(scope, operand)
        if not (is_float or has_observed_dtype(scope, operand, "int", "bool")):
            raise RewriteDeclinedError(
                "it is not always an integer, or always a floating-point number"
            )
        if isinstance(tensor, ast.Attribute) and is_mutated_by_name(scope, tensor):
            raise RewriteDeclinedError(
                "a compiled backward pass would see the later write to the tensor"
            )
        code: Expression = t"{tensor}.detach()"
        if get_observed_shapes(scope, operand) != {()}:
            code = t"{code}.reshape(())"
        value = resolve_value(scope, tensor)
        is_constant = value is tensor or not (
            may_be_mutated(scope, value) or is_passed_on(scope, value)
        )
        if not (is_new_tensor(scope, value) and is_constant):
            code = t"{code}.clone()"  # a number does not change when its tensor does
        return create_scalar(code, is_float, get_operation(scope, value).has(Trait.INDEX_RESULT))

    def _is_float(
        self, parts: Sequence[ast.expr], scalars: Sequence[PromotedScalar | None]
    ) -> bool:
        """A setting that is an int in this run may be a float in another."""
        pairs = zip(parts, scalars, strict=True)
        return any(
            new.is_float if new else not is_proven_integer(self.scope, p) for p, new in pairs
        )

    def _translate_binary(
        self, node: ast.BinOp, scalars: Sequence[PromotedScalar | None]
    ) -> PromotedScalar:
        parts, operator = [node.left, node.right], node.op
        is_float = isinstance(operator, ast.Div | ast.Pow) or self._is_float(parts, scalars)
        left, right = _widen_operands(parts, scalars, is_float)
        if isinstance(operator, ast.Pow):
            return self._translate_power(node, left, right)
        may_be_zero = not (is_literal(node.right) or _is_at_least_one(self.scope, node.right))
        if isinstance(operator, ast.Div | ast.FloorDiv | ast.Mod) and may_be_zero:
            if isinstance(operator, ast.Div) and not scalars[1]:
                return create_scalar(t"{left} * (1 / {right})", True)  # Python raises if it is zero
            right = self._add_variable("divisor", right)
            if scalars[1]:
                self._add_check(node, t"{right} != 0", "ZeroDivisionError", "division by zero")
            else:
                self.setup += build_statements(t"# Python raises if it is zero.\n1 // {right}")
        return create_scalar(ast.BinOp(left, operator, right), is_float)

    def _translate_power(
        self, node: ast.BinOp, base: ast.expr, exponent: ast.expr
    ) -> PromotedScalar:
        """Python raises, or returns a complex number, where a tensor's result is not finite."""
        if is_observed_as(self.scope, node, "builtins.int"):
            raise RewriteDeclinedError("a power of integers may not fit in a tensor")
        if get_number(node.right) == 2:
            return create_scalar(t"{base} ** 2", True)
        base, exponent = self._add_variable("base", base), self._add_variable("exponent", exponent)
        power = self._add_variable("power", t"{base} ** {exponent}")
        self._add_check(
            node, t"{power}.isfinite() | ~({base} + {exponent}).isfinite()", *RANGE_ERROR
        )
        return create_scalar(power, True)

    def _translate_extremum(
        self, name: str, parts: Sequence[ast.expr], scalars: Sequence[PromotedScalar | None]
    ) -> PromotedScalar:
        """Python keeps the first of two values unless the second beats it, which NaN never does."""
        is_float = self._is_float(parts, scalars)
        first, second = _widen_operands(parts, scalars, is_float)
        bound = "min" if name == "max" else "max"
        if not scalars[1] and is_literal(parts[1]):
            return create_scalar(t"{first}.clamp({bound}={second})", is_float)
        if not scalars[0] and is_literal(parts[0]) and not is_float:
            return create_scalar(t"{second}.clamp({bound}={first})", is_float)
        if scalars[0] or not is_pure(parts[0]):
            first = self._add_variable("first", first)
        if scalars[1] or not is_pure(parts[1]):
            second = self._add_variable("second" if scalars[0] else "value", second)
        wins = t"{second} > {first}" if name == "max" else t"{second} < {first}"
        return create_scalar(t"torch.where({wins}, {second}, {first})", is_float)

    def _add_variable(self, preferred_name: str, code: Expression) -> ast.expr:
        name, value = self.draft.create_variable(preferred_name), build_expression(code)
        self.setup += build_statements(t"{name} = {value}")
        return bind_generated_variable(self.scope, name, value)


def _widen_operands(
    parts: Sequence[ast.expr], scalars: Sequence[PromotedScalar | None], is_float: bool
) -> list[ast.expr]:
    pairs = zip(parts, scalars, strict=True)
    return [(new.double_code if is_float else new.wide_code) if new else old for old, new in pairs]


def _is_at_least_one(scope: Scope, node: ast.expr) -> bool:
    match resolve_value(scope, node):
        case ast.Call(function, bounds, []) if scope.get_qualified_name(function) == "builtins.max":
            return any((get_number(bound) or 0) >= 1 for bound in bounds)
    return False
