"""Times the original and the rewrite side by side, eager and compiled with Inductor."""

from __future__ import annotations

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.benchmark import Timer

from compilefix.protocol.results import Speed, Timing
from compilefix.worker.examples.factory import ModelFactory, seed_generators
from compilefix.worker.execution.state import describe_random_state
from compilefix.worker.values.distance import measure_distance
from compilefix.worker.values.snapshots import create_snapshot
from compilefix.worker.values.structures import find_tensors

WARM_UP_CALLS = 12
"""More than Dynamo recompiles, so that what is timed is the steady state."""
TOLERANCE_SLACK = 30
"""Fused kernels round in another order."""
ROUNDS = 15
ROUND_SECONDS = 0.03

# Each version has a process of its own, since Dynamo knows a module by its name.
_factories: list[ModelFactory] = []
_rounds: dict[str, Callable[[], float]] = {}


@dataclass(frozen=True)
class PreparedVersion:
    """One version of a model, in one mode, ready to be timed."""

    outputs: list[Any]
    is_random: bool
    warm_up: float
    graphs: int

    def summarize_times(self, times: list[float]) -> Speed:
        low, median, high = statistics.quantiles(times)
        return Speed(median, high - low, self.warm_up, self.graphs)


def time_versions(
    load_old: Callable[[], ModelFactory],
    load_new: Callable[[], ModelFactory],
    report_step: Callable[[str], None],
    scratch: str,
) -> list[Timing]:
    with ProcessPoolExecutor(1) as other_process:

        def run_in_both(step: Callable[..., Any], *arguments: object) -> tuple[Any, Any]:
            report_step("")
            return other_process.submit(step, *arguments).result(), step(*arguments)

        other_process.submit(_load_version, load_old).result()
        timings, eager = [], None
        for mode in _load_version(load_new):
            sides = run_in_both(_prepare_mode, mode, scratch)
            rounds = [run_in_both(_time_round, mode) for _ in range(ROUNDS)]
            eager = eager or sides[0]
            before, after = (
                side.summarize_times(list(times)) if isinstance(side, PreparedVersion) else None
                for side, times in zip(sides, zip(*rounds))
            )
            # What is off with the original in this mode too is not the rewrite's fault.
            was, now = (_find_difference(eager, side) for side in sides)
            is_new = not was or (before and not after)
            timings.append(Timing(mode, before, after, now if is_new else None))
        return timings


def _load_version(load: Callable[[], ModelFactory]) -> list[str]:
    """Load one version of the model, and return the modes to time."""
    _factories.append(factory := load())
    # Starting Inductor is no part of the time that compiling takes.
    torch.compile(torch.nn.Softmax(0))(torch.ones(2, device=factory.device))
    return ["eager", "inductor", *(["reduce-overhead"] if factory.device.type == "cuda" else [])]


def _prepare_mode(mode: str, scratch: str) -> PreparedVersion | str:
    """A string is the error."""
    # Kernels from an earlier run would hide the time that compiling takes.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=scratch)
    try:
        return _warm_up(_factories[0], mode)
    except Exception as error:
        return " ".join(str(error).split())[:300]


def _warm_up(factory: ModelFactory, mode: str) -> PreparedVersion:
    model, (args, kwargs) = factory.create_model(), factory.create_inputs()
    run: Callable[..., Any] = model
    if mode != "eager":
        run = torch.compile(model, mode=None if mode == "inductor" else mode)

    def call_model() -> Any:
        with torch.no_grad():
            return run(*args, **kwargs)

    counters = torch._dynamo.utils.counters["stats"]
    graphs, start = counters["unique_graphs"], time.perf_counter()
    seed_generators(1)
    untouched = describe_random_state(factory.device)
    outputs = [create_snapshot(tensor, is_output=True) for tensor in find_tensors(call_model())]
    is_random = describe_random_state(factory.device) != untouched
    for _ in range(WARM_UP_CALLS):
        call_model()
    side = PreparedVersion(
        outputs, is_random, time.perf_counter() - start, counters["unique_graphs"] - graphs
    )
    threads = torch.get_num_threads()
    # One thread's own time is its latency, whatever else the machine is doing.
    is_serial = factory.device.type == "cpu" and threads == 1
    clock: dict[str, Any] = {"timer": time.process_time} if is_serial else {}
    timer = Timer("call()", globals={"call": call_model}, num_threads=threads, **clock)
    calls = max(1, int(ROUND_SECONDS / (timer.timeit(2).mean or 1e-5)))
    _rounds[mode] = lambda: timer.timeit(calls).mean
    return side


def _time_round(mode: str) -> float | None:
    return _rounds[mode]() if mode in _rounds else None


def _find_difference(eager: PreparedVersion | str, side: PreparedVersion | str) -> str | None:
    if isinstance(side, str):
        return f"it fails: {side}"
    if isinstance(eager, str) or eager.is_random:
        return None
    if len(side.outputs) != len(eager.outputs):
        return "the number of outputs differs"
    pairs = zip(eager.outputs, side.outputs)
    distances = (measure_distance(*pair, slack=TOLERANCE_SLACK) for pair in pairs)
    return next((f"an output {d.mismatch}" for d in distances if d.mismatch), None)
