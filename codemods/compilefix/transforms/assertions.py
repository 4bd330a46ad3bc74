"""Assertions that stay in a captured graph."""

import ast

from compilefix.protocol.allowances import Allowance
from compilefix.syntax.templates import Expression, build_statements
from compilefix.transforms.draft import Draft

INDUCTOR_SAFE_CHARACTERS = str.maketrans({'"': "`", "\\": "/", "\n": " ", "\r": " "})
"""On the CPU, Inductor pastes an assertion's message into a C++ string without escaping it."""


def build_device_assertion(draft: Draft, condition: Expression, message: str) -> list[ast.stmt]:
    """Return an assertion for code that only export runs."""
    draft.require_torch((2, 1), "an assertion in a graph has no message")
    text = message.translate(INDUCTOR_SAFE_CHARACTERS)
    return build_statements(t"torch._assert_async({condition}, {text!r})")


def build_unsafe_assertion(draft: Draft, condition: Expression, message: str) -> list[ast.stmt]:
    """Return an assertion for a compiled graph, where its failure may abort the process."""
    draft.allow(Allowance.DEVICE_ASSERTION)
    return build_device_assertion(draft, condition, message)
