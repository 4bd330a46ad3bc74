"""Builds the tests that confine new code to the kinds of input that validation observed.

Dynamo and export evaluate them while tracing, so they cost nothing in a graph. Another input takes
the original code, and with it the graph break, in place of a wrong result.
"""

import ast
import itertools
from collections.abc import Hashable, Iterator, Sequence

from compilefix.dataflow.attributes import find_registered_buffers
from compilefix.dataflow.facts import have_same_shape
from compilefix.dataflow.observations import is_observed_floating
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.protocol.allowances import Allowance
from compilefix.protocol.observations import Value
from compilefix.syntax.nodes import get_child_expressions, get_conjuncts
from compilefix.syntax.templates import (
    Expression,
    build_conjunction,
    build_expression,
    build_keywords,
    build_name,
)
from compilefix.torch_model.types import ARRAY, NUMBERS, TENSOR
from compilefix.transforms.draft import Draft, Preconditions
from compilefix.transforms.forks.assumptions import Aspect, Assumption, InputCollector, RegionInput
from compilefix.transforms.forks.speculated_shapes import Axis, ShapeAnalysis

TESTABLE_TYPES = {
    *(f"builtins.{name}" for name in ("int", "float", "bool", "str", "list", "tuple", "range")),
    "torch.Size",
    "torch.device",
    ARRAY,
}
MAX_UNGROUPED_TESTS = 3
MAX_INLINE_TESTS = 7
"""With more tests of types, dtypes and ranks, a helper function makes the fork shorter."""


def build_guards(draft: Draft, region: Sequence[ast.stmt]) -> list[ast.expr]:
    """Consume the draft's preconditions, and return the tests to evaluate before `region`."""
    scope, pending = draft.scope, draft.preconditions
    draft.preconditions = Preconditions()
    shapes = _analyse_speculated_code(draft, pending.speculated_blocks)
    collector = InputCollector(scope, region, trusts_layers=bool(draft.allowances))
    for assumption in pending.assumptions:
        collector.add_assumption(assumption)
    ranked = {code for code, found in collector.inputs.items() if Aspect.RANK in found.aspects}
    shape_tests, compares_axes = _build_shape_tests(scope, shapes)
    needs_ranks = shapes.refers_to_axes or compares_axes
    for code, node in shapes.inputs.items():
        is_ranked = needs_ranks or not shapes.shapes[code]
        collector.add_assumption(Assumption(node, Aspect.ALL if is_ranked else Aspect.DTYPE))
    inputs = collector.inputs
    alike = [] if needs_ranks or pending.conditions else _find_alike_tensors(collector, ranked)
    guards = _build_type_tests(inputs, alike)
    guards.append(_build_same_shape_test(scope, [inputs[c].node for c in alike], collector))
    guards += shape_tests
    guards += [test for found in inputs.values() for test in _build_unit_axis_tests(found)]
    for condition in pending.conditions:
        collector.require_testable(condition)
    guards += pending.conditions
    nodes = shapes.inputs.values()
    if shapes.may_overflow_float16:
        guards += [t"{n}.dtype != torch.float16" for n in nodes if is_observed_floating(scope, n)]
    guards += [t"{shapes.inputs[code]}.numel() > 0" for code in sorted(shapes.nonempty_tensors)]
    guards += [t"not {node}.requires_grad" for node in nodes if _is_assumed_frozen(scope, node)]
    trees = [build_expression(guard) for guard in guards if guard is not None]
    distinct = {_describe_test(tree): tree for tree in trees}.values()
    # A group in parentheses stays on one line if the whole test has to be wrapped.
    is_short = sum(len(get_conjuncts(tree)) for tree in distinct) <= MAX_UNGROUPED_TESTS
    return [part for tree in distinct for part in (get_conjuncts(tree) if is_short else [tree])]


def _describe_test(test: ast.expr) -> Hashable:
    """`a == b` and `b == a` get the same description."""
    is_equality = isinstance(test, ast.Compare) and all(isinstance(op, ast.Eq) for op in test.ops)
    return frozenset(map(ast.unparse, get_child_expressions(test) if is_equality else [test]))


def _analyse_speculated_code(draft: Draft, blocks: Sequence[Sequence[ast.AST]]) -> ShapeAnalysis:
    analysis = ShapeAnalysis(draft.scope)
    try:
        for block in blocks:
            analysis.add_block(block)
    except RewriteDeclinedError as reason:
        draft.allow(Allowance.SKIPPED_CODE, str(reason))
        return ShapeAnalysis(draft.scope)
    return analysis


def _find_alike_tensors(collector: InputCollector, ranked: set[str]) -> list[str]:
    """Elementwise code is right at any rank, as long as its tensors have one shape."""
    shapes = {
        code: {value.shape for value in found.observed}
        for code, found in collector.inputs.items()
        if code in ranked and any(value.shape for value in found.observed)
    }
    is_one_shape = len({shape for some in shapes.values() for shape in some}) == 1
    has_axes = any(Aspect.UNIT_AXES in found.aspects for found in collector.inputs.values())
    return list(shapes) if collector.is_elementwise and is_one_shape and not has_axes else []


def _build_same_shape_test(
    scope: Scope, tensors: list[ast.expr], collector: InputCollector
) -> Expression | None:
    shapes = [build_expression(t"{tensor}.shape") for tensor in tensors]
    shapes = shapes[:1] if have_same_shape(scope, *tensors) else shapes
    operators: list[ast.cmpop] = [ast.Eq() for _ in shapes[1:]]
    if shapes and collector.has_selection:
        shapes, operators = [*shapes, ast.Tuple([])], [*operators, ast.NotEq()]
    return ast.Compare(shapes[0], operators, shapes[1:]) if operators else None


