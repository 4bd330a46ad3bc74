"""Prints the share of wrong edits, seeded into correct rewrites, that the validator rejects.

    python benchmarks/mutation.py [NAME...]

The rewrites are those in workloads/rewrites, and those that `apply` makes of the rules' examples.
A mutant that survives counts as a miss, unless workloads/rewrites/equivalent.tsv says why it
cannot differ. One that only brings a blocker back is not counted, since the capture table shows it.
"""

import argparse
import collections
import contextlib
import csv
import random
import sys
import tempfile
from pathlib import Path

from mutants import create_mutants

import compilefix
from compilefix.project.files import Files
from compilefix.project.project import Project
from compilefix.protocol.examples import Example
from compilefix.source.file import SourceFile
from compilefix.validation.subjects import Edit
from compilefix.validation.validator import open_validator
from compilefix.validation.verdicts import Rejection

WORKLOAD = Path(__file__).parent / "workloads" / "rewrites"
SETTINGS = compilefix.Settings(backend="aot_eager", cache=False, timeout=30)


def list_rewrites():
    """Yield the name and the original of each, with the rewrite unless `apply` has to make it."""
    for path in sorted((WORKLOAD / "original").glob("*.py")):
        yield path.stem, path.read_text(), (WORKLOAD / "rewritten" / path.name).read_text()
    for rule in compilefix.all_rules().values():
        if not rule.scopes:
            yield rule.name, rule.example, None


def validate_mutants(path, rewritten, sample_size, seed):
    """Yield each sampled mutant with its outcome."""
    mutants = list(create_mutants(path.read_text(), rewritten))
    if not mutants:
        return
    files, example = Files([path]), Example(str(path), "example")
    with open_validator(Project(files), SETTINGS, lambda _: None) as validator:
        baseline = validator.run_baseline([example])

        def validate_text(text):
            edit = Edit(Project(files, {path: SourceFile(path, text)}))
            result = validator.run_trials(edit, baseline, is_eager=True)[example]
            is_rejected = isinstance(result, Rejection)
            return result if is_rejected else validator.run_trials(edit, baseline)[example]

        if isinstance(correct := validate_text(rewritten), Rejection):
            print(f"Left out, as the rewrite itself is rejected: {correct.reason}", file=sys.stderr)
            return
        for mutant in random.Random(seed).sample(mutants, min(sample_size, len(mutants))):
            yield mutant, classify_outcome(validate_text(mutant.text), correct)


def classify_outcome(result, correct):
    if not isinstance(result, Rejection):
        return "missed" if result.capture.works == correct.capture.works else "captures less"
    is_obvious = "the example's inputs" in result.reason or "model fails" in result.reason
    return "caught on the example" if is_obvious else "caught on a variation"


def print_table(counts):
    outcomes = [
        "equivalent",
        "captures less",
        "caught on the example",
        "caught on a variation",
        "missed",
    ]
    print(f"| Mutation | {' | '.join(map(str.capitalize, outcomes))} | Caught |")
    print("|---" * (len(outcomes) + 2) + "|")
    for kind, row in [
        *sorted(counts.items()),
        ("all", sum(counts.values(), collections.Counter())),
    ]:
        wrong_count = row.total() - row["equivalent"] - row["captures less"]
        share = f"{1 - row['missed'] / wrong_count:.1%}" if wrong_count else ""
        print(f"| {kind.capitalize()} | {' | '.join(str(row[o]) for o in outcomes)} | {share} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="measure only these rewrites")
    parser.add_argument("--sample", type=int, default=8, help="the most mutants of one rewrite")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with (WORKLOAD / "equivalent.tsv").open(newline="") as stream:
        rows = csv.reader(stream, delimiter="\t", quoting=csv.QUOTE_NONE)
        equivalent = {(name, description) for name, description, _ in rows}
    counts = collections.defaultdict(collections.Counter)
    for name, original, rewritten in list_rewrites():
        if options.names and name not in options.names:
            continue
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            (path := Path(directory).resolve() / "model.py").write_text(original)
            if not rewritten:
                changes = compilefix.apply([path], SETTINGS, write=False).changes
                rewritten = changes[0].new.text if changes else None
            results = validate_mutants(path, rewritten, options.sample, options.seed)
            for mutant, outcome in results if rewritten else ():
                if outcome == "missed" and (name, mutant.description) in equivalent:
                    outcome = "equivalent"
                counts[mutant.kind][outcome] += 1
                if outcome == "missed":
                    print(f"Missed {mutant.kind}: {name}\t{mutant.description}", file=sys.stderr)
    print_table(counts)


if __name__ == "__main__":
    main()
