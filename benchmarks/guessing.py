"""Prints for how many of a package's modules a guess is found that runs them.

    python benchmarks/guessing.py PACKAGE_DIRECTORY [--every N]

Every class that is an `nn.Module` and defines `forward` counts, also an abstract or a nested one.
"""

import argparse
from pathlib import Path

from compilefix import Settings
from compilefix.project.files import Files
from compilefix.project.project import Project
from compilefix.protocol.examples import Example
from compilefix.protocol.results import Failure
from compilefix.validation.guessing import collect_hints, find_guessable
from compilefix.validation.validator import open_validator


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--every", type=int, default=1, help="take only every Nth class")
    parser.add_argument("--jobs", type=int, default=Settings().jobs)
    options = parser.parse_args()

    project = Project(Files([options.directory]))
    modules = filter(None, map(project.get_module, project.files.selected))
    classes = [c for m in modules for c in m.classes if c.is_module and "forward" in c.methods]
    sample, guessable = classes[:: options.every], set(find_guessable(project))
    hints = {
        Example(str(c.module.path), c.name): collect_hints(c) for c in sample if c in guessable
    }
    settings = Settings(device="cpu", timeout=60, jobs=options.jobs)
    with open_validator(project, settings, lambda _: None) as validator:
        results = validator.guess_examples(hints)

    failures = {
        example: result for example, result in results.items() if isinstance(result, Failure)
    }
    for example, failure in failures.items():
        print(f"{example.name}: {failure.cause}")
    successes = len(results) - len(failures)
    print(f"{len(sample) - len(hints)} were not tried, as they return nothing or are nested")
    print(f"{options.directory.name}: {successes} of {len(sample)} ({successes / len(sample):.0%})")


if __name__ == "__main__":
    main()
