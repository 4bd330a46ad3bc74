"""Translates numpy expressions to the torch operators that have the same semantics."""

import ast
import re
from collections.abc import Mapping, Sequence

from compilefix.analysis.arithmetic import is_truth_tested
from compilefix.analysis.sizes import is_call_of
from compilefix.dataflow.aliases import is_mutated
from compilefix.dataflow.definitions import find_exclusive_reads, walk_through_variables
from compilefix.dataflow.observations import (
    get_observed_shapes,
    is_observed_as,
    is_observed_floating,
    is_observed_integer,
)
from compilefix.dataflow.operations import get_operation, is_basic_index
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.source.file import Span
from compilefix.syntax.nodes import (
    bind_arguments,
    get_child_expressions,
    get_indices,
    get_last_name,
    get_method_name,
    get_number,
    get_string,
    has_unpacking,
    is_literal,
    quote_code,
    walk_expressions,
)
from compilefix.syntax.templates import Expression, build_expression, build_keywords
from compilefix.torch_model.types import ARRAY, NUMBERS, TENSOR
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.assumptions import Aspect
from compilefix.transforms.forks.regions import add_fork

ELEMENTWISE_FUNCTIONS = re.compile(
    r"abs|sqrt|square|exp|expm1|log(2|10|1p)?|(arc)?(sin|cos|tan)h?|floor|ceil|is(nan|inf|finite)"
)
TORCH_REDUCTIONS = {
    **{name: name for name in ("sum", "mean", "std", "var", "any", "all", "argmax", "argmin")},
    "max": "amax",
    "min": "amin",
    "linalg.norm": "norm",
}
TORCH_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "ddof": "correction"}
NON_FLOATING_RESULTS = ("isnan", "isinf", "isfinite", "any", "all", "argmax", "argmin", "argsort")
TRANSLATED_DTYPES = ("float32", "float64", "int64", "int32", "bool")
TRANSLATED_OPERATORS = ast.Add | ast.Sub | ast.Mult | ast.Div | ast.Pow
"""Not `@`, which autocast would compute in half precision."""


def get_array_source(scope: Scope, node: ast.AST) -> ast.expr | None:
    """Return the tensor that `node` converts to an array."""
    match node:
        case ast.Call(ast.Attribute(tensor, "numpy"), [], []):
            is_used = get_last_name(scope.get_parent(node)) != "dtype"
            return tensor if is_used and is_observed_as(scope, tensor, TENSOR) else None
        case ast.Call(_, [tensor], []) if is_observed_as(scope, tensor, TENSOR):
            return tensor if is_call_of(scope, node, "numpy.array", "numpy.asarray") else None
    return None


def translate_round_trip(conversion: ast.Call, draft: Draft) -> str:
    """Translate the code that the array `conversion` reaches, up to where it leaves numpy."""
    scope, translator = draft.scope, _Translator(draft.scope)
    pending: list[ast.expr] = [conversion]
    roots: set[ast.expr] = set()
    while pending:
        pending.sort(key=Span.from_node)
        root = pending.pop(0)
        while _is_numpy_value(scope, root) and (user := _get_array_user(scope, root)):
            root = user
        if root in roots:
            continue
        roots.add(root)
        if (code := translator.translate_node(root)) is not root or is_truth_tested(scope, root):
            draft.replace(root, code)
        if not _is_numpy_value(scope, root):
            continue
        if _accepts_tensor(scope, root):
            translator.depends_on_rank = True
            operands = get_operation(scope, scope.get_parent(root)).operands
            draft.assume(*(operand for operand in operands if is_observed_floating(scope, operand)))
            continue
        reads = find_exclusive_reads(scope, root)
        if reads is None or any(is_mutated(scope, read) for read in reads):
            raise RewriteDeclinedError(f"line {root.lineno} may need it as an array")
        for read in reads:
            if not scope.get_observations(read):
                raise RewriteDeclinedError(f"line {read.lineno} never ran, and reads the array")
        translator.add_variable(root, reads)
        pending += reads
    aspects = Aspect.ALL if translator.depends_on_rank else Aspect.DTYPE
    draft.assume(*sorted(roots, key=Span.from_node), aspects=aspects)
    add_fork(draft, roots)
    return "in captured runs, torch computes what numpy does"


def _is_numpy_value(scope: Scope, node: ast.expr) -> bool:
    return any(value.type.startswith("numpy.") for value in scope.get_observations(node))


def _get_array_user(scope: Scope, node: ast.expr) -> ast.expr | None:
    if _accepts_tensor(scope, node) or not isinstance(parent := scope.get_parent(node), ast.expr):
        return None
    return (isinstance(parent, ast.Attribute) and scope.get_call(parent)) or parent


