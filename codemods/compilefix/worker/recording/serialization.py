"""Saves a model in the middle of a program, so that other code can take its place later.

A plain pickle would restore the instance as the old `__init__` left it. So each of the project's
modules is constructed again, by the code that is being validated, and then gets its saved state.
"""

from __future__ import annotations

import importlib
import io
import marshal
import os
import pickle
import sys
import types
from collections.abc import Callable, Mapping
from typing import IO, Any

import torch
from torch import Tensor, nn

from compilefix.worker.examples.signatures import bind_arguments

MAIN_MODULES = ("__main__", "__mp_main__")
"""The names of the script, in its own process and in one that `multiprocessing` starts."""
WEIGHTS_ONLY = "TORCH_FORCE_WEIGHTS_ONLY_LOAD"
REGISTRIES = ("_parameters", "_buffers", "_modules")
Constructions = Callable[[nn.Module], "Mapping[str, Any] | None"]


def save_call(
    path: str, model: nn.Module, named: Mapping[str, Any], constructions: Constructions
) -> None:
    """`constructions` gives the constructor arguments of the project's modules, else None."""

    class Saver(pickle.Pickler):
        def __init__(self, file: IO[bytes], protocol: int) -> None:
            super().__init__(file, protocol)

        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, nn.Module) and (given := constructions(value)) is not None:
                state = {k: v for k, v in vars(value).items() if k in REGISTRIES or can_save(v)}
                given = dict(given) if can_save(dict(given)) else None
                return _construct_module, (type(value), given), state, None, None, _restore_state
            if isinstance(value, Tensor) and not value.is_leaf:
                return value.detach().requires_grad_().__reduce_ex__(2)
            if isinstance(value, types.FunctionType) and "<" in value.__qualname__:
                cells = [cell.cell_contents for cell in value.__closure__ or ()]
                parts = marshal.dumps(value.__code__), value.__module__, value.__defaults__, cells
                return _rebuild_function, parts
            return NotImplemented

    class Prober(Saver):
        def reducer_override(self, value: Any) -> Any:
            is_heavy = isinstance(value, (Tensor, nn.Module))
            return (int, ()) if is_heavy else super().reducer_override(value)

    def can_save(value: Any) -> bool:
        """What cannot be saved, such as a lock, stays as the constructor makes it."""
        try:
            Prober(io.BytesIO(), 2).dump(value)
        except Exception:
            return False
        return True

    script = vars(sys.modules["__main__"])
    plain = (int, float, str, bool, tuple, torch.device, torch.dtype)
    settings = {
        name: value
        for name, value in script.items()
        if not name.startswith("__")
        and (isinstance(value, plain) or "Namespace" in type(value).__name__)
        and can_save(value)
    }
    pickling = types.ModuleType("pickling")
    vars(pickling).update(vars(pickle), Pickler=Saver, __name__="pickling")
    torch.save(settings, f"{path}.globals", pickle_module=pickling)
    torch.save((model, dict(named)), path, pickle_module=pickling)


def load_call(path: str, script: Any, restores_state: bool) -> tuple[nn.Module, dict[str, Any]]:
    """`script` stands for what was `__main__`, and gets the settings that its main part made."""

    class Loader(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if not restores_state and (module, name) == (__name__, _restore_state.__name__):
                return lambda model, state: model.train(state["training"])
            return super().find_class(script.__name__ if module in MAIN_MODULES else module, name)

    pickling = types.ModuleType("pickling")
    vars(pickling).update(vars(pickle), Unpickler=Loader, __name__="pickling")
    sys.modules["__recorded_main__"] = script
    vars(script).update(_load_recording(f"{path}.globals", pickling))
    found: tuple[nn.Module, dict[str, Any]] = _load_recording(path, pickling)
    return found


def _load_recording(path: str, pickle_module: types.ModuleType) -> Any:
    """`WEIGHTS_ONLY` guards the user's checkpoints. The recorder's own files need a full pickle."""
    forced = os.environ.pop(WEIGHTS_ONLY, None)
    try:
        return torch.load(path, pickle_module=pickle_module, weights_only=False)
    finally:
        if forced is not None:
            os.environ[WEIGHTS_ONLY] = forced


def _construct_module(cls: Any, given: Mapping[str, Any] | None) -> Any:
    model = cls.__new__(cls)
    try:
        args, kwargs = bind_arguments(model.__init__, given if given is not None else {})
        model.__init__(*args, **kwargs)
    except Exception:  # a copy, or one that reads a file; a rewrite that needs __init__ then fails
        model = cls.__new__(cls)
        nn.Module.__init__(model)
    return model


def _restore_state(model: nn.Module, state: dict[str, Any]) -> None:
    own = vars(model)
    for name, value in state.items():
        if name in REGISTRIES:
            own[name].update(value)
        elif name == "_non_persistent_buffers_set":
            own[name] |= value
        elif name in model._buffers and isinstance(value, (bool, int, float)):
            model._buffers[name] = torch.full_like(model.get_buffer(name), value)
        elif not any(name in own[register] for register in REGISTRIES):
            own[name] = value
    for name in (name for register in REGISTRIES for name in state[register]):
        own.pop(name, None)  # a placeholder that the program has since filled


def _rebuild_function(code: bytes, module: str, defaults: Any, cells: list[Any]) -> Any:
    home = importlib.import_module("__recorded_main__" if module in MAIN_MODULES else module)
    closure = tuple(map(types.CellType, cells))
    return types.FunctionType(marshal.loads(code), vars(home), None, defaults, closure)
