import subprocess

import pytest

import compilefix
from harness import make_source

SOFTMAX = make_source("return nn.Softmax(dim=-1)(x)")


def list_findings(*paths):
    return [finding.place.path.name for finding in compilefix.check(paths or ["."]).findings]


def test_exclude_and_per_file_ignores(project):
    for name in ("src/kept.py", "src/legacy/old.py", "src/loss_a.py"):
        project.write(SOFTMAX, name)
    project.write(
        """
        [tool.compilefix]
        exclude = ["legacy/"]
        per-file-ignores = { "loss_*.py" = ["module-in-forward"] }
        """,
        "pyproject.toml",
    )

    assert list_findings("src") == ["kept.py"]
    assert list_findings("src/legacy/old.py") == []


def test_the_command_line_overrides_the_file(project):
    project.write(SOFTMAX)
    table = (
        '[tool.compilefix]\nselect = ["host-copy"]\noutput-format = "concise"\nvalidate = false\n'
    )
    project.write(b"\xef\xbb\xbf" + table.replace("\n", "\r\n").encode(), "pyproject.toml")

    assert project.run("apply").stdout == "Nothing was rewritten.\n"
    assert "Wrote 1 rewrite" in project.run("apply", "--select", "module-in-forward").stdout


def test_examples_are_relative_to_the_file(project, monkeypatch):
    project.write(SOFTMAX.replace("def example", "def small"), "src/model.py")
    project.write(
        '[tool.compilefix]\nexamples = ["src/model.py:small"]\ntargets = ["export"]',
        "pyproject.toml",
    )
    monkeypatch.chdir("src")

    assert compilefix.apply(["."]).rewrites[0].evidence[0].example == "model.py:small"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("unsafe_fixes = true", "did you mean unsafe-fixes?"),
        ("ignore = ['host-cpy']", "did you mean host-copy?"),
        ("per-file-ignores = { 'a.py' = ['host-cpy'] }", "did you mean host-copy?"),
        ("unsafe-fixes = 'no'", "must be true or false"),
        ("select = 'host-copy'", "must be a list of strings"),
        ("select = [", "pyproject.toml: "),
    ],
)
def test_invalid_settings_are_reported(project, line, message):
    project.write(f"[tool.compilefix]\n{line}\n", "pyproject.toml")

    with pytest.raises(compilefix.CompilefixError) as raised:
        list_findings()
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("code", "is_ignored"),
    [
        ("return nn.Tanh()(x)  # compilefix: ignore", True),
        ("return nn.Tanh()(x)  # noqa  # compilefix: ignore[host-copy, module-in-forward]", True),
        ("return nn.Tanh()(\n    x\n)  # compilefix: ignore[module-in-forward]", True),
        ("# compilefix: ignore-file\nreturn nn.Tanh()(x)", True),
        ("return nn.Tanh()(x)  # compilefix: ignore[host-copy]", False),
        ("return nn.Tanh()(x), '# compilefix: ignore'", False),
    ],
)
def test_ignore_comments_suppress_findings(project, code, is_ignored):
    assert bool(project.check(make_source(code)).findings) != is_ignored
    assert bool(project.apply(validate=False).changes) != is_ignored


def test_a_misspelt_rule_in_a_comment_gets_a_suggestion(project):
    [problem] = project.check(make_source("return x  # compilefix: ignore[host-cpy]")).problems

    assert "did you mean host-copy?" in problem.cause


def test_an_ignored_blocker_is_not_reported(project):
    forward = "with LOCK:  # compilefix: ignore[blocker]\n    return x * 2"
    text = make_source(forward, top="import threading\nLOCK = threading.Lock()")

    assert project.apply(text).exit_status == 0


def test_the_repository_gitignore_applies_in_a_subdirectory(project):
    subprocess.run(["git", "init", "-q"], check=True)
    project.write("*_generated.py\n", ".gitignore")
    for name in ("src/kept.py", "src/a_generated.py"):
        project.write(SOFTMAX, name)

    assert list_findings("src") == ["kept.py"]