def _accepts_tensor(scope: Scope, node: ast.expr) -> bool:
    """A numpy scalar acts like a 0-d tensor in a test, and next to a tensor of higher rank."""
    if is_observed_as(scope, node, ARRAY):
        return False
    match scope.get_parent(node):
        case ast.Compare(left, _, [right]) | ast.BinOp(left, _, right):
            other = left if node is right else right
            has_axes = () not in get_observed_shapes(scope, other)
            return has_axes and is_observed_floating(scope, other)
    return is_truth_tested(scope, node)


class _Translator:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.depends_on_rank = False
        """Whether the translation may be wrong for ranks other than the observed ones."""
        self._tensor_reads: set[ast.expr] = set()
        self._floating: set[ast.expr] = set()
        self._has_source = False

    def add_variable(self, value: ast.expr, reads: Sequence[ast.expr]) -> None:
        """Record that `reads` now hold the tensor that `value` was translated to."""
        self._tensor_reads.update(reads)
        self._floating.update(reads if value in self._floating else ())

    def translate_node(self, node: ast.expr) -> ast.expr:
        scope = self.scope
        has_numpy = any(_is_numpy_value(scope, part) for part in walk_expressions(node))
        if node in self._tensor_reads or (self._is_number(node) and not has_numpy):
            return node
        if tensor := get_array_source(scope, node):
            return self._translate_source(node, tensor)
        _require_same_promotion(scope, node)
        match node:
            case ast.BinOp(left, operator, right) if isinstance(operator, TRANSLATED_OPERATORS):
                self._floating.add(node)
                return ast.BinOp(
                    self._translate_float(left), operator, self._translate_float(right)
                )
            case ast.Compare(left, ops, [right]) if get_operation(scope, node).name == "compare":
                return ast.Compare(self._translate_float(left), ops, [self._translate_float(right)])
            case ast.UnaryOp(ast.USub(), operand):
                self._floating.add(node)
                return ast.UnaryOp(ast.USub(), self._translate_float(operand))
            case ast.Attribute(array, "T") if _is_numpy_value(scope, array):
                self.depends_on_rank = True
                return build_expression(t"{self._translate_rearranged(node, array)}.t()")
            case ast.Subscript(array, index) if is_basic_index(scope, index) and not _may_reverse(
                node
            ):
                return ast.Subscript(self._translate_rearranged(node, array), index)
            case ast.Call(function, arguments) if not has_unpacking(node):
                name = scope.get_qualified_name(function) or ""
                if arguments and name.startswith(("torch.", "builtins.")):
                    return build_expression(self._translate_sink(node, name))
                if arguments and name.startswith("numpy."):
                    name = name.removeprefix("numpy.")
                    return build_expression(self._translate_call(node, name, *arguments))
                if isinstance(function, ast.Attribute) and _is_numpy_value(scope, function.value):
                    code = self._translate_call(node, function.attr, function.value, *arguments)
                    return build_expression(code)
        raise _make_untranslatable_error(quote_code(node))

    def _translate_source(self, conversion: ast.expr, tensor: ast.expr) -> ast.expr:
        # Two sources may differ in dtype, and torch's type promotion depends on the ranks.
        self.depends_on_rank |= self._has_source
        self._has_source = True
        if is_observed_floating(self.scope, tensor):
            self._floating.add(conversion)
        code: Expression = tensor if _is_detached(tensor) else t"{tensor}.detach()"
        is_copy = is_call_of(self.scope, conversion, "numpy.array")
        return build_expression(t"{code}.clone()" if is_copy else code)

    def _translate_sink(self, call: ast.Call, name: str) -> Expression:
        """Translate a call that converts an array to a tensor or to a Python number."""
        tensor: Expression = self.translate_node(call.args[0])
        if name == "torch.from_numpy":
            return tensor
        if len(call.args) == 1:
            if name == "torch.FloatTensor":
                return t"{tensor}.float()"
            if name in NUMBERS:
                return t"{call.func}({tensor})"
            has_known_options = {option.arg for option in call.keywords} <= {"dtype", "device"}
            if name in ("torch.tensor", "torch.as_tensor") and has_known_options:
                tensor = t"{tensor}.clone()" if name == "torch.tensor" else tensor
                return t"{tensor}.to({call.keywords})" if call.keywords else tensor
        raise _make_untranslatable_error(name)

    def _translate_call(
        self, call: ast.Call, name: str, array: ast.expr, *arguments: ast.expr
    ) -> Expression:
        positional = () if call.keywords else arguments
        match name, positional:
            case "astype", [argument] if (dtype := self._get_dtype(argument)) in TRANSLATED_DTYPES:
                self.depends_on_rank = True  # torch's type promotion depends on the ranks
                self._floating.update([call] if dtype.startswith("float") else ())
                return t"{self.translate_node(array)}.to(torch.{dtype}, copy=True)"
            case "tile", [ast.Tuple() as counts]:
                return t"{self._translate_rearranged(call, array)}.tile({counts})"
        if name not in NON_FLOATING_RESULTS:
            self._floating.add(call)
        match name, positional:
            case "clip", [_, _] if all(map(self._is_number, positional)):
                bounds = list(map(self.translate_node, positional))
                return t"{self._translate_float(array)}.clamp({bounds})"
            case "maximum" | "minimum", [other] if not self._is_number(array):
                clamp = "clamp_min" if name == "maximum" else "clamp_max"
                method = clamp if self._is_number(other) else name
                return t"{self._translate_float(array)}.{method}({self._translate_float(other)})"
            case "where", [_, _] if not all(map(self._is_number, positional)):
                condition = self.translate_node(array)
                if not isinstance(condition, ast.Compare):
                    condition = build_expression(t"{condition}.bool()")
                return t"torch.where({condition}, {list(map(self._translate_float, positional))})"
        parameters = ["ord", "axis"] if name == "linalg.norm" else ["axis"]
        options = bind_arguments(ast.Call(call.func, list(arguments), call.keywords), parameters)
        translate = self.translate_node if name in ("any", "all") else self._translate_float
        tensor = translate(array)
        axis = options.get("axis", ast.Constant(None))
        # An empty tuple of axes reduces none in numpy, and all in torch.
        if not (is_literal(axis) or is_observed_integer(self.scope, axis)):
            raise _make_untranslatable_error(quote_code(call))
        if ELEMENTWISE_FUNCTIONS.fullmatch(name) and not options:
            return t"{tensor}.{name}()"
        if name in TORCH_REDUCTIONS and options.keys() <= TORCH_KEYWORDS.keys():
            return _build_reduction(tensor, name, options)
        if name == "argsort" and get_string(options.pop("kind", None)) == "stable" and not options:
            self.depends_on_rank = True  # numpy gives a 0-d array one axis
            return t"{tensor}.argsort(stable=True)"
        raise _make_untranslatable_error(f"numpy.{name}")

    def _translate_float(self, operand: ast.expr) -> ast.expr:
        """Translate an operand that has to be a floating-point array or a Python number."""
        code = self.translate_node(operand)
        if not (self._is_number(operand) or operand in self._floating):
            raise RewriteDeclinedError(
                f"numpy and torch choose other dtypes for {quote_code(operand)}"
            )
        return code

    def _translate_rearranged(self, result: ast.expr, array: ast.expr) -> ast.expr:
        """Translate the operand `array`, whose dtype `result` keeps."""
        code = self.translate_node(array)
        if array in self._floating:
            self._floating.add(result)
        return code

    def _is_number(self, node: ast.expr) -> bool:
        is_constant = isinstance(node, ast.Constant) and type(node.value) in (int, float)
        return is_constant or is_observed_as(self.scope, node, *NUMBERS)

    def _get_dtype(self, node: ast.expr) -> str:
        name = get_string(node) or self.scope.get_qualified_name(node) or ""
        return name.removeprefix("numpy.")


