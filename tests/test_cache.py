"""A second `check` reuses the first, and never gives another result than a fresh one."""

import json
import os

import pytest

import compilefix
from compilefix.engine import checking
from compilefix.project.call_graph import find_captured_scopes
from compilefix.project.files import Files
from compilefix.project.project import Project
from compilefix.rules import RUNTIME_ONLY_RULES
from compilefix.source.file import SourceFile
from harness import make_source

CALLER = make_source("return squash(x)", top="from layers import squash")
LAYERS = "from torch import nn\n\n\ndef squash(x):\n    return nn.Tanh()(x)\n"


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    path = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("COMPILEFIX_CACHE_DIR", str(path))
    return path


@pytest.fixture
def parsed_files(monkeypatch):
    """Return a list that records the name of each parsed file."""
    names, parse = [], SourceFile.parse
    monkeypatch.setattr(
        SourceFile, "parse", lambda file: names.append(file.path.name) or parse(file)
    )
    return names


@pytest.fixture
def partitioned(monkeypatch):
    monkeypatch.setattr(checking, "MAX_UNPARTITIONED_SIZE", 0)
    monkeypatch.setattr(checking, "PARTITION_SIZE", 1)


@pytest.fixture
def first_report(project):
    project.write(LAYERS, "layers.py")
    report = project.check(CALLER, jobs=1)
    assert [finding.place.path.name for finding in report.findings] == ["layers.py"]
    return report


def test_nothing_is_parsed_again(project, parsed_files):
    cell = {"cell_type": "code", "source": make_source("return nn.Tanh()(x)")}
    project.write(json.dumps({"cells": [cell]}), "net.ipynb")
    project.write("print 1", "old.py")
    first_report = project.check()
    parsed_files.clear()

    second_report = project.check()
    assert second_report == first_report
    assert (second_report.findings[0].place.position, len(second_report.problems)) == (
        "cell 1:10:16",
        1,
    )
    assert not any(parsed_files)


def test_an_edit_that_keeps_size_and_time_is_seen_from_another_file(project, first_report):
    before = os.stat("model.py")
    project.write(CALLER.replace("squash(x)", "squish(x)"))
    os.utime("model.py", ns=(before.st_atime_ns, before.st_mtime_ns))

    assert not project.check().findings


def test_other_settings_and_deleted_files_are_seen(project, first_report):
    assert not project.check(ignore=["module-in-forward"]).findings
    os.remove("model.py")
    assert not project.check().findings


def test_a_new_caller_outside_the_given_paths_is_seen(project):
    project.write(make_source("return batch.x", params="batch", inputs="None"))
    project.write("", "train.py")
    assert not compilefix.check(["model.py"]).findings

    script = "from types import SimpleNamespace\nfrom model import Net\nNet()(SimpleNamespace(x=1))"
    project.write(script, "train.py")
    assert [matches.rule for matches in compilefix.check(["model.py"]).findings] == [
        "attribute-dict"
    ]


def test_another_version_of_compilefix_invalidates_the_cache(
    project, first_report, parsed_files, monkeypatch
):
    monkeypatch.setattr("compilefix.source.cache_files._describe_program", lambda: "newer")

    assert project.check() == first_report
    assert "layers.py" in parsed_files


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-9], lambda data: data.replace(b"Tanh", b"Tang"), lambda _: b"\xff\0"],
    ids=["cut", "changed", "binary"],
)
def test_a_corrupt_entry_is_ignored(project, first_report, cache_directory, damage):
    [entry] = cache_directory.iterdir()
    assert b"Tanh" in entry.read_bytes()
    entry.write_bytes(damage(entry.read_bytes()))

    assert project.check() == first_report


def test_a_cache_that_cannot_be_written_is_no_error(project, first_report, monkeypatch):
    monkeypatch.setenv("COMPILEFIX_CACHE_DIR", "model.py/cache")

    assert project.check() == first_report


def test_no_cache_writes_no_file(project, cache_directory):
    project.write(CALLER)

    assert project.run("check", "--no-cache", "--jobs", "2").returncode == 0
    assert not list(cache_directory.iterdir())


@pytest.mark.parametrize("jobs", [1, 2])
def test_partitioning_does_not_change_findings(project, first_report, partitioned, jobs):
    project.write(CALLER, "second.py")

    assert project.check(cache=False, jobs=jobs) == first_report


def test_an_edit_invalidates_only_affected_partitions(project, partitioned, parsed_files):
    project.write(make_source("return nn.Tanh()(x)"), "other.py")
    project.check(make_source("return x"), jobs=1)
    parsed_files.clear()

    assert len(project.check(make_source("return nn.ReLU()(x)"), jobs=1).findings) == 2
    assert parsed_files == ["model.py"]


def test_incremental_checker_detects_changes_on_disk(project, first_report, parsed_files):
    recheck, path = checking.IncrementalChecker(), project.root / "model.py"
    edited = make_source("return Squash()(x)", top="from layers import Squash").encode()
    assert recheck(path, {path: b"def ("}).problems
    assert not recheck(path, {path: edited}).findings
    assert not recheck(path, {path: edited + b"\n"}).problems
    assert (parsed_files.count("layers.py"), recheck.detect_changes()) == (1, False)

    project.write("from torch.nn import Tanh as Squash", "layers.py")
    assert recheck.detect_changes()
    assert recheck(path, {path: edited}).findings


def test_the_rules_that_check_skips_would_match_nothing(project):
    for name, rule in compilefix.all_rules().items():
        project.write(rule.example, f"{name}.py")
    scopes = find_captured_scopes(Project(Files([project.root])))
    rules = map(compilefix.rule_named, RUNTIME_ONLY_RULES)

    assert scopes
    assert not {rule.name for rule in rules for scope in scopes if any(rule.find(scope))}
