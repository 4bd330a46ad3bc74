"""Saves an exported program, and loads it in a process that has not imported the project."""

from __future__ import annotations

import tempfile

import torch

from compilefix.worker.examples.factory import ModelFactory


def save_export(factory: ModelFactory, scratch: str) -> str:
    """Return the path of the saved program."""
    program = torch.export.export(factory.create_model(), *factory.create_inputs())
    with tempfile.NamedTemporaryFile(suffix=".pt2", dir=scratch, delete=False) as stream:
        path = stream.name
    torch.export.save(program, path)
    return path


def call_saved_export(path: str) -> None:
    program = torch.export.load(path)
    args, kwargs = program.example_inputs
    program.module()(*args, **kwargs)
