"""Maps torch's messages to kinds of blocker. No other module reads their text."""

from __future__ import annotations

import re

from compilefix.protocol.blockers import BlockerKind

DETAIL_PATTERNS = {
    BlockerKind.RECURRENT_LAYER: r"RNN, GRU",
    BlockerKind.MESSAGE: r"builtin operator `print`|[Ll]ogging\.?Logger|_warnings\.warn`",
    BlockerKind.CLOCK: r"time function",
    BlockerKind.AUTOGRAD_CALL: r"torch\.autograd\.grad`",
    BlockerKind.TEMPLATE_STRING: r"BUILD_(INTERPOLATION|TEMPLATE)",
}
"""Causes that Dynamo may name only in the explanation, under a generic headline."""
HEADLINE_PATTERNS = {
    BlockerKind.RECOMPILE_LIMIT: r"Hard failure due to fullgraph",
    BlockerKind.DEVICE_ARGUMENT: r"input type <class 'torch\.(device|dtype)",
    BlockerKind.FAKE_CONSTANT: r"fake tensor in the exported",
    BlockerKind.UNPACKING: r"failed to unpack",
    BlockerKind.SPARSE_TENSOR: r"sparse",
    BlockerKind.MEMORY_ACCESS: r"data pointer|not allocated yet",
    BlockerKind.GENERATOR: r"[Gg]enerator",
    BlockerKind.UNTRACKED_ITERATOR: r"tp_iternext",
    BlockerKind.SHAPE_COMPARISON: r"richcompare_nonconst",
    BlockerKind.MODULE_CONSTRUCTION: r"Uninitialized nn\.Module|sourceless builder",
    BlockerKind.BUFFER_VIEW: r"refer to a single memory location",
    BlockerKind.SIGNATURE_MISMATCH: r"failed to bind arguments",
    BlockerKind.EXCEPTION: r"Observed exception",
    BlockerKind.IMPORT_FAILURE: r"Import failure",
    BlockerKind.METADATA_MUTATION: r"setattr\(\) on Tensor|resize_",
    BlockerKind.DATA_DEPENDENT_BRANCH: (
        r"[Dd]ata.dependent (branching|jump)|generic_jump|Dynamic control flow|expression Eq"
    ),
    BlockerKind.ASSERTION: r"[Aa]ssert",
    BlockerKind.SCALAR_CONVERSION: (
        r"Tensor\.item|tolist|_local_scalar_dense|specialized integer|Data dependent operator|zuf"
    ),
    BlockerKind.DATA_DEPENDENT_SHAPE: r"[Dd]ynamic shape operator|nonzero",
    BlockerKind.DATA_DEPENDENT_VALUE: r"[Dd]ata.dependent",
    BlockerKind.NEW_LEAF: r"nn\.Parameter|requires_grad",
    BlockerKind.UNSUPPORTED_TYPE: r"Unsupported input type|not a known type",
    BlockerKind.SIDE_EFFECT: r"side.effect|[Mm]utating a variable",
    BlockerKind.CONTEXT_MANAGER: r"context manager|[Ll]ock",
    BlockerKind.NUMPY: r"numpy|ndarray",
    BlockerKind.PLACEHOLDER_VALUE: r"python_type",
    BlockerKind.NON_TENSOR_RESULT: r"returned non-Tensor",
    BlockerKind.SKIPPED_FUNCTION: r"marked as skipped",
}
"""A break's headline is its `gb_type`, where torch has that. The first match counts."""
MISSING_ATTRIBUTE = r"object has no attribute"


def classify_blocker(headline: str, detail: str = "") -> BlockerKind:
    text = f"{headline} {detail}"
    kind = _match_patterns(DETAIL_PATTERNS, text) or _match_patterns(HEADLINE_PATTERNS, headline)
    if kind in (None, BlockerKind.EXCEPTION):
        if re.search(MISSING_ATTRIBUTE, text):
            return BlockerKind.MISSING_ATTRIBUTE
        if re.search(HEADLINE_PATTERNS[BlockerKind.SIDE_EFFECT], detail):
            return BlockerKind.SIDE_EFFECT
    return kind or BlockerKind.UNKNOWN


def classify_guard(guard: str) -> BlockerKind:
    is_integer = re.search(r" == -?\d+( |$)", guard)
    return BlockerKind.INTEGER_GUARD if is_integer else BlockerKind.RECOMPILATION


def _match_patterns(patterns: dict[BlockerKind, str], text: str) -> BlockerKind | None:
    return next((kind for kind, pattern in patterns.items() if re.search(pattern, text)), None)
