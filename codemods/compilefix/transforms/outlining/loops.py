"""Moves a data-dependent loop that only writes into local tensors into a custom operator."""

import ast
from dataclasses import dataclass

from compilefix.analysis.conditions import depends_on_values
from compilefix.dataflow.aliases import find_mutated_values
from compilefix.dataflow.definitions import find_live_uses, resolve_value
from compilefix.dataflow.effects import is_pure_call
from compilefix.dataflow.operations import get_operation, split_call
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.source.file import Span
from compilefix.syntax.nodes import find_names, get_keyword, get_last_name, is_name, is_store
from compilefix.syntax.templates import build_if, build_name
from compilefix.torch_model.operators import Trait, get_traits, has_trait
from compilefix.torch_model.types import TENSOR
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.assumptions import Aspect
from compilefix.transforms.forks.mode_tests import COMPILE_ONLY
from compilefix.transforms.forks.regions import build_fork_test
from compilefix.transforms.outlining.operators import PASSABLE, define_operator

SIMPLE_STATEMENTS = (
    ast.Assign | ast.AugAssign | ast.If | ast.For | ast.Break | ast.Continue | ast.Pass
)


@dataclass(frozen=True)
class LoopRegion:
    loop: ast.For
    prologue: list[ast.stmt]
    """The earlier assignments of data-dependent size that only `loop` reads."""
    input_types: dict[str, str]
    written: list[str]


def find_loop_region(scope: Scope, loop: ast.For) -> LoopRegion | None:
    """Return the code to outline, if `loop` depends on tensor values and can be outlined."""
    prologue = _find_prologue(scope, loop)
    tests = (node.test for node in ast.walk(loop) if isinstance(node, ast.If))
    has_dynamic_length = prologue or _has_dynamic_shape(scope, loop.iter)
    if not (has_dynamic_length or any(depends_on_values(scope, test) for test in tests)):
        return None
    statements = [*prologue, loop]
    if not all(_is_exact_computation(scope, statement) for statement in statements):
        return None
    if (types := _get_input_types(scope, statements)) is None:
        return None
    nodes = {node for statement in statements for node in ast.walk(statement)}
    written = []
    for mutated in (node for node in find_mutated_values(scope) if node in nodes):
        if not isinstance(mutated, ast.Name):
            return None
        if types.get(mutated.id) == TENSOR and is_unshared_allocation(scope, mutated, loop):
            written.append(mutated.id)
        elif not _is_counter(scope, mutated.id):
            return None
    read_only = (name for name, kind in types.items() if kind == TENSOR and name not in written)
    if not written or any(_may_be_floating(scope, name) for name in read_only):
        return None
    return LoopRegion(loop, prologue, types, list(dict.fromkeys(written)))


def outline_loop(region: LoopRegion, draft: Draft) -> str:
    draft.require_torch((2, 8), "operators that run Python cannot be kept out of CUDA graphs")
    loop, types, written = region.loop, region.input_types, region.written
    statements = [*region.prologue, loop]
    operator_name = define_operator(draft, f"_fill_{written[0]}", types, statements, written)
    for statement in region.prologue:
        draft.remove(statement)
    for variable in types:
        if variable not in written:
            _assume_type(draft, variable, loop)
    test = build_fork_test(draft, [loop], COMPILE_ONLY)
    assert test
    call = t"{operator_name}({list(map(build_name, types))})"
    draft.replace_statement(loop, build_if(test, call, statements))
    return "compiled runs call an operator that holds the loop"


def is_unshared_allocation(scope: Scope, tensor: ast.Name, loop: ast.stmt) -> bool:
    """Return whether `tensor` comes from a factory, and has no gradient and no alias at `loop`.

    The elements of an expanded tensor alias each other.
    """
    value = resolve_value(scope, tensor)
    operation = get_operation(scope, value)
    while operation.has(Trait.RESHAPE | Trait.CAST) or operation.name in ("detach", "repeat"):
        if operation.name in ("expand", "expand_as", "broadcast_to"):
            return False
        value = operation.operands[0]
        operation = get_operation(scope, value)
    is_unread = all(
        Span.from_node(read) > Span.from_node(loop) for read in scope.find_reads(tensor.id)
    )
    is_allocated = isinstance(value, ast.Call) and not get_keyword(value, "requires_grad")
    return is_allocated and operation.has(Trait.FACTORY) and is_unread


def _has_dynamic_shape(scope: Scope, node: ast.AST) -> bool:
    """Return whether `node` has a call such as `nonzero` or `unique`."""
    calls = [part for part in ast.walk(node) if isinstance(part, ast.Call)]
    names = (n for c in calls for n in (get_last_name(c.func), get_operation(scope, c).name))
    return any(Trait.DYNAMIC_SHAPE | Trait.EXACT in get_traits(name) for name in names)


