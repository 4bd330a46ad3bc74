"""Fresh, identical copies of an example's model and inputs."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import gc
import random
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from compilefix.protocol.allowances import Allowance
from compilefix.protocol.examples import Example
from compilefix.protocol.results import InputShapes
from compilefix.worker.examples.builders import ExampleBuilder
from compilefix.worker.examples.weights import (
    HUGE_MODEL_BYTES,
    WeightFiles,
    count_bytes,
    notify_when_huge,
)
from compilefix.worker.imports.importer import Importer
from compilefix.worker.imports.lazy_imports import UnresolvedImports
from compilefix.worker.values.structures import find_tensors, hash_tensor, map_tensors, walk_value

MIN_ELEMENTS_TO_COPY = 1_000_000
"""Copying a model with this many weights is faster than initialising them again."""


class Inputs(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class BadExampleError(Exception):
    pass


def seed_generators(number: int, device: torch.device | None = None) -> None:
    random.seed(number)
    if device and device.type == "cpu" and not torch.cuda.is_initialized():
        torch.default_generator.manual_seed(number)  # a hundred times as fast
    else:
        torch.manual_seed(number)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(number)


class ModelFactory:
    def __init__(
        self, builder: ExampleBuilder, importer: Importer, acquire_memory: Callable[[], None]
    ) -> None:
        subject = importer.subject
        self._builder, self._requested_device = builder, subject.device
        if gets_weights := Allowance.NEW_WEIGHTS in subject.allowances:
            _make_layers_repeatable()
        self._is_project_file = functools.cache(
            lambda name: bool(name and importer.resolve_project_file(name))
        )
        self.submodule = ""
        """The name of the part of the example's model that the factory creates."""
        with notify_when_huge(acquire_memory):
            self.template, self._inputs = self._build_example(device=None)
        self._root = self.template
        self.is_huge = sum(map(count_bytes, self.template.parameters())) > HUGE_MODEL_BYTES
        self.has_fixed_weights = bool([*self.template.parameters()]) and not gets_weights
        """Whether it has weights, and the same ones in each version."""
        self._files = WeightFiles()
        self._lazy_imports = UnresolvedImports(())
        if self.is_huge:
            self._files.map_weights(self.template, subject.scratch)
            acquire_memory()
        is_named = type(subject.example) is not Example
        self.name = subject.example.name if is_named else type(self.template).__name__
        inputs = find_tensors(self._inputs)
        tensors = [*self.template.parameters(), *self.template.buffers(), *inputs]
        devices = (tensor.device for tensor in tensors if tensor.device.type != "cpu")
        self.device = next(devices, torch.device(subject.device or "cpu"))
        self.is_large = sum(tensor.numel() for tensor in tensors) > MIN_ELEMENTS_TO_COPY
        self.input_shapes: InputShapes = subject.input_shapes or {}
        self._keys = _assign_keys(self._inputs)

    @property
    def training(self) -> bool:
        return self.template.training

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The inputs at their reduced size, by key. They must not be written to."""
        keys = ((self._keys[id(tensor)], tensor) for tensor in find_tensors(self._inputs))
        return {key: self._crop_tensor(key, tensor) for key, tensor in keys}

    @property
    def input_names(self) -> dict[str, str]:
        return {self._keys[id(tensor)]: path for path, tensor in _name_tensors(self._inputs)}

    def is_project_definition(self, definition: Any) -> bool:
        module = sys.modules.get(getattr(definition, "__module__", ""))
        return self._is_project_file(getattr(module, "__file__", None))

    @functools.cached_property
    def project_classes(self) -> dict[str, Any]:
        """The classes with a constructor that the model consists of, or is a part of, by name."""
        names = self.submodule.split(".")
        ancestors = (self._root.get_submodule(".".join(names[:n])) for n in range(len(names)))
        types = dict.fromkeys(map(type, (*self.template.modules(), *ancestors)))
        classes = (cls for leaf in types for cls in leaf.__mro__ if "__init__" in vars(cls))
        return {cls.__name__: cls for cls in classes if self.is_project_definition(cls)}

    def focus_submodule(self, name: str) -> ModelFactory:
        """Return a factory of the submodule `name`, with the inputs of its first call."""
        if not name:
            return self
        calls = []

        def capture_call(_module: nn.Module, args: Any, kwargs: Any) -> None:
            calls.append(map_tensors(Inputs(args, kwargs), lambda tensor: tensor.detach().clone()))
            raise _CallCaptured

        model, inputs = self.create_model(), self.create_inputs()
        model.get_submodule(name).register_forward_pre_hook(capture_call, with_kwargs=True)
        seed_generators(1, self.device)
        with contextlib.suppress(_CallCaptured), torch.no_grad():
            model(*inputs.args, **inputs.kwargs)
        focused = copy.copy(self)
        vars(focused).pop("project_classes", None)
        focused.submodule, focused.template = name, self.template.get_submodule(name)
        focused.has_fixed_weights &= bool([*focused.template.parameters()])
        focused._inputs, focused.input_shapes = calls[0], {}
        # These values may round differently in each version, but the signature is not edited.
        named = _name_tensors(calls[0])
        focused._keys = {id(tensor): f"{zlib.crc32(path.encode()):x}" for path, tensor in named}
        return focused

    def preserve_lazy_imports(self, module_names: Iterable[str]) -> None:
        """Give each later model the lazy imports that are unresolved in these modules now."""
        self._lazy_imports = UnresolvedImports(module_names)

    def create_model(self) -> nn.Module:
        self._lazy_imports.restore()
        if not self.is_large:
            model = self._build_example(self.device)[0]
            if model is not self._root:
                return model.get_submodule(self.submodule)
        gc.collect(2 if self.is_huge else 1)  # an earlier copy may be held by a cycle
        with contextlib.suppress(Exception):  # locks and non-leaf tensors cannot be copied
            return copy.deepcopy(self.template, self._files.create_copy_memo())
        return self._build_example(self.device)[0].get_submodule(self.submodule)

    def construct_model(self) -> nn.Module:
        """Return a model as its constructors leave it, without the state of a recorded one."""
        model = self._build_example(self.device, restores_state=False)[0]
        model = copy.deepcopy(model) if model is self._root else model
        if self.device.type != "cpu":  # an inserted layer starts on the host
            model.to(self.device)
        return model.get_submodule(self.submodule)

    def create_inputs(
        self, change: Callable[[str, Tensor], Any] = lambda _, t: t, is_full_size: bool = False
    ) -> Inputs:
        """`change` gets each tensor's key and a copy of it."""

        def copy_tensor(tensor: Tensor) -> Any:
            key = self._keys[id(tensor)]
            source = tensor if is_full_size else self._crop_tensor(key, tensor)
            requires_grad = tensor.requires_grad and tensor.is_leaf
            return change(key, source.detach().clone().requires_grad_(requires_grad))

        inputs: Inputs = map_tensors(self._inputs, copy_tensor)
        return inputs

    def draw_inputs(self, seed: int) -> Inputs:
        """Return what the example gives under another seed, if building it again is cheap."""
        if self.is_large or self.input_shapes:
            return self.create_inputs()
        return self._build_example(self.device, seed)[1]

    def _crop_tensor(self, key: str, tensor: Tensor) -> Tensor:
        shape = self.input_shapes.get(get_content_key(key))
        return tensor[tuple(map(slice, shape))].contiguous() if shape else tensor

    def _build_example(
        self, device: torch.device | None, seed: int = 0, restores_state: bool = True
    ) -> tuple[nn.Module, Inputs]:
        seed_generators(seed, device)
        with _fill_uninitialized_memory():
            built = self._builder(restores_state)
        kinds: tuple[Any, ...] = (nn.Module, (tuple, list), dict)
        is_triple = isinstance(built, (tuple, list)) and len(built) == len(kinds)
        if not (is_triple and all(isinstance(part, kind) for part, kind in zip(built, kinds))):
            raise BadExampleError(
                "it has to return (model, args, kwargs): a module, a tuple, a dict"
            )
        model, inputs = built[0], Inputs(tuple(built[1]), built[2])
        _initialize_unset_weights(model)
        if target := self._requested_device:
            model, inputs = model.to(target), move_inputs(inputs, torch.device(target))
        return getattr(model, "_orig_mod", model), inputs


