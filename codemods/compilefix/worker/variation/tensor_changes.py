"""Other values, shapes and kinds for the tensors among the inputs."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from compilefix.worker.examples.factory import ModelFactory
from compilefix.worker.variation.scenario import VARIED_CALL, Change, NotApplicableError

Transform = Callable[[Tensor], Any]


def _is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


def _dispatch_dtype(
    floats: Transform | None = None,
    integers: Transform | None = None,
    masks: Transform | None = None,
) -> Transform:
    def transform(tensor: Tensor) -> Any:
        chosen = floats if tensor.is_floating_point() else masks
        chosen = integers if _is_integer(tensor) else chosen
        return chosen(tensor) if chosen and not tensor.is_complex() else tensor

    return transform


def _enumerate_elements(tensor: Tensor) -> Tensor:
    return torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape)


def _fill_every_third(value: float) -> Transform:
    return _dispatch_dtype(lambda t: t.masked_fill(_enumerate_elements(t) % 3 == 0, value))


def _select_last(tensor: Tensor) -> Tensor:
    return _enumerate_elements(tensor) == tensor.numel() - 1


def _draw_uniform(tensor: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(tensor.numel())
    return torch.rand(tensor.shape, generator=generator, device="cpu").to(tensor.device)


def _shuffle_elements(tensor: Tensor) -> Tensor:
    return tensor.flatten()[_draw_uniform(tensor).flatten().argsort()].view(tensor.shape)


def _repeat_second_axis(count: int) -> Transform:
    return lambda t: torch.cat([t, t.flip(1)] * count, 1) if t.ndim > 1 else t


VALUES: dict[str, Transform] = {
    "set to zero": torch.zeros_like,
    "set to one": torch.ones_like,
    "negated": _dispatch_dtype(torch.neg, masks=torch.logical_not),
    "scaled up": _dispatch_dtype(lambda t: t * 300),
    "scaled down": _dispatch_dtype(lambda t: t / 1000),
    "with infinities": _fill_every_third(math.inf),
    "with NaNs": _fill_every_third(math.nan),
}
MORE_VALUES: dict[str, Transform] = {
    "shuffled": _shuffle_elements,
    "made positive": _dispatch_dtype(lambda t: t.abs() + 1),
    "made negative": _dispatch_dtype(lambda t: -t.abs() - 1),
    "scaled by 4": _dispatch_dtype(lambda t: t * 4),
    "scaled by 1e-8": _dispatch_dtype(lambda t: t * 1e-8),
    "rounded": _dispatch_dtype(torch.round),
    "with some zeros": _fill_every_third(0.0),
    "with negative infinities": _fill_every_third(-math.inf),
    "with one infinity": _dispatch_dtype(lambda t: t.masked_fill(_select_last(t), math.inf)),
    "scaled by 1e5, with one NaN": _dispatch_dtype(
        lambda t: (t * 1e5).masked_fill(_select_last(t), math.nan)
    ),
    "with one positive element": _dispatch_dtype(
        lambda t: torch.where(_select_last(t), t.abs() + 1, -t.abs() - 1),
        lambda t: _select_last(t).to(t.dtype),
        _select_last,
    ),
}
# An index out of range is an exception on the CPU, but spoils the process on an accelerator.
OUT_OF_RANGE: dict[str, Transform] = {
    "with negative integers": _dispatch_dtype(integers=torch.neg),
    "with larger integers": _dispatch_dtype(integers=lambda t: t * 9),
    "with much larger integers": _dispatch_dtype(integers=lambda t: t * 129),
    "with the largest byte": _dispatch_dtype(
        integers=lambda t: torch.where(t == t.max(), 255, t).to(t.dtype)
    ),
}
MORE_OUT_OF_RANGE: dict[str, Transform] = {
    "set to -1": _dispatch_dtype(integers=lambda t: -torch.ones_like(t)),
    "incremented": _dispatch_dtype(integers=lambda t: t + 1),
}
ROWS: dict[str, Transform] = {
    "cut to one row": lambda t: t[:1] if t.ndim else t,
    "with more rows": lambda t: torch.cat([t, t.flip(0), t[:1]]) if t.ndim else t,
}
SHAPES: dict[str, Transform] = {
    **ROWS,
    "cut to two of everything": lambda t: t[(slice(2),) * t.ndim],
    "with a longer second axis": _repeat_second_axis(1),
    "with a much longer second axis": _repeat_second_axis(2),
}
LAYOUTS: dict[str, Transform] = {
    "without the first axis": lambda t: t[0] if t.ndim else t,
    "with a new first axis": lambda t: torch.stack([t, t]),
    "not contiguous": lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
}
KINDS: dict[str, Transform] = {
    "replaced by None": lambda _: None,
    "replaced by a number": lambda t: t.item() if t.numel() == 1 else t,
    "as a list of rows": list,
    "as indices": _dispatch_dtype(masks=lambda t: t.flatten().nonzero()[:, 0]),
    "as weights": _dispatch_dtype(masks=lambda t: t * _draw_uniform(t)),
    "as integers": _dispatch_dtype(masks=torch.Tensor.long),
}
SIGNATURE_PRESERVING = {**VALUES, **MORE_VALUES, **OUT_OF_RANGE, **MORE_OUT_OF_RANGE}
TRANSFORMS = {**SIGNATURE_PRESERVING, **SHAPES, **LAYOUTS, **KINDS}


def has_effect(name: str, tensor: Tensor) -> bool:
    """Return whether the transform `name` accepts `tensor` and changes it."""
    try:
        result = TRANSFORMS[name](tensor.detach().clone())
        if not isinstance(result, Tensor):
            return True
        has_same_layout = (result.dtype, result.stride()) == (tensor.dtype, tensor.stride())
        return not (has_same_layout and torch.equal(result, tensor))
    except (RuntimeError, IndexError, TypeError):  # scalar, empty, sparse and quantized tensors
        return False


class InputChange(Change):
    def create_context(self, device: torch.device) -> AbstractContextManager[object]:
        if self.keeps_signature:
            return super().create_context(device)
        return nn.modules.module.register_module_forward_pre_hook(_check_packed_input)


def _check_packed_input(layer: nn.Module, args: tuple[object, ...]) -> None:
    """torch does not, and reads past the end of a sequence that has too few features."""
    if isinstance(layer, nn.RNNBase) and args and isinstance(args[0], nn.utils.rnn.PackedSequence):
        layer.check_input(args[0].data, args[0].batch_sizes)


@dataclass(frozen=True)
class TensorChange(InputChange):
    """Applies one of `TRANSFORMS` to the input `key`, or without one to all inputs."""

    name: str
    key: str | None = None
    input_name: str = "the inputs"

    def __str__(self) -> str:
        return f"{self.input_name} {self.name}"

    @property
    def keeps_signature(self) -> bool:
        return self.name in SIGNATURE_PRESERVING

    @property
    def may_be_malformed(self) -> bool:
        return not (self.keeps_signature or self.name in ROWS)

    def create_model(self, factory: ModelFactory) -> None:
        if self.key and self.key not in factory.input_names:
            raise NotApplicableError

    def change_tensor(self, key: str, tensor: Tensor, call: int) -> Any:
        if call != VARIED_CALL or self.key not in (None, key):
            return tensor
        result = TRANSFORMS[self.name](tensor)
        return result.clone() if isinstance(result, Tensor) else result


@dataclass(frozen=True)
class ConstantFill(InputChange):
    """Puts the floating-point inputs on, or next to, a threshold in the code."""

    value: float

    def __str__(self) -> str:
        return f"the inputs set to {self.value:g}"

    @property
    def keeps_signature(self) -> bool:
        return True

    @property
    def may_be_malformed(self) -> bool:
        return False

    def change_tensor(self, key: str, tensor: Tensor, call: int) -> Any:
        is_changed = call == VARIED_CALL and tensor.is_floating_point()
        return torch.full_like(tensor, self.value) if is_changed else tensor


@dataclass(frozen=True)
class AxisResize(InputChange):
    """Resizes every axis of one size, which keeps the inputs consistent with each other."""

    old_size: int
    new_size: int

    def __str__(self) -> str:
        return f"the axes of size {self.old_size} resized to {self.new_size}"

    def change_tensor(self, key: str, tensor: Tensor, call: int) -> Any:
        axes = [axis for axis, size in enumerate(tensor.shape) if size == self.old_size]
        if call != VARIED_CALL or not axes:
            return tensor
        indices = torch.arange(self.new_size, device=tensor.device) % self.old_size
        for axis in axes:
            tensor = tensor.index_select(axis, indices)
        if self.new_size > self.old_size and tensor.is_floating_point():  # no two equal copies
            tensor = tensor * (0.5 + _draw_uniform(tensor)).to(tensor.dtype)
        return tensor
