import json
import os
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import pytest

import compilefix
from compilefix_cli.formats import sarif
from harness import make_source

SOFTMAX = make_source("return nn.Softmax(dim=-1)(x)")
AWKWARD = "a b,c:d%\n::error::{0}[x](y).py"


def test_concise_has_one_line_for_each_finding(project):
    path = project.write(SOFTMAX)
    lines = project.run(
        "check", "--output-format", "concise", "--absolute-paths"
    ).stdout.splitlines()

    assert lines == [
        f"{path}:10:16: module-in-forward Softmax is built on every call",
        "Found 1 finding.",
    ]


def test_json_has_verdicts_and_measurements(project):
    project.write(make_source("return nn.PReLU()(nn.Tanh()(x))"))
    document = json.loads(project.run("apply", "--output-format", "json").stdout)
    [rewrite], [finding], [captured] = (document[k] for k in ("rewrites", "findings", "models"))

    assert (rewrite["path"], rewrite["verdict"]) == ("model.py", "validated")
    assert rewrite["evidence"][0]["largest_difference"] == 0
    assert "no function" in finding["why_left"]
    assert captured["before"]["graph_breaks"] == 1
    assert document["changes"][0]["patch"].startswith("--- a/model.py")
    assert (document["exit_status"], document["written"]) == (1, True)


def test_sarif(project):
    project.write(SOFTMAX, AWKWARD)
    project.write("# compilefix: ignore[x]\n)", "{bad}.py")
    log = json.loads(project.run("check", "--output-format", "sarif").stdout)
    [run] = log["runs"]
    result = run["results"][-1]
    location = result["locations"][0]["physicalLocation"]

    assert log["version"] == "2.1.0"
    assert {r["ruleId"] for r in run["results"]} == {
        r["id"] for r in run["tool"]["driver"]["rules"]
    }
    assert unquote(location["artifactLocation"]["uri"]) == AWKWARD
    assert not set(location["artifactLocation"]["uri"]) & set(" :\n{[")
    assert location["region"] == {"startLine": 10, "startColumn": 16}


def test_each_sarif_rule_has_the_texts_that_github_requires(project):
    names = [*compilefix.all_rules(), "blocker", "difference", "error", "hazard", "not-run"]
    location = compilefix.Place(project.write(SOFTMAX))
    report = compilefix.Report([compilefix.Finding(location, name, "", "") for name in names])
    rules = json.loads(sarif.render_log(report, compilefix.Settings()))["runs"][0]["tool"]["driver"]

    assert len(rules["rules"]) == len(names)
    for rule in rules["rules"]:
        assert rule["help"]["text"]
        assert 0 < len(rule["shortDescription"]["text"]) <= 1024
        assert 0 < len(rule["fullDescription"]["text"]) <= 1024


@pytest.mark.parametrize(
    ("indent", "is_ascii", "is_list", "newline"),
    [(1, False, True, "\n"), (2, True, True, "\r\n"), (None, True, False, "\n")],
)
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [(["check"], "nn.Tanh()(x)"), (["apply", "--no-validate"], "self.tanh(x)")],
)
def test_a_sarif_region_points_into_the_notebook_on_disk(
    project, indent, is_ascii, is_list, newline, arguments, expected
):
    code = make_source('return "😀é\\t", nn.Tanh()(x)')
    source = code.splitlines(keepends=True) if is_list else code
    cells = [
        {"cell_type": "markdown", "source": source},
        {"cell_type": "code", "source": []},
        {"cell_type": "code", "metadata": {"source": "other"}, "source": source},
    ]
    text = json.dumps({"cells": cells}, indent=indent, ensure_ascii=is_ascii)
    project.write(text.replace("\n", newline).encode(), "model.ipynb")
    log = json.loads(project.run(*arguments, "--output-format", "sarif").stdout)
    [result] = log["runs"][0]["results"]
    region = result["locations"][0]["physicalLocation"]["region"]
    lines = project.read("model.ipynb").split("\n")
    line = lines[region["startLine"] - 1]
    before = "".join(lines[: region["startLine"] - 1]) + line[: region["startColumn"] - 1]

    assert region["endLine"] == region["startLine"]
    assert line[region["startColumn"] - 1 : region["endColumn"] - 1].endswith(expected)
    assert arguments != ["check"] or region["endColumn"] - region["startColumn"] == len(expected)
    assert '"other"' in before


def test_sarif_messages_hold_no_placeholder_or_link(project):
    project.write(make_source("parts = [x]\nreturn nn.Flatten({0: f}[0](y))(x)"))
    log = json.loads(project.run("apply", "--no-validate", "--output-format", "sarif").stdout)

    assert r"{{0: f}}\[0\](y)" in log["runs"][0]["results"][0]["message"]["text"]


def test_github_annotations_are_escaped(project):
    project.write(SOFTMAX, AWKWARD)
    [line] = project.run("check", "--output-format", "github").stdout.splitlines()

    escaped = "a b%2Cc%3Ad%25%0A%3A%3Aerror%3A%3A{0}[x](y).py"
    assert line.startswith(
        f"::warning title=compilefix (module-in-forward),file={escaped},line=10,col=16::"
    )


def test_git_accepts_a_patch_for_special_file_names(project):
    for name in (AWKWARD, 'sub dir/"é".py'):
        project.write(SOFTMAX, name)
    patch = project.run("apply", "--diff", "--no-validate", text=False).stdout
    subprocess.run(["git", "apply"], input=patch, check=True)

    assert project.run("check").stdout == "No findings.\n"


def test_version_and_completion(project):
    assert project.run("--version").stdout.startswith("compilefix, version ")

    completion_variables = {"_COMPILEFIX_COMPLETE": "bash_complete", "COMP_CWORD": "3"}
    environment = {
        **os.environ,
        **completion_variables,
        "COMP_WORDS": "compilefix check --select host-",
    }
    tool = Path(sys.executable).with_name("compilefix")
    assert subprocess.check_output([tool], env=environment, text=True) == "plain,host-copy\n"
