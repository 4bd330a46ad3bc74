"""Prints how long `check` and the language server take, as ratios to other work in the same run.

python benchmarks/speed.py PACKAGE_DIRECTORY... [--peers DIRECTORY_WITH_torchfix_AND_pyupgrade]

The peers run on a copy of the first package. The files of 1,000 and 3,000 lines come from any.
"""

import argparse
import ast
import asyncio
import compileall
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

from lsprotocol import types as lsp
from pygls.lsp.client import LanguageClient

import compilefix
import compilefix_cli

TOOL = [sys.executable, "-m", "compilefix_cli"]
COLD_CHECK = [*TOOL, "check", "--no-cache", "--jobs", "1"]
PARSE = """import ast, pathlib, sys
for file in pathlib.Path(sys.argv[1]).rglob("*.py"):
    ast.parse(file.read_bytes())"""
MODEL = """
class Block{0}(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.proj = nn.Linear(width, width)

    def forward(self, x: torch.Tensor, scale=1.0):
        h = self.proj(x) * scale + torch.ones({0}).to(x.device)
        return nn.Softmax(dim=-1)(h[h > 0])

"""


def measure_command(command):
    """Return the wall time of `command` in seconds, and its peak memory in MB."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) in (0, 1), command
    return time.perf_counter() - start, usage.ru_maxrss // 1024


def measure_fastest(*commands, repeats):
    """Return the fastest of `repeats` interleaved runs of each command."""
    runs = [[measure_command(command) for command in commands] for _ in range(repeats)]
    return [min(samples) for samples in zip(*runs, strict=True)]


def print_row(work, seconds, other, baseline_seconds):
    ratio = seconds / baseline_seconds
    cells = work, f"{seconds:.3g} s", f"{other}, {baseline_seconds:.3g} s", f"{ratio:.2g}"
    print(f"| {' | '.join(cells)} |", flush=True)


def measure_package(package):
    cached = [*TOOL, "check", package]
    program = shutil.which("ruff", path=Path(sys.executable).parent) or "ruff"
    ruff = [program, "check", "--no-cache", "--isolated", "--silent", package]
    baseline = [sys.executable, "-c", PARSE, package]
    (seconds, peak), (parsing, _) = measure_fastest([*COLD_CHECK, package], baseline, repeats=2)
    work = f"`check` of {package.name} ({sum(count_lines(package).values()):,} lines, {peak} MB)"
    print_row(work, seconds, "`ast.parse`", parsing)
    measure_command(cached)
    (cached_seconds, _), (linting, _) = measure_fastest(cached, ruff, repeats=3)
    print_row("The same with its cache", cached_seconds, "`ruff check --no-cache`", linting)
    return seconds


def measure_peers(directory, package, seconds, temporary_directory):
    copy = shutil.copytree(package, temporary_directory / package.name)  # pyupgrade writes
    torchfix, _ = measure_command([directory / "torchfix", "--jobs", "1", copy])
    print_row(f"TorchFix on {package.name}", torchfix, "`check`", seconds)
    pyupgrade, _ = measure_command([directory / "pyupgrade", "--py310-plus", *copy.rglob("*.py")])
    print_row(f"pyupgrade on {package.name}", pyupgrade, "`check`", seconds)


def count_lines(package):
    return {file: file.read_bytes().count(b"\n") for file in package.rglob("*.py")}


def find_model_file(packages, lines):
    """Return the model file in `packages` whose length is nearest to `lines`."""
    known = {file: n for package in packages for file, n in count_lines(package).items()}
    nearest = sorted(known, key=lambda file: (abs(known[file] - lines), file))
    return next(file for file in nearest if file.read_bytes().count(b"def forward(") >= 5)


def measure_file(file, temporary_directory):
    alone = shutil.copy(file, tempfile.mkdtemp(dir=temporary_directory))
    click = [sys.executable, "-c", "import click"]
    *measurements, (baseline, _) = measure_fastest(
        [*COLD_CHECK, alone], [*COLD_CHECK, file], click, repeats=9
    )
    for where, (seconds, _) in zip(("alone", "in its package"), measurements, strict=True):
        print_row(
            f"`check` of {file.name} (1,000 lines), {where}", seconds, "`import click`", baseline
        )


async def measure_edit_latency(file):
    client, published, text = LanguageClient("benchmark", "1"), asyncio.Queue(), file.read_text()
    client.feature(lsp.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)(lambda p: published.put_nowait(p))
    await client.start_io(*TOOL, "lsp")
    await client.initialize_async(lsp.InitializeParams(lsp.ClientCapabilities()))
    uri, delays, parsing = file.resolve().as_uri(), [], []
    opened = lsp.DidOpenTextDocumentParams(lsp.TextDocumentItem(uri, "python", 1, text))
    client.text_document_did_open(opened)
    await published.get()
    for version in range(2, 23):
        changes = [lsp.TextDocumentContentChangeWholeDocument("# typed\n" * version + text)]
        document, start = lsp.VersionedTextDocumentIdentifier(version, uri), time.perf_counter()
        client.text_document_did_change(lsp.DidChangeTextDocumentParams(document, changes))
        await published.get()
        delays.append(time.perf_counter() - start)
        parsing.append(timeit.timeit(lambda: ast.parse(text), number=1))
    await client.shutdown_async(None)
    client.exit(None)
    await client.stop()
    work = f"Edit to diagnostics in {file.name} (3,000 lines)"
    print_row(work, statistics.median(delays), "`ast.parse`", statistics.median(parsing))


def measure_scaling(temporary_directory):
    """Each ten lines have three findings, far more than real code has."""

    def create_project(files, models):
        directory = Path(tempfile.mkdtemp(dir=temporary_directory))
        for n in range(files):
            classes = (MODEL.format(n * models + k + 1) for k in range(models))
            (directory / f"m{n}.py").write_text(
                "import torch\nfrom torch import nn\n" + "".join(classes)
            )
        return directory

    sizes = [create_project(*size) for size in ((10, 10), (100, 10), (1, 100), (1, 1000))]
    commands = {
        "check": COLD_CHECK,
        "apply --no-validate": [*TOOL, "apply", "--no-validate", "--diff"],
    }
    for name, command in commands.items():
        runs = measure_fastest(
            *([*command, directory] for directory in sizes), repeats=3 if name == "check" else 1
        )
        few, many, short, long = (seconds for seconds, _ in runs)
        print_row(f"`{name}` of 100 files", many, "10 files", few)
        print_row(f"`{name}` of a file of 10,000 lines", long, "1,000 lines", short)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("packages", nargs="*", type=Path)
    parser.add_argument("--peers", type=Path)
    options = parser.parse_args()
    for package in (compilefix, compilefix_cli):  # as an installation does
        compileall.compile_dir(Path(package.__file__).parent, quiet=1)
    print("| Work | Time | Compared with | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        os.environ["COMPILEFIX_CACHE_DIR"] = directory
        if packages := options.packages:
            times = list(map(measure_package, packages))
            if options.peers:
                measure_peers(options.peers, packages[0], times[0], Path(directory))
            measure_file(find_model_file(packages, 1000), directory)
            asyncio.run(measure_edit_latency(find_model_file(packages, 3000)))
        measure_scaling(directory)


if __name__ == "__main__":
    main()
