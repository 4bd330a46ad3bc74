"""`verify` compares whole trees, and names each edit that it did not run."""

import json
import subprocess

import pytest

import compilefix
from harness import make_source

SETTINGS = compilefix.Settings(targets=["export"])
SCALED = make_source("return x * SCALE", top="from helper import SCALE")


def verify_against_head():
    return compilefix.verify(".", settings=SETTINGS, against="HEAD")


def create_notebook(code):
    cell = {"cell_type": "code", "source": code, "metadata": {}, "outputs": []}
    return json.dumps({"cells": [cell], "metadata": {}, "nbformat": 4, "nbformat_minor": 4})


def test_against_a_revision_from_the_command_line(project):
    project.write(make_source("return x * 2"))
    project.commit()

    project.write(make_source("return x + x"))
    assert verify_against_head().exit_status == 0

    project.write(make_source("return x * 3"))
    result = project.run("verify", ".", "--against", "HEAD", "--target", "export")
    assert result.returncode == 1
    assert "with model.py:example, in train mode" in result.stdout
    assert "the output of call 1 was" in result.stdout


@pytest.mark.parametrize("is_staged", [False, True])
@pytest.mark.parametrize(("scale", "status"), [("2.0", 0), ("3.0", 1)])
def test_a_moved_module_is_compared_with_its_old_version(project, scale, status, is_staged):
    project.write(SCALED)
    old = project.write("SCALE = 2.0\n", "helper.py")
    project.commit()
    old.unlink()
    project.write(f"SCALE = {scale}\n", "helper/__init__.py")
    if is_staged:
        subprocess.run(["git", "add", "-A"], check=True)

    report = verify_against_head()

    assert (report.exit_status, len(report.findings)) == (status, status)


@pytest.mark.parametrize("is_added", [False, True], ids=["deleted", "added"])
def test_an_added_or_deleted_file_is_a_part_of_the_edit(project, is_added):
    top = "try:\n    from helper import SCALE\nexcept ImportError:\n    SCALE = 1"
    project.write(make_source("return x * SCALE", top=top))
    helper = project.root / "helper.py"
    if not is_added:
        helper.write_text("SCALE = 2\n")
    project.commit()
    helper.write_text("SCALE = 2\n") if is_added else helper.unlink()

    assert verify_against_head().findings[0].rule == "difference"


def test_a_renamed_model_file_keeps_its_example(project):
    old = project.write(make_source("return x * 2"))
    project.commit()
    old.unlink()
    project.write(make_source("return x * 3"), "network.py")

    assert verify_against_head().findings[0].place.path.name == "network.py"


def test_a_notebook_is_compared(project):
    project.write(create_notebook(make_source("return x * 2")), "model.ipynb")
    project.commit()
    project.write(create_notebook(make_source("return x * 3")), "model.ipynb")

    assert verify_against_head().findings[0].rule == "difference"


def test_a_changed_configuration_is_run_beside_ignored_data(project):
    top = "import json\nSCALE = json.load(open('c.json'))['scale'] * int(open('data/n').read())"
    project.write(make_source("return x * SCALE", top=top))
    for name, text in {"c.json": '{"scale": 2}', "data/n": "1", ".gitignore": "data/\n"}.items():
        project.write(text, name)
    project.commit()
    project.write('{"scale": 3}', "c.json")

    assert verify_against_head().findings[0].rule == "difference"


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("train.py", "def train():\n    return 1\n", "def train():\n    return 2\n"),
        ("train.py", None, "def train():\n    return 2\n"),
        ("train.py", "def train():\n    return 1\n", None),
        ("train.yaml", "rate: 1\n", "rate: 2\n"),
    ],
    ids=["edited", "added", "deleted", "configuration"],
)
def test_an_edit_that_did_not_run_is_no_success(project, name, old, new):
    project.write(make_source("return x * 2"))
    if old:
        project.write(old, name)
    project.commit()
    project.write(make_source("return x + x"))
    project.write(new, name) if new else (project.root / name).unlink()

    report = verify_against_head()

    assert report.exit_status == 1
    assert {location.path for location in report.unrun} == {project.root / name}


def test_an_untracked_example_is_used_for_both_versions(project):
    def write_model(code):
        project.write(make_source(code).replace("def example", "def build"))

    write_model("return x * 2")
    project.commit()
    write_model("return x + x")
    project.write("from model import build\n\ndef example():\n    return build()\n", "driver.py")

    report = verify_against_head()

    assert report.exit_status == 0
    assert report.evidence[0].example == "driver.py:example"


def test_the_old_version_cannot_write_through_a_link_to_the_working_tree(project):
    project.write(make_source("return x * 2", "open('data/log', 'w').close()"))
    project.write("data/\n", ".gitignore")
    project.write("kept", "data/log")
    project.commit()
    project.write(make_source("return x + x"))

    assert "may not write" in verify_against_head().problems[0].cause
    assert project.read("data/log") == "kept"


def test_code_that_only_export_runs_counts_as_run(project):
    new = make_source("if torch.compiler.is_exporting():\n    return x + x\nreturn x * 2")

    assert project.verify(make_source("return x * 2"), new).exit_status == 0
