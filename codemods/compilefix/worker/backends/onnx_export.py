"""Exports a model to ONNX, and compares it in onnxruntime with the recorded original."""

from __future__ import annotations

import os
import tempfile

import torch

from compilefix.protocol.results import Difference
from compilefix.worker.examples.factory import ModelFactory
from compilefix.worker.examples.signatures import get_signature
from compilefix.worker.execution.comparison import Comparison, create_difference
from compilefix.worker.execution.facts import FactKind, Mode
from compilefix.worker.values.distance import measure_distance
from compilefix.worker.values.snapshots import TensorSnapshot, create_snapshot
from compilefix.worker.values.structures import find_tensors

TOLERANCE_SLACK = 10
"""The kernels of onnxruntime round differently."""


def check_onnx_export(factory: ModelFactory, comparison: Comparison | None) -> list[Difference]:
    """Raise what the export, or loading its result, raises."""
    with tempfile.TemporaryDirectory() as directory:
        args, kwargs = factory.create_inputs()
        path = os.path.join(directory, "model.onnx")
        if "kwargs" in get_signature(torch.onnx.export).parameters:
            torch.onnx.export(factory.create_model(), args, path, kwargs=kwargs)
        else:
            torch.onnx.export(factory.create_model(), (*args, kwargs), path)
        return _compare_outputs(factory, comparison, path) if comparison else []


def _compare_outputs(factory: ModelFactory, comparison: Comparison, path: str) -> list[Difference]:
    import onnxruntime

    scenario = comparison.record.example
    original = comparison.record.load_behaviour(scenario)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [entry.name for entry in session.get_inputs()]
    inputs = find_tensors(factory.create_inputs())
    if original.is_random or len(names) != len(inputs):
        return []
    feed = {name: tensor.detach().cpu().numpy() for name, tensor in zip(names, inputs)}
    outputs = (
        (fact, value)
        for fact, value in original.facts.items()
        if fact.kind is FactKind.OUTPUT and isinstance(value, TensorSnapshot)
        if fact.name.startswith("of call 1")
    )
    differences = []
    for (fact, expected), array in zip(outputs, session.run(None, feed)):
        actual = create_snapshot(torch.tensor(array).to(factory.device), is_output=True)
        if mismatch := measure_distance(expected, actual, slack=TOLERANCE_SLACK).mismatch:
            text = f"{fact} {mismatch}"
            differences.append(create_difference(Mode.ONNX, scenario, str(fact), text))
    return differences
