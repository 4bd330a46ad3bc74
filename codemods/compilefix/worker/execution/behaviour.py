"""Runs one scenario and observes its behaviour."""

from __future__ import annotations

import collections
import contextlib
import dis
import io
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from compilefix.worker.examples.factory import ModelFactory, seed_generators
from compilefix.worker.execution import state
from compilefix.worker.execution.facts import (
    BACKWARD_PASS,
    BACKWARD_RUNS,
    RANDOM_STATE,
    Behaviour,
    Fact,
    FactKind,
)
from compilefix.worker.execution.gradients import compute_gradients
from compilefix.worker.execution.messages import TORCH_DIRECTORY, collect_messages
from compilefix.worker.values.structures import TooDeep, find_tensors, walk_value
from compilefix.worker.variation.scenario import CALL_COUNT, Scenario

SET_UP = Fact(FactKind.EXCEPTION, "in the set-up")

Wrapper = Callable[[nn.Module], Callable[..., Any]]
"""Returns what is called in place of a model, such as its compiled version."""


def run_scenario(
    factory: ModelFactory, scenario: Scenario, wrap: Wrapper, only_outputs: bool = False
) -> Behaviour:
    try:
        run = _ScenarioRun(factory, scenario, wrap)
    except Exception as error:
        return Behaviour({SET_UP: _describe_error(error)}, error, is_valid=False)
    return run.observe_behaviour(only_outputs)


class _ScenarioRun:
    def __init__(self, factory: ModelFactory, scenario: Scenario, wrap: Wrapper) -> None:
        self.factory, self.scenario = factory, scenario
        self.behaviour = Behaviour({SET_UP: None})
        self.hook_counts: collections.Counter[str] = collections.Counter()
        self.inputs: dict[str, Tensor] = {}
        self.outputs: dict[str, Any] = {}
        self.model = scenario.create_model(factory, self._add_hook_input)
        with torch.no_grad(), contextlib.redirect_stdout(io.StringIO()):
            seed_generators(2, factory.device)
            for _ in range(scenario.warm_up_calls):
                args, kwargs = scenario.create_inputs(factory, self.model, 0, {})
                self.model(*args, **kwargs)
        self.function = wrap(self.model)
        self.calls = [
            scenario.create_inputs(factory, self.model, call, self.inputs)
            for call in range(1 if scenario.is_full_size else CALL_COUNT)
        ]

    def observe_behaviour(self, only_outputs: bool) -> Behaviour:
        behaviour, device = self.behaviour, self.factory.device
        old_items = self._identify_input_items()
        old_counters = state.read_global_counters(self.factory, self.model)
        seed_generators(1, device)
        old_random_state = state.describe_random_state(device)
        printed = io.StringIO()
        with collect_messages(behaviour.messages), contextlib.redirect_stdout(printed):
            for index in range(len(self.calls)):
                self._run_call(index, has_backward=self.scenario.is_stepwise and not only_outputs)
        if not behaviour.is_valid:
            return behaviour
        behaviour.facts[RANDOM_STATE] = state.describe_random_state(device)
        behaviour.is_random = behaviour.facts[RANDOM_STATE] != old_random_state
        if only_outputs:
            return behaviour

        counters = state.read_global_counters(self.factory, self.model)
        increments = ((path, counters.get(path, old) - old) for path, old in old_counters.items())
        changed = {path for path, _ in self._identify_input_items().items() ^ old_items.items()}
        behaviour.facts |= {
            Fact(FactKind.PRINTED_TEXT, "of the calls"): printed.getvalue(),
            Fact(FactKind.CONTAINER_WRITES, "to the inputs' containers"): len(changed),
            Fact(FactKind.GLOBAL_WRITES, "to global variables"): [i for i in increments if i[1]],
            Fact(FactKind.HOOK_INPUT, "calls"): sorted(self.hook_counts.items()),
        }
        for name, tensor in self.inputs.items():
            behaviour.add_value(FactKind.INPUT, name, tensor)
        state.add_model_state(behaviour, self.model)
        sources = {**self.inputs, **self.model.state_dict(keep_vars=True)}
        state.add_aliases(behaviour, self.outputs, sources)
        if self.scenario.is_example:
            state.add_pickling(behaviour, self.model)
        if not self.scenario.is_stepwise:
            self._add_gradients(self.outputs)
        return behaviour

    def _run_call(self, index: int, has_backward: bool) -> None:
        behaviour, (args, kwargs) = self.behaviour, self.calls[index]
        name, exception = f"of call {index + 1}", Fact(FactKind.EXCEPTION, f"in call {index + 1}")
        try:
            with self.scenario.enter_call(self.factory.device):
                output = self.outputs[name] = self.function(*args, **kwargs)
        except Exception as error:
            if behaviour.is_valid:
                behaviour.error, behaviour.is_valid = error, _is_deliberate(error)
            behaviour.facts[exception] = _describe_error(error)
        else:
            behaviour.facts[exception] = None
            behaviour.add_value(FactKind.OUTPUT, name, output)
            if has_backward:
                self._add_gradients({name: output})

    def _add_hook_input(self, module_name: str, args: Any) -> None:
        self.hook_counts[module_name] += 1
        name = f"{self.hook_counts[module_name]} on {module_name}, args"
        self.behaviour.add_value(FactKind.HOOK_INPUT, name, args)

    def _identify_input_items(self) -> dict[str, int]:
        items = walk_value(self.calls)
        return {path: id(value) for path, value in items if not isinstance(value, TooDeep)}

    def _add_gradients(self, outputs: dict[str, Any]) -> None:
        facts = self.behaviour.facts
        for call, output in outputs.items():
            for path, value in walk_value(output, call):
                if isinstance(value, Tensor):
                    facts[Fact(FactKind.REQUIRES_GRAD, path)] = value.requires_grad
        if not any(tensor.requires_grad for tensor in find_tensors(outputs)):
            facts[BACKWARD_PASS] = "has no gradient to follow"
            return
        leaves = {**self.inputs, **dict(self.model.named_parameters())}
        try:
            gradients = compute_gradients(outputs, leaves, self.factory.is_huge)
        except Exception:  # the rewrite is free to make it work, if the fault is the model's
            torch.ones([], requires_grad=True, device="cpu").backward()
        else:
            facts[BACKWARD_PASS] = BACKWARD_RUNS
            for name, snapshot in gradients.items():
                facts[Fact(FactKind.GRADIENT, f"of {name}")] = snapshot


def _describe_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _is_deliberate(error: Exception) -> bool:
    """Return whether an explicit check raised the error, and not a failing operation."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or last.tb_frame.f_code.co_filename.startswith(TORCH_DIRECTORY):
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
