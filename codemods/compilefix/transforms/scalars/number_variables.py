"""The variables that carry a Python number, or a list of them, to where it is used."""

import ast

from compilefix.dataflow.bounds import find_number_reads
from compilefix.dataflow.definitions import (
    find_exclusive_reads,
    find_exclusive_uses,
    find_variable_uses,
)
from compilefix.dataflow.observations import is_observed_integer
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.syntax.nodes import is_store


def find_list_elements(scope: Scope, listing: ast.Call) -> list[ast.expr]:
    """Return each expression that is one of the numbers in `listing`, a `t.tolist()`."""
    target = scope.get_assignment_target(listing)
    if isinstance(target, ast.Tuple):
        uses = [
            find_exclusive_uses(scope, n) if isinstance(n, ast.Name) else None for n in target.elts
        ]
        if None not in uses:
            return [read for reads in uses for read in reads or ()]
    elif (reads := find_exclusive_reads(scope, listing)) is not None or not target:
        users = [scope.get_parent(use) for use in ([listing] if reads is None else reads)]
        items: list[ast.expr] = [
            user
            for user in users
            if isinstance(user, ast.Subscript) and not is_store(user)
            if is_observed_integer(scope, user.slice)
        ]
        if items == users:
            return items
        loop_reads = [] if target else find_number_reads(scope, listing)
        if loop_reads and len(loop_reads) == len(scope.find_reads(loop_reads[0].id)):
            return list(loop_reads)
    raise RewriteDeclinedError("the list is needed as it is")


def find_shared_variable_uses(scope: Scope, value: ast.expr) -> list[ast.Name] | None:
    """Return all uses of the local variable that `value` is assigned or added to."""
    parent = scope.get_parent(value)
    target = (
        parent.target if isinstance(parent, ast.AugAssign) else scope.get_assignment_target(value)
    )
    if not isinstance(target, ast.Name):
        return None
    uses = find_variable_uses(scope, target.id)
    is_local = all(isinstance(binding, ast.Name | ast.arg) for binding in scope.bindings[target.id])
    return uses if is_local and not any(map(scope.is_in_closure, uses)) else None
