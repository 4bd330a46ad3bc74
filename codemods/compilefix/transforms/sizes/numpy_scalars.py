"""Replaces numpy's arithmetic on scalars with that of Python and `math`."""

import ast

from compilefix.analysis.sizes import is_call_of, is_size_argument
from compilefix.dataflow.definitions import find_exclusive_reads
from compilefix.dataflow.observations import is_observed_as
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import get_arguments, get_last_name, get_string, is_literal
from compilefix.syntax.templates import build_expression, substitute
from compilefix.torch_model.types import NUMBERS
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.assumptions import Aspect
from compilefix.transforms.forks.regions import add_fork_unless_proven

PYTHON_EQUIVALENTS = {
    "numpy.sum": "builtins.sum",
    **{
        f"numpy.{name}": f"math.{name}"
        for name in ("prod", "sqrt", "log", "log2", "log10", "ceil", "floor")
    },
}
SEQUENCE_REDUCTIONS = ("numpy.prod", "numpy.sum")
ROUNDING_FUNCTIONS = ("numpy.ceil", "numpy.floor")
SCALAR_OPERATORS = ast.Add | ast.Sub | ast.Mult | ast.Div | ast.FloorDiv | ast.Mod
INTEGER_TYPES = ("builtins.int", "numpy.int64")
SCALAR_TYPES = (*NUMBERS, "numpy.int64", "numpy.float64")

type Replacements = dict[ast.expr, ast.expr]


def convert_numpy_scalar(call: ast.Call, draft: Draft) -> str:
    """Convert `call`, and the arithmetic that its result reaches through variables."""
    scope = draft.scope
    replacements: Replacements = {}
    pending: list[tuple[ast.expr, bool]] = [(call, True)]
    edited: list[ast.expr] = []
    while pending:
        node, is_finite = pending.pop()
        root = _convert_enclosing_arithmetic(scope, node, replacements)
        if (code := _apply_replacements(root, replacements)) is not root:
            draft.replace(root, code)
            edited.append(root)
        is_finite &= not any(_may_be_nonfinite(scope, part) for part in ast.walk(root))
        # An inf or NaN that becomes an int raises in the original too.
        if not is_finite and is_observed_as(scope, root, "builtins.float"):
            raise RewriteDeclinedError(
                f"Python may raise in line {root.lineno} where numpy gives inf or NaN"
            )
        if not (is_observed_as(scope, root, *NUMBERS) or is_size_argument(scope, root)):
            if (reads := find_exclusive_reads(scope, root)) is None:
                raise RewriteDeclinedError(f"line {root.lineno} may need it as a numpy value")
            pending += [(read, is_finite) for read in reads]
    draft.assume(*edited, aspects=Aspect.TYPE)
    add_fork_unless_proven(draft, edited)
    return "the number is computed in Python"


def _apply_replacements(node: ast.expr, replacements: Replacements) -> ast.expr:
    return replacements.get(node) or substitute(node, replacements.get)


def _may_be_nonfinite(scope: Scope, node: ast.AST) -> bool:
    """Return whether the operation `node` may give inf or NaN in numpy, and so raise in Python."""
    match node:
        case ast.BinOp(_, ast.Div() | ast.FloorDiv() | ast.Mod(), divisor):
            return not (is_literal(divisor) or is_observed_as(scope, node, *NUMBERS))
        case ast.Call(_, [argument]) if is_call_of(scope, node, "numpy.sqrt"):
            is_integer = is_observed_as(scope, argument, *INTEGER_TYPES)
            return isinstance(argument, ast.BinOp) or not is_integer
        case ast.Call(_, [_]) if is_call_of(scope, node, *PYTHON_EQUIVALENTS):
            return not is_call_of(scope, node, *SEQUENCE_REDUCTIONS)
    return False


def _convert_enclosing_arithmetic(
    scope: Scope, node: ast.expr, replacements: Replacements
) -> ast.expr:
    """Return the outermost expression around `node` in which Python can replace numpy's scalar."""
    while True:
        match node:
            case ast.Call(function, [argument]) if is_call_of(scope, node, *PYTHON_EQUIVALENTS):
                name = PYTHON_EQUIVALENTS[str(scope.get_qualified_name(function))]
                code = _apply_replacements(argument, replacements)
                replacements[node] = build_expression(t"{name}({code})")
            case ast.Call(ast.Attribute(number, "astype")):
                code = _apply_replacements(number, replacements)
                is_integer = number in replacements and is_call_of(
                    scope, number, *ROUNDING_FUNCTIONS
                )
                replacements[node] = code if is_integer else build_expression(t"int({code})")
            case ast.Call(ast.Attribute(number, "item")):
                if not is_observed_as(scope, node, "builtins.int"):
                    raise RewriteDeclinedError(
                        "math.ceil and math.floor give an int where numpy gives a float"
                    )
                replacements[node] = _apply_replacements(number, replacements)
        if is_observed_as(scope, node, *NUMBERS) or not (user := _get_scalar_user(scope, node)):
            return node
        node = user


def _get_scalar_user(scope: Scope, node: ast.expr) -> ast.expr | None:
    """Return the operation on `node`, if it takes a Python number as it takes a numpy scalar."""
    match parent := scope.get_parent(node):
        case ast.BinOp(left, operator, right) if isinstance(operator, SCALAR_OPERATORS):
            other = left if node is right else right
            is_number = isinstance(other, ast.Constant) or is_observed_as(scope, other, *NUMBERS)
            return parent if is_number and is_observed_as(scope, parent, *SCALAR_TYPES) else None
        case ast.Call(_, [_], []):
            is_known = is_call_of(scope, parent, *NUMBERS, *ROUNDING_FUNCTIONS, "numpy.sqrt")
            return parent if is_known else None
        case ast.Attribute(_, "item" | "astype") if call := scope.get_call(parent):
            dtypes = [get_string(dtype) or get_last_name(dtype) for dtype in get_arguments(call)]
            return call if dtypes in ([], ["int"], ["int64"]) else None
    return None
