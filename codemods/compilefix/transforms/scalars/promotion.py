"""Turns a Python number into a tensor of rank 0, and follows it to every use.

Such a tensor leaves the dtype of a larger one unchanged, as a Python number does.
"""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import replace

from compilefix.analysis.arithmetic import (
    find_filled_factory,
    find_tensor_operand,
    get_enclosing_arithmetic,
    is_factor,
    is_truth_tested,
)
from compilefix.analysis.modes import is_eager_only
from compilefix.dataflow.definitions import (
    bind_generated_variable,
    find_exclusive_reads,
    resolve_value,
)
from compilefix.dataflow.effects import can_hoist, require_hoistable
from compilefix.dataflow.facts import prove_tensor
from compilefix.dataflow.gradients import carries_gradient
from compilefix.dataflow.observations import (
    get_observed_dtypes,
    get_observed_rank,
    is_observed_floating,
    is_observed_integer,
    is_observed_number,
)
from compilefix.dataflow.operations import get_operation, get_user, is_on_default_device
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.source.file import Span
from compilefix.syntax.nodes import (
    find_names,
    get_keyword,
    get_method_name,
    is_generated,
    is_pure,
    is_store,
    quote_code,
    walk_expressions,
)
from compilefix.syntax.templates import (
    Expression,
    build_expression,
    build_name,
    build_statements,
    substitute,
)
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.assumptions import Aspect
from compilefix.transforms.forks.regions import add_fork, add_fork_unless_proven
from compilefix.transforms.scalars.indexing import build_indexing
from compilefix.transforms.scalars.number_variables import find_shared_variable_uses
from compilefix.transforms.scalars.tensor_arithmetic import (
    ArithmeticTranslator,
    PromotedScalar,
    promote_variable,
)

ZEROS = {"builtins.float": 0.0, "builtins.int": 0, "builtins.bool": False}
MPS_DEVICE = r"""["']mps["':]|\.mps\b"""


