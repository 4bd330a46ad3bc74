"""Helpers for sizes that a module stores in a tensor."""

from typing import Any

import torch


def get_initial_values(tensor: torch.Tensor, values: Any) -> Any:
    """`values` is what `tensor` was created with; None for old pickles and meta tensors."""
    if values is None:
        return tensor.tolist()
    torch._assert_async((tensor == tensor.new_tensor(values)).all(), "a size has changed")
    return values if tensor.dim() == 0 else values[:]
