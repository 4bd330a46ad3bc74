"""What is observed of a scenario, and the ways of running one."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from compilefix.worker.values.snapshots import create_snapshot
from compilefix.worker.values.structures import walk_value


class FactKind(Enum):
    EXCEPTION = "exception"
    OUTPUT = "output"
    RANDOM_STATE = "random state"
    PRINTED_TEXT = "printed text"
    CONTAINER_WRITES = "number of writes"
    INPUT = "input"
    STATE_KEYS = "state_dict"
    STATE = "state"
    ATTRIBUTE = "attribute"
    GLOBAL_WRITES = "writes"
    HOOK_INPUT = "input of the hook"
    ALIAS = "memory shared by the output"
    REQUIRES_GRAD = "requires_grad of the output"
    BACKWARD = "backward"
    GRADIENT = "gradient"
    PICKLING = "pickling"


class Fact(NamedTuple):
    kind: FactKind
    name: str

    def __str__(self) -> str:
        return f"the {self.kind.value} {self.name}"


BACKWARD_PASS = Fact(FactKind.BACKWARD, "pass")
RANDOM_STATE = Fact(FactKind.RANDOM_STATE, "after the calls")
BACKWARD_RUNS = "runs"


class Mode(Enum):
    """The value introduces a difference in a report."""

    EAGER = ""
    SIMULATED = "while captured, "
    """An eager run in which each `is_compiling()` is true."""
    FALLBACK = "when a part of a compiled call runs eagerly, "
    """An eager run in which `is_compiling()` changes within a call."""
    COMPILED = "compiled, "
    INFERENCE = "compiled without gradients, "
    EXPORTED = "exported, "
    ONNX = "in onnxruntime, "

    @property
    def is_simulated(self) -> bool:
        return self in (Mode.SIMULATED, Mode.FALLBACK)

    @property
    def has_only_outputs(self) -> bool:
        return self in (Mode.INFERENCE, Mode.EXPORTED, Mode.ONNX)

    def preserves(self, kind: FactKind) -> bool:
        """Return whether a run in this mode has to keep the facts of `kind`."""
        if self.has_only_outputs:
            return kind in (FactKind.EXCEPTION, FactKind.OUTPUT)
        # Compilers draw random numbers in their own way, and choose what shares memory.
        if self is Mode.COMPILED:
            return kind not in (FactKind.RANDOM_STATE, FactKind.ALIAS, FactKind.GLOBAL_WRITES)
        return self is Mode.EAGER or kind is not FactKind.RANDOM_STATE


@dataclass
class Behaviour:
    facts: dict[Fact, Any] = field(default_factory=dict)
    error: BaseException | None = None
    is_valid: bool = True
    """False if the model cannot take the scenario's inputs at all."""
    is_random: bool = False
    messages: set[str] = field(default_factory=set)
    """The warnings and log records."""

    def add_value(self, kind: FactKind, name: str, value: Any) -> None:
        """Add a fact for `value` and for everything inside it."""
        for path, item in walk_value(value, name):
            if kind is FactKind.ATTRIBUTE and isinstance(item, float):  # numpy's float64 is one too
                item = float(item)
            self.facts[Fact(kind, path)] = create_snapshot(
                item, is_output=kind is FactKind.OUTPUT, is_additive=kind is FactKind.STATE
            )

    def get_values(self, kind: FactKind) -> list[Any]:
        return [value for fact, value in self.facts.items() if fact.kind is kind]

    @property
    def has_raised(self) -> bool:
        return any(self.get_values(FactKind.EXCEPTION))

    @property
    def fails_backward(self) -> bool:
        return self.is_valid and BACKWARD_PASS not in self.facts

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "error": None}
