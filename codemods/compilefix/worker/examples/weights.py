"""Keeps a huge model from being in memory more than once."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from compilefix.protocol.jobs import get_job_directory

HUGE_MODEL_BYTES = 1 << 28
"""In bytes of weights."""
MIN_MAPPED_BYTES = 1 << 18


def count_bytes(weights: nn.Parameter | None) -> int:
    return weights.numel() * weights.element_size() if type(weights) is nn.Parameter else 0


@contextlib.contextmanager
def notify_when_huge(callback: Callable[[], None]) -> Iterator[None]:
    """Calls back while a huge model is being built, before most of its memory is taken."""
    size = 0

    def count(_module: nn.Module, _name: str, weights: nn.Parameter) -> None:
        nonlocal size
        before, size = size, size + count_bytes(weights)
        if before <= HUGE_MODEL_BYTES < size:
            callback()

    with nn.modules.module.register_module_parameter_registration_hook(count):
        yield


class WeightFiles:
    """A copy of the model maps these files. The system copies a page only when it is written to."""

    def __init__(self) -> None:
        self._files: list[tuple[nn.Parameter, str]] = []

    def map_weights(self, model: nn.Module, scratch: str) -> None:
        with contextlib.suppress(OSError, RuntimeError, TypeError):  # a full disk, or torch 2.0
            os.makedirs(directory := get_job_directory(scratch, os.getpid()), exist_ok=True)
            directory = tempfile.mkdtemp(dir=directory)
            for number, weights in enumerate(model.parameters()):
                is_plain = weights.device.type == "cpu" and weights.layout == torch.strided
                if is_plain and count_bytes(weights) >= MIN_MAPPED_BYTES:
                    torch.save(weights.data, path := os.path.join(directory, str(number)))
                    weights.data = _map_file(path)
                    self._files.append((weights, path))

    def create_copy_memo(self) -> dict[int, Any]:
        """Return a memo for `copy.deepcopy`."""
        return {id(w): nn.Parameter(_map_file(path), w.requires_grad) for w, path in self._files}


def _map_file(path: str) -> Any:
    return torch.load(path, mmap=True, weights_only=True)
