"""Replaces the reads of a tensor attribute with Python numbers that `__init__` stores."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass

from compilefix.analysis.sizes import is_call_of
from compilefix.dataflow.aliases import may_be_mutated
from compilefix.dataflow.attributes import find_registered_buffers
from compilefix.dataflow.observations import (
    get_observed_rank,
    has_observed_dtype,
    is_observed_as,
    is_observed_integer,
)
from compilefix.dataflow.operations import get_user, is_observed_tensor
from compilefix.dataflow.scalars import get_scalar_conversion
from compilefix.errors import RewriteDeclinedError
from compilefix.project.scope import Scope
from compilefix.protocol.allowances import Allowance
from compilefix.syntax.nodes import get_keyword, is_same_code, split_method_call
from compilefix.syntax.templates import build_statements
from compilefix.torch_model.types import TENSOR
from compilefix.transforms.draft import Draft
from compilefix.transforms.forks.regions import add_fork

INITIALISERS = tuple(
    f"torch.{name}"
    for name in ("tensor", "as_tensor", "Tensor", "LongTensor", "IntTensor", "arange")
)


@dataclass(frozen=True)
class StoredSizeRead:
    node: ast.expr
    """The expression to replace."""
    attribute: ast.Attribute
    index: ast.expr | None = None
    is_truncated: bool = False
    """Whether the value is passed to `int`."""


@dataclass(frozen=True)
class _Initialisation:
    method: Scope
    statement: ast.stmt
    value: ast.expr | None
    is_persistent: bool = False
    """Whether a checkpoint holds the tensor."""


def find_stored_size_read(scope: Scope, attribute: ast.Attribute) -> StoredSizeRead | None:
    """Return how the value of `attribute` is read, if it is a tensor that only `__init__` sets."""
    is_tensor = scope.get_own_attribute(attribute) and is_observed_as(scope, attribute, TENSOR)
    read = _parse_read(scope, attribute) if is_tensor else None
    return read if read and _find_initialisation(scope, attribute) else None


def use_stored_sizes(reads: Sequence[StoredSizeRead], draft: Draft) -> str:
    draft.allow(Allowance.DEVICE_ASSERTION)
    for read in reads:
        name = _store_values(draft, read.attribute)
        values = t"getattr({read.attribute.value}, {name!r}, None)"
        code = t"helpers.get_initial_values({read.attribute}, {values})"
        code = t"{code}[{read.index}]" if read.index else code
        draft.replace(read.node, t"int({code})" if read.is_truncated else code)
    add_fork(draft, [read.node for read in reads])
    return "captured runs use the numbers that the tensor was made with"


def _parse_read(scope: Scope, attribute: ast.Attribute) -> StoredSizeRead | None:
    rank, user = get_observed_rank(scope, attribute), get_user(scope, attribute)
    is_integer = has_observed_dtype(scope, attribute, "int")
    if rank not in (0, 1):
        return None
    if isinstance(user, ast.Call) and split_method_call(user) == (attribute, "tolist"):
        return StoredSizeRead(user, attribute) if is_integer else None
    element: ast.expr = attribute
    index: ast.expr | None = ast.Constant(0) if rank else None
    if isinstance(user, ast.Subscript) and is_observed_integer(scope, user.slice):
        element, index = user, user.slice
    user = get_user(scope, element)
    if conversion := get_scalar_conversion(scope, user):
        if conversion.method == "int" or (conversion.method == "item" and is_integer):
            return StoredSizeRead(conversion.node, attribute, index, conversion.method == "int")
    elif isinstance(user, ast.Compare) and getattr(scope.get_parent(user), "test", None) is user:
        tensors = (n for n in (user.left, *user.comparators) if is_observed_tensor(scope, n))
        if all(_find_initialisation(scope, tensor) for tensor in tensors):
            return StoredSizeRead(element, attribute, index)
    return None


def _find_initialisation(scope: Scope, attribute: ast.expr) -> _Initialisation | None:
    """Return the only statement that sets `attribute`, if it creates a tensor in `__init__`."""
    if not (scope.owner and (name := scope.get_own_attribute(attribute))):
        return None
    found = []
    for method in (
        method for cls in scope.owner.related_classes for method in cls.methods.values()
    ):
        for node in method.nodes_by_name.get(name, ()):
            if method.get_own_attribute(node) and not isinstance(node.ctx, ast.Load):
                value = method.get_assigned_value(node)
                found.append(_Initialisation(method, method.get_statement(node), value))
        for buffer in find_registered_buffers(method, name):
            call = method.get_parent(buffer)
            assert isinstance(call, ast.Call)
            is_persistent = getattr(get_keyword(call, "persistent"), "value", True) is not False
            found.append(_Initialisation(method, method.get_statement(call), buffer, is_persistent))
    match found:
        case [only] if only.method.name == "__init__":
            return only if is_call_of(only.method, only.value, *INITIALISERS) else None
    return None


def _store_values(draft: Draft, attribute: ast.Attribute) -> str:
    """Make `__init__` store the values of `attribute`, and return the new attribute's name."""
    project, found = draft.scope.project, _find_initialisation(draft.scope, attribute)
    assert found
    for other, mention in project.find_mentions(attribute.attr):
        if (
            not isinstance(mention, ast.Attribute)
            or other.get_statement(mention) is found.statement
        ):
            continue
        if not isinstance(mention.ctx, ast.Load) or may_be_mutated(other, mention):
            raise RewriteDeclinedError(f"{other.get_location(mention)} may change {attribute.attr}")
    if found.is_persistent:
        draft.allow(Allowance.FIXED_BUFFER)
    init, name = found.method, f"_{attribute.attr.strip('_')}_values"
    tensor = t"{init.self_name}.{attribute.attr}"
    [store] = build_statements(
        t"{init.self_name}.{name} = None if {tensor}.is_meta else {tensor}.tolist()"
    )
    if not any(is_same_code(store, other) for other in init.get_block(found.statement)):
        if project.find_code(rf"\b{name}\b"):
            raise RewriteDeclinedError(f"the name {name} has another meaning here")
        draft.enter_scope(init).insert_after(found.statement, store, once=True)
    return name
