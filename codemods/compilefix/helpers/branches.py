"""Helpers for if-conversion."""

from typing import Any

import torch


def where_alike(condition: torch.Tensor, first: Any, second: Any) -> Any:
    """torch.where would broadcast and promote values that are not alike."""
    are_tensors = torch.is_tensor(first) and torch.is_tensor(second)
    if are_tensors and first.shape == second.shape and first.dtype == second.dtype:
        return torch.where(condition, first, second)
    return first if condition else second


def compare_tensors(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """`torch.equal`, with the result in a tensor."""
    if first.shape != second.shape:
        return first.new_zeros([], dtype=torch.bool)
    return (first == second).all()