def _build_shape_tests(scope: Scope, analysis: ShapeAnalysis) -> tuple[list[Expression], bool]:
    """Return the tests of `equal_axes`, and whether one of them refers to a single axis."""

    def get_tensors(pair: tuple[Axis, Axis]) -> tuple[str, str]:
        return pair[0].tensor, pair[1].tensor

    def build_size(axis: Axis) -> Expression:
        tensor = analysis.inputs.get(axis.tensor)
        return t"{tensor}.shape[{axis.index}]" if tensor else ast.Constant(axis.size)

    tests: list[Expression] = []
    compares_axes = False
    pairs = sorted({(max(pair), min(pair)) for pair in analysis.equal_axes})
    for (first, second), group in itertools.groupby(sorted(pairs, key=get_tensors), get_tensors):
        axes = list(group)
        all_axes = itertools.zip_longest(analysis.shapes[first], analysis.shapes.get(second, ()))
        if axes != list(all_axes):
            tests += [t"{build_size(one)} == {build_size(other)}" for one, other in axes]
            compares_axes = True
        elif not have_same_shape(scope, analysis.inputs[first], analysis.inputs[second]):
            tests.append(t"{analysis.inputs[first]}.shape == {analysis.inputs[second]}.shape")
    return tests, compares_axes


def _build_unit_axis_tests(found: RegionInput) -> Iterator[Expression]:
    shapes = [value.shape or () for value in found.observed]
    if Aspect.UNIT_AXES in found.aspects and len(set(map(len, shapes))) == 1:
        for index, sizes in enumerate(zip(*shapes, strict=True)):
            if set(sizes) == {1}:
                yield t"{found.node}.shape[{index}] == 1"


def _is_assumed_frozen(scope: Scope, node: ast.expr) -> bool:
    """Another configuration may train the attribute, whose gradient would be zero and not None."""
    name, observed = scope.get_own_attribute(node), scope.get_observations(node)
    if not name or any(value.is_trainable for value in observed):
        return False
    init = scope.owner.get_method("__init__") if scope.owner else None
    is_buffer = init and any(map(init.is_always_evaluated, find_registered_buffers(init, name)))
    return not is_buffer and is_observed_floating(scope, node)


def _build_type_tests(inputs: dict[str, RegionInput], alike: list[str]) -> list[Expression | None]:
    tests = [_build_type_test(found, code in alike, False) for code, found in inputs.items()]
    count = sum(len(get_conjuncts(build_expression(test))) for test in tests if test)
    if count > MAX_INLINE_TESTS and len(list(filter(None, tests))) < count - 2:
        return [_build_type_test(found, code in alike, True) for code, found in inputs.items()]
    return tests


def _build_type_test(
    found: RegionInput, has_any_rank: bool, uses_helper: bool
) -> Expression | None:
    """Return a disjunction over the observed kinds; None if the type needs or allows no test."""
    subject = _build_safe_read(found.node) if found.may_be_missing else found.node
    aspects = found.aspects & ~Aspect.RANK if has_any_rank else found.aspects
    is_tensor = found.is_proven_tensor and not found.may_be_missing
    kinds = [
        [_build_helper_test(subject, value, aspects)]
        if uses_helper and aspects and value.type == TENSOR
        else _build_kind_tests(subject, value, aspects, is_tensor)
        for value in found.observed
    ]
    if not all(kinds):
        return t"{subject} is not None" if found.may_be_missing else None
    tests = list({ast.unparse(test): test for test in map(build_conjunction, kinds)}.values())
    return ast.BoolOp(ast.Or(), tests) if tests[1:] else tests[0]


def _build_helper_test(subject: ast.expr, value: Value, aspects: Aspect) -> Expression:
    dtype = "builtins.float" if "float" in (value.dtype or "") else str(value.dtype)
    rank = ast.Constant(len(value.shape or ())) if Aspect.RANK in aspects else None
    options = [build_name(dtype)] if Aspect.DTYPE in aspects else []
    return t"helpers.is_tensor({subject}, {options}, {build_keywords(ndim=rank)})"


def _build_kind_tests(
    subject: ast.expr, value: Value, aspects: Aspect, is_tensor: bool
) -> list[Expression]:
    if value.type == TENSOR:
        tests: list[Expression] = [] if is_tensor else [t"torch.is_tensor({subject})"]
        if Aspect.DTYPE in aspects:
            is_float = "float" in (value.dtype or "")
            tests.append(
                t"{subject}.is_floating_point()"
                if is_float
                else t"{subject}.dtype == {value.dtype}"
            )
        if Aspect.RANK in aspects:
            tests.append(t"{subject}.ndim == {len(value.shape or ())}")
        return tests
    if value.type == "builtins.NoneType":
        return [t"{subject} is None"]
    if value.type not in TESTABLE_TYPES:
        return []
    types = [value.type]
    if value.type in NUMBERS and Aspect.DTYPE not in aspects:
        types = list(NUMBERS)
    elif value.type == "builtins.int" and isinstance(subject, ast.Name):
        types.append("torch.SymInt")  # export passes a dynamic size as one
    names: list[ast.expr] = list(map(build_name, types))
    return [t"isinstance({subject}, {ast.Tuple(names) if names[1:] else names[0]})"]


def _build_safe_read(node: ast.expr) -> ast.expr:
    if not isinstance(node, ast.Attribute):
        return node
    return build_expression(t"getattr({_build_safe_read(node.value)}, {node.attr!r}, None)")