def _find_prologue(scope: Scope, loop: ast.For) -> list[ast.stmt]:
    block, loop_names = scope.get_block(loop), set(find_names(loop))
    prologue: list[ast.stmt] = []
    for index, statement in enumerate(earlier := block[: block.index(loop)]):
        if isinstance(statement, ast.Assign) and _has_dynamic_shape(scope, statement.value):
            is_read_only_in_loop = all(
                scope.bindings.get(name.id) == [name]
                and loop_names.issuperset(scope.find_reads(name.id))
                for target in statement.targets
                for name in find_names(target)
            )
            if is_read_only_in_loop and _can_move_past(scope, statement, earlier[index + 1 :]):
                prologue.append(statement)
    return prologue


def _can_move_past(scope: Scope, statement: ast.Assign, following: list[ast.stmt]) -> bool:
    operands = {name.id for name in find_names(statement.value)}
    return all(
        isinstance(other, ast.Assign)
        and all(isinstance(t, ast.Name) and t.id not in operands for t in other.targets)
        and _is_exact_computation(scope, other)
        for other in following
    )


def _is_exact_computation(scope: Scope, statement: ast.stmt) -> bool:
    """Decides by the names of the operators, because the statement may never have run."""
    for node in ast.walk(statement):
        if isinstance(node, ast.stmt) and not isinstance(node, SIMPLE_STATEMENTS):
            return False
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            return False
        if isinstance(node, ast.Call):
            name, _ = split_call(scope, node)
            is_exact = not name or has_trait(name, Trait.EXACT | Trait.CAST)
            if not (is_exact and is_pure_call(scope, node)):
                return False
    return True


def _get_input_types(scope: Scope, statements: list[ast.stmt]) -> dict[str, str] | None:
    """Return None if an input cannot be passed to an operator, or a variable is live afterwards."""
    loop, names = statements[-1], [name for s in statements for name in find_names(s)]
    assigned = {name.id for name in names if is_store(name)}
    if any(find_live_uses(scope, name, loop) for name in assigned):
        return None
    types = {}
    for name in sorted(names, key=Span.from_node):
        outside = [b for b in scope.bindings.get(name.id, ()) if b not in names]
        earlier = [binding for binding in outside if Span.from_node(binding) < Span.from_node(loop)]
        if not scope.get_qualified_name(name) and (earlier or name.id not in assigned):
            if not (kind := _get_entry_type(scope, name.id, earlier, loop)):
                return None
            types[name.id] = kind
    return types


def _find_occurrences(scope: Scope, name: str) -> list[ast.AST]:
    """Return the nodes at which a run may have observed the variable `name`."""
    values = (scope.get_assigned_value(b) or b for b in scope.bindings.get(name, ()))
    return [*scope.find_reads(name), *values]


def _get_entry_type(scope: Scope, name: str, earlier: list[ast.AST], loop: ast.stmt) -> str | None:
    """Return the type of `name` at the start of `loop`, if it is always bound there."""
    if not any(
        isinstance(b, ast.arg) or scope.dominates(scope.get_statement(b), loop) for b in earlier
    ):
        return None
    is_final = earlier == scope.bindings[name]
    nodes = [
        n
        for n in _find_occurrences(scope, name)
        if is_final or Span.from_node(n) < Span.from_node(loop)
    ]
    types = {value.type for node in nodes for value in scope.get_observations(node)}
    types |= {f"builtins.{type(n.value).__name__}" for n in nodes if isinstance(n, ast.Constant)}
    return types.pop() if len(types) == 1 and types <= {*PASSABLE} else None


def _may_be_floating(scope: Scope, name: str) -> bool:
    """Integers and bools have no gradients, and autocast does not convert them."""
    nodes = _find_occurrences(scope, name)
    dtypes = {value.dtype or "" for node in nodes for value in scope.get_observations(node)}
    return any("float" in dtype or "complex" in dtype for dtype in dtypes)


def _is_counter(scope: Scope, name: str) -> bool:
    """Return whether `name += ...` cannot be a write into another tensor."""
    updates = [u.target for u in scope.find_nodes(ast.AugAssign) if is_name(u.target, name)]
    values = (scope.get_assigned_value(b) for b in scope.bindings.get(name, ()) if b not in updates)
    return bool(updates) and all(isinstance(value, ast.Constant) for value in values)


def _assume_type(draft: Draft, variable: str, loop: ast.stmt) -> None:
    """The operator's schema fixes the type of `variable`, and passes no gradient to it."""
    scope = draft.scope
    expressions = (n for n in _find_occurrences(scope, variable) if isinstance(n, ast.expr))
    earlier = (b for b in scope.bindings[variable] if Span.from_node(b) < Span.from_node(loop))
    if witness := next(filter(scope.get_observations, expressions), None):
        draft.assume(witness, aspects=Aspect.DTYPE, variable=variable)
    elif not all(isinstance(scope.get_assigned_value(b), ast.Constant) for b in earlier):
        raise RewriteDeclinedError(f"cannot test the type of `{variable}`, which no run has read")
