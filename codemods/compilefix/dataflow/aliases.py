"""Which expressions may share a tensor's memory, and which may modify or retain it."""

import ast
from collections.abc import Iterator

from compilefix.dataflow.attributes import is_allocating_layer, is_never_in_place, may_return_input
from compilefix.dataflow.definitions import (
    Definition,
    find_definitions,
    find_uses,
    get_bound_value,
    get_variable_value,
    resolve_value,
)
from compilefix.dataflow.operations import get_operation, get_user, has_in_place_flag, split_call
from compilefix.project.call_graph import find_reachable_scopes, resolve_function
from compilefix.project.project import cache_per_project
from compilefix.project.scope import Scope
from compilefix.source.file import Span
from compilefix.syntax.nodes import (
    find_names,
    get_arguments,
    get_keyword,
    get_last_name,
    get_method_name,
    has_unpacking,
    is_same_code,
    is_store,
    split_method_call,
)
from compilefix.torch_model.operators import Trait, has_trait, is_in_place

VIEW_PROPERTIES = frozenset({"data", "T", "mT", "real", "imag"})
READING_BUILTINS = ("builtins.len", "builtins.float", "builtins.int", "builtins.isinstance")


def get_viewed_operand(scope: Scope, node: ast.AST) -> ast.expr | None:
    """Return the operand whose memory the result of `node` may share."""
    match node:
        case ast.Subscript(tensor):
            return tensor
        case ast.Attribute(tensor, name) if name in VIEW_PROPERTIES:
            return tensor
        case ast.Call():
            name, operands = split_call(scope, node)
            if operands and has_trait(name or get_last_name(node.func), Trait.MAY_ALIAS):
                is_builtin = (scope.get_qualified_name(node.func) or "").startswith("builtins.")
                return None if is_builtin else operands[0]
    return None


def get_view_base(scope: Scope, node: ast.expr) -> ast.expr:
    """Return the `x` of `x[0].view(-1)`."""
    while operand := get_viewed_operand(scope, node):
        node = operand
    return node


def is_new_tensor(scope: Scope, node: ast.expr) -> bool:
    """Return whether evaluating `node` allocates memory that nothing else refers to."""
    if isinstance(node, ast.Call) and is_allocating_layer(scope, node.func):
        return True
    if operand := get_viewed_operand(scope, node):
        return is_new_tensor(scope, operand)
    is_operator = isinstance(node, ast.BinOp | ast.Compare | ast.UnaryOp)
    return is_operator or get_operation(scope, node).has(Trait.RETURNS_TENSOR)


def find_aliases(scope: Scope, node: ast.expr) -> list[ast.expr]:
    """Return `node`, and the expressions of the function that may get its memory from it."""
    found = [node]
    for alias in found:
        found += [new for new in _find_derived(scope, alias) if new not in found]
    return found


def _find_derived(scope: Scope, node: ast.expr) -> Iterator[ast.expr]:
    user = get_user(scope, node)
    holders = ast.IfExp | ast.BoolOp | ast.Tuple | ast.List | ast.Dict | ast.NamedExpr
    if isinstance(user, ast.expr) and (
        isinstance(user, holders) or get_viewed_operand(scope, user) is node
    ):
        yield user
    match user:
        case ast.Assign(targets, value) if value is node:
            pass
        case (
            ast.AnnAssign(target)
            | ast.NamedExpr(target)
            | ast.For(target)
            | ast.comprehension(target)
        ) if target is not node:
            targets = [target]
        case _:
            return
    for variable in (name for target in targets for name in find_names(target) if is_store(name)):
        for use in find_uses(scope, variable):
            yield use
            if is_store(use):  # `x += 1` keeps the tensor
                yield from find_uses(scope, use)


