"""Other dtypes, devices and weights for the whole model."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from compilefix.worker.examples.factory import Inputs, move_inputs
from compilefix.worker.variation.scenario import Change, Recorder

BFLOAT16_EPSILON = torch.finfo(torch.bfloat16).eps


class ArithmeticChange(Change):
    @property
    def may_be_malformed(self) -> bool:
        return False


@dataclass(frozen=True)
class DtypeChange(ArithmeticChange):
    name: str

    def __str__(self) -> str:
        return f"the inputs in {self.name}"

    @property
    def epsilon(self) -> float:
        return BFLOAT16_EPSILON if self.name == "bfloat16" else 0.0

    def prepare_model(self, model: nn.Module, record: Recorder) -> None:
        model.to(getattr(torch, self.name))

    def change_tensor(self, key: str, tensor: Tensor, call: int) -> Tensor:
        return tensor.to(getattr(torch, self.name)) if tensor.is_floating_point() else tensor


@dataclass(frozen=True)
class Autocast(ArithmeticChange):
    def __str__(self) -> str:
        return "under autocast"

    @property
    def epsilon(self) -> float:
        return BFLOAT16_EPSILON

    def create_context(self, device: torch.device) -> AbstractContextManager[object]:
        return torch.autocast(device.type)


@dataclass(frozen=True)
class MetaDevice(ArithmeticChange):
    """Shows on a CPU which device a tensor is made on, and which generator draws it."""

    def __str__(self) -> str:
        return "on the meta device"

    def prepare_model(self, model: nn.Module, record: Recorder) -> None:
        model.to("meta")

    def change_arguments(self, model: nn.Module, inputs: Inputs, call: int) -> Inputs:
        return move_inputs(inputs, torch.device("meta"))


@dataclass(frozen=True)
class ZeroWeights(ArithmeticChange):
    """Reaches guards on inner values, which biases keep away from zero whatever the input."""

    def __str__(self) -> str:
        return "with all weights zero"

    def prepare_model(self, model: nn.Module, record: Recorder) -> None:
        for weights in model.parameters():
            if weights.is_floating_point():
                weights.detach().zero_()


@dataclass(frozen=True)
class DivergedWeights(ArithmeticChange):
    """Reaches guards against overflow where no input can, as behind an embedding."""

    value: float

    def __str__(self) -> str:
        return f"with some weights {self.value}"

    def prepare_model(self, model: nn.Module, record: Recorder) -> None:
        # The first alone, so that later values are not all NaN.
        weights = next(model.parameters())
        torch.atleast_1d(weights.detach())[..., :1] = self.value


@dataclass(frozen=True)
class Perturbation(ArithmeticChange):
    """Changes the last bits of the inputs and weights, so that each operation rounds anew."""

    seed: int
    min_epsilon: float

    def prepare_model(self, model: nn.Module, record: Recorder) -> None:
        for weights in model.parameters():
            if type(weights) is nn.Parameter:
                weights.data.copy_(self._perturb_tensor(weights.data))

    def change_tensor(self, key: str, tensor: Tensor, call: int) -> Tensor:
        return self._perturb_tensor(tensor)

    def _perturb_tensor(self, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or tensor.layout != torch.strided or tensor.is_nested:
            return tensor
        generator = torch.Generator().manual_seed(self.seed)
        signs = torch.randint(-1, 2, tensor.shape, generator=generator, device="cpu").to(tensor)
        steps = tensor * signs * max(torch.finfo(tensor.dtype).eps, self.min_epsilon)
        # A whole number is usually a mask, an index or a tie, which code compares exactly.
        return torch.where(tensor == tensor.round(), tensor, tensor + steps)