def _require_same_promotion(scope: Scope, node: ast.expr) -> None:
    """A scalar of a wider dtype widens an array in numpy, but not a tensor in torch."""
    parts = node.args if isinstance(node, ast.Call) else get_child_expressions(node)
    operands = [part for part in parts if _is_numpy_value(scope, part)]
    has_scalar = not all(is_observed_as(scope, operand, ARRAY) for operand in operands)
    if has_scalar and len({_find_dtype_sources(scope, operand) for operand in operands}) > 1:
        raise RewriteDeclinedError(
            f"numpy and torch may choose other dtypes for {quote_code(node)}"
        )


def _find_dtype_sources(scope: Scope, array: ast.expr) -> frozenset[str]:
    """Return the code of each conversion and cast that `array` is computed from."""
    return frozenset(
        ast.unparse(part)
        for part in walk_through_variables(scope, [array])
        if get_array_source(scope, part) or get_method_name(part) == "astype"
    )


def _may_reverse(subscript: ast.Subscript) -> bool:
    """Torch does not support a negative step."""
    steps = (part.step for part in get_indices(subscript) if isinstance(part, ast.Slice))
    return any(step and (get_number(step) or 0) <= 0 for step in steps)


def _is_detached(tensor: ast.expr) -> bool:
    match tensor:
        case ast.Call(ast.Attribute(inner, "cpu"), [], []):
            return _is_detached(inner)
        case ast.Call(ast.Attribute(_, "detach"), [], []) | ast.Attribute(_, "data"):
            return True
    return False


def _build_reduction(tensor: ast.expr, name: str, options: Mapping[str, ast.expr]) -> Expression:
    keywords = {TORCH_KEYWORDS[key]: value for key, value in options.items()}
    if "keepdim" in keywords and "dim" not in keywords:
        raise RewriteDeclinedError("torch supports `keepdim` only together with `dim`")
    if name in ("std", "var"):
        keywords.setdefault("correction", ast.Constant(0))
    return t"{tensor}.{TORCH_REDUCTIONS[name]}({build_keywords(**keywords)})"


def _make_untranslatable_error(description: str) -> RewriteDeclinedError:
    return RewriteDeclinedError(f"{description} has no known exact equivalent in torch")
