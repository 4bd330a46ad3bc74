"""Measures how much of a model each target captures, and checks what was captured."""

from __future__ import annotations

import contextlib
import copy
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from compilefix.protocol.blockers import Blocker, BlockerKind, Frame
from compilefix.protocol.jobs import MeasureJob
from compilefix.protocol.results import Capture, Difference
from compilefix.worker.backends.breaks import BlockerParser, collect_graph_breaks
from compilefix.worker.backends.captured_runs import (
    CapturedRuns,
    configure_compiler,
    select_same_graph,
    skip_guard_timing,
)
from compilefix.worker.backends.onnx_export import check_onnx_export
from compilefix.worker.examples.factory import ModelFactory
from compilefix.worker.execution.behaviour import Wrapper
from compilefix.worker.execution.comparison import Comparison
from compilefix.worker.execution.coverage import trace_lines
from compilefix.worker.execution.facts import Mode
from compilefix.worker.imports.importer import Importer
from compilefix.worker.values.structures import walk_value

CALL_COUNT = 10
TARGET_MODES = {"compile": ("compile", "fullgraph")}
"""Those of the targets that have several."""
MAX_GRAPHS = 2
"""One recompile is normal: it makes a size dynamic, or follows a first call's set-up."""


class Measurement:
    def __init__(
        self,
        job: MeasureJob,
        factory: ModelFactory,
        importer: Importer,
        comparison: Comparison | None,
        report_step: Callable[[str], None],
    ) -> None:
        self._job, self._factory, self._importer = job, factory, importer
        self._parser = BlockerParser(factory, importer)
        self._exported_lines: set[Frame] = set()
        self._comparison, self._report_step = comparison, report_step
        self._works: dict[str, bool] = {}
        self._break_count: int | None = None
        self._graph_count = 0
        self._graphs: list[torch.fx.GraphModule] = []
        self._has_data_dependent_sizes = False
        self._blockers: list[Blocker] = []
        self._differences: list[Difference] = []

    def measure_capture(self) -> Capture:
        steps = {
            "onnx": self._measure_onnx,
            "compile": self._measure_compile,
            "export": self._measure_export,
        }
        for target in (target for target in steps if target in self._job.targets):
            if target in self._job.skip:
                self._works.update(dict.fromkeys(TARGET_MODES.get(target, [target]), False))
                cause = "the process crashed or hung"
                self._blockers.append(self._parser.create_blocker(target, BlockerKind.CRASH, cause))
            elif target != "export" or hasattr(torch, "export"):
                self._report_step(target)
                steps[target]()
        backend = "aot_eager" if self._comparison else "eager"
        return Capture(
            self._works,
            self._break_count,
            tuple(dict.fromkeys(self._blockers)),
            tuple(self._differences),
            self._graph_count,
            backend if "compile" in self._works else None,
            self._has_data_dependent_sizes,
            frozenset(self._exported_lines if self._works.get("export") else ()),
        )

    def _measure_compile(self) -> None:
        skip_guard_timing()  # only now: importing Dynamo hides a fault of the ONNX export
        counters = torch._dynamo.utils.counters
        counters.clear()
        with self._attempt_mode("compile"), collect_graph_breaks() as breaks:
            self._call_compiled(fullgraph=False)
        has_run = self._works["compile"]
        self._break_count, self._graph_count = len(breaks), len(self._graphs)
        self._blockers += map(self._parser.parse_break, breaks.values())
        is_unbroken = has_run and not breaks
        if is_unbroken and self._graph_count > MAX_GRAPHS:
            self._blockers.append(self._parser.parse_failed_guard())
        self._works["compile"] = is_unbroken and self._graph_count <= MAX_GRAPHS

        frames = counters["frames"]
        is_one_frame = frames["total"] == frames["ok"] == self._graph_count == 1
        has_no_break = not (counters["graph_break"] or counters["unimplemented"])
        if self._works["compile"] and is_one_frame and has_no_break:
            self._works["fullgraph"] = True  # it would trace the very same
        else:
            torch._dynamo.reset()
            with self._attempt_mode("fullgraph", is_explained=is_unbroken):
                self._call_compiled(fullgraph=True)
            self._works["fullgraph"] &= len(self._graphs) <= MAX_GRAPHS
        if self._works["compile"] and not self._works["fullgraph"]:  # an old torch logs no breaks
            self._works["compile"], self._break_count = False, 1
        if self._comparison:
            configure_compiler(self._factory)
            self._compare_runs(Mode.COMPILED, functools.partial(torch.compile, backend="aot_eager"))

    def _call_compiled(self, fullgraph: bool) -> None:
        def keep_graph(graph: torch.fx.GraphModule, _inputs: object) -> Callable[..., Any]:
            self._graphs.append(graph)
            if not fullgraph and any(n.meta.get("unbacked_bindings") for n in graph.graph.nodes):
                self._has_data_dependent_sizes = True
            return graph.forward

        self._graphs = []
        model = self._factory.create_model()
        self._call_repeatedly(torch.compile(model, backend=keep_graph, fullgraph=fullgraph))

    def _measure_export(self) -> None:
        with self._attempt_mode("export"):
            model = self._factory.create_model()
            with trace_lines(self._importer, self._job.subject.watched) as self._exported_lines:
                exported = torch.export.export(model, *self._factory.create_inputs()).module()
            if names := _find_fake_attributes(model):
                cause = f"it leaves fake tensors in {' and '.join(names)}"
                kind = BlockerKind.LEAKED_FAKE_TENSOR
                self._blockers.append(self._parser.create_blocker("export", kind, cause))
            self._call_repeatedly(copy.deepcopy(exported))
        if self._works["export"]:
            self._compare_runs(Mode.EXPORTED, lambda _: copy.deepcopy(exported))

    def _measure_onnx(self) -> None:
        with self._attempt_mode("onnx"):
            self._differences += check_onnx_export(self._factory, self._comparison)

    def _call_repeatedly(self, model: Callable[..., Any]) -> None:
        for seed in range(CALL_COUNT):
            args, kwargs = self._factory.draw_inputs(seed)
            model(*args, **kwargs)

    def _compare_runs(self, mode: Mode, wrap: Wrapper) -> None:
        """Each mode and each `requires_grad` is another graph, so only some are worth capturing."""
        if not self._comparison:
            return
        record = self._comparison.record
        scenarios = [record.example, *select_same_graph(record, record.varied_example)]
        if mode is Mode.COMPILED:
            other_mode = (s for s in record.scenarios if s.training != record.example.training)
            scenarios += [s for s in other_mode if s.is_example][-1:]
        runs = CapturedRuns(self._factory, self._comparison, self._report_step, self._job.skip)
        self._differences += runs.find_differences(mode, wrap, dict.fromkeys(scenarios))

    @contextlib.contextmanager
    def _attempt_mode(self, mode: str, is_explained: bool = True) -> Iterator[None]:
        self._works[mode] = False
        try:
            yield
        except Exception as error:
            while mode == "onnx" and isinstance(error.__cause__, Exception):
                error = error.__cause__
            if is_explained:
                target = "compile" if mode == "fullgraph" else mode
                self._blockers.append(self._parser.parse_error(target, error))
        else:
            self._works[mode] = True


def _find_fake_attributes(model: nn.Module) -> list[str]:
    """Export restores the attributes of modules, but not those of the objects that they hold."""
    from torch._subclasses import FakeTensor

    members = (member for module in model.modules() for member in walk_value(vars(module)))
    paths = (path for path, value in members if isinstance(value, FakeTensor))
    return sorted({name for path in paths for name in re.findall(r"\.(\w+)", path)[-1:]})
