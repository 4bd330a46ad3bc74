"""Turns each kind of example into a function that returns `(model, args, kwargs)`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import os
import sys
from collections.abc import Callable
from pydoc import locate
from typing import Any

import torch
from torch import nn

from compilefix.protocol.examples import Example, GuessedExample, RecordedExample
from compilefix.worker.examples.signatures import bind_arguments, get_signature
from compilefix.worker.guessing.forms import Fields
from compilefix.worker.recording.serialization import load_call

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
ExampleBuilder = Callable[[bool], Any]
"""Returns `(model, args, kwargs)`. Its argument is whether a recorded model gets its state."""


class CallableModule(nn.Module):
    """Makes a model of a function, or of a method other than `forward`."""

    def __init__(self, owner: Any, method: str | None = None) -> None:
        super().__init__()
        self.owner, self.method = owner, method
        self.training = getattr(owner, "training", False)

    @property
    def function(self) -> Any:
        return getattr(self.owner, self.method) if self.method else self.owner

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def get_entry_function(model: Any) -> Any:
    """Return the user's function that calling a model, or an instance of a class, runs."""
    if isinstance(model, CallableModule):
        return model.function
    return getattr(model, "forward", model)


def create_example_builder(example: Example, subject: Any) -> ExampleBuilder:
    """`subject` is what the example names, or the script of a recorded one."""
    if isinstance(example, RecordedExample):
        return functools.partial(_replay_call, example, subject)
    if not isinstance(example, GuessedExample):
        return lambda _restores_state: subject()
    _register_fields()
    build_model, build_inputs = build_guess(subject, example)

    def build_example(_restores_state: bool) -> Any:
        model = build_model()
        return (model, *build_inputs(model))

    return build_example


def build_guess(
    subject: Any, guess: GuessedExample
) -> tuple[Callable[[], nn.Module], Callable[[nn.Module], Arguments]]:
    own = vars(sys.modules[subject.__module__])
    namespace = {
        **own,
        "torch": torch,
        "locate": locate,
        "Fields": Fields,
        "dict": dict,
        "inputs_in": _get_declared_inputs,
        "fields_in": lambda name: _load_configuration(
            os.path.join(os.path.dirname(guess.path), name)
        ),
    }

    def build_model() -> nn.Module:
        value = eval(guess.model, namespace)
        # A function that is compiled already has to run eagerly first.
        value = getattr(value, "_torchdynamo_orig_callable", value)
        model = value if isinstance(value, nn.Module) else CallableModule(value)
        model.train(guess.training)
        return model

    return build_model, lambda model: bind_arguments(
        get_entry_function(model), eval(guess.inputs, {**namespace, "model": model})
    )


def _get_declared_inputs(model: nn.Module, attribute: str) -> dict[str, Any]:
    """Return Lightning's `example_input_array` or transformers' `dummy_inputs`, by name."""
    given = getattr(model, attribute)
    if isinstance(given, dict):
        return given
    args = given if isinstance(given, tuple) else (given,)
    return dict(get_signature(model.forward).bind(*args).arguments)


def _load_configuration(path: str) -> Any:
    """Load a configuration file into an object that supports keys and attributes."""

    def convert_nested(value: Any) -> Any:
        return (
            Fields({k: convert_nested(v) for k, v in value.items()})
            if isinstance(value, dict)
            else value
        )

    with open(path, encoding="utf-8") as stream:
        read = json.load if path.endswith(".json") else importlib.import_module("yaml").safe_load
        return convert_nested(read(stream))


def _register_fields() -> None:
    """Register the substitute for an unknown container, so that it does not block export."""
    pytree: Any = torch.utils._pytree
    with contextlib.suppress(AttributeError, TypeError):  # too old a torch
        pytree.register_pytree_node(
            Fields,
            lambda fields: (list(fields.values()), list(fields)),
            lambda values, keys: Fields(zip(keys, values)),
            flatten_with_keys_fn=lambda fields: (
                [(pytree.MappingKey(key), value) for key, value in fields.items()],
                list(fields),
            ),
        )


def _replay_call(example: RecordedExample, script: Any, restores_state: bool) -> Any:
    owner, named = load_call(example.file, script, restores_state)
    model = owner if example.method == "forward" else CallableModule(owner, example.method)
    return (model, *bind_arguments(get_entry_function(model), named))
