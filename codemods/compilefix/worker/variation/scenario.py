"""A scenario, and the interface of the changes that it consists of."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from compilefix.worker.examples.factory import Inputs, ModelFactory

CALL_COUNT = 3
VARIED_CALL = 1
"""The index of the call whose inputs change. The others get the example's."""

Recorder = Callable[[str, Any], None]
"""Takes the name and the value of something that an inserted hook has observed."""


class NotApplicableError(Exception):
    """This version of the project lacks the parameter or the input that a change sets."""


class Change:
    """One way to vary an example. Each step does nothing unless it is overridden."""

    @property
    def keeps_signature(self) -> bool:
        """Whether a graph captured for the example stays valid."""
        return False

    @property
    def may_be_malformed(self) -> bool:
        """Whether sizes or types may no longer fit, which only some of the code would notice."""
        return True

    @property
    def epsilon(self) -> float:
        """The machine epsilon of the arithmetic, if that is coarser than the example's."""
        return 0.0

    def create_model(self, factory: ModelFactory) -> nn.Module | None:
        """Return a model if the change has to construct it."""
        return None

    def prepare_model(self, model: nn.Module, record: Recorder) -> None:
        pass

    def change_tensor(self, key: str, tensor: Tensor, call: int) -> Any:
        return tensor

    def change_arguments(self, model: nn.Module, inputs: Inputs, call: int) -> Inputs:
        return inputs

    def create_context(self, device: torch.device) -> contextlib.AbstractContextManager[object]:
        """Return the context of each call."""
        return contextlib.nullcontext()


@dataclass(frozen=True)
class Scenario:
    """Three calls on one model (the example, the changed example, the example), then backward."""

    training: bool
    changes: tuple[Change, ...] = ()
    has_input_gradients: bool = True
    is_stepwise: bool = False
    """Whether each call has its own backward pass, as the next one changes what that needs."""
    is_full_size: bool = False
    """One call without gradients on a large example, which the other scenarios shrink."""
    warm_up_calls: int = 0

    def __str__(self) -> str:
        parts = ["train mode" if self.training else "eval mode"]
        parts += map(str, self.changes) if self.changes else ["the example's inputs"]
        parts += ["at full size"] * self.is_full_size
        parts += [f"after {self.warm_up_calls} calls"] * bool(self.warm_up_calls)
        return ", ".join(parts)

    @property
    def key(self) -> str:
        return f"{self} ({'with' if self.has_input_gradients else 'without'} input gradients)"

    @property
    def is_example(self) -> bool:
        return not (self.changes or self.is_full_size or self.warm_up_calls)

    @property
    def may_be_malformed(self) -> bool:
        return any(change.may_be_malformed for change in self.changes)

    @property
    def configuration(self) -> tuple[Change, ...]:
        """The changes that a captured graph is specialised to."""
        return tuple(change for change in self.changes if not change.keeps_signature)

    @property
    def epsilon(self) -> float:
        return max((change.epsilon for change in self.changes), default=0.0)

    def add_change(self, change: Change) -> Scenario:
        return replace(self, changes=(*self.changes, change))

    def create_model(self, factory: ModelFactory, record: Recorder) -> nn.Module:
        constructed = [change.create_model(factory) for change in self.changes]
        model = next((found for found in constructed if found is not None), None)
        model = factory.create_model() if model is None else model
        if model.training != self.training:
            model.train(self.training)
        for change in self.changes:
            change.prepare_model(model, record)
        return model

    def create_inputs(
        self, factory: ModelFactory, model: nn.Module, call: int, leaves: dict[str, Tensor]
    ) -> Inputs:
        """Return the inputs of one call, and add their tensors to `leaves`."""

        def change_tensor(key: str, tensor: Tensor) -> Any:
            requires_grad, value = tensor.requires_grad, tensor.detach()
            for change in self.changes:
                if isinstance(value, Tensor):
                    value = change.change_tensor(key, value, call)
            if isinstance(value, Tensor):
                if value.is_floating_point() or (requires_grad and value.is_complex()):
                    value.requires_grad_(requires_grad or self.has_input_gradients)
                leaves.setdefault(f"<{key}> of call {call + 1}", value)
            return value

        inputs = factory.create_inputs(change_tensor, self.is_full_size)
        for change in self.changes:
            inputs = change.change_arguments(model, inputs, call)
        return inputs

    @contextlib.contextmanager
    def enter_call(self, device: torch.device) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for change in self.changes:
                stack.enter_context(change.create_context(device))
            if self.is_full_size:
                stack.enter_context(torch.no_grad())
            yield
