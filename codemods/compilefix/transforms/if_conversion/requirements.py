"""When `torch.where` may select between two values in place of a branch."""

import ast
from collections.abc import Collection, Sequence
from itertools import product

from compilefix.analysis.rows import get_rows
from compilefix.dataflow.aliases import (
    find_aliases,
    find_live_aliases,
    find_mutated_arguments,
    find_mutated_values,
    get_view_base,
    is_mutated,
    is_new_tensor,
    may_alias_input,
    may_escape,
)
from compilefix.dataflow.definitions import (
    find_definitions,
    find_live_uses,
    find_uses,
    get_bound_value,
    resolve_value,
    walk_through_variables,
)
from compilefix.dataflow.effects import require_speculatable
from compilefix.dataflow.facts import is_infinity
from compilefix.dataflow.gradients import (
    carries_gradient,
    find_gradient_leaves,
    find_gradient_sources,
    has_finite_derivative,
)
from compilefix.dataflow.numbers import accepts_tensor
from compilefix.dataflow.observations import get_observed_rank
from compilefix.dataflow.operations import get_operation, is_factory_result
from compilefix.dataflow.selections import find_broadcast_sources
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.protocol.allowances import Allowance
from compilefix.source.file import Span
from compilefix.syntax.nodes import (
    get_assignments,
    get_child_expressions,
    get_last_name,
    is_literal,
    is_name,
    is_same_code,
    quote_code,
    walk_expressions,
)
from compilefix.torch_model.operators import Trait
from compilefix.torch_model.types import NUMBERS, TENSOR
from compilefix.transforms.draft import Draft
from compilefix.transforms.if_conversion.guarded_writes import parse_masked_write


class NanGradientError(RewriteDeclinedError):
    """`steps` precede a branch, and may turn a zero cotangent into NaN."""

    def __init__(self, steps: frozenset[ast.expr]) -> None:
        super().__init__("the side that is not taken could send NaN gradients into earlier steps")
        self.steps = steps


def require_alike(
    scope: Scope, nodes: Sequence[ast.expr], uses: Sequence[ast.expr], is_reduced: bool = False
) -> None:
    """Decline unless `nodes` have one shape and dtype. At `uses`, a number becomes a tensor."""
    listing = " and ".join(dict.fromkeys(map(quote_code, nodes)))
    types = {name for node in nodes for name in _get_types(scope, node)}
    if TENSOR not in types or types - {TENSOR, *NUMBERS}:
        raise RewriteDeclinedError(f"{listing} were not all seen to be tensors")
    tensors = [node for node in nodes if TENSOR in _get_types(scope, node)]
    samples = [next(v for v in scope.get_observations(n) if v.type == TENSOR) for n in tensors]
    if any(get_rows(scope, node) for node in tensors):
        raise RewriteDeclinedError(f"the sizes of {listing} depend on the data")
    ranks = {get_observed_rank(scope, node) for node in tensors}
    sources = {frozenset(find_broadcast_sources(scope, node)) for node in tensors}
    shapes_differ = len(sources) > 1 and len({sample.shape for sample in samples}) > 1
    if (len(ranks) > 1 or shapes_differ) and not is_reduced:
        raise RewriteDeclinedError(f"{listing} have different shapes")
    dtypes = {sample.dtype or "" for sample in samples}
    if len(dtypes) > 1 or ("builtins.float" in types and "float" not in dtypes.pop()):
        raise RewriteDeclinedError(f"{listing} have different dtypes")
    takes_tensor = bool(uses) and all(accepts_tensor(scope, use) for use in uses)
    if types != {TENSOR} and not (samples[0].shape == () and takes_tensor):
        raise RewriteDeclinedError(
            f"one of {listing} is a Python number, and would become a tensor"
        )


def _get_types(scope: Scope, node: ast.expr) -> set[str]:
    if is_literal(node):
        return {f"builtins.{type(ast.literal_eval(node)).__name__}"}
    return {value.type for value in scope.get_observations(node)} or {"unknown"}


