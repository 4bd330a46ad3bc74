"""Repairs the models of `workloads/`, prints the tables and draws the chart: `make benchmarks`.

    python benchmarks/libraries.py [--keep] [ROW...]

Each row is repaired alone, in a copy of its package. Its figures are saved in build/benchmarks.
"""

import argparse
import dataclasses
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from chart import draw_chart
from environments import ROOT, list_rows
from payoff import time_changes

import compilefix
from compilefix.source.writing import write_all
from compilefix.validation.examples import parse_example

RESULTS = ROOT / "build" / "benchmarks"
# Breaks before and after GraphMend's rewrites, from its CGO 2027 artifact.
PUBLISHED = {
    "t5": (3, 0),
    "whisper": (3, 0),
    "bart": (3, 0),
    "bart_fp16": (7, 0),
    "marian": (3, 0),
    "marian_fp16": (6, 0),
    "blenderbot": (3, 0),
    "biogpt": (2, 0),
    "pegasus": (2, 0),
    "layoutlmv3": (2, 0),
    "phi3": (5, 0),
    "longformer": (5, 3),
    "grounding_dino": (16, 7),
    "clap": (2, 2),
}


def count_breaks(row, directory, *flags):
    command = [
        row.python,
        Path(__file__).resolve().with_name("count_breaks.py"),
        row.example,
        *flags,
    ]
    return int(
        subprocess.check_output(command, cwd=directory, stderr=subprocess.DEVNULL).split()[-1]
    )


def is_fully_captured(capture):
    return all(capture.works.values())


def measure_row(row, jobs):
    with tempfile.TemporaryDirectory() as directory:
        row.create_project(directory)
        result = {}
        if is_counted := row.file.parent.name == "graphmend":
            result["before"] = count_breaks(row, directory)
            result["ignoring"] = count_breaks(row, directory, "--ignore-logging")
        example = f"{directory}/{row.example}"
        settings = compilefix.Settings(
            examples=[example], python=row.python, working_directory=Path(directory), jobs=jobs
        )
        report = compilefix.apply([directory], settings, write=False)
        if not report.models:
            sys.exit(f"{row.name}: {report.problems[0].cause}")
        [model] = report.models
        result["rewrites"], result["whole"] = len(report.rewrites), is_fully_captured(model.after)
        result["sites"] = model.before.graph_breaks, model.after.graph_breaks
        is_repaired = result["whole"] and report.changes
        timings = (
            time_changes(report.changes, parse_example(example), settings) if is_repaired else ()
        )
        result["timings"] = {timing.mode: dataclasses.asdict(timing) for timing in timings}
        write_all(report.changes)
        if is_counted:
            result["after"] = count_breaks(row, directory)
        elif any("--unsafe-fixes" in finding.why_left for finding in report.findings):
            unsafe = dataclasses.replace(settings, unsafe_fixes=True)
            [model] = compilefix.apply([directory], unsafe).models
        result["whole if unsafe"] = is_fully_captured(model.after)
        return result


def print_table(header, lines):
    lines = [header, ["---"] * len(header), *lines]
    print(*(f"| {' | '.join(map(str, cells))} |" for cells in lines), sep="\n", end="\n\n")


def print_breaks(results):
    counts = {
        row.name: (r["before"], r["ignoring"], r["after"], *PUBLISHED[row.name])
        for row, r in results.items()
    }
    total = [sum(column) for column in zip(*counts.values(), strict=True)]
    header = ["Before", "Ignoring logging", "After compilefix", "GraphMend: before", "after"]
    print_table(["Model", *header], [*([n, *c] for n, c in counts.items()), ["Total", *total]])
    return counts


def print_repairs(results):
    def format_cells(row, result):
        verdicts = ("yes" if result[key] else "no" for key in ("whole", "whole if unsafe"))
        sites = "{} → {}".format(*result["sites"])
        return [row.packages[0], row.name, result["rewrites"], sites, *verdicts]

    totals = [sum(r[key] for r in results.values()) for key in ("whole", "whole if unsafe")]
    header = ["Package", "Model", "Rewrites", "Breaks", "Captured whole", "With `--unsafe-fixes`"]
    lines = [format_cells(*entry) for entry in results.items()]
    print_table(header, [*lines, ["Total", len(results), "", "", *totals]])


def print_latencies(results):
    """Print the latencies of the models that are fully captured after the rewrites."""
    lines, speed_ups = [], []
    for row, result in results.items():
        modes = [result["timings"].get(mode) for mode in ("eager", "inductor")]
        if all(modes):
            pairs = [(mode["before"], mode["after"]) for mode in modes]
            speed_ups.append([old["latency"] / new["latency"] for old, new in pairs])
            latencies = (
                " → ".join(f"{s['latency'] * 1e3:.3g} ± {s['spread'] * 1e3:.1g}" for s in pair)
                for pair in pairs
            )
            others = (
                " → ".join(f"{side[key]:.0f}" for side in pairs[1]) for key in ("warm_up", "graphs")
            )
            lines.append([row.name, *latencies, *others])
    means = [f"{statistics.geometric_mean(c):.2f}" for c in zip(*speed_ups, strict=True)]
    header = ["Model", "Eager, ms", "Inductor, ms", "Compiling, s", "Graphs"]
    print_table(header, [*lines, ["Geometric mean of the speed-ups", *means, "", ""]])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help="measure only these, such as graphmend/t5")
    parser.add_argument("--keep", action="store_true", help="leave the rows that have figures")
    parser.add_argument("--jobs", type=int, default=compilefix.Settings().jobs)
    options = parser.parse_args()
    results = {"graphmend": {}, "libraries": {}, "torchscript": {}}
    for workload, workload_results in results.items():
        for row in list_rows(workload):
            name = f"{workload}/{row.name}"
            saved = RESULTS / f"{name}.json"
            if name in (options.rows or [name]) and not (options.keep and saved.exists()):
                print(f"Measuring {name}", file=sys.stderr)
                saved.parent.mkdir(parents=True, exist_ok=True)
                saved.write_text(json.dumps(measure_row(row, options.jobs)))
            if saved.exists():
                workload_results[row] = json.loads(saved.read_text())
    counts = print_breaks(results["graphmend"])
    libraries = results["libraries"] | results["torchscript"]
    print_repairs(libraries)
    print_latencies(results["graphmend"] | libraries)
    if counts.keys() == PUBLISHED.keys():
        draw_chart(counts, ROOT / "docs" / "graph-breaks.svg")


if __name__ == "__main__":
    main()
