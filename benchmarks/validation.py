"""Prints what a validated `apply` costs, as ratios to work that it cannot avoid. For Linux.

    python benchmarks/validation.py [WORK...]

Times are the processor time of all processes. `t5` needs `make build/env-graphmend`. `memory` needs
12 GB, and as much on disk, for 24 layers.
"""

import argparse
import contextlib
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from environments import list_rows

APPLY = [sys.executable, "-m", "compilefix_cli", "apply", ".", "--dry-run"]
BUILD = """import runpy, sys, torch
file, function = sys.argv[1].split(":")
model, args, kwargs = runpy.run_path(file)[function]()
"""
AOT_EAGER = BUILD + "torch.compile(model, backend='aot_eager')(*args, **kwargs)"
INDUCTOR = BUILD + "torch.compile(model)(*args, **kwargs).sum().backward()"
TRAIN = BUILD + "model(*args, **kwargs).sum().backward()"
MODELS = Path(__file__).parent / "workloads" / "costs.py"
LARGE = """import torch
from torch import nn

WIDTH = 2048  # a layer has 42 million weights


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 16, 3 * WIDTH, 0.0, batch_first=True)
            for _ in range({layers})
        )

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return nn.LayerNorm(WIDTH)(x)


def example():
    return Net(), (torch.randn(1, 8, WIDTH),), {{}}
"""


def start_command(command, directory, **variables):
    environment = os.environ | {"COMPILEFIX_CACHE_DIR": str(directory.parent / "cache")}
    environment |= {"TMPDIR": str(directory.parent / "tmp"), **variables}
    output = subprocess.DEVNULL
    return subprocess.Popen(command, cwd=directory, env=environment, stdout=output, stderr=output)


def clear_caches(directory):
    """Inductor keeps its kernels and precompiled headers in the temporary directory."""
    for name in ("cache", "tmp"):
        shutil.rmtree(directory.parent / name, ignore_errors=True)
        (directory.parent / name).mkdir()


def require_success(process):
    """A dry run exits with 1 if it has a patch."""
    if process.wait() not in ((0, 1) if "apply" in process.args else (0,)):
        sys.exit(f"this failed: {process.args}")


def list_process_tree(process_id):
    try:
        lists = [file.read_text() for file in Path(f"/proc/{process_id}/task").glob("*/children")]
    except OSError:
        return []
    return [process_id, *(n for child in " ".join(lists).split() for n in list_process_tree(child))]


def measure_seconds(command, directory, is_cold=True, **variables):
    """A process that is killed is not counted with its parent, so each one is sampled."""
    if is_cold:
        clear_caches(directory)
    process, ticks = start_command(command, directory, **variables), {}
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    while process.poll() is None:
        for process_id in list_process_tree(process.pid):
            with contextlib.suppress(OSError):
                fields = Path(f"/proc/{process_id}/stat").read_text().rpartition(")")[2].split()
                ticks[process_id] = int(fields[11]) + int(fields[12])
        time.sleep(0.02)
    require_success(process)
    reaped = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    return max(reaped, sum(ticks.values()) / os.sysconf("SC_CLK_TCK"))


def measure_gigabytes(command, directory):
    """Return the resident memory. A shared page counts once for each process."""
    clear_caches(directory)
    process, peak = start_command(command, directory), 0
    while process.poll() is None:
        with contextlib.suppress(OSError):
            files = (Path(f"/proc/{n}/statm") for n in list_process_tree(process.pid))
            peak = max(peak, sum(int(file.read_text().split()[1]) for file in files))
        time.sleep(0.02)
    require_success(process)
    return peak * resource.getpagesize() / 1e9


def compare_with_script(directory, function, script):
    shutil.copy(MODELS, directory)
    example = f"{MODELS.name}:{function}"
    baseline = measure_seconds([sys.executable, "-c", script, example], directory)
    return measure_seconds([*APPLY, "--example", example], directory), baseline


def measure_repair(directory, _options):
    cost, baseline = compare_with_script(directory, "build_masked_loss", INDUCTOR)
    yield (
        "A convolutional model with a masked loss",
        cost,
        "an Inductor compile with backward",
        baseline,
    )
    command = [*APPLY, "--example", f"{MODELS.name}:build_masked_loss"]
    cached_cost = measure_seconds(command, directory, is_cold=False)
    yield "The same command again", cached_cost, "its first run", cost
    unforked = measure_seconds(command, directory, COMPILEFIX_NO_FORK="1")
    yield "The same without forks, as on an accelerator", unforked, "with forks", cost


def measure_clean(directory, _options):
    cost, baseline = compare_with_script(directory, "build_classifier", AOT_EAGER)
    yield "A model with nothing to repair", cost, "an `aot_eager` compile", baseline


def measure_large(directory, _options):
    cost, baseline = compare_with_script(directory, "build_reference_encoder", INDUCTOR)
    yield (
        "Convolutions and a GRU on 4x512x64x64",
        cost,
        "an Inductor compile with backward",
        baseline,
    )


def measure_t5(directory, _options):
    row = next(row for row in list_rows("graphmend") if row.name == "t5")
    row.create_project(directory)
    script = BUILD + "torch.compile(model)(*args, **kwargs)[0].sum().backward()"
    baseline = measure_seconds([row.python, "-c", script, row.example], directory)
    cost = measure_seconds([*APPLY, "--example", row.example, "--python", row.python], directory)
    yield "T5 in a copy of transformers", cost, "an Inductor compile with backward", baseline


def measure_memory(directory, options):
    (directory / "model.py").write_text(LARGE.format(layers=options.layers))
    baseline = measure_gigabytes([sys.executable, "-c", TRAIN, "model.py:example"], directory)
    work = f"Peak memory, with {options.layers * 42:,}M weights in float32"
    yield work, measure_gigabytes(APPLY, directory), "its own forward and backward pass", baseline


def main():
    functions = measure_repair, measure_clean, measure_large, measure_t5, measure_memory
    workloads = {function.__name__.removeprefix("measure_"): function for function in functions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("works", nargs="*", default=list(workloads), help=", ".join(workloads))
    parser.add_argument("--layers", type=int, default=24)
    options = parser.parse_args()
    print("| Validated `apply` | Cost | Compared with | Its cost | Ratio |\n|---|---|---|---|---|")
    for name in options.works:
        unit = "GB" if name == "memory" else "s"
        with tempfile.TemporaryDirectory() as parent:
            (directory := Path(parent, "project")).mkdir()
            for work, cost, other, baseline in workloads[name](directory, options):
                cells = (
                    work,
                    f"{cost:.1f} {unit}",
                    other,
                    f"{baseline:.1f} {unit}",
                    f"{cost / baseline:.2f}",
                )
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
