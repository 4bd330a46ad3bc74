"""Observes what a scenario leaves in the model, in global variables and in the generators."""

from __future__ import annotations

import io
import pickle
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from compilefix.worker.devices import get_random_states
from compilefix.worker.examples.builders import get_entry_function
from compilefix.worker.examples.factory import ModelFactory
from compilefix.worker.execution.facts import Behaviour, Fact, FactKind
from compilefix.worker.values.structures import hash_tensor, walk_value

MODULE_INTERNALS = frozenset(vars(nn.Module()))
MAX_GLOBAL_ITEMS = 64
PICKLABLE = "possible"


def describe_random_state(device: torch.device) -> str:
    numpy = sys.modules.get("numpy")
    state = numpy.random.get_state() if numpy else (None, None, None)
    others = hash(random.getstate()[1]), state[1] is not None and int(state[1][0]), state[2]
    return repr(([hash_tensor(state) for state in get_random_states(device)], others))


def add_model_state(behaviour: Behaviour, model: nn.Module) -> None:
    state = model.state_dict()
    behaviour.facts[Fact(FactKind.STATE_KEYS, "keys")] = list(state)
    for name, value in {**dict(model.named_buffers()), **state}.items():
        behaviour.add_value(FactKind.STATE, name, value)
    shared = set()
    for owner, module in model.named_modules():
        for name, value in vars(module).items():
            if name not in MODULE_INTERNALS and id(value) not in shared:
                behaviour.add_value(FactKind.ATTRIBUTE, f"{owner}.{name}".lstrip("."), value)
                if hasattr(type(value), "__weakref__"):  # a config that every layer holds
                    shared.add(id(value))
    members = (*model.named_modules(), *model.named_parameters(), *model.named_buffers())
    names = {id(member): name for name, member in members}
    for fact, value in behaviour.facts.items():
        if type(value) is int and value in names:
            behaviour.facts[fact] = f"id({names[value]})"


def add_aliases(behaviour: Behaviour, outputs: dict[str, Any], others: dict[str, Any]) -> None:
    """Writing to an output that shares memory with an input changes the input."""

    def get_address(value: Any) -> int:
        is_dense = isinstance(value, Tensor) and value.layout == torch.strided and value.numel()
        return value.untyped_storage().data_ptr() if is_dense and not value.is_nested else 0

    owners = {get_address(tensor): name for name, tensor in sorted(others.items())}
    for call, output in outputs.items():
        for path, value in walk_value(output, call):
            if address := get_address(value):
                behaviour.facts[Fact(FactKind.ALIAS, path)] = owners.get(address)
                owners.setdefault(address, f"the output {path}")


def read_global_counters(factory: ModelFactory, model: nn.Module) -> dict[str, int]:
    """Return each integer, and each tensor's count of writes, among the model's global variables.

    They outlive a scenario, so only their increments can be compared.
    """
    return {
        path: value._version if isinstance(value, Tensor) else value
        for namespace in _iter_namespaces(factory, model)
        for name, variable in namespace.items()
        if not name.startswith("__") and _is_small_variable(variable)
        for path, value in walk_value(variable, name)
        if type(value) is int or (type(value) is Tensor and not value.is_inference())
    }


def _iter_namespaces(factory: ModelFactory, model: nn.Module) -> Iterator[dict[str, Any]]:
    definitions = [get_entry_function(model), *set(map(type, model.modules()))]
    names = {getattr(d, "__module__", "") for d in definitions if factory.is_project_definition(d)}
    return (vars(sys.modules[name]) for name in sorted(names))


def _is_small_variable(value: Any) -> bool:
    is_container = isinstance(value, (dict, list))
    return len(value) <= MAX_GLOBAL_ITEMS if is_container else type(value) in (int, Tensor)


def add_pickling(behaviour: Behaviour, model: nn.Module) -> None:
    """`torch.save(model)` and the spawn start method need it. A failure is free to change."""

    class StructurePickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            return 0 if isinstance(value, Tensor) else None

    try:
        StructurePickler(io.BytesIO(), protocol=2).dump(model)
    except Exception as error:
        result = f"{type(error).__name__}: {error}"
    else:
        result = PICKLABLE
    behaviour.facts[Fact(FactKind.PICKLING, "of the model")] = result
