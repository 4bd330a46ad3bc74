"""Finds the smallest submodule whose call contains all of an edit."""

from __future__ import annotations

import itertools
import sys
from types import FrameType

import torch

from compilefix.protocol.blockers import Frame
from compilefix.worker.examples.factory import ModelFactory
from compilefix.worker.imports.importer import Importer


def find_enclosing_submodule(
    factory: ModelFactory, importer: Importer, functions: frozenset[Frame]
) -> str:
    """Return the innermost submodule that is being called when each of `functions` first runs.

    The name is empty for the whole model.
    """
    model, inputs = factory.create_model(), factory.create_inputs()
    active: list[str] = []
    for name, module in model.named_modules():
        if name and not isinstance(module, getattr(torch.jit, "ScriptModule", ())):
            module.register_forward_pre_hook(lambda *_, name=name: active.append(name))
            module.register_forward_hook(lambda *_: active.__delitem__(-1))
    first_lines = {function.line for function in functions}
    stacks: dict[Frame, list[str]] = {}

    def note_call(frame: FrameType, event: str, _value: object) -> None:
        code = frame.f_code
        if event == "call" and code.co_firstlineno in first_lines:
            path = importer.resolve_project_file(code.co_filename) or ""
            if (function := Frame(path, code.co_firstlineno)) in functions:
                stacks.setdefault(function, list(active))

    sys.setprofile(note_call)
    try:
        model(*inputs.args, **inputs.kwargs)
    finally:
        sys.setprofile(None)
    common = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*stacks.values()))
    return ["", *(names[0] for names in common)][-1]
