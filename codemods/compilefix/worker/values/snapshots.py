"""What is kept of a value in order to compare it with that of another process."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import pickle
import types
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from compilefix.worker.values.structures import (
    ADDRESS,
    OPAQUE_TYPES,
    PLAIN_TYPES,
    SEQUENCE_TYPES,
    TooDeep,
    from_bytes,
    hash_tensor,
    is_numpy,
    iter_members,
    to_bytes,
)

MAX_OUTPUT_ELEMENTS = 1 << 18
MAX_OTHER_ELEMENTS = 1 << 12
UNINITIALIZED_TYPES = (nn.UninitializedParameter, nn.UninitializedBuffer)
CALLABLE_TYPES = (types.FunctionType, types.MethodType, functools.partial)


@dataclass(frozen=True)
class TensorSnapshot:
    form: str
    """Shape, dtype and device type."""
    values: Tensor
    """Flat and on the host. Of a large tensor, signed sums to which every element contributes."""
    shape: tuple[int, ...] | None
    """None if `values` are such sums."""
    epsilon: float
    """The machine epsilon of the dtype, or 0 for an exact one."""

    def __repr__(self) -> str:
        return f"a tensor ({self.form})"

    def __getstate__(self) -> dict[str, Any]:
        """A tensor's own pickling is twenty times as slow."""
        return {**vars(self), "values": (to_bytes(self.values), self.values.dtype)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, values=from_bytes(*state["values"]))


@dataclass(frozen=True)
class Uncomparable:
    """Stands for a value whose content cannot be read."""

    description: str

    def __repr__(self) -> str:
        return self.description


def create_snapshot(value: Any, is_output: bool = False, is_additive: bool = False) -> Any:
    """Return a picklable summary of `value`. `walk_value` yields its members separately.

    `is_additive` keeps the summary of a large tensor linear, as `add_snapshots` requires.
    """
    if is_numpy(value) and value.dtype.kind in "biufc":
        value = torch.tensor(value.tolist(), dtype=getattr(torch, value.dtype.name, None))
    if isinstance(value, Tensor):
        limit = MAX_OUTPUT_ELEMENTS if is_output else MAX_OTHER_ELEMENTS
        return _snapshot_tensor(value, limit, is_additive)
    if type(value) in (type(None), bool, int, float, str):
        return value
    if isinstance(value, PLAIN_TYPES):
        return repr(value)
    if isinstance(value, TooDeep):
        return Uncomparable("a structure that is nested too deeply")
    return _snapshot_object(value, is_output)


def _snapshot_object(value: Any, is_output: bool) -> str | Uncomparable:
    description = f"a {type(value).__name__}"
    if isinstance(value, CALLABLE_TYPES):  # a model's own functions are compared by its calls
        return Uncomparable(description) if is_output else description
    if isinstance(value, (*SEQUENCE_TYPES, dict, set, frozenset)):
        return f"{description} of {len(value)}"
    if isinstance(value, OPAQUE_TYPES) or hasattr(value, "__dict__") or any(iter_members(value)):
        return description
    if isinstance(value, torch.Generator):
        return f"{description} in the state {hash_tensor(value.get_state())}"
    with contextlib.suppress(Exception):  # an extension type shows its content only by pickling
        content = ADDRESS.sub("", repr(value)[:60]), pickle.dumps(value, protocol=4)
        return f"{content[0]} (digest {hashlib.blake2b(content[1]).hexdigest()[:12]})"
    is_empty = isinstance(value, Collection) and not len(value)
    return description if is_empty else Uncomparable(description)


def _snapshot_tensor(tensor: Tensor, limit: int, is_additive: bool) -> TensorSnapshot | str:
    if isinstance(tensor, UNINITIALIZED_TYPES):
        return "an uninitialized tensor"
    tensor = tensor.detach()
    if tensor.is_nested:
        tensor = torch.nested.to_padded_tensor(tensor, 0)
    form = f"{tuple(tensor.shape)}, {tensor.dtype}, {tensor.device.type}".replace("torch.", "")
    if tensor.is_meta:
        return f"a tensor ({form})"
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    epsilon = torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0.0
    flat = tensor.reshape(-1)
    if tensor.numel() <= limit:
        return TensorSnapshot(form, flat.to("cpu", copy=True), tensor.shape, epsilon)
    if not epsilon:
        return f"a tensor ({form}) with digest {hash_tensor(tensor)}"
    flat = flat if flat.element_size() >= 4 else flat.float()
    # On a logarithmic scale, a mask's -1e9 does not drown the other terms of its sum.
    sums = _compute_signed_sums(flat if is_additive else flat.asinh(), limit)
    return TensorSnapshot(form, sums, None, epsilon)


def _compute_signed_sums(flat: Tensor, count: int) -> Tensor:
    row_count = flat.numel() // count
    table, rest = flat[: row_count * count].view(row_count, count), flat[row_count * count :]
    sums = torch.cat([_get_signs(row_count).to(flat) @ table, rest])
    if sums.isfinite().all():
        return sums.cpu()
    finite_sums = _compute_signed_sums(flat.nan_to_num(0, 0, 0).clamp(-1e30, 1e30), count)
    return torch.cat([sums.cpu(), finite_sums])


@functools.cache
def _get_signs(count: int) -> Tensor:
    generator = torch.Generator().manual_seed(count)
    return torch.randint(2, (count,), generator=generator, device="cpu") * 2 - 1


def add_snapshots(first: Any, second: Any) -> Any:
    """Return the snapshot of the sum of two tensors of one form. `first` may be None."""
    if not (isinstance(first, TensorSnapshot) and isinstance(second, TensorSnapshot)):
        return second
    short, long = sorted((first.values, second.values), key=len)
    return replace(first, values=long + (short if len(short) == len(long) else short.repeat(2)))