def is_mutated(scope: Scope, node: ast.expr) -> bool:
    """Return whether `node` itself is the target of an in-place operation."""
    match parent := scope.get_parent(node):
        case ast.AugAssign(target) | ast.Subscript(target, _, ast.Store()):
            return target is node
        case ast.Attribute(_, name):
            return is_in_place(name) and not scope.get_qualified_name(node)
        case ast.keyword("out"):
            return True
        case ast.Call(function, [first, *_]) if first is node:
            receiver = (split_method_call(parent) or [None])[0]
            is_function = not receiver or scope.resolve_symbol(receiver) is not None
            is_in_place_layer = any(v.is_in_place for v in scope.get_observations(function))
            has_flag = is_in_place_layer or has_in_place_flag(scope, parent)
            return has_flag or (is_function and is_in_place(get_last_name(function)))
    return False


@cache_per_project
def find_mutated_values(scope: Scope) -> list[ast.expr]:
    """Return each variable or attribute whose tensor the function modifies in place."""
    candidates: list[ast.expr] = [update.target for update in scope.find_nodes(ast.AugAssign)]
    candidates += [item.value for item in scope.find_nodes(ast.Subscript) if is_store(item)]
    for call in scope.find_nodes(ast.Call):
        receiver = (split_method_call(call) or [None])[0]
        candidates += filter(None, [receiver, *call.args[:1], get_keyword(call, "out")])
    return [get_view_base(scope, node) for node in candidates if is_mutated(scope, node)]


def find_mutated_arguments(scope: Scope) -> list[ast.expr]:
    """Return the arguments of those functions of the project that may modify an argument."""
    return [
        get_view_base(scope, argument)
        for call in scope.find_nodes(ast.Call)
        if (callee := resolve_function(scope, call.func))
        and any(
            isinstance(mutated, ast.Name) and may_alias_input(other, mutated)
            for other in find_reachable_scopes([callee])
            for mutated in find_mutated_values(other)
        )
        for argument in get_arguments(call)
    ]


def may_be_mutated(scope: Scope, node: ast.expr) -> bool:
    """Return whether the function modifies `node` in place, directly or through an alias."""
    return any(is_mutated(scope, alias) for alias in find_aliases(scope, node))


def is_mutated_by_name(scope: Scope, node: ast.expr) -> bool:
    """Return whether the function modifies in place anything with the same code as `node`."""
    others = find_mutated_values(scope)
    return any(other is not node and is_same_code(other, node) for other in others)


def may_alias_input(
    scope: Scope, node: ast.expr, visited: frozenset[Definition] = frozenset()
) -> bool:
    """Return whether `node` may share memory with an argument, an attribute or a global."""
    node = get_view_base(scope, node)
    if isinstance(node, ast.Call) and node.args and may_return_input(scope, node.func):
        return may_alias_input(scope, node.args[0], visited)
    if isinstance(node, ast.IfExp):
        return any(may_alias_input(scope, side, visited) for side in (node.body, node.orelse))
    if isinstance(node, ast.Call) and not get_operation(scope, node).name:
        callee = resolve_function(scope, node.func)
        if not callee or callee.node in visited:
            return False
        values = filter(None, (result.value for result in callee.find_nodes(ast.Return)))
        return any(may_alias_input(callee, value, visited | {callee.node}) for value in values)
    if not isinstance(node, ast.Name):
        return isinstance(node, ast.Attribute)
    if node.id not in scope.bindings:
        return True
    definitions = find_definitions(scope, node) - visited
    for definition in filter(None, definitions):
        if not isinstance(definition, ast.Name):
            return True
        binder = next(a for a in scope.get_ancestors(definition) if not isinstance(a, ast.Tuple))
        source = get_bound_value(scope, definition) or getattr(binder, "iter", None)
        source = definition if isinstance(binder, ast.AugAssign) else source
        source = source or getattr(binder, "value", None)
        if source and may_alias_input(scope, source, visited | definitions):
            return True
    return False


def is_returned_or_stored(scope: Scope, node: ast.expr) -> bool:
    """Return whether `node` or an alias of it is returned, yielded, stored or appended."""
    for user in (get_user(scope, alias) for alias in find_aliases(scope, node)):
        targets = user.targets if isinstance(user, ast.Assign) else []
        targets = [user.target] if isinstance(user, ast.AnnAssign) else targets
        is_stored = any(isinstance(target, ast.Attribute | ast.Subscript) for target in targets)
        if is_stored or isinstance(user, ast.Return | ast.Yield):
            return True
        if get_method_name(user) == "append":
            return True
    return False


