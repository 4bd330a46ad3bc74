"""Helpers for computing on all rows in place of those that a mask selects."""

from collections.abc import Callable
from typing import Any

import torch


def mask_rows(
    values: torch.Tensor, mask: torch.Tensor, fill: float = 1, dim: int = 0
) -> torch.Tensor:
    """Like `values[mask]`, but the unselected rows stay, and hold `fill`."""
    dim %= values.dim()
    assert values.shape[dim : dim + mask.dim()] == mask.shape, "the mask does not fit"
    rows = values.flatten(dim, dim + mask.dim() - 1)
    keep = mask.to(rows.device).reshape([mask.numel()] + [1] * (rows.dim() - dim - 1))
    return rows.masked_fill(~keep, fill)


def write_rows(tensor: torch.Tensor, mask: torch.Tensor, rows: torch.Tensor, dim: int = 0) -> None:
    """Write those of `rows` into `tensor` that `mask` selects."""
    old = tensor.flatten(dim, dim + mask.dim() - 1)
    keep = mask_rows(torch.ones_like(tensor, dtype=torch.bool), mask, False, dim)
    tensor.copy_(torch.where(keep, rows.to(old.dtype), old).reshape_as(tensor))


def rescale_mean(mean: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Turn a mean over all rows into one over the selected rows."""
    wide = torch.promote_types(mean.dtype, torch.float32)
    return (mean / mask.to(mean.device, wide).mean()).to(mean.dtype)


def masked_mean(values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """In half precision, a mean over mostly zeros would underflow."""
    wide = torch.promote_types(values.dtype, torch.float32)
    return (torch.where(mask, values, 0).to(wide).mean() / mask.to(wide).mean()).type_as(values)


def average_rows(
    rows: torch.Tensor, mask: torch.Tensor, dim: int = 0, over: Any = None, keepdim: bool = False
) -> torch.Tensor:
    """In half precision, a mean over mostly zeros would underflow."""
    wide = torch.promote_types(rows.dtype, torch.float32)
    kept = mask_rows(rows, mask.flatten(), 0, dim).to(wide)
    mean = kept.mean() if over is None else kept.mean(over, keepdim)
    return (mean / mask.to(rows.device, wide).mean()).to(rows.dtype)


def masked_std(rows: torch.Tensor, mask: torch.Tensor, dim: int = 0) -> Any:
    """Unlike a square root, `norm` has a gradient where all values are equal."""
    wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
    centred = mask_rows(wide - average_rows(wide, mask, dim), mask.flatten(), 0, dim)
    count = mask_rows(torch.ones_like(wide), mask.flatten(), 0, dim).count_nonzero()
    return (centred.norm() / (count - 1).relu().to(wide.dtype).sqrt()).to(rows.dtype)


def make_prefix_mask(bound: torch.Tensor, size: int) -> torch.Tensor:
    """Return which of `size` positions the slice `[:bound]` takes."""
    bound = bound.reshape([]).long()
    end = torch.where(bound < 0, bound + size, bound)
    return torch.arange(size, device=bound.device) < end


def list_positions(mask: torch.Tensor, count: Callable[..., int], *sizes: Any) -> torch.Tensor:
    """`count(*sizes)` runs once, while compiling, and so needs static sizes."""
    numbers = [n for s in sizes for n in (s if isinstance(s, tuple) else [s])]
    is_static = torch.fx.experimental.symbolic_shapes.has_static_value
    are_static = all(is_static(n) for n in numbers if isinstance(n, int))
    if torch.compiler.is_dynamo_compiling() and are_static:
        return torch.nonzero_static(mask, size=count(*sizes))
    return mask.nonzero()
