"""Sizes that Python knows are put into a tensor and read back as numbers.

Dynamo and export no longer know them after that, and stop where a shape depends on them.

They stay Python numbers: `torch.tensor(x.shape).prod().item()` becomes `math.prod(x.shape)`,
`torch.arange(n).tolist()` becomes `list(range(n))`, and a table of sizes stays a list if every use
of it is a size. Arithmetic on such a table, as for the padding of a batch, becomes comprehensions.
The source has to show that the values are integers, by a shape, a literal or an annotation.
"""

import ast
from collections.abc import Iterator
from functools import partial

from compilefix.analysis.modes import require_no_script
from compilefix.analysis.sizes import (
    get_integer_data,
    has_inferred_dtype,
    is_call_of,
    is_used_as_sizes,
    require_proven_sizes,
)
from compilefix.dataflow.facts import is_proven_shape, is_proven_size_table
from compilefix.dataflow.observations import (
    get_observed_dtypes,
    is_observed_as,
    is_observed_integer,
)
from compilefix.dataflow.operations import get_user, split_call
from compilefix.dataflow.scalars import get_scalar_conversion
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.rules.rule import Fix, Match
from compilefix.source.file import Span
from compilefix.syntax.nodes import is_name, quote_code, split_method_call
from compilefix.torch_model.types import ARRAY, SEQUENCES
from compilefix.transforms.draft import Draft
from compilefix.transforms.sizes.size_tables import SizeTables, convert_size_tables

EXAMPLE = """
import torch
from torch import nn


class Flatten(nn.Module):
    def forward(self, x):
        return x.view(-1, torch.tensor(x.shape[1:]).prod().item())


def example():
    return Flatten(), (torch.randn(2, 3, 4),), {}
"""

MESSAGE = "sizes are put into a tensor and read back"
ADVICE = "keep them as Python numbers"


def find(scope: Scope) -> Iterator[Match]:
    for call in scope.find_nodes(ast.Call):
        is_int64 = get_observed_dtypes(scope, call) == {"int64"}
        is_exact = is_int64 or is_observed_as(scope, call, ARRAY)
        if is_exact and _is_integer_range(scope, call):
            user = get_user(scope, call)
            if isinstance(user, ast.Call) and split_method_call(user) == (call, "tolist"):
                yield Match(user, MESSAGE, ADVICE, [partial(_use_range, user, call)])
        elif sizes := get_integer_data(scope, call):
            direct = _match_direct_read(scope, call, sizes) if is_exact else None
            if found := direct or _match_table_arithmetic(scope, call):
                yield found


def _is_integer_range(scope: Scope, call: ast.Call) -> bool:
    is_range = not call.keywords and is_call_of(scope, call, "torch.arange")
    return is_range and all(is_observed_integer(scope, bound) for bound in call.args)


def _match_direct_read(scope: Scope, creation: ast.Call, sizes: ast.expr) -> Match | None:
    product = _get_product(scope, creation)
    is_flat = all(value.holds <= {"builtins.int"} for value in scope.get_observations(sizes))
    if product and is_flat and is_observed_as(scope, sizes, *SEQUENCES):
        number = _get_integer_conversion(scope, product)
        if node := number or (product if is_used_as_sizes(scope, product) else None):
            return Match(node, MESSAGE, ADVICE, [partial(_use_math_prod, node, sizes)])
    elif is_observed_as(scope, sizes, "builtins.int") and (
        number := _get_integer_conversion(scope, creation)
    ):
        return Match(number, MESSAGE, ADVICE, [partial(_remove_tensor, number, sizes)])
    elif is_used_as_sizes(scope, creation, is_proven_size_table(scope, sizes)):
        return _create_match(scope, creation, partial(_remove_tensor, creation, sizes))
    return None


def _match_table_arithmetic(scope: Scope, creation: ast.Call) -> Match | None:
    try:
        SizeTables(scope, creation)
    except RewriteDeclinedError:
        return None
    return _create_match(scope, creation, partial(convert_size_tables, creation))


def _create_match(scope: Scope, creation: ast.Call, fix: Fix) -> Match:
    """Torch reports the later line that reads the sizes back."""
    lines = range(creation.lineno, Span.from_node(scope.node).end_line + 1)
    return Match(creation, MESSAGE, ADVICE, [fix], symptom=partial(scope.has_blocker_at, lines))


def _get_product(scope: Scope, tensor: ast.Call) -> ast.Call | None:
    user = get_user(scope, tensor)
    is_product = isinstance(user, ast.Call) and split_call(scope, user) == ("prod", [tensor])
    return user if isinstance(user, ast.Call) and is_product else None


def _get_integer_conversion(scope: Scope, tensor: ast.expr) -> ast.expr | None:
    found = get_scalar_conversion(scope, get_user(scope, tensor))
    is_integer = found and found.tensor is tensor and found.method in ("item", "int")
    return found.node if found and is_integer else None


def _use_range(conversion: ast.Call, creation: ast.Call, draft: Draft) -> str:
    require_proven_sizes(draft.scope, *creation.args)
    draft.replace(conversion, t"list(range({creation.args}))")
    return "the list is made with range"


def _use_math_prod(node: ast.expr, sizes: ast.expr, draft: Draft) -> str:
    require_no_script(draft.scope)
    if not is_proven_shape(draft.scope, sizes):
        raise RewriteDeclinedError(
            f"{quote_code(sizes)} may not be a sequence of integers in another call"
        )
    draft.replace(node, t"math.prod({sizes})")
    return "the sizes are multiplied in Python"


def _remove_tensor(node: ast.expr, sizes: ast.expr, draft: Draft) -> str:
    scope = draft.scope
    if not has_inferred_dtype(scope, node):
        require_proven_sizes(scope, sizes)
    if is_observed_as(scope, sizes, "builtins.list") and isinstance(sizes, ast.Name):
        is_read_later = any(
            Span.from_node(read) > Span.from_node(sizes) for read in scope.find_reads(sizes.id)
        )
        if is_read_later or scope.is_in_loop(sizes):
            raise RewriteDeclinedError(f"`{sizes.id}` may change after the tensor is made from it")
    if isinstance(sizes, ast.Name) and is_name(scope.get_assignment_target(node), sizes.id):
        draft.remove(scope.get_statement(node))
    else:
        draft.replace(node, sizes)
    return "the sizes stay Python numbers"
