"""The exceptions that compilefix raises deliberately."""

import difflib
from collections.abc import Iterable


class CompilefixError(Exception):
    """A command cannot complete. The message is shown to the user."""


class RewriteDeclinedError(Exception):
    """A rewrite cannot be proven safe. The message gives the reason."""


def suggest_spelling(unknown: str, known: Iterable[str]) -> str:
    matches = difflib.get_close_matches(unknown, list(known), n=1)
    return f"did you mean {matches[0]}?" if matches else ""
