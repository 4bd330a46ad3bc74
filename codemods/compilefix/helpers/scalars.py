"""Helpers for a Python number that is kept in a tensor."""

from typing import Any

import torch


def convert_scalar(number: torch.Tensor, other: Any) -> Any:
    """With any other operand, a number in a tensor would overflow or change the result's dtype."""
    dtypes = (number.dtype, torch.float32, torch.float64, torch.bfloat16)
    if not torch.is_tensor(other) or other.dtype == torch.float16 or other.dtype not in dtypes:
        return number.item()
    return number.to(other.dtype) if other.dim() == 0 else number


def roll_by_tensor(tensor: torch.Tensor, shift: torch.Tensor, dim: int) -> torch.Tensor:
    """`roll`, for a shift that is held in a tensor."""
    size = tensor.shape[dim]
    return tensor.index_select(dim, (torch.arange(size, device=tensor.device) - shift) % size)


def narrow_by_tensor(
    tensor: torch.Tensor, dim: int, start: torch.Tensor, length: int
) -> torch.Tensor:
    """`narrow`, for a start that is held in a tensor."""
    start = torch.where(start < 0, start + tensor.shape[dim], start)
    torch._assert_async((start >= 0) & (start + length <= tensor.shape[dim]), "out of range")
    return tensor.index_select(dim, start + torch.arange(length, device=tensor.device))
