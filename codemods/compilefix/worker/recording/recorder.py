"""Watches the user's own command, and saves the first calls of each of the project's models.

It runs as a profiler, which sees every method with its arguments and wraps nothing.
"""

from __future__ import annotations

import inspect
import os
import pickle
import sys
import threading
import time
import weakref
from types import CodeType, FrameType
from typing import Any

from compilefix.protocol.examples import RECORDING_DIRECTORY_VARIABLE, RecordedExample, StopPaths
from compilefix.protocol.results import Failure
from compilefix.worker.recording.stopping import (
    register_model_process,
    stop_command,
    track_temporary_directories,
)

IDLE_CALLS = 30
IDLE_SECONDS = 20
"""Enough is recorded after so many calls, or a few calls and so long, with nothing new."""
MAX_RECORDINGS_PER_METHOD = 3
MODULE_SOURCE = os.path.join("torch", "nn", "modules", "module.py")


def start_recorder() -> None:
    recorder = _Recorder(os.environ[RECORDING_DIRECTORY_VARIABLE])
    track_temporary_directories(recorder.stop_paths)
    threading.setprofile(recorder.on_event)
    sys.setprofile(recorder.on_event)


class _Recorder:
    def __init__(self, directory: str) -> None:
        self.directory = directory
        with open(os.path.join(directory, "options"), "rb") as stream:
            options: tuple[frozenset[str], StopPaths] = pickle.load(stream)
        self.files, self.stop_paths = options
        self.is_own: dict[CodeType, bool] = {}
        self.given: dict[int, dict[str, Any]] = {}
        self.kinds: set[tuple[object, ...]] = set()
        self.idle_calls, self.last_recording_time = 0, time.monotonic()

    def on_event(self, frame: FrameType, event: str, _value: object) -> None:
        if event != "call" or not self._is_project_code(frame.f_code):
            return
        if (model := self._get_model(frame)) is None:
            return
        method = frame.f_code.co_name
        if method == "__init__" and id(model) not in self.given:
            self.given[id(model)] = _get_arguments(frame)
            weakref.finalize(model, self.given.pop, id(model), None)
        elif not method.startswith("_") and self._is_outermost(frame):
            self._on_call(model, method, frame)

    def _is_project_code(self, code: CodeType) -> bool:
        if code not in self.is_own:
            self.is_own[code] = os.path.realpath(code.co_filename) in self.files
            creates_state = code.co_name in ("__init__", "__setstate__")
            if creates_state and code.co_filename.endswith(MODULE_SOURCE):
                register_model_process(self.stop_paths)
        return self.is_own[code]

    def _get_model(self, frame: FrameType) -> Any:
        code, module = frame.f_code, getattr(sys.modules.get("torch.nn"), "Module", ())
        first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        is_method = isinstance(first, module) and hasattr(type(first), code.co_name)
        return first if is_method and not code.co_flags & inspect.CO_GENERATOR else None

    def _is_outermost(self, frame: FrameType) -> bool:
        """A `forward` counts even under a training step, which may be too entangled to replay."""
        outer = frame.f_back
        while outer:
            if self._is_project_code(outer.f_code) and self._get_model(outer) is not None:
                is_step = outer.f_code.co_name not in ("forward", "__init__")
                if not (is_step and frame.f_code.co_name == "forward"):
                    return False
            outer = outer.f_back
        return True

    def _on_call(self, model: Any, method: str, frame: FrameType) -> None:
        from compilefix.worker.examples.signatures import get_signature
        from compilefix.worker.values.structures import find_tensors

        named, torch = _get_arguments(frame), sys.modules["torch"]
        steps = any(isinstance(value, torch.optim.Optimizer) for value in named.values())
        if steps or (method != "forward" and not find_tensors(named)):
            return
        defaults = get_signature(getattr(model, method)).parameters
        named = {
            k: v for k, v in named.items() if k not in defaults or v is not defaults[k].default
        }
        kind = (type(model), method, model.training, *named)
        alike = sum(other[:2] == kind[:2] for other in self.kinds)
        if kind in self.kinds or alike >= MAX_RECORDINGS_PER_METHOD:
            self._stop_if_enough()
            return
        self.kinds.add(kind)
        if os.environ.get("RANK", "0") == "0":
            self._save_recording(model, method, named, frame.f_code)
        self.idle_calls, self.last_recording_time = 0, time.monotonic()

    def _save_recording(
        self, model: Any, method: str, named: dict[str, Any], code: CodeType
    ) -> None:
        from compilefix.worker.recording.serialization import save_call

        file = os.path.join(self.directory, f"{os.getpid()}-{len(self.kinds):03}")
        script = os.path.realpath(getattr(sys.modules["__main__"], "__file__", ""))
        is_own = script in self.files
        path = script if is_own else os.path.realpath(code.co_filename)
        search_path = tuple(map(os.path.abspath, sys.path))
        note: RecordedExample | Failure = RecordedExample(
            path, type(model).__name__, method, file, tuple(sys.argv), search_path
        )
        try:
            save_call(file, model, named, self._get_constructor_arguments)
        except Exception as error:
            note = Failure(f"a call of {type(model).__name__}.{method} cannot be saved: {error}")
        with open(f"{file}.partial", "wb") as stream:
            pickle.dump(note, stream, protocol=4)
        os.replace(f"{file}.partial", f"{file}.note")  # the process can be killed at any time

    def _get_constructor_arguments(self, module: Any) -> dict[str, Any] | None:
        file = getattr(sys.modules.get(type(module).__module__), "__file__", None)
        return (
            self.given.get(id(module), {})
            if file and os.path.realpath(file) in self.files
            else None
        )

    def _stop_if_enough(self) -> None:
        """Between two calls, no checkpoint is half written."""
        self.idle_calls += 1
        is_stale = (
            self.idle_calls > 2 and time.monotonic() - self.last_recording_time > IDLE_SECONDS
        )
        is_test_run = "_pytest" in sys.modules  # a later test may bring another model
        is_first_rank = os.environ.get("RANK", "0") == "0"  # it may need the others until then
        if (self.idle_calls >= IDLE_CALLS or is_stale) and is_first_rank and not is_test_run:
            stop_command(self.stop_paths)


def _get_arguments(frame: FrameType) -> dict[str, Any]:
    given = inspect.getargvalues(frame)
    names = [*given.args[1:], *filter(None, (given.varargs, given.keywords))]
    return {name: given.locals[name] for name in names}
