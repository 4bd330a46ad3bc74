import shutil
import subprocess
import sys

import pytest

from harness import ROOT, make_source

SOFTMAX = make_source("return nn.Softmax(dim=-1)(x)")


def test_the_demo_project_is_repaired_and_trains_as_before(project):
    shutil.copytree(ROOT / "examples" / "next_place", project.root, dirs_exist_ok=True)
    before = subprocess.check_output([sys.executable, "train.py"])
    result = project.run("apply", ".")

    assert result.returncode == 0, result.stdout
    for rule in ("module-in-forward", "attribute-dict", "einops-backend"):
        assert rule in result.stdout
    assert "export        no      yes" in result.stdout
    assert subprocess.check_output([sys.executable, "train.py"]) == before


def test_a_dry_run_prints_only_the_patch_to_stdout(project):
    project.write(SOFTMAX)
    result = project.run("apply", "--dry-run", "--no-validate")

    assert result.returncode == 1
    assert result.stdout.startswith("--- a/model.py\n")
    assert "Would write 1 rewrite in 1 file." in result.stderr
    assert project.read() == SOFTMAX


def test_check_lists_findings_without_torch_libcst_or_the_projects_code(project):
    project.write(SOFTMAX + "raise SystemExit('ran')\n")
    command = [sys.executable, "-X", "importtime", "-m", "compilefix_cli", "check"]
    result = subprocess.run(command, capture_output=True, text=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}

    assert result.returncode == 1
    assert result.stdout.startswith("model.py:10:16: module-in-forward Softmax is built")
    assert "click" in imported
    assert not imported & {"torch", "libcst", "black", "rich"}


def test_select_and_ignore(project):
    project.write(SOFTMAX)

    assert project.run("check", "--select", "host-copy,einops-backend").returncode == 0
    assert project.run("check", "--ignore", "module-in-forward").returncode == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "nowhere"], "nowhere: no such file or directory"),
        (["check", "--select", "host-cpy"], "did you mean host-copy?"),
        (["apply", "--target", "tflite"], "the targets are compile, export, onnx"),
        (["apply", "--example", "model.py"], "--example takes FILE:FUNC"),
        (["apply", "--example", "no.py:f"], "there is no file no.py"),
        (["apply", "--frobnicate"], "No such option"),
    ],
)
def test_a_usage_error_gets_one_message_and_status_2(project, arguments, message):
    result = project.run(*arguments)

    assert result.returncode == 2
    assert message in result.stderr
    assert "Traceback" not in result.stderr


def test_control_characters_in_names_do_not_reach_the_terminal(project):
    project.write(SOFTMAX, "a\x1b]0;title\x07.py")

    assert project.run("check").stdout.startswith(r"a\x1b]0;title\x07.py:10:16")


def test_rules_lists_and_explains(project):
    assert "host-copy" in project.run("rules").stdout
    assert "torch.arange" in project.run("rules", "host-copy").stdout


def test_the_rules_page_is_current(project):
    assert project.run("rules", "--markdown").stdout == (ROOT / "docs" / "rules.md").read_text()
