"""A guess: a form for each argument, and the code that builds it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Union

MODEL, CALL = ("model",), ("call",)
BATCH, WIDTH = 3, 16
"""With every other size alike, most layouts fit at the first try."""


@dataclass(frozen=True)
class TensorForm:
    shape: tuple[int, ...] = (BATCH, WIDTH, WIDTH)
    kind: str = "float"
    count: int = 0
    """If not zero, a list of so many."""
    growth: tuple[float, float] = (1, 1)
    """From one in the list to the next: the factor on the channels, and on the later axes."""

    def render_code(self) -> str:
        if self.count:
            members = (
                TensorForm(self._get_level_shape(n), self.kind).render_code()
                for n in range(self.count)
            )
            return f"[{', '.join(members)}]"
        return {
            "float": f"torch.rand({self.shape})",
            "long": f"torch.randint(2, {self.shape})",
            "bool": f"torch.rand({self.shape}) > 0.3",
        }[self.kind]

    def resize_axes(self, axes: slice, size: int) -> TensorForm:
        shape = list(self.shape)
        shape[axes] = [size] * len(shape[axes])
        return replace(self, shape=tuple(shape))

    def _get_level_shape(self, level: int) -> tuple[int, ...]:
        factors = (1, self.growth[0], *[self.growth[1]] * len(self.shape))
        return tuple(max(int(size * f**level), 1) for size, f in zip(self.shape, factors))


@dataclass(frozen=True)
class Built:
    """A call with keyword arguments, whose forms stand in the guess under longer keys."""

    callee: str


Key = tuple[str, ...]
Form = Union[str, TensorForm, Built]
Guess = dict[Key, Form]


def render_guess(guess: Guess, key: Key) -> str:
    form = guess[key]
    if isinstance(form, Built):
        inner = (
            f"{child[-1]}={render_guess(guess, child)}" for child in guess if child[:-1] == key
        )
        return f"{form.callee}({', '.join(inner)})"
    return form.render_code() if isinstance(form, TensorForm) else form


def replace_part(guess: Guess, key: Key, part: Guess) -> Guess:
    """`guess` with `part` in the place of `key` and all that is inside it."""
    kept = {k: form for k, form in guess.items() if k == key or k[: len(key)] != key}
    return {**kept, **part}


class Fields(dict[str, Any]):
    """Stands in for a configuration object, or a batch, whose class is not known."""

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"'Fields' object has no attribute {name!r}") from None

    __setattr__ = dict.__setitem__