def allow_copy(draft: Draft, nodes: Sequence[ast.expr], uses: Sequence[ast.expr]) -> None:
    """`torch.where` copies those of `nodes` that the branch passed on to `uses` unchanged."""
    scope = draft.scope
    bases = [get_view_base(scope, node) for node in nodes]
    shared = [b for b in bases if isinstance(b, ast.Name) or may_alias_input(scope, b)]
    mutated = {*find_mutated_values(scope), *find_mutated_arguments(scope)}
    for node, write in product(shared, mutated):
        is_later = Span.from_node(write) > Span.from_node(node) or scope.is_in_loop(node)
        if is_later and is_same_code(write, node) and not all(is_same_code(u, node) for u in uses):
            raise _make_aliasing_error(node)
    for use in (use for use in uses if use in mutated):
        assigned = (get_view_base(scope, a.value) for a in scope.find_nodes(ast.Assign))
        is_foreign = any(may_alias_input(scope, n) or not is_same_code(n, use) for n in shared)
        is_foreign |= any(_may_be_unknown_result(scope, base) for base in bases)
        if is_foreign or (shared and any(is_same_code(other, use) for other in assigned)):
            raise _make_aliasing_error(use)
    if any(_is_copy_observable(scope, node, uses) for node in shared) or any(
        _has_observable_alias(scope, node, uses) for node in nodes
    ):
        draft.allow(Allowance.COPIED_RESULT)


def _may_be_unknown_result(scope: Scope, node: ast.expr) -> bool:
    """An unknown call may return its argument, or a tensor that it retains."""
    definitions = find_definitions(scope, node) if isinstance(node, ast.Name) else ()
    values = filter(None, (node, *(get_bound_value(scope, d) for d in definitions)))
    return any(
        isinstance(call := get_view_base(scope, value), ast.Call)
        and not (is_new_tensor(scope, call) or is_factory_result(scope, call))
        for value in values
    )


def _has_observable_alias(scope: Scope, value: ast.expr, uses: Sequence[ast.expr]) -> bool:
    """Return whether `value` is assigned to a variable that passes it on apart from `uses`."""
    target = scope.get_assignment_target(value)
    if not isinstance(target, ast.Name):
        return False
    reads = (read for read in find_uses(scope, target) if read not in uses)
    aliases = [alias for read in reads for alias in find_aliases(scope, read)]
    is_held = any(
        may_escape(scope, alias) or (isinstance(alias, ast.Name) and alias.id != target.id)
        for alias in aliases
    )
    is_result_shared = any(may_escape(scope, use) for use in uses)
    is_written = any(is_mutated(scope, a) and not is_name(a, target.id) for a in aliases)
    return is_written or (is_held and is_result_shared)


def _make_aliasing_error(node: ast.expr) -> RewriteDeclinedError:
    name = ast.unparse(node)
    return RewriteDeclinedError(f"{name} is changed in place later, and another name may see that")


def _is_copy_observable(scope: Scope, source: ast.expr, uses: Sequence[ast.expr]) -> bool:
    """Return whether a write through `source` or through the result could miss the other."""
    is_result_shared = not uses or any(may_escape(scope, use) for use in uses)
    if may_alias_input(scope, source):
        return is_result_shared
    others = [read for read in find_live_aliases(scope, source) if read not in uses]
    later = [other for other in others if Span.from_node(other)[:2] >= _get_end(scope, source)]
    if any(may_escape(scope, other) for other in later):
        return True
    is_held = any(may_escape(scope, other) and not is_mutated(scope, other) for other in others)
    return is_result_shared and (is_held or bool(later))


def _get_end(scope: Scope, source: ast.expr) -> tuple[int, ...]:
    """Return the end of the statement of `source`, or the start of a loop that may repeat it."""
    loops = [o for o in scope.get_ancestors(source) if isinstance(o, ast.For | ast.While)]
    return (
        Span.from_node(loops[-1])[:2] if loops else Span.from_node(scope.get_statement(source))[2:]
    )


