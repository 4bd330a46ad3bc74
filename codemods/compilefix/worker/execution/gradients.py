"""The backward pass of a scenario."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from compilefix.worker.values.snapshots import add_snapshots, create_snapshot
from compilefix.worker.values.structures import find_tensors


def compute_gradients(
    outputs: dict[str, Any], leaves: dict[str, Tensor], is_huge: bool
) -> dict[str, Any]:
    """Return a snapshot of the gradient of each leaf. `outputs` are by call."""
    # Seeded by position, so that a cotangent does not depend on which other outputs have one.
    cotangents = {
        end: torch.randn(end.shape, generator=torch.Generator().manual_seed(n), device="cpu").to(
            end
        )
        for n, end in enumerate(find_tensors(outputs))
        if end.requires_grad
    }
    if is_huge and hasattr(Tensor, "register_post_accumulate_grad_hook"):
        return _accumulate_per_call(outputs, cotangents, leaves)
    torch.autograd.backward(list(cotangents), list(cotangents.values()))
    return {
        name: create_snapshot(leaf.grad if leaf.is_leaf else None, is_additive=True)
        for name, leaf in leaves.items()
    }


def _accumulate_per_call(
    outputs: dict[str, Any], cotangents: dict[Tensor, Tensor], leaves: dict[str, Tensor]
) -> dict[str, Any]:
    """Snapshots add up as gradients do, so each gradient can go as soon as it has come."""
    found: dict[str, Any] = dict.fromkeys(leaves)

    def take_gradient(name: str, leaf: Tensor) -> None:
        if leaf.grad is not None:
            found[name], leaf.grad = (
                add_snapshots(found[name], create_snapshot(leaf.grad, is_additive=True)),
                None,
            )

    for name, leaf in leaves.items():
        if leaf.is_leaf and leaf.requires_grad:
            leaf.register_post_accumulate_grad_hook(functools.partial(take_gradient, name))
    for output in reversed(outputs.values()):
        if ends := [end for end in find_tensors(output) if end in cotangents]:
            torch.autograd.backward(ends, list(map(cotangents.pop, ends)), retain_graph=True)
    return found
