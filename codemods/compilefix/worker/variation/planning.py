"""Chooses the scenarios: a base set for every example, and variations for an edit."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from compilefix.protocol.jobs import Footprint
from compilefix.worker.examples.constructors import intercept_constructor
from compilefix.worker.examples.factory import ModelFactory
from compilefix.worker.variation import tensor_changes
from compilefix.worker.variation.alternatives import Alternative, propose_alternatives
from compilefix.worker.variation.arithmetic_changes import (
    Autocast,
    DivergedWeights,
    DtypeChange,
    MetaDevice,
    ZeroWeights,
)
from compilefix.worker.variation.parameter_changes import (
    ArgumentChange,
    AttributeChange,
    ConstructorChange,
    EmptyLists,
    ForwardHooks,
    bind_call,
)
from compilefix.worker.variation.scenario import Change, Scenario
from compilefix.worker.variation.tensor_changes import (
    AxisResize,
    ConstantFill,
    TensorChange,
    has_effect,
)

MAX_INPUTS = 4
MAX_SIZES = 5
MAX_THRESHOLDS = 4
MAX_CHANGES_PER_KIND = 24
LONG_RUN_CALLS = 300
"""A counter in bfloat16 stops at 256."""
NEGATION = TensorChange("negated")
VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def plan_examples(factory: ModelFactory) -> list[Scenario]:
    """Return the scenarios that change nothing but the mode. The example as given comes first."""
    scenarios = [Scenario(factory.training), Scenario(not factory.training)]
    if any(tensor.is_floating_point() for tensor in factory.tensors.values()):
        scenarios[:0] = [replace(scenario, has_input_gradients=False) for scenario in scenarios]
    return scenarios


def plan_base(factory: ModelFactory, example: Scenario) -> Iterator[Scenario]:
    """Yield the scenarios whose values the rules may observe."""
    for change in _vary_values(factory, tensor_changes.VALUES, tensor_changes.OUT_OF_RANGE):
        yield example.add_change(change)
        if not change.key:
            yield replace(example, training=not example.training).add_change(change)
    changes: list[Change] = [*map(TensorChange, tensor_changes.SHAPES)]
    changes += [DtypeChange("bfloat16"), DtypeChange("float64"), Autocast()]
    changes += itertools.islice(_vary_numbers(factory), MAX_CHANGES_PER_KIND)
    # Last, since a model may hold a layer that is built only once.
    changes += [ZeroWeights()] * factory.has_fixed_weights
    yield from map(example.add_change, changes)


def plan_variations(
    factory: ModelFactory, example: Scenario, footprint: Footprint
) -> Iterator[Scenario]:
    """Yield the configurations and argument kinds in which real runs differ from an example."""
    if factory.submodule:  # the base scenarios varied its inputs only through the whole model
        yield from plan_base(factory, example)
    changes: list[Change] = [
        *_vary_values(factory, tensor_changes.MORE_VALUES, tensor_changes.MORE_OUT_OF_RANGE),
        *_vary_kinds(factory),
    ]
    if any(tensor.is_floating_point() for tensor in factory.tensors.values()):
        thresholds = [number for number in footprint.thresholds if number][:MAX_THRESHOLDS]
        changes += (ConstantFill(n * factor) for n in thresholds for factor in (0.95, 1, 1.05))
    if factory.device.type == "cpu":  # on an accelerator, a NaN may become an index out of range
        changes.append(MetaDevice())
        if factory.has_fixed_weights:
            changes += map(DivergedWeights, (math.inf, math.nan))
    yield from map(example.add_change, changes)

    constructions = {} if factory.is_huge else _observe_constructions(factory)
    hooked = _find_hookable_modules(factory, footprint, constructions)
    configurations = [
        *itertools.islice(_vary_arguments(factory, footprint), MAX_CHANGES_PER_KIND),
        *itertools.islice(_vary_constructors(constructions, footprint), MAX_CHANGES_PER_KIND),
        *itertools.islice(_vary_flags(factory, footprint, constructions), MAX_CHANGES_PER_KIND),
        *([ForwardHooks(hooked)] if hooked else []),
    ]
    for change in configurations:
        yield example.add_change(change)
        yield replace(example, training=not example.training).add_change(change)
        yield example.add_change(change).add_change(NEGATION)
    if not factory.is_large and _counts_calls(factory):
        yield replace(example, changes=(DtypeChange("bfloat16"),), warm_up_calls=LONG_RUN_CALLS)


def plan_follow_ups(factory: ModelFactory, scenario: Scenario) -> Iterator[Scenario]:
    """Yield other input values for a configuration that has reached new code."""
    names = {**tensor_changes.VALUES, **tensor_changes.MORE_VALUES}
    changes = (change for change in _vary_values(factory, names) if not change.key)
    yield from (scenario.add_change(change) for change in changes if change != NEGATION)


def _vary_values(
    factory: ModelFactory, names: Iterable[str], cpu_only_names: Iterable[str] = ()
) -> Iterator[TensorChange]:
    for name in (*names, *(cpu_only_names if factory.device.type == "cpu" else ())):
        changes = list(_apply_to_each_input(factory, name))
        if changes:
            yield TensorChange(name)
        if len(changes) > 1:
            yield from changes


def _apply_to_each_input(factory: ModelFactory, name: str) -> Iterator[TensorChange]:
    keys = (key for key, tensor in factory.tensors.items() if has_effect(name, tensor))
    for key in itertools.islice(keys, MAX_INPUTS):
        yield TensorChange(name, key, factory.input_names[key])


def _vary_kinds(factory: ModelFactory) -> Iterator[Change]:
    sizes = dict.fromkeys(size for t in factory.tensors.values() for size in t.shape if size)
    for size in itertools.islice(sizes, MAX_SIZES):
        yield from (AxisResize(size, new) for new in (0, 1, size + 2) if new != size)
    for name in tensor_changes.LAYOUTS:
        if any(_apply_to_each_input(factory, name)):
            yield TensorChange(name)
    for name in tensor_changes.KINDS:
        yield from _apply_to_each_input(factory, name)
    inputs = factory.create_inputs()
    if any(isinstance(value, list) for value in (*inputs.args, *inputs.kwargs.values())):
        yield EmptyLists()


def _vary_arguments(factory: ModelFactory, footprint: Footprint) -> Iterator[Change]:
    try:
        bound = bind_call(factory.template, factory.create_inputs())
    except (TypeError, ValueError):  # a decorator hides the signature
        return
    for name, alternative in _order_alternatives([bound], footprint, is_call_argument=True):
        yield ArgumentChange(name[1], alternative)


Constructions = dict[str, inspect.BoundArguments]
"""The arguments of one instance of each class, by the name of the class."""


def _observe_constructions(factory: ModelFactory) -> Constructions:
    constructions: Constructions = {}
    with contextlib.ExitStack() as stack:
        for name, cls in factory.project_classes.items():

            def note_arguments(_: nn.Module, bound: Any, name: str = name) -> None:
                constructions.setdefault(name, bound)

            stack.enter_context(intercept_constructor(cls, note_arguments))
        factory.construct_model()
    return constructions


def _vary_constructors(constructions: Constructions, footprint: Footprint) -> Iterator[Change]:
    class_names, bounds = list(constructions), list(constructions.values())
    for (index, name), alternative in _order_alternatives(bounds, footprint, False):
        yield ConstructorChange(class_names[index], name, alternative)


def _order_alternatives(
    calls: Sequence[inspect.BoundArguments], footprint: Footprint, is_call_argument: bool
) -> Iterator[tuple[tuple[int, str], Alternative]]:
    """Yield each parameter's first alternative before any second, the edit's own names first."""
    ranked = []
    for index, bound in enumerate(calls):
        # The first parameter of a constructor is `self`.
        for parameter in list(bound.signature.parameters.values())[not is_call_argument :]:
            value = bound.arguments.get(parameter.name, parameter.default)
            if parameter.kind in VARIADIC:
                continue
            literals = footprint.values.get(parameter.name, ())
            found = propose_alternatives(value, parameter.default, literals, is_call_argument)
            is_secondary = parameter.name not in footprint.names and type(value) in (int, float)
            ranked += [
                ((is_secondary, rank), (index, parameter.name), alternative)
                for rank, alternative in enumerate(found)
            ]
    return ((where, found) for _, where, found in sorted(ranked, key=lambda entry: entry[0]))


def _iter_attributes(factory: ModelFactory) -> Iterator[tuple[str, Any]]:
    """Yield the path and value of each public attribute of one instance of each project class."""
    visited = set()
    for owner, module in factory.template.named_modules():
        if type(module) not in visited and factory.is_project_definition(type(module)):
            visited.add(type(module))
            for name, value in vars(module).items():
                if not name.startswith("_") and name != "training":
                    yield f"{owner}.{name}".lstrip("."), value


def _vary_numbers(factory: ModelFactory) -> Iterator[Change]:
    for path, value in _iter_attributes(factory):
        if type(value) is int:
            yield from (AttributeChange(path, value + 1), AttributeChange(path, -1))
        elif type(value) is float:
            yield from (AttributeChange(path, value / 2 + 0.125), AttributeChange(path, value * 2))


def _vary_flags(
    factory: ModelFactory, footprint: Footprint, constructions: Constructions
) -> Iterator[Change]:
    """Flip the flags that the edit reads and no constructor takes, such as those of a config."""
    parameters = {name for bound in constructions.values() for name in bound.signature.parameters}
    names = footprint.names - parameters
    for path, value in _iter_attributes(factory):
        fields = getattr(value, "__dict__", {})
        candidates = {path: value, **{f"{path}.{name}": item for name, item in fields.items()}}
        for candidate, flag in candidates.items():
            if isinstance(flag, bool) and candidate.rpartition(".")[2] in names:
                yield AttributeChange(candidate, not flag)


def _find_hookable_modules(
    factory: ModelFactory, footprint: Footprint, constructions: Constructions
) -> tuple[str, ...]:
    """Return the submodules that were passed in; all of them if the project registers hooks."""
    if footprint.has_hooks:
        return tuple(name for name, _ in factory.template.named_modules() if name)
    passed = set()
    for bound in constructions.values():
        instance, *arguments = bound.args
        ids = set(map(id, (*arguments, *bound.kwargs.values())))
        passed |= {name for name, child in instance.named_children() if id(child) in ids}
    names = (name for name, _ in factory.template.named_modules())
    return tuple(name for name in names if name.rpartition(".")[2] in passed)


def _counts_calls(factory: ModelFactory) -> bool:
    def read_integers() -> list[int]:
        values = (value for module in model.modules() for value in vars(module).values())
        return [value for value in values if type(value) is int]

    model, inputs = factory.create_model(), factory.create_inputs()
    model(*inputs.args, **inputs.kwargs)
    before, inputs = read_integers(), factory.create_inputs()
    model(*inputs.args, **inputs.kwargs)
    return read_integers() != before
