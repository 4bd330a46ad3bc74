"""Repairs the demo and each rule's example, and prints what that does to their speed.

    python benchmarks/payoff.py [--device cuda] [RULE | demo]...

Each is timed as it is, which shows overheads, and on a large batch, which shows extra arithmetic.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from environments import ROOT

import compilefix
from compilefix.project.files import Files
from compilefix.project.project import Project
from compilefix.protocol.examples import Example
from compilefix.protocol.results import Failure
from compilefix.validation.subjects import Edit
from compilefix.validation.validator import open_validator

LARGE_BATCH_EXAMPLE = """

def large():
    from torch import Tensor, cat

    model, args, kwargs = example()
    given = (*args, *kwargs.values())
    fields = [v for holder in given for v in getattr(holder, "__dict__", {}).values()]
    tensors = [t for t in (*given, *fields) if isinstance(t, Tensor) and t.ndim]
    elements = 250_000 if tensors[0].is_floating_point() else 4_000  # an index becomes a vector
    copies = elements // max(t.numel() for t in tensors)
    for tensor in {t for t in tensors if len(t) == len(tensors[0])}:
        tensor.data = cat([tensor.data] * copies)
    return model, args, kwargs
"""
COLUMNS = [(size, mode) for size in ("example", "large") for mode in ("eager", "inductor")]


def time_changes(changes, example, settings):
    """Yield the `--benchmark` timings of the unwritten `changes`, for each mode that works."""
    files = Files([Path(example.path).parent])
    rewritten = Project(files, {change.path: change.new for change in changes})
    with open_validator(Project(files), settings, lambda _: None) as validator:
        result = validator.time_edit(Edit(rewritten), example)
    for timing in () if isinstance(result, Failure) else result:
        if timing.difference:
            sys.exit(f"{example}, {timing.mode}: {timing.difference}")
        if timing.before:
            yield timing


def measure_timings(name, settings):
    """Yield timings by size and mode; none if the example needs no rewrite, or an unsafe one."""
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "train.py").resolve()
        if name == "demo":
            shutil.copytree(ROOT / "examples" / "next_place", directory, dirs_exist_ok=True)
        text = file.read_text() if name == "demo" else compilefix.rule_named(name).example
        file.write_text(text + LARGE_BATCH_EXAMPLE)
        changes = compilefix.apply([directory], settings, write=False).changes
        for size in ("example", "large") if changes else ():
            for timing in time_changes(changes, Example(str(file), size), settings):
                yield (size, timing.mode), timing


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["demo", *compilefix.all_rules()])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=compilefix.Settings().jobs)
    options = parser.parse_args()
    settings = compilefix.Settings(device=options.device, jobs=options.jobs, timeout=60)

    print("| Model | Eager | Inductor | Eager, large batch | Inductor, large batch |")
    print("|---|---|---|---|---|")
    speed_ups = defaultdict(list)
    for name in options.names:
        cells = {}
        for column, timing in measure_timings(name, settings):
            before, after = timing.before.latency * 1e6, timing.after.latency * 1e6
            cells[column] = f"{before:,.1f} → {after:,.1f} µs"
            speed_ups[column].append(before / after)
        if cells:
            print(f"| `{name}` | {' | '.join(cells.get(c, '') for c in COLUMNS)} |", flush=True)
    means = (f"{statistics.geometric_mean(speed_ups[c] or [1]):.2f}" for c in COLUMNS)
    print(f"| Geometric mean of the speed-ups | {' | '.join(means)} |")


if __name__ == "__main__":
    main()