class _CallCaptured(BaseException):
    """Ends a forward pass. No `except Exception` in the model catches it."""


def _assign_keys(inputs: Inputs) -> dict[int, str]:
    """Content identifies an input, since a rewrite may change the signature.

    Equal tensors also need their position, which holds only while the signature stays.
    """
    paths = {id(tensor): (path, hash_tensor(tensor)) for path, tensor in _name_tensors(inputs)}
    counts = collections.Counter(digest for _, digest in paths.values())
    keys = {}
    for identity, (path, digest) in paths.items():
        position = zlib.crc32(f"{path} of {len(inputs.args)}".encode())
        keys[identity] = digest if counts[digest] == 1 else f"{digest}_{position:x}"
    return keys


def get_content_key(key: str) -> str:
    return key.partition("_")[0]


def _name_tensors(inputs: Inputs) -> Iterator[tuple[str, Tensor]]:
    for field, value in zip(Inputs._fields, inputs):
        yield from (item for item in walk_value(value, field) if isinstance(item[1], Tensor))


@contextlib.contextmanager
def _fill_uninitialized_memory() -> Iterator[None]:
    """In this mode torch fills `torch.empty` and `torch.Tensor(n)` with NaN."""
    switch = torch._C._set_deterministic_algorithms  # the public one imports Dynamo
    was_on = torch.are_deterministic_algorithms_enabled()
    if not was_on:
        switch(True, warn_only=True)
    try:
        yield
    finally:
        if not was_on and torch.is_deterministic_algorithms_warn_only_enabled():
            switch(False)


