"""Reduces the inputs of a large example as far as the same lines of the project still run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from compilefix.protocol.blockers import Frame
from compilefix.protocol.results import InputShapes
from compilefix.worker.examples.factory import (
    MIN_ELEMENTS_TO_COPY,
    ModelFactory,
    get_content_key,
    seed_generators,
)
from compilefix.worker.execution.coverage import trace_lines
from compilefix.worker.imports.importer import Importer
from compilefix.worker.values.structures import find_tensors

MAX_INPUT_ELEMENTS = 1 << 15
TARGET_SIZES = (4, 8, 32, 128)
"""Powers of two survive strides and patches."""
SMALLEST_SIZES = (2, 3)
"""These test less, so they are only for a model whose weights make each element costly."""


def has_large_inputs(factory: ModelFactory) -> bool:
    tensors = factory.tensors.values()
    is_dense = all(tensor.layout == torch.strided and not tensor.is_nested for tensor in tensors)
    return is_dense and sum(tensor.numel() for tensor in tensors) > MAX_INPUT_ELEMENTS


def shrink_inputs(factory: ModelFactory, importer: Importer) -> None:
    """Set `factory.input_shapes` to the smallest shapes found, or leave it empty."""
    if not (expected := _trace_call(factory, importer)):
        return
    original = {get_content_key(key): tuple(t.shape) for key, t in factory.tensors.items()}
    best = original
    is_costly = sum(w.numel() for w in factory.template.parameters()) > MIN_ELEMENTS_TO_COPY
    targets = (*SMALLEST_SIZES, *TARGET_SIZES) if is_costly else TARGET_SIZES
    for size in sorted({size for shape in original.values() for size in shape}):
        for candidate in _propose_shapes(best, size, targets):
            factory.input_shapes = candidate
            if _trace_call(factory, importer) == expected:
                best = candidate
                break
    factory.input_shapes = {} if best == original else best


def _propose_shapes(
    shapes: InputShapes, size: int, targets: Sequence[int]
) -> Iterator[InputShapes]:
    """Yield `shapes` with `size` reduced, alone or with the sizes that may derive from it."""
    sizes = {other for shape in shapes.values() for other in shape}
    # Equal sizes would hide a swap of two axes.
    for target in (n for n in targets if n < size and n not in sizes):
        squares = {n: n // size**2 * target**2 for n in sizes if n and n % size**2 == 0}
        multiples = {n: n // size * target for n in sizes if n % size == 0}
        candidates = [
            {key: tuple(mapping.get(n, n) for n in shape) for key, shape in shapes.items()}
            for mapping in ({size: target, **squares}, {size: target}, multiples)
        ]
        # The number of channels may happen to equal the height and the width.
        candidates.append(
            {
                key: tuple(target if n == size and axis != 1 else n for axis, n in enumerate(shape))
                for key, shape in shapes.items()
            }
        )
        for index, candidate in enumerate(candidates):
            if candidate not in (shapes, *candidates[:index]):
                yield candidate


def _trace_call(factory: ModelFactory, importer: Importer) -> tuple[set[Frame], bool] | None:
    """Return the lines of one call and whether its result is finite, or None if it fails."""
    model, inputs = factory.create_model(), factory.create_inputs()
    seed_generators(1, factory.device)
    try:
        with torch.no_grad(), trace_lines(importer, importer.subject.files) as lines:
            outputs = model(*inputs.args, **inputs.kwargs)
        return lines, all(bool(t.to_dense().isfinite().all()) for t in find_tensors(outputs))
    except Exception:
        return None
