"""Compares printed text, messages and exceptions, which may contain rounded numbers."""

from __future__ import annotations

import math
import re

from compilefix.worker.values.structures import ADDRESS

AUTOGRAD_SUFFIX = re.compile(r",\s+(grad_fn=<\w+>|requires_grad=True)")
"""A captured run prints a tensor without it."""
DECIMAL = re.compile(r"(-?\d+\.\d*(?:e[-+]?\d+)?)")
MIN_RELATIVE_TOLERANCE = 1e-4


def is_same_text(expected: str, actual: str, epsilon: float) -> bool:
    """Return whether only addresses, layout and the rounding of decimals by `epsilon` differ."""
    old, new = (
        DECIMAL.split(ADDRESS.sub("", AUTOGRAD_SUFFIX.sub("", text))) for text in (expected, actual)
    )
    if len(old) != len(new):
        return False
    has_same_words = all(a.split() == b.split() for a, b in zip(old[::2], new[::2]))
    return has_same_words and all(_is_close(*pair, epsilon) for pair in zip(old[1::2], new[1::2]))


def _is_close(expected: str, actual: str, epsilon: float) -> bool:
    mantissa, _, exponent = expected.partition("e")
    decimal_count = len(mantissa.partition(".")[2])
    # Rounding may move the last printed digit, unless so few are printed that it carries meaning.
    last_digit = float(f"1e{int(exponent or 0) - decimal_count}") if decimal_count > 2 else 0
    return math.isclose(
        float(expected),
        float(actual),
        rel_tol=max(MIN_RELATIVE_TOLERANCE, 4 * epsilon),
        abs_tol=1.5 * last_digit,
    )