def is_passed_on(scope: Scope, node: ast.expr) -> bool:
    """Extend `is_returned_or_stored` to arguments of the project's functions."""
    users = (get_user(scope, alias) for alias in find_aliases(scope, node))
    calls = (user for user in users if isinstance(user, ast.Call))
    return is_returned_or_stored(scope, node) or any(resolve_function(scope, c.func) for c in calls)


def may_escape(scope: Scope, node: ast.expr) -> bool:
    """Return whether `node` or an alias of it has any use other than a known read."""
    aliases = find_aliases(scope, node)
    return not all(_is_read(scope, alias, aliases) for alias in aliases)


def find_live_aliases(scope: Scope, node: ast.expr) -> list[ast.Name]:
    """Return the other reads of variables that may hold the memory of the variable `node`."""
    names = {node.id} if isinstance(node, ast.Name) else set()
    start = _get_allocation_end(scope, node)
    assignments = [a for a in scope.find_nodes(ast.Assign) if Span.from_node(a)[:2] >= start]
    for assignment in assignments * 2:  # twice, for a chain that is listed backwards
        base = get_view_base(scope, assignment.value)
        targets = {name.id for target in assignment.targets for name in find_names(target)}
        if isinstance(base, ast.Name) and names & {base.id, *targets}:
            names |= {base.id} if scope.get_statement(node) is assignment else {base.id, *targets}
    reads = (read for name in sorted(names) for read in scope.find_reads(name))
    return [read for read in reads if read is not node and Span.from_node(read)[:2] >= start]


def _get_allocation_end(scope: Scope, node: ast.expr) -> tuple[int, ...]:
    """Return the position before which no code can refer to the memory of the variable `node`."""
    value = get_variable_value(scope, node)
    is_allocated = value and not scope.is_in_loop(node) and is_new_tensor(scope, value)
    return Span.from_node(value)[2:] if is_allocated else (0, 0)


def may_call_write(scope: Scope, tensor: ast.expr, start: ast.expr, end: ast.AST) -> bool:
    """Return whether a call after `start`, up to the end of `end`, may write to `tensor`."""
    base = get_view_base(scope, tensor)
    is_attribute = isinstance(resolve_value(scope, base), ast.Attribute)
    reads = [node for node in scope.find_nodes(ast.Attribute) if is_same_code(node, base)]
    aliases = [a for r in (*reads, *find_live_aliases(scope, base)) for a in find_aliases(scope, r)]
    for call in scope.find_nodes(ast.Call):
        if not Span.from_node(start)[2:] < Span.from_node(call)[2:] <= Span.from_node(end)[2:]:
            continue
        is_helper = get_operation(scope, call).name
        if is_attribute and resolve_function(scope, call.func) and not is_helper:
            return True
        if any(a in aliases and not _is_read(scope, a, aliases) for a in get_arguments(call)):
            return True
    return False


def _is_read(scope: Scope, node: ast.expr, aliases: list[ast.expr]) -> bool:
    if is_mutated(scope, node):
        return False
    match user := get_user(scope, node):
        case _ if user in aliases:
            return True
        case ast.Assign(targets):
            return all(isinstance(target, ast.Name) for target in targets)
        case ast.AugAssign() | ast.If() | ast.FormattedValue() | ast.Compare():
            return True
        case ast.Call(function) if not get_operation(scope, user).name:
            name = scope.get_qualified_name(function) or ""
            may_write = is_in_place(name) or has_unpacking(user) or get_keyword(user, "out")
            if name.startswith("torch."):
                return not (may_write or has_in_place_flag(scope, user))
            return name in READING_BUILTINS or is_never_in_place(scope, function)
    return bool(get_operation(scope, user).name)