def allow_unused(
    draft: Draft,
    branch: ast.If | ast.expr,
    results: tuple[Sequence[ast.expr], Sequence[ast.expr]],
    masked_code: Sequence[ast.AST],
    merged_names: Collection[str] = (),
) -> None:
    """What only one side's `results` need gets a zero gradient when the other side is taken.

    The inputs of `masked_code` are masked, so it cannot turn that zero into NaN.
    """
    scope = draft.scope
    first, second = (find_gradient_sources(scope, side) for side in results)
    always_used = [*_find_later_result(scope, branch), *_find_other_operands(scope, branch)]
    shared = find_gradient_sources(scope, always_used, follows_branches=False) - {*merged_names}
    one_sided = find_gradient_leaves(scope, first) ^ find_gradient_leaves(scope, second)
    if one_sided - find_gradient_leaves(scope, shared):
        draft.allow(Allowance.ZERO_GRADIENTS)
    masked = set(walk_expressions(*masked_code))
    earlier = (first ^ second) - shared - masked
    steps = [s for s in earlier if isinstance(s, ast.expr) and not find_gradient_leaves(scope, [s])]
    singular = frozenset(step for step in steps if not has_finite_derivative(scope, step))
    test = branch.test if isinstance(branch, ast.If | ast.IfExp) else branch
    if singular or (find_gradient_leaves(scope, earlier) and _tests_for_nonfinite(scope, test)):
        raise NanGradientError(singular)


def allow_empty_writes(draft: Draft, guard: ast.If | ast.expr, body: list[ast.stmt]) -> None:
    """`body` writes by a mask, and is now to run when that mask is empty too."""
    scope = draft.scope
    for statement in body:
        write = parse_masked_write(statement)
        for part in write or [value for _, value in get_assignments(statement)]:
            require_speculatable(scope, part, with_layers=True)
        if write:
            _require_finite_gradients(scope, write.value, body)
            allow_unused(draft, guard, ([write.tensor, write.value], [write.tensor]), body)
            for name, _ in get_assignments(statement):
                uses = find_live_uses(scope, name.id, scope.get_statement(guard))
                allow_copy(draft, [write.tensor], uses)


def _require_finite_gradients(scope: Scope, value: ast.expr, body: list[ast.stmt]) -> None:
    """An empty write sends a zero cotangent through the steps of `body` that compute `value`."""
    sources = find_gradient_sources(scope, [value])
    for step in (node for node in walk_expressions(*body) if node in sources):
        operation = get_operation(scope, step)
        is_singular = operation.name and not has_finite_derivative(scope, step)
        has_elements = not any(_is_empty_without_rows(scope, part) for part in operation.operands)
        if is_singular and has_elements and carries_gradient(scope, step):
            raise RewriteDeclinedError(
                f"{quote_code(step)} could give NaN gradients when the mask selects nothing"
            )


def _is_empty_without_rows(scope: Scope, node: ast.expr) -> bool:
    """Return whether `node` has no elements when its mask selects nothing."""
    node = resolve_value(scope, node)
    if get_rows(scope, node):
        return True
    is_reduced = get_operation(scope, node).has(Trait.REDUCTION | Trait.METADATA | Trait.LOSS)
    parts = [] if is_reduced else get_child_expressions(node)
    return any(_is_empty_without_rows(scope, part) for part in parts)


def _find_other_operands(scope: Scope, node: ast.AST) -> list[ast.expr]:
    outer = scope.get_parent(node)
    if not isinstance(outer, ast.BinOp):
        return []
    return [outer.right if outer.left is node else outer.left, *_find_other_operands(scope, outer)]


def _find_later_result(scope: Scope, after: ast.AST) -> list[ast.expr]:
    """Return the one tensor that the function always returns below `after`."""
    match scope.find_nodes(ast.Return):
        case [ast.Return(value) as statement] if value and scope.is_always_evaluated(value):
            is_later = Span.from_node(statement)[:2] > Span.from_node(after)[2:]
            is_tensor = get_operation(scope, resolve_value(scope, value)).name
            return [value] if is_later and is_tensor else []
    return []


def _tests_for_nonfinite(scope: Scope, test: ast.expr) -> bool:
    return any(
        (get_last_name(part) or "").startswith(
            ("isnan", "isinf", "isfinite", "isposinf", "isneginf")
        )
        or is_infinity(scope, part)
        or (isinstance(part, ast.Compare) and is_same_code(part.left, part.comparators[0]))
        for part in walk_through_variables(scope, [test])
    )
