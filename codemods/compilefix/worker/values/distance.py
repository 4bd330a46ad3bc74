"""Compares two snapshots element by element."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from compilefix.worker.values.snapshots import TensorSnapshot, create_snapshot

FLOAT32_EPSILON = torch.finfo(torch.float32).eps
MIN_SCALE = 1e-2
"""The typical magnitude of a tensor counts as at least this, since true zeros come out as noise."""
CANCELLATION_ULPS = 4
CLUSTER_RATIO = 1e3
"""Values this far above the next smaller one, such as a mask's -1e9, form another cluster."""
NOISE_MARGIN = 8


class Distance(NamedTuple):
    relative: float
    """The largest gap, relative to the largest value. Infinite if rounding cannot cause it."""
    mismatch: str = ""
    """Describes the worst element that is out of tolerance, if there is one."""


@dataclass(frozen=True)
class RoundingNoise:
    """What the original gives when its inputs and weights change in their last bits."""

    samples: Sequence[Any]
    limit: float
    """A larger deviation comes from a discontinuity, and excuses nothing beyond this."""


def measure_distance(
    expected: Any,
    actual: Any,
    *,
    finite_only: bool = False,
    slack: float = 1,
    noise: RoundingNoise | None = None,
) -> Distance:
    """`finite_only` ignores where `expected` is not finite; `slack` multiplies the tolerance."""
    if isinstance(expected, float) and isinstance(actual, float):
        expected, actual = _wrap_float(expected), _wrap_float(actual)
    if not (isinstance(expected, TensorSnapshot) and isinstance(actual, TensorSnapshot)):
        if type(expected) is type(actual) and expected == actual:
            return Distance(0.0)
        return Distance(math.inf, describe_change(expected, actual))
    if expected.form != actual.form:
        return Distance(math.inf, describe_change(expected, actual))
    if torch.equal(expected.values, actual.values):
        return Distance(0.0)
    if expected.values.shape != actual.values.shape:
        return Distance(math.inf, "has infinities or NaNs on one side only")
    gaps = _compute_gaps(expected, actual, finite_only)
    magnitudes = expected.values.double().abs().nan_to_num(0, 0)
    excess = gaps / (slack * _compute_tolerances(expected, magnitudes, noise))
    relative = float(gaps.max()) / max(float(magnitudes.max()), MIN_SCALE)
    index = int(excess.nan_to_num(0, math.inf).argmax())
    if not excess[index] > 1:
        return Distance(relative)
    return Distance(relative, _describe_element(expected, actual, index))


def describe_change(expected: Any, actual: Any) -> str:
    def abbreviate(value: Any) -> str:
        text = value if isinstance(value, str) and value.strip() else repr(value)
        return text if len(text) <= 200 else f"{text[:200]}..."

    return f"was {abbreviate(expected)}, is {abbreviate(actual)}"


def get_largest_magnitude(snapshot: Any) -> float:
    """Return the largest finite magnitude in the lowest cluster of `snapshot`, or 0."""
    snapshot = _wrap_float(snapshot) if isinstance(snapshot, float) else snapshot
    if not (isinstance(snapshot, TensorSnapshot) and snapshot.epsilon and snapshot.values.numel()):
        return 0.0
    magnitudes = snapshot.values.double().abs().nan_to_num(0, 0)
    return float(_compute_cluster_maxima(magnitudes, magnitudes).min())


def _wrap_float(number: float) -> Any:
    """A Python float usually comes from a float32 tensor."""
    snapshot = create_snapshot(torch.tensor(number, dtype=torch.float64, device="cpu"))
    return replace(snapshot, epsilon=FLOAT32_EPSILON)


def _compute_gaps(expected: TensorSnapshot, actual: TensorSnapshot, finite_only: bool) -> Tensor:
    old, new = expected.values.double(), actual.values.double()
    gaps = (old - new).abs().nan_to_num(math.inf, math.inf)
    gaps[(old == new) | (old.isnan() & new.isnan()) | (~old.isfinite() & finite_only)] = 0
    if not expected.epsilon:
        gaps[expected.values != actual.values] = math.inf
    return gaps


def _compute_tolerances(
    expected: TensorSnapshot, magnitudes: Tensor, noise: RoundingNoise | None
) -> Tensor:
    if not expected.epsilon:
        return torch.zeros_like(magnitudes)
    # 1e-9 in float64, 3e-5 in float32, and two units in the last place in 16 bits.
    rate = 1e-9 if expected.epsilon < FLOAT32_EPSILON else max(3e-5, 2 * expected.epsilon)
    typical = float(magnitudes[magnitudes > 0].median().nan_to_num(0))
    tolerances = rate * (magnitudes + min(max(typical, MIN_SCALE), 1.0))
    errors = CANCELLATION_ULPS * min(expected.epsilon, 1e-3) * magnitudes
    for sample in noise.samples if noise else ():
        sample = _wrap_float(sample) if isinstance(sample, float) else sample
        is_alike = getattr(sample, "form", None) == expected.form
        if noise and is_alike and sample.values.shape == expected.values.shape:
            deviations = _compute_gaps(expected, sample, finite_only=True).nan_to_num(0, 0)
            errors = errors.maximum((NOISE_MARGIN * deviations).clamp(max=noise.limit))
    return tolerances + _compute_cluster_maxima(magnitudes, errors)


def _compute_cluster_maxima(magnitudes: Tensor, values: Tensor) -> Tensor:
    """Return for each element the largest of `values` in its cluster of magnitudes or below.

    Cancellation leaves a small result with the absolute error of its neighbours. A sentinel is no
    such neighbour.
    """
    ordered, order = magnitudes.clamp(min=1).sort()
    is_start = ordered[1:] > CLUSTER_RATIO * ordered[:-1]
    clusters = torch.cat([is_start.new_zeros(1), is_start]).cumsum(0)
    last_indices = torch.searchsorted(clusters, clusters, right=True) - 1
    maxima = values[order].cummax(0).values[last_indices]
    return torch.empty_like(maxima).scatter_(0, order, maxima)


def _describe_element(expected: TensorSnapshot, actual: TensorSnapshot, index: int) -> str:
    digits = 15 if expected.values.element_size() == 8 else 7
    old, new = (f"{side.values[index].item():.{digits}g}" for side in (expected, actual))
    if (shape := expected.shape) is None:
        return f"differs: a checksum was {old}, is {new}"
    position = [index // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]
    return f"was {old}, is {new}" + (f" at {position}" if position else "")
