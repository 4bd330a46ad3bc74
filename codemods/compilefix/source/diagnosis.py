"""Classifies syntax errors for error messages."""

import re
import sys

MERGE_CONFLICT = r"(?ms)^<{7} .*^={7}\r?$"
PYTHON_2 = (
    r"""\b(print|exec)\s+[\w"']|\braise\s+[\w.]+\s*,"""
    r"""|`\w.*`|<>|\bur["']|\b0\d*[1-7]\b|\b\d+L\b"""
)
LAZY_IMPORT = r"(^|[:;])\s*lazy\s+(import|from)\b"
COMPREHENSION_UNPACKING = r"unpacking cannot be used in (dict )?comprehension"
"""The parser's message in Python 3.14."""


def explain_syntax_error(error: SyntaxError, text: str) -> str:
    line, python = error.text or "", "Python {}.{}".format(*sys.version_info)
    if re.search(MERGE_CONFLICT, text):
        return "has an unresolved merge conflict"
    needs_3_15 = re.search(LAZY_IMPORT, line) or re.search(COMPREHENSION_UNPACKING, error.msg)
    if needs_3_15 and sys.version_info < (3, 15):
        return f"may need Python 3.15, and compilefix runs on {python}: {error.msg}"
    if re.search(PYTHON_2, line):
        return f"looks like Python 2: {error.msg}"
    return f"cannot be parsed by {python}: {error.msg}"
