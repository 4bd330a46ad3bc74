"""Rewrites copies of packages without validation, and checks what must hold for any source.

python benchmarks/robustness.py PACKAGE_DIRECTORY... [--patches DIRECTORY]
"""

import argparse
import gc
import io
import shutil
import tempfile
import tokenize
from collections import Counter
from pathlib import Path

import compilefix

SETTINGS = compilefix.Settings(validate=False)


def count_comments(text):
    tokens = tokenize.generate_tokens(io.StringIO(text, newline=None).readline)
    return Counter(token.string.rstrip() for token in tokens if token.type == tokenize.COMMENT)


def rewrite_package(copy):
    """Rewrite the package `copy`, and return the patch and a table row."""
    lines = sum(file.read_bytes().count(b"\n") for file in copy.rglob("*.py"))
    report = compilefix.apply([copy], SETTINGS)
    for change in report.changes:
        compile(change.path.read_bytes(), change.path, "exec", dont_inherit=True)
        assert not count_comments(change.old.text) - count_comments(change.new.text), change.path
    gc.collect()
    again = compilefix.apply([copy], SETTINGS, write=False).changes if report.changes else ()
    assert not again, again[0].patch().decode()
    counts = lines, len(report.rewrites), len(report.findings), len(report.problems)
    row = " | ".join([copy.name, *(f"{count:,}" for count in counts)])
    return b"".join(change.patch() for change in report.changes), f"| {row} |"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("packages", nargs="+", type=Path)
    parser.add_argument("--patches", type=Path, help="where to save the diffs")
    options = parser.parse_args()
    gc.set_threshold(200_000, 50, 50)
    print("| Package | Lines | Rewrites | Findings left | Unreadable |\n|---|---|---|---|---|")
    for package in options.packages:
        with tempfile.TemporaryDirectory() as directory:
            copy = Path(directory, package.name)
            shutil.copytree(package, copy, ignore=shutil.ignore_patterns("*.so*", "*.pyc", "*.h"))
            patch, row = rewrite_package(copy)
        print(row, flush=True)
        if options.patches:
            (options.patches / f"{package.name}.patch").write_bytes(patch)
        gc.collect()


if __name__ == "__main__":
    main()
