"""What a run tells the rules about the expressions of the project."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Value:
    """One kind of value that an expression had."""

    type: str
    """The qualified name of its class, or `torch.Tensor` for any tensor."""
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    """The first that was seen with this number of dimensions."""
    holds: frozenset[str] = frozenset()
    """The types inside a container or an `nn.Sequential`, at any depth."""
    truth: bool | None = None
    """Which way it went, if it is the test of a branch and is a bool or a tensor."""
    is_trainable: bool = False
    """Whether it is a parameter, frozen or not, or a tensor that requires gradients."""
    is_in_place: bool = False
    """Whether it is a layer that overwrites its input."""


Observations = dict[tuple[int, int, int, int], tuple[Value, ...]]
"""The values of one file's expressions, parameters and functions, by span."""
