"""A helper for a fork that tests several properties of several tensors."""

from typing import Any

import torch


def is_tensor(value: Any, dtype: Any = None, ndim: int | None = None) -> bool:
    """`float` stands for every floating-point dtype."""
    if not isinstance(value, torch.Tensor) or ndim not in (None, value.ndim):
        return False
    return value.is_floating_point() if dtype is float else dtype in (None, value.dtype)
