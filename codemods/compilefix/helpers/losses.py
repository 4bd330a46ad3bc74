"""The formulas of losses that torch computes only after a check of tensor values."""

import math

import torch


def compute_gaussian_nll(
    mean: torch.Tensor,
    target: torch.Tensor,
    var: torch.Tensor,
    full: bool,
    eps: float,
    reduction: str,
) -> torch.Tensor:
    """`gaussian_nll_loss` after its check of the values. The clamp does not affect gradients."""
    if var.shape != mean.shape and var.shape == mean.shape[:-1]:
        var = var.unsqueeze(-1)
    elif var.shape != mean.shape and (
        var.ndim != mean.ndim or sum(n for i, n in enumerate(var.shape) if n != mean.shape[i]) != 1
    ):
        raise ValueError("var is of incorrect size")
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(reduction + " is not valid")
    var = var.detach().clamp(min=eps) + (var - var.detach()).nan_to_num()
    loss = 0.5 * (var.log() + (mean - target) ** 2 / var)
    if full:
        loss = loss + 0.5 * math.log(2 * math.pi)
    if reduction == "none":
        return loss
    return loss.sum() if reduction == "sum" else loss.mean()