def _initialize_unset_weights(model: nn.Module) -> None:
    """Weights that wait for a checkpoint would differ from one process to the next."""
    generator = torch.Generator().manual_seed(0)
    for weights in model.parameters():
        has_values = type(weights) is nn.Parameter and not weights.is_meta
        if has_values and weights.is_floating_point() and weights.isnan().all():
            weights.data.copy_(torch.randn(weights.shape, generator=generator) / 10)


def move_inputs(inputs: Inputs, device: torch.device) -> Inputs:
    def move(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device).requires_grad_(tensor.requires_grad)

    def retarget(value: Any) -> Any:
        return device if isinstance(value, torch.device) else value

    args, kwargs = map_tensors(inputs, move)
    return Inputs(tuple(map(retarget, args)), {k: retarget(v) for k, v in kwargs.items()})


def _make_layers_repeatable() -> None:
    """Let a layer's weights depend on its shape alone, not on when it is built.

    A layer built on each call then equals the same layer built once, and the two can be compared.
    """

    def make_repeatable(reset: Callable[[nn.Module], None]) -> Callable[[nn.Module], None]:
        def reset_parameters(layer: nn.Module) -> None:
            shapes = repr([weights.shape for weights in layer.parameters()])
            with torch.random.fork_rng():
                torch.manual_seed(zlib.crc32(shapes.encode()))
                reset(layer)

        return reset_parameters

    layers = [cls for cls in vars(nn).values() if isinstance(cls, type)]
    for cls in {ancestor for layer in layers for ancestor in layer.__mro__}:
        for name in {"reset_parameters", "_reset_parameters"} & vars(cls).keys():
            setattr(cls, name, make_repeatable(vars(cls)[name]))