class ScalarPromotion:
    """The edits in one function. `known` holds the expressions that are tensors from now on."""

    def __init__(
        self, draft: Draft, known: Mapping[ast.expr, PromotedScalar] | None = None
    ) -> None:
        self.draft, self.scope = draft, draft.scope
        self._known = dict(known or {})
        self._suits_eager = known is None
        self._rewritten: set[ast.expr] = set()
        self._loops: list[ast.AST] = []
        """Those that carry a number from one iteration to the next, and so go inside the fork."""
        self._replacements: dict[ast.expr, ast.expr] = {}
        self._setup: list[ast.stmt] = []
        """The statements that precede the current one."""
        self._hoisted: list[ast.expr] = []

    def promote_uses(self, *starts: ast.expr, also_edited: Sequence[ast.AST] = ()) -> None:
        """Rewrite the arithmetic around each of `starts`, and all that its result reaches."""
        pending = list(starts)
        while pending:  # in source order, so that each variable is known when it is read
            pending.sort(key=Span.from_node)
            number = get_enclosing_arithmetic(self.scope, pending.pop(0))
            if number not in self._rewritten:
                self._rewritten.add(number)
                pending += self._rewrite_number(number)
        self.draft.assume(*sorted(self._rewritten, key=Span.from_node))
        write_region = add_fork_unless_proven if self._suits_eager else add_fork
        write_region(self.draft, [*self._rewritten, *self._loops, *also_edited])

    def _rewrite_number(self, number: ast.expr) -> list[ast.Name]:
        """Return the reads of the variable that takes `number`, which are still to be rewritten."""
        scope, translator = self.scope, ArithmeticTranslator(self.draft, self._known)
        scalar = translator.translate(number)
        assert scalar
        self._setup, self._hoisted = translator.setup, []
        node, code = number, scalar.code
        if (reads := find_exclusive_reads(scope, number)) is not None:
            self._known |= {read: self._read_variable(read, scalar) for read in reads}
        elif reads := self._promote_shared_variable(number, scalar):
            code = scalar.double_code if self._known[reads[0]].is_float else scalar.wide_code
        else:
            node, code = self._rewrite_use(number, scalar)
        generated = (part for part in walk_expressions(code, *self._setup) if is_generated(part))
        uses_float64 = any(get_method_name(part) == "double" for part in generated)
        if uses_float64 and scope.project.find_code(MPS_DEVICE):
            raise RewriteDeclinedError(
                "Python computes in float64, which the project's MPS device lacks"
            )
        if self._setup:
            require_hoistable(scope, min([number, *self._hoisted], key=Span.from_node))
            self.draft.insert_before(scope.get_statement(number), self._setup)
        self._replace(node, code)
        traced = [read for read in reads or () if not is_eager_only(scope, read)]
        self._suits_eager &= len(traced) == len(reads or ())
        return traced

    def _read_variable(self, read: ast.Name, scalar: PromotedScalar) -> PromotedScalar:
        return replace(scalar, code=bind_generated_variable(self.scope, read.id, scalar.code))

    def _promote_shared_variable(self, number: ast.expr, scalar: PromotedScalar) -> list[ast.Name]:
        """Return the reads of a variable that takes `number` and other numbers, as a sum does."""
        scope = self.scope
        uses = find_shared_variable_uses(scope, number) or []
        reads = [use for use in uses if not is_store(use)]
        if not (reads and all(is_observed_number(scope, read) for read in reads)):
            return []
        updates = [u for u in scope.find_nodes(ast.AugAssign) if u.target in uses]
        if not all(isinstance(update.op, ast.Add | ast.Sub) for update in updates):
            raise RewriteDeclinedError(f"{reads[0].id} is updated by more than adding to it")
        is_alias = (
            scope.get_assignment_target(number)
            and not isinstance(number, ast.BinOp)
            and any(name in self._known for name in find_names(number))
        )
        if updates and (is_alias or any(map(scope.get_assignment_target, reads))):
            raise RewriteDeclinedError(
                f"another variable would see the later additions to {reads[0].id}"
            )
        outers = (outer for use in uses for outer in scope.get_ancestors(use))
        self._loops += [outer for outer in outers if isinstance(outer, ast.For | ast.While)]
        self._suits_eager = False
        values = (*reads, *(update.value for update in updates))
        is_float = scalar.is_float or not all(is_observed_integer(scope, v) for v in values)
        for read in reads:
            code = promote_variable(read, is_float).code
            self._known[read] = replace(
                scalar, code=code, is_float=is_float, is_wide=True, may_be_integer=is_float
            )
        return reads

    def _replace(self, node: ast.expr, code: Expression) -> None:
        self._replacements[node] = build_expression(code)
        self.draft.replace(node, self._replacements[node])

    def _rewrite_use(self, number: ast.expr, scalar: PromotedScalar) -> tuple[ast.expr, ast.expr]:
        """Return the expression to replace where `number` is consumed, and its new code."""
        scope, draft = self.scope, self.draft
        if is_truth_tested(scope, number):
            return number, scalar.code
        if not scalar.is_float and (indexing := build_indexing(draft, number, scalar.wide_code)):
            self._suits_eager = False  # on a GPU, an index out of range would not raise IndexError
            return indexing
        if factory := find_filled_factory(scope, number):
            types = {value.type for value in scope.get_observations(number)}
            infers_dtype = get_method_name(factory) in ("full", "tensor") and not get_keyword(
                factory, "dtype"
            )
            if len(types) != 1 or (infers_dtype and scalar.may_be_integer):
                raise RewriteDeclinedError("the dtype would depend on the kind of number")
            zero = ast.Constant(ZEROS[types.pop()])
            blank = substitute(factory, lambda part: zero if part is number else None)
            return factory, build_expression(t"{blank}.fill_({scalar.code})")
        return self._rewrite_operand(number, scalar)

    def _rewrite_operand(
        self, number: ast.expr, scalar: PromotedScalar
    ) -> tuple[ast.expr, ast.expr]:
        scope, user = self.scope, get_user(self.scope, number)
        other, keeps_dtype = find_tensor_operand(scope, number)
        dtypes, is_scaling = get_observed_dtypes(scope, other), is_factor(scope, number)
        _require_compatible_operand(scope, number, scalar, other)
        if is_scaling and isinstance(user, ast.BinOp) and is_float_scalar(scope, other):
            tensor = self._name_operand(other, number)
            return user, build_scaled_scalar(user, other, tensor, scalar.code)
        if not is_scaling:  # the helper for a factor takes any operand
            self.draft.assume(other)
        elif scalar.may_be_integer and get_operation(scope, user).name != "div":
            self.draft.assume(other, aspects=Aspect.DTYPE)
        code: Expression = scalar.code
        if dtypes == {"float64"} and any(p in self._known for p in ast.walk(other)):
            code = scalar.double_code
        elif isinstance(user, ast.Assign) and not is_pure(other):
            raise RewriteDeclinedError(
                f"it needs the dtype of {quote_code(other)}, which has no name"
            )
        elif (
            isinstance(user, ast.Assign) or get_method_name(user) == "lerp"
        ):  # these do not convert
            code = t"{code}.to({self._name_operand(other, number)}.dtype)"
        elif is_scaling or (scalar.is_float and not keeps_dtype):
            # With another operand of rank 0, the wider dtype would win.
            code = t"helpers.convert_scalar({code}, {self._name_operand(other, number)})"
        return number, build_expression(code)

    def _name_operand(self, other: ast.expr, number: ast.expr) -> ast.expr:
        """Return code for the value of `other` that does not compute it a second time."""
        if isinstance(other, ast.Name) or (is_pure(other) and not isinstance(other, ast.BinOp)):
            return other
        is_earlier = Span.from_node(other) < Span.from_node(number)
        is_pending = not is_earlier and any(part in self._known for part in ast.walk(other))
        if is_pending or not can_hoist(self.scope, other):
            if is_pure(other) and not is_pending:
                return other
            raise RewriteDeclinedError(
                f"it needs the dtype of {quote_code(other)}, which has no name"
            )
        name = self.draft.create_variable("total", "operand")
        value = self._replacements.get(other) or substitute(other, self._replacements.get)
        index = 0 if is_earlier else len(self._setup)
        self._setup[index:index] = build_statements(t"{name} = {value}")
        self._hoisted.append(other)
        self._replace(other, build_name(name))
        return build_name(name)


