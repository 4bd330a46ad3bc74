"""`--interactive`, `--report`, `--range` and buffers on stdin."""

import os
import re
import shutil
import subprocess
import sys

import pytest

import compilefix
from harness import contains_code, make_source

TWO_REWRITES = make_source("x = nn.Tanh()(x)\nreturn nn.Sigmoid()(x)")
STATIC = ("--no-validate",)


@pytest.mark.parametrize(
    ("answers", "made"),
    [("n\ny\n", ["sigmoid"]), ("?\na\n", ["tanh", "sigmoid"]), ("y\nq\n", ["tanh"]), ("q\n", [])],
)
def test_interactive_writes_what_was_accepted(project, answers, made):
    project.write(TWO_REWRITES)
    result = project.run("apply", "--interactive", *STATIC, input=answers)

    assert "because Tanh is built on every call" in result.stderr
    assert "+        self.tanh = nn.Tanh()" in result.stderr
    assert re.findall(r"self\.(\w+) = ", project.read()) == made
    assert "torch.tanh" not in project.read()


def test_interactive_writes_nothing_when_the_answers_end(project):
    project.write(TWO_REWRITES)

    assert project.run("apply", "-i", *STATIC, input="y\n").returncode == 130
    assert project.read() == TWO_REWRITES


def test_accepted_rewrites_are_revalidated_and_prompted_once(project):
    project.write(TWO_REWRITES)
    events = []

    def review_rewrite(rewrite):
        events.append(f"asked with {len(rewrite.evidence)}")
        return "Sigmoid" in rewrite.summary

    settings = compilefix.Settings(targets=["export"])
    compilefix.apply(["."], settings, review=review_rewrite, progress=events.append)
    messages = [event for event in events if event.startswith("asked") or event == "Validating"]

    assert messages == ["Validating", "asked with 1", "asked with 1", "Validating"]
    assert contains_code(project.read(), "x = nn.Tanh()(x)\nreturn self.sigmoid(x)")


def test_range_limits_the_rewrites(project):
    project.write(TWO_REWRITES)
    result = project.run("apply", "model.py", "--range", "11-11", *STATIC)

    assert result.returncode == 0
    assert contains_code(project.read(), "x = nn.Tanh()(x)\nreturn self.sigmoid(x)")


def test_a_buffer_is_validated_in_its_project_and_stdout_has_only_source(project):
    project.write("WIDTH = 4\n", "sizes.py")
    project.write("saved = 1\n")
    buffer = make_source(
        "print('noise')\nreturn nn.Tanh()(x)",
        top="from sizes import WIDTH",
        inputs="torch.ones(WIDTH)",
    )
    options = (
        "--stdin-filename",
        "model.py",
        "--target",
        "export",
        "--select",
        "module-in-forward",
    )
    result = project.run(
        "apply", "-", *options, input=buffer.replace("\n", "\r\n").encode(), text=False
    )

    init = "__init__()\n        self.tanh = nn.Tanh()\n"
    expected = buffer.replace("nn.Tanh()(x)", "self.tanh(x)").replace("__init__()\n", init)
    assert result.stdout == expected.replace("\n", "\r\n").encode()
    assert b"validated on cpu" in result.stderr
    assert project.read() == "saved = 1\n"


@pytest.mark.parametrize(
    ("buffer", "options"),
    [
        (b"def broken(:\n", STATIC),
        (b"x = '\xff'\n", STATIC),
        (TWO_REWRITES.encode(), ["--select", "no-such-rule"]),
        (TWO_REWRITES.encode(), ["--no-such-option"]),
    ],
    ids=["syntax", "encoding", "rule", "option"],
)
def test_the_original_buffer_is_echoed_on_failure(project, buffer, options):
    result = project.run(
        "apply", "-", "--stdin-filename", "new.py", *options, input=buffer, text=False
    )

    assert result.stdout == buffer
    assert result.returncode


def test_a_buffer_gets_no_partial_change(project):
    caller = "from easydict import EasyDict\nfrom model import Net\nNet()(EasyDict(x=1))\n"
    project.write(caller, "train.py")
    buffer = make_source("return batch.x", params="batch").split("def example")[0]
    result = project.run("apply", "-", "--stdin-filename", "model.py", *STATIC, input=buffer)

    assert "def forward(self, batch)" in result.stdout
    assert project.read("train.py") == caller


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_terminal_gets_colour_and_progress(project):
    project.write(TWO_REWRITES)
    controller, terminal = os.openpty()
    command = [sys.executable, "-m", "compilefix_cli", "apply", "--diff", *STATIC]
    subprocess.run(command, stdout=terminal, stderr=terminal, env={**os.environ, "TERM": "xterm"})
    output = b""
    while b"Would write" not in output or b"+++ b/" not in output:
        output += os.read(controller, 1 << 16)

    assert b"\x1b[32m+++ b/" in output
    assert b"Writing the report" in output
    assert "\x1b" not in project.run("apply", "--diff", *STATIC).stdout


def test_the_page_shows_users_text_as_text_in_a_browser(project):
    attack = "</pre><script>document.title = 'hacked'</script><img src=x>"
    forward = f"x = nn.LayerNorm(4)(self.a(x))  # {attack}\nreturn nn.PReLU()(x)"
    project.write(make_source(forward, "self.a = nn.Linear(4, 4)"), "<b>net.py")
    project.run("apply", "--dry-run", "--report", "report.html")
    page = project.read("report.html")
    assert not re.search(r"<script|<img|<link|<b>net|https?:", page)

    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", "--dump-dom"]
    url = (project.root / "report.html").as_uri()
    dom = subprocess.check_output(
        [chromium, *flags, "--user-data-dir=profile", url], text=True, timeout=120
    )

    assert "<title>compilefix report</title>" in dom
    assert "&lt;script&gt;document.title" in dom
    for part in ('class="bar"', 'class="rewrite"', 'class="finding"', "validated on cpu", "<ins>"):
        assert part in dom
