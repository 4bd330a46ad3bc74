"""The other values that a parameter may get, given the one that the example has."""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from compilefix.worker.values.structures import PLAIN_TYPES, walk_value

MAX_GROWTH = 4
LARGE_OFFSET = 10_007
"""Replaces a 0, which is usually a position or a step. float32 loses digits at this size."""


@dataclass(frozen=True)
class Alternative:
    """An expression in `value`, the parameter's own value. It is evaluated in each version."""

    code: str
    description: str = ""

    def __str__(self) -> str:
        return self.description or f"= {self.code}"

    def evaluate(self, value: Any, device: torch.device) -> Any:
        namespace = {"torch": torch, "inf": math.inf, "nan": math.nan, "value": value}
        return eval(self.code, {**namespace, "device": device, "append_layer": append_layer})


class RunningMean(nn.Module):
    """Couples the rows of a batch and keeps statistics, as BatchNorm does, for any shape."""

    mean: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        self.mean = 0.9 * self.mean + 0.1 * x.detach().abs().mean().to(self.mean)
        return x - 0.5 * x.mean(0)


def append_layer(module: Any, has_state: bool) -> Any:
    """Return `module`, or each instance that it constructs, followed by a layer with effects."""
    if not isinstance(module, nn.Module):
        return lambda *args, **kwargs: append_layer(module(*args, **kwargs), has_state)
    return nn.Sequential(module, RunningMean() if has_state else nn.Dropout(0.3))


def propose_alternatives(
    value: Any, default: Any, literals: Sequence[str], is_call_argument: bool
) -> list[Alternative]:
    """Return the likeliest first. `literals` are the values that the project passes."""
    defaults = [repr(default)] if isinstance(default, (*PLAIN_TYPES, tuple)) else []
    known = [code for code in (*defaults, *literals) if _is_affordable(code, value)]
    codes = dict.fromkeys([*known, *_propose_literals(value, is_call_argument)])
    alternatives = [Alternative(code) for code in codes if not _is_literal_of(code, value)]
    if isinstance(value, list) and is_call_argument:
        alternatives += [Alternative("value[:1]", "cut to one item")] * (len(value) > 1)
        alternatives += [Alternative("tuple(value)", "as a tuple")]
    if isinstance(value, nn.Module) or (isinstance(value, type) and issubclass(value, nn.Module)):
        alternatives += [
            Alternative("append_layer(value, True)", "followed by batch statistics"),
            Alternative("append_layer(value, False)", "followed by dropout"),
        ]
    return alternatives


def _propose_literals(value: Any, is_call_argument: bool) -> Iterator[str]:
    if isinstance(value, bool):
        yield repr(not value)
    elif isinstance(value, (int, float)):
        if isinstance(value, float):
            yield from (repr(value / 2 + 0.125), "0.0")
        else:
            yield from map(repr, (value + 1, 1))
        if is_call_argument:
            yield f"torch.tensor({value!r}, device=device)"
            if isinstance(value, int):
                yield from (repr(value + 0.5), repr(0 if value else LARGE_OFFSET))
    elif value is None:
        yield "2"
    elif isinstance(value, (tuple, list)) and value and all(type(v) is int for v in value):
        yield from map(repr, (value[0], math.prod(value)))
    elif isinstance(value, (tuple, list)) and value and all(type(v) is float for v in value):
        yield repr([round(number) + 1 for number in value if math.isfinite(number)])


def _is_literal_of(code: str, value: Any) -> bool:
    return isinstance(value, (*PLAIN_TYPES, tuple, list)) and code == repr(value)


def _is_affordable(code: str, value: Any) -> bool:
    """Return whether `code` is a literal with no size far above those in `value`.

    A project's real widths and depths would build the model that its example avoids.
    """
    try:
        literal = ast.literal_eval(code)
    except (ValueError, SyntaxError):
        return False
    old, new = ([n for _, n in walk_value(side) if type(n) is int] for side in (value, literal))
    return max(new, default=0) <= MAX_GROWTH * max([*old, MAX_GROWTH])