def is_float_scalar(scope: Scope, node: ast.expr) -> bool:
    """Return whether `node` is proven to be a float tensor, and was observed with rank 0."""
    fact = prove_tensor(scope, node)
    return bool(fact and fact.is_floating) and get_observed_rank(scope, node) == 0


def build_scaled_scalar(
    product: ast.BinOp, operand: ast.expr, tensor: ast.expr, factor: ast.expr
) -> ast.expr:
    """Return `product` for `tensor` in place of its `operand`, and `factor` in place of the other.

    In float64, a factor above 65504 does not overflow where `tensor` is float16.
    """
    wide = build_expression(t"{tensor}.double()")
    left, right = (wide, factor) if operand is product.left else (factor, wide)
    return build_expression(t"{ast.BinOp(left, product.op, right)}.type_as({tensor})")


def _require_compatible_operand(
    scope: Scope, number: ast.expr, scalar: PromotedScalar, other: ast.expr
) -> None:
    dtypes, code = get_observed_dtypes(scope, other), quote_code(other)
    is_bound = get_method_name(get_user(scope, number)).startswith(("clamp", "clip"))
    if is_bound and carries_gradient(scope, other):
        raise RewriteDeclinedError(
            "at a bound that is a tensor, clamp has another gradient than at a number"
        )
    if is_on_default_device(scope, resolve_value(scope, other)):
        raise RewriteDeclinedError(f"{code} is on the CPU, and the number's tensor may not be")
    if "float16" in dtypes:
        raise RewriteDeclinedError(
            "as a tensor, the number would be rounded to float16 and could overflow"
        )
    if not is_observed_floating(scope, other) and (scalar.is_float or dtypes != {"int64"}):
        raise RewriteDeclinedError(f"it would change the dtype that {code} computes in")
