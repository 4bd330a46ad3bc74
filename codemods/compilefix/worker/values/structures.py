"""Tensors and plain values inside containers and simple objects."""

from __future__ import annotations

import collections
import copy
import enum
import hashlib
import re
import types
from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, Set, ValuesView
from typing import Any

import torch
from torch import Tensor, nn

PLAIN_TYPES = (
    *(type(None), bool, int, float, complex, str, bytes, range, slice),
    *(torch.dtype, torch.device, enum.Enum),
)
OPAQUE_TYPES = (nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType)
SEQUENCE_TYPES = (list, tuple, collections.deque, KeysView, ValuesView, ItemsView)
MAX_DEPTH = 12
MIN_ADDRESS = 1 << 32
ADDRESS = re.compile(r"\b0x[0-9a-fA-F]{6,}\b")


def iter_members(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield what is directly inside `value`, each with an accessor that is the same in any run."""
    if isinstance(value, (Tensor, *PLAIN_TYPES, *OPAQUE_TYPES)):
        return
    if isinstance(value, (dict, types.MappingProxyType)) or _is_builtin(value, Mapping):
        for index, (key, item) in enumerate(value.items()):
            yield f"[{key!r}]" if _is_stable_key(key) else f"[entry {index}]", item
    elif isinstance(value, SEQUENCE_TYPES):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    elif _is_builtin(value, Set):
        # The order of a set of objects depends on their addresses.
        items = sorted(value, key=lambda item: ADDRESS.sub("", repr(item)))
        yield from ((f"{{{index}}}", item) for index, item in enumerate(items))
    elif is_numpy(value):
        if value.dtype.kind == "O":
            yield from ((f"[{index}]", item) for index, item in enumerate(value.flat))
    else:
        slots = (name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()))
        fields = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
        fields.update(getattr(value, "__dict__", {}))
        yield from ((f".{name}", item) for name, item in fields.items())


def _is_builtin(value: Any, interface: type) -> bool:
    """A class written in Python is read by its attributes, since iterating it may do any work."""
    is_subclass = isinstance(value, (set, frozenset)) or not hasattr(value, "__dict__")
    return is_subclass and isinstance(value, interface)


def _is_stable_key(key: Any) -> bool:
    """Return False for an `id()`, and for an object whose `repr` may hold one."""
    if isinstance(key, tuple):
        return all(map(_is_stable_key, key))
    return isinstance(key, PLAIN_TYPES) and not (type(key) is int and key >= MIN_ADDRESS)


def walk_value(
    value: Any, path: str = "", ancestors: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Yield `value` and everything inside it. `TooDeep` stands for what is beyond `MAX_DEPTH`."""
    yield path, value
    if id(value) not in ancestors:
        for accessor, item in iter_members(value):
            if len(ancestors) == MAX_DEPTH:
                yield f"{path}...", TooDeep()
                return
            yield from walk_value(item, path + accessor, (*ancestors, id(value)))


class TooDeep:
    pass


def find_tensors(value: Any) -> list[Tensor]:
    return list({id(t): t for _, t in walk_value(value) if isinstance(t, Tensor)}.values())


def is_numpy(value: Any) -> bool:
    return type(value).__module__ == "numpy" and hasattr(value, "dtype")


def get_type_name(value: Any) -> str:
    cls = Tensor if isinstance(value, Tensor) else type(value)
    return f"{cls.__module__}.{cls.__qualname__}"


def map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """A deep copy of `value` in which each tensor is replaced. Sharing is kept."""
    copies: dict[int, Any] = {id(tensor): change(tensor) for tensor in find_tensors(value)}
    for _, item in reversed(list(walk_value(value))):
        if isinstance(item, dict) and id(item) not in copies and _breaks_deepcopy(item):
            duplicate = copies[id(item)] = dict.__new__(type(item))
            dict.update(duplicate, copy.deepcopy(dict(item), copies))
            if vars(item) is item:
                object.__setattr__(duplicate, "__dict__", duplicate)
    return copy.deepcopy(value, copies)


def _breaks_deepcopy(mapping: dict[Any, Any]) -> bool:
    """Home-made attribute dicts raise KeyError for `__deepcopy__`, or are their own `__dict__`."""
    try:
        getattr(mapping, "__deepcopy__", None)
    except KeyError:
        return True
    return getattr(mapping, "__dict__", None) is mapping


def hash_tensor(tensor: Tensor) -> str:
    """Return a digest of the dtype, shape and content of `tensor`."""
    form = repr((tensor.dtype, tensor.shape)).encode()
    return hashlib.blake2b(form + to_bytes(tensor)).hexdigest()[:12]


def to_bytes(tensor: Tensor) -> bytearray:
    flat = tensor.detach().to_dense().cpu().reshape(-1)
    dense = flat.clone(memory_format=torch.contiguous_format)  # one element may have any stride
    data = bytearray(dense.numel() * dense.element_size())
    if data:
        torch.frombuffer(data, dtype=torch.uint8).copy_(dense.view(torch.uint8))
    return data


def from_bytes(data: bytearray, dtype: torch.dtype) -> Tensor:
    """Return a tensor of rank 1."""
    return (
        torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")
    )
