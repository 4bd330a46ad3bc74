"""Other values for the arguments of a call, and for the configuration of a model."""

from __future__ import annotations

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from compilefix.worker.examples.builders import get_entry_function
from compilefix.worker.examples.constructors import intercept_constructor
from compilefix.worker.examples.factory import Inputs, ModelFactory
from compilefix.worker.examples.signatures import get_signature
from compilefix.worker.values.structures import find_tensors
from compilefix.worker.variation.alternatives import Alternative
from compilefix.worker.variation.scenario import VARIED_CALL, Change, NotApplicableError, Recorder


def bind_call(model: nn.Module, inputs: Inputs) -> inspect.BoundArguments:
    return get_signature(get_entry_function(model)).bind(*inputs.args, **inputs.kwargs)


class ParameterChange(Change):
    """Sets a value that may lead into code which the example does not run."""


@dataclass(frozen=True)
class ArgumentChange(ParameterChange):
    parameter: str
    alternative: Alternative

    def __str__(self) -> str:
        return f"the argument {self.parameter} {self.alternative}"

    def change_arguments(self, model: nn.Module, inputs: Inputs, call: int) -> Inputs:
        if call != VARIED_CALL:
            return inputs
        bound = bind_call(model, inputs)
        if self.parameter not in bound.signature.parameters:
            raise NotApplicableError
        default = bound.signature.parameters[self.parameter].default
        device = next((tensor.device for tensor in find_tensors(inputs)), torch.device("cpu"))
        value = self.alternative.evaluate(bound.arguments.get(self.parameter, default), device)
        bound.arguments[self.parameter] = value
        return Inputs(bound.args, bound.kwargs)


@dataclass(frozen=True)
class EmptyLists(Change):
    """An empty batch, for a model that takes lists."""

    def __str__(self) -> str:
        return "each list argument empty"

    def change_arguments(self, model: nn.Module, inputs: Inputs, call: int) -> Inputs:
        for value in (*inputs.args, *inputs.kwargs.values()):
            if isinstance(value, list) and call == VARIED_CALL:
                value.clear()
        return inputs


@dataclass(frozen=True)
class ConstructorChange(ParameterChange):
    class_name: str
    parameter: str
    alternative: Alternative

    def __str__(self) -> str:
        return f"{self.class_name} built with {self.parameter} {self.alternative}"

    def create_model(self, factory: ModelFactory) -> nn.Module:
        cls = factory.project_classes.get(self.class_name)
        if cls is None or self.parameter not in get_signature(cls.__init__).parameters:
            raise NotApplicableError

        def override_argument(_instance: nn.Module, bound: inspect.BoundArguments) -> None:
            default = bound.signature.parameters[self.parameter].default
            value = bound.arguments.get(self.parameter, default)
            bound.arguments[self.parameter] = self.alternative.evaluate(value, factory.device)

        with intercept_constructor(cls, override_argument):
            return factory.construct_model()


@dataclass(frozen=True)
class AttributeChange(ParameterChange):
    """Sets an attribute after construction, as a training loop or a scheduler does."""

    path: str
    value: float

    def __str__(self) -> str:
        return f"{self.path} = {self.value}"

    def prepare_model(self, model: nn.Module, record: Recorder) -> None:
        *owners, name = self.path.split(".")
        setattr(functools.reduce(getattr, owners, model), name, self.value)


@dataclass(frozen=True)
class ForwardHooks(Change):
    """Observes how often some submodules are called, and with what."""

    module_names: tuple[str, ...]

    def __str__(self) -> str:
        return "with forward hooks"

    def prepare_model(self, model: nn.Module, record: Recorder) -> None:
        def record_call(name: str, _module: nn.Module, args: Any, _output: Any) -> None:
            record(name, args)

        modules = dict(model.named_modules())
        for name in self.module_names:
            if name in modules:
                modules[name].register_forward_hook(functools.partial(record_call, name))
