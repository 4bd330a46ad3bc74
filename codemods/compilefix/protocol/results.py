"""What the jobs return."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from compilefix.protocol.blockers import Blocker, Frame
from compilefix.protocol.observations import Observations

InputShapes = dict[str, tuple[int, ...]]
"""The reduced shapes of an example's inputs, by the key of each tensor."""


class DifferenceKey(NamedTuple):
    """Identifies a difference in every version of the project."""

    mode: str
    scenario: str
    fact: str


class Sample(NamedTuple):
    """The values of a run that only rounding may separate from the original's."""

    record: str
    file: str


@dataclass(frozen=True)
class Difference:
    """Where a run departs from the eager original."""

    key: DifferenceKey
    text: str
    is_on_example: bool = False
    """Whether the scenario has the example's own inputs and configuration."""
    sample: Sample | None = None

    @property
    def is_eager(self) -> bool:
        return self.key.mode == "eager"


@dataclass(frozen=True)
class ScenarioSummary:
    count: int
    errors: tuple[str, ...] = ()
    """The error of each planned scenario that the original cannot run."""
    uncompared: frozenset[str] = frozenset()
    """The attributes and inputs whose values cannot be compared."""


@dataclass(frozen=True)
class EagerResult:
    """The eager runs of one version."""

    model: str
    torch: str
    device: str
    scenarios: ScenarioSummary
    lines: frozenset[Frame]
    """Those of the watched files that ran."""
    read_files: frozenset[str]
    """The files in the project's roots that were opened or imported."""
    observed: dict[str, Observations]
    input_shapes: InputShapes = field(default_factory=dict)
    differences: tuple[Difference, ...] = ()
    largest_difference: float = 0.0
    """Relative to the largest value of the tensor that it is in."""


@dataclass(frozen=True)
class Capture:
    """How much of a model is captured."""

    works: dict[str, bool]
    """By mode: `compile` (one graph, seldom recompiled), `fullgraph`, `export`, `onnx`."""
    graph_breaks: int | None
    blockers: tuple[Blocker, ...]
    differences: tuple[Difference, ...] = ()
    graphs: int = 0
    """How many `torch.compile` made in ten calls."""
    backend: str | None = None
    """The backend for which `compile` and `fullgraph` were established."""
    has_data_dependent_sizes: bool = False
    exported_lines: frozenset[Frame] = frozenset()
    """Those of the watched files that ran while the model was exported."""


@dataclass(frozen=True)
class InductorResult:
    is_available: bool
    blocker: Blocker | None = None
    """Why the first call of the example fails."""
    differences: tuple[Difference, ...] = ()


@dataclass(frozen=True)
class Speed:
    """In seconds, of a forward pass without gradients."""

    latency: float
    spread: float
    """The interquartile range."""
    warm_up: float
    """The first calls, which compile."""
    graphs: int


@dataclass(frozen=True)
class Timing:
    mode: str
    before: Speed | None
    """None if it fails in this mode."""
    after: Speed | None
    difference: str | None
    """How the rewrite's result differs from that of the eager original, or why there is none."""


@dataclass(frozen=True)
class ShapesRequired:
    """The example is large. The job has to be repeated with the shapes that recording it chose."""


@dataclass(frozen=True)
class Failure:
    cause: str
    step: str | None = None
    """The scenario or target that was running when the process died or timed out."""
    is_timeout: bool = False
