"""Removes, defers or respells the conversion of a tensor to a Python number."""

import ast

from compilefix.analysis.modes import require_no_script
from compilefix.dataflow.attributes import is_tensor_attribute
from compilefix.dataflow.definitions import find_exclusive_reads
from compilefix.dataflow.facts import is_proven_tensor, prove_tensor
from compilefix.dataflow.observations import (
    get_observed_rank,
    has_observed_dtype,
    is_observed_floating,
)
from compilefix.dataflow.scalars import ScalarConversion, strip_transfers
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.source.file import Span
from compilefix.syntax.nodes import get_last_name, quote_code, walk_expressions
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.assumptions import Aspect
from compilefix.transforms.forks.regions import add_fork_unless_proven
from compilefix.transforms.scalars.number_variables import find_list_elements
from compilefix.transforms.scalars.promotion import ScalarPromotion
from compilefix.transforms.scalars.tensor_arithmetic import create_scalar


def keep_in_tensor(conversions: list[ScalarConversion], draft: Draft) -> str:
    ScalarPromotion(draft).promote_uses(*(conversion.node for conversion in conversions))
    return "the value stays in a tensor"


def keep_elements_in_tensors(listing: ast.Call, tensor: ast.expr, draft: Draft) -> str:
    scope, is_float = draft.scope, is_observed_floating(draft.scope, tensor)
    is_number = is_float or has_observed_dtype(scope, tensor, "int")
    if get_observed_rank(scope, tensor) != 1 or not is_number:
        raise RewriteDeclinedError(
            "it is not always one row of integers, or of floating-point numbers"
        )
    numbers = find_list_elements(scope, listing)
    draft.replace(listing, t"{strip_transfers(tensor)}.detach().clone().unbind()")
    draft.assume(tensor)
    known = {number: create_scalar(number, is_float, is_wide=False) for number in numbers}
    ScalarPromotion(draft, known).promote_uses(*numbers, also_edited=[listing])
    return "in captured runs, the values stay in tensors"


def find_rare_first_use(scope: Scope, conversion: ScalarConversion) -> ast.stmt | None:
    """Return where a branch that is for training, or was never taken, first needs the number."""
    reads = find_exclusive_reads(scope, conversion.node)
    if not (reads and scope.get_assignment_target(conversion.node)):
        return None
    enclosing = set(scope.get_ancestors(conversion.node))
    for statement in scope.get_ancestors(min(reads, key=Span.from_node)):
        branch = scope.get_parent(statement)
        if (
            isinstance(statement, ast.stmt)
            and isinstance(branch, ast.If)
            and branch not in enclosing
        ):
            holds_all_reads = set(walk_expressions(*scope.get_block(statement))).issuperset(reads)
            is_for_training = any(
                get_last_name(part) == "training" for part in ast.walk(branch.test)
            )
            is_rare = is_for_training or not any(map(scope.get_observations, reads))
            loops = (o for o in scope.get_ancestors(branch) if isinstance(o, ast.For | ast.While))
            if holds_all_reads and is_rare and enclosing.issuperset(loops):
                return statement
    return None


def defer_conversion(conversion: ScalarConversion, first_use: ast.stmt, draft: Draft) -> str:
    scope, tensor = draft.scope, conversion.tensor
    require_no_script(scope)
    if not (is_proven_tensor(scope, tensor) or is_tensor_attribute(scope, tensor)):
        raise RewriteDeclinedError(f"{quote_code(tensor)} may not be a tensor in another call")
    variable, method = scope.get_assignment_target(conversion.node), conversion.method
    draft.replace(conversion.node, t"{strip_transfers(tensor)}.detach().clone()")
    number = t"{variable}.item()" if method == "item" else t"{f'builtins.{method}'}({variable})"
    draft.insert_before(first_use, t"{variable} = {number}")
    return "the conversion moved into the branch that needs it"


def convert_with_item(conversion: ScalarConversion, draft: Draft) -> str:
    """Export keeps `.item()` symbolic, but has to know the result of `int()` or `bool()`."""
    tensor, cast = (
        strip_transfers(conversion.tensor),
        "long" if conversion.method == "int" else "bool",
    )
    draft.replace(conversion.node, t"{tensor}.{cast}().item()")
    fact = prove_tensor(draft.scope, tensor)
    if not (fact and fact.is_integral):  # `int()` raises for a float that is not finite
        draft.assume(conversion.node, aspects=Aspect.DTYPE)
    add_fork_unless_proven(draft, [conversion.node])
    return f"{conversion.method}() became .item(), whose result export can keep symbolic"
