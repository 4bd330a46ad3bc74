"""Callers count wherever they are, whether or not they parse, and whenever they appear."""

import json
import subprocess

import pytest

import compilefix
from compilefix.analysis.callers import find_callers
from compilefix.analysis.module_tree import find_unnamed_uses
from compilefix.project.files import Files
from compilefix.project.project import Project
from harness import make_source

NET = make_source(
    "return batch.x * 2",
    top="from types import SimpleNamespace",
    params="batch",
    inputs="SimpleNamespace(x=torch.ones(2))",
)
CALLER = "from types import SimpleNamespace\nfrom model import Net\nNet()(SimpleNamespace(x=1))\n"
STATIC = compilefix.Settings(validate=False)


def is_signature_changed(project, paths=(".",), **options):
    compilefix.apply(paths, STATIC, **options)
    return "def forward(self, x)" in project.read()


def serialize_notebook(*sources):
    return json.dumps({"cells": [{"cell_type": "code", "source": text} for text in sources]})


@pytest.fixture(autouse=True)
def create_model(project):
    project.write("", "pyproject.toml")
    project.write(NET)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("bin/evaluate", f"#!/usr/bin/env python\n{CALLER}"),
        ("bin/evaluate", CALLER),
        (".github/scripts/evaluate.py", CALLER),
        ("gui.pyw", CALLER),
        ("python2.py", "def evaluate(model, batch):\n    print model(batch)"),
        ("job.sh", f"#!/bin/sh\npython - <<'END' | tee log\n{CALLER}END\n"),
        ("time.ipynb", serialize_notebook(f"%%time\n{CALLER}")),
        ("time.ipynb", serialize_notebook("import model", "%timeit model.Net()(batch)")),
    ],
)
def test_caller_in_a_file_that_is_not_edited(project, name, text):
    project.write(text, name)

    assert not is_signature_changed(project)
    assert project.read(name) == text


@pytest.mark.parametrize("is_tracked", [True, False])
def test_ignored_caller_counts_if_git_tracks_it(project, is_tracked):
    project.write("runs/\n", ".gitignore")
    project.write(CALLER, "runs/evaluate.py")
    subprocess.run(["git", "init", "-q"], check=True)
    subprocess.run(["git", "add", "-f", "runs" if is_tracked else "model.py"], check=True)

    assert is_signature_changed(project) != is_tracked
    assert project.read("runs/evaluate.py") == CALLER


@pytest.mark.parametrize("target", ["evaluate.py", "."])
def test_caller_behind_a_symbolic_link(project, tmp_path_factory, target):
    outside = tmp_path_factory.mktemp("outside")
    (outside / "evaluate.py").write_text(CALLER)
    (project.root / (outside / target).name).symlink_to(outside / target)

    assert not is_signature_changed(project)


def test_caller_that_imports_through_a_symbolic_link_is_updated(project):
    (project.root / "alias.py").symlink_to("model.py")
    project.write(CALLER.replace("from model", "from alias"), "train.py")

    assert is_signature_changed(project)
    assert "Net()(1)" in project.read("train.py")


@pytest.mark.parametrize(
    "content",
    [
        f"{CALLER}unfinished = (".encode(),
        CALLER.encode("utf-16"),
        CALLER.encode() + b"# \xff",
    ],
    ids=["syntax", "utf-16", "undecodable"],
)
def test_unparsable_caller_is_named_in_the_reason(project, content):
    project.write(content, "broken.py")
    [finding] = compilefix.apply(["model.py"], STATIC).findings

    assert "broken.py may use code that the rewrite changes" in finding.why_left
    assert project.read() == NET


def test_analyses_that_verify_uses_name_the_unparsable_file(project):
    project.write(f"{CALLER}last = list(net.children())[", "broken.py")
    [cls] = Project(Files([project.root])).get_module(project.root / "model.py").classes

    assert "broken.py" in find_callers(cls.methods["forward"]).unresolved_uses[0]
    assert "broken.py" in find_unnamed_uses(cls)[0]


def test_unrelated_unparsable_file_blocks_nothing(project):
    project.write("print 'total', getattr(totals, 'sum')()", "broken.py")

    assert is_signature_changed(project)


@pytest.mark.parametrize(
    "code",
    [
        "last = list(net.children())[-1]",
        "torch.save(model, path)",
        "class Lean(Net): pass",
        "net.tanh = None",
    ],
)
def test_unparsable_file_prevents_hoisting_only(project, code):
    project.write(f"{code}\nunfinished = (", "broken.py")
    project.apply(make_source("return nn.Tanh()(x)"), validate=False)

    assert "return torch.tanh(x)" in project.read()


def test_unparsable_file_affects_only_the_class_that_it_names(project):
    project.write("class Lean(Net):", "broken.py")
    project.write(make_source("return nn.Tanh()(x)").replace("Net", "Other"), "other.py")
    project.apply(make_source("return nn.Tanh()(x)"), validate=False)

    assert "return torch.tanh(x)" in project.read()
    assert "return self.tanh(x)" in project.read("other.py")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("constants.py", CALLER),
        ("new/evaluate.py", CALLER),
        ("bin/evaluate", CALLER),
        ("new.py", f"{CALLER}unfinished = ("),
        ("new.ipynb", serialize_notebook(CALLER)),
        ("config.yaml", "architecture: Net"),
        ("config.json", '{"_target_": "model.Net"}'),
        ("pyproject.toml", "[tool.compilefix]\nexclude = ['model.py']"),
    ],
)
def test_relevant_change_during_the_run_prevents_the_write(project, name, text):
    project.write("SIZE = 1\n", "constants.py")
    with pytest.raises(compilefix.CompilefixError, match=f"{name} changed during the run"):
        compilefix.apply(["."], STATIC, review=lambda _: project.write(text, name))

    assert project.read() == NET


def test_deleting_an_analysed_file_during_the_run_prevents_the_write(project):
    path = project.write("from model import Net\n", "exports.py")
    with pytest.raises(compilefix.CompilefixError, match=r"exports\.py changed during the run"):
        compilefix.apply(["."], STATIC, review=lambda _: path.unlink() is None)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train.log", "Net reached loss 0.1"),
        ("runs/1/checkpoint", b"\x80\0Net"),
        ("results.json", '{"model": "Net", "loss": 0.1}'),
        ("runs/1/model.py", NET),
        ("scratch.py", "print(1)"),
        ("exports.py", "from model import Net  # a new comment\n"),
    ],
)
def test_unrelated_change_during_the_run_is_accepted(project, name, text):
    project.write("from model import Net\n", "exports.py")

    assert is_signature_changed(project, review=lambda _: project.write(text, name))
