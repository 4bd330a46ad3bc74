"""A rewrite does not depend on a file's encoding, newlines or layout, and preserves them."""

import codecs
import errno
import functools
import os
import resource
import signal
import stat
import subprocess
import sys

import pytest

import compilefix
from compilefix.source.change import Change
from compilefix.source.file import SourceFile
from compilefix.source.writing import write_all
from harness import make_source

FORWARD = "é = nn.Dropout(0.5)(x)  # déjà vu\nreturn nn.Softmax(dim=-1)(é)"
OLD = make_source(FORWARD)
NEW = make_source(
    "é = F.dropout(x, p=0.5, training=True)  # déjà vu\nreturn self.softmax(é)",
    "self.softmax = nn.Softmax(dim=-1)",
).replace("import torch\n", "import torch\nimport torch.nn.functional as F\n")
SOFTMAX = make_source("return nn.Softmax(dim=-1)(x)")

FORMS = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "latin-1": lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
    "gbk": lambda text: f"# coding: gbk\n# 模型\n{text}".encode("gbk"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "mixed newlines": lambda text: text.replace("\n\n\n", "\n\r\n\n").encode(),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "two spaces": lambda text: text.replace("    ", "  ").encode(),
    "form feed": lambda text: text.replace("\nclass", "\f\nclass").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_file_format_is_preserved_by_write_and_patch(project, form):
    path = project.write(form(OLD), "my model.py")
    report = compilefix.apply(["."], compilefix.Settings(validate=False), write=False)
    assert path.read_bytes() == form(OLD)

    subprocess.run(
        ["git", "apply"], input=report.changes[0].patch(), check=True, capture_output=True
    )
    assert path.read_bytes() == form(NEW)

    project.write(form(OLD), "my model.py")
    project.apply(validate=False)
    assert path.read_bytes() == form(NEW)


def test_comments_inside_a_rewritten_expression_are_preserved(project):
    forward = "return nn.Dropout(\n    0.5,  # half\n)(\n    # the input\n    x\n)"
    new = project.rewrite(make_source(forward), validate=False)

    assert "# half" in new
    assert "# the input" in new


@pytest.mark.parametrize(
    "forward",
    [
        "if k == 0: x = x + 1\n" + "".join(f"elif k == {k}: x = x * {k}\n" for k in range(1, 900)),
        "x = x" + " + x" * 900 + "\n",
        "x = x * 2\n" * 500,
    ],
    ids=["elif", "sum", "variables"],
)
def test_long_expression_chains_are_supported(project, forward):
    text = make_source(f"{forward}return nn.Tanh()(x[x > 0])", params="x: torch.Tensor, k=0")

    assert "return self.tanh(x[x > 0])" in project.rewrite(text, validate=False)


@pytest.mark.parametrize(
    ("top", "call"),
    [
        ("from torch.nn import *", "Tanh()(x)"),
        ("from torch.nn import Tanh as T", "T()(x)"),
        ("import torch as th", "th.nn. \\\n    Tanh()(x)"),
    ],
    ids=["star", "alias", "backslash"],
)
def test_import_aliases_are_resolved(project, top, call):
    assert "return self.tanh(x)" in project.rewrite(
        make_source(f"return {call}", top=top), validate=False
    )


def test_a_compound_line_is_split_for_a_statement_edit(project):
    text = """
    import torch; from torch import nn
    class Net(nn.Module):
        def __init__(self): super().__init__(); self.é = "a;b"  # set up
        def forward(self, x): y = x * 2; return nn.Tanh()(y);
    """
    assert project.rewrite(text, validate=False).splitlines()[2:] == [
        "    def __init__(self):",
        "        super().__init__()",
        '        self.é = "a;b"  # set up',
        "        self.tanh = nn.Tanh()",
        "    def forward(self, x): y = x * 2; return self.tanh(y);",
    ]


def test_statements_that_share_a_line_are_repaired_and_run_once(project):
    forward = """
    x = x + 1; x = x * x.sum().item(); x = x - 1
    if x.sum() > 0: x = x / 2; x = x + 3
    return x
    """
    new = project.repair(make_source(forward))

    assert new.count("x = x + 1\n") == new.count("x = x - 1\n") == 1


def test_a_blocker_is_traced_to_an_index_on_a_later_line(project):
    new = project.repair(make_source("return x[  # the best row\n    x[:, 0].argmax()\n] * 2"))

    assert "# the best row" in new


def test_new_strings_take_the_files_quotes(project):
    new = project.rewrite(
        make_source("return x + torch.ones(4).cuda()", "self.name = 'net'"), validate=False
    )

    assert "device='cuda'" in new


def test_permissions_and_links_are_preserved(project):
    path = project.write(OLD, "real/model.py")
    path.chmod(0o750)
    owner = os.getuid() or 1234  # only root can give a file away
    os.chown(path, owner, -1)
    (project.root / "link.py").symlink_to(path)
    compilefix.apply(["link.py"], compilefix.Settings(validate=False))

    assert (project.root / "link.py").is_symlink()
    assert path.read_text() == NEW
    assert (stat.S_IMODE(path.stat().st_mode), path.stat().st_uid) == (0o750, owner)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"print 'old'\n", "looks like Python 2"),
        (b"try: pass\nexcept OSError, e: exec 'x'\n", "looks like Python 2"),
        (b"try: pass\nexcept KeyError, errors: x = = 1\n", "cannot be parsed by Python 3."),
        (b"x = " + b"-" * 100_000 + b"1", "nests too deeply"),
        (b"x = [\n<<<<<<< HEAD\n1\n=======\n2\n>>>>>>> theirs\n]", "merge conflict"),
        (b"x = (1 +\n", "cannot be parsed by Python 3."),
        (b"x = '\xff'\n", "cannot be decoded"),
        (b"# coding: hex\n", "cannot be decoded"),
        (b"# coding: cp932\n# \x87\x90\n", "would change if it were saved again in cp932"),
        ("x = 1".encode("utf-16"), "UTF-16"),
        (b"\x80\x02\0\1\2", "is a binary file"),
        (b"x = " + b"(" * 500 + b")" * 500, "too many nested parentheses"),
        (b"x = 1" + b" + 1" * 100_000, "nests too deeply"),
        (make_source("return x" + " + x" * 1100).encode(), "Net.forward is skipped"),
        (b"#" * 10_000_001, "is larger than 10 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_reported_and_the_others_are_processed(project, content, cause):
    project.write(content, "bad.py")
    report = project.apply(OLD, validate=False)

    [problem] = report.problems
    assert problem.place.path.name == "bad.py"
    assert cause in problem.cause
    assert project.read() == NEW
    assert report.exit_status == 1


def test_ignored_files_and_environments_are_skipped(project):
    for name in ("build/model.py", "env/model.py", ".hidden/model.py"):
        project.write(OLD, name)
    project.write("build/\n", ".gitignore")
    project.write("", "env/pyvenv.cfg")

    assert not project.check().findings


class TestAllOrNothing:
    @pytest.fixture
    def changes(self, project):
        paths = [project.write("old\n", name) for name in ("a.py", "b.py")]
        return [Change(SourceFile.read(path), SourceFile(path, "new\n")) for path in paths]

    def assert_refused(self, project, changes, cause):
        with pytest.raises((compilefix.CompilefixError, KeyboardInterrupt), match=cause):
            write_all(changes)
        assert project.read("a.py") == "old\n"
        assert sorted(os.listdir()) == ["a.py", "b.py"]

    def test_a_read_only_file_prevents_the_write(self, project, changes):
        changes[1].path.chmod(0o444)
        self.assert_refused(project, changes, "read-only")

    def test_a_concurrently_edited_file_prevents_the_write(self, project, changes):
        project.write("mine\n", "b.py")
        self.assert_refused(project, changes, "changed during the run")
        assert project.read("b.py") == "mine\n"

    @pytest.mark.parametrize("error", [OSError(errno.EIO, "failed"), KeyboardInterrupt()])
    def test_an_interrupted_write_is_rolled_back(self, project, changes, monkeypatch, error):
        replace = os.replace

        def fail_on_b(source, target):
            if target.name == "b.py":
                monkeypatch.setattr(os, "replace", replace)
                raise error
            replace(source, target)

        monkeypatch.setattr(os, "replace", fail_on_b)
        self.assert_refused(project, changes, "failed|^$")


def test_a_full_disk_leaves_every_file_as_it_was(project):
    project.write(OLD, "a.py")
    project.write(OLD + "#" * 5000, "b.py")
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (4000, 4000))
    unwritten = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    result = project.run("apply", "--no-validate", preexec_fn=limit, env=unwritten)

    assert (result.returncode, result.stderr) == (2, "error: nothing was written: File too large\n")
    assert (project.read("a.py"), project.read("b.py")) == (OLD, OLD + "#" * 5000)
    assert sorted(os.listdir()) == ["a.py", "b.py"]


def test_an_edit_during_validation_is_kept(project):
    project.write(SOFTMAX)

    def edit_file(_rewrite):
        return project.write(SOFTMAX + "# mine\n")

    with pytest.raises(compilefix.CompilefixError, match=r"model\.py changed during the run"):
        compilefix.apply(["."], review=edit_file)
    assert project.read() == SOFTMAX + "# mine\n"


def test_ctrl_c_during_validation_cleans_up(project):
    interrupt = "os.killpg(os.getpgid(int(os.environ['TOOL'])), signal.SIGINT); time.sleep(60)"
    text = SOFTMAX.replace("example():", f"example():\n    import os, signal, time; {interrupt}")
    project.write(text)
    command = ["sh", "-c", f"TOOL=$$ exec {sys.executable} -m compilefix_cli apply"]
    result = subprocess.run(
        command,
        capture_output=True,
        start_new_session=True,
        timeout=50,
        # A shell starts background jobs with SIGINT ignored, and children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )

    assert (result.returncode, result.stderr.strip()) == (130, b"Interrupted.")
    assert (project.read(), os.listdir()) == (text, ["model.py"])


def test_nothing_outside_the_given_paths_is_written(project):
    project.write("", "pyproject.toml")
    project.write(
        make_source("return squash(nn.ReLU()(x))", top="from lib.layers import squash"),
        "src/model.py",
    )
    project.write("from torch import nn\nsquash = nn.Tanh()\n" + SOFTMAX, "lib/layers.py")
    (project.root / "src/link.py").symlink_to(project.root / "lib/layers.py")
    (project.root / "src/linked").symlink_to(project.root / "lib")

    def read_contents():
        return {path: path.is_file() and path.read_bytes() for path in project.root.rglob("*")}

    before = read_contents()
    assert compilefix.check(["src"]).findings and compilefix.apply(["src"]).rewrites
    assert [p.name for p, current in read_contents().items() if before.get(p) != current] == [
        "model.py"
    ]


@pytest.mark.parametrize("pattern", ["./vendor", "./vendor/", "./src/../vendor/*.py", "{}/vendor"])
def test_exclude_accepts_paths(project, pattern):
    for name in ("vendor/model.py", "src/vendor/model.py"):
        project.write(SOFTMAX, name)
    [finding] = project.check(exclude=[pattern.format(project.root)]).findings

    assert finding.place.path == project.root / "src/vendor/model.py"


def test_exclude_option_is_relative_to_the_working_directory(project, monkeypatch):
    project.write("[tool.compilefix]\n", "pyproject.toml")
    for name in ("vendor/model.py", "src/vendor/model.py"):
        project.write(SOFTMAX, name)
    monkeypatch.chdir("src")
    settings = compilefix.load_settings("..", exclude=["./vendor"])

    [finding] = compilefix.check([".."], settings).findings
    assert finding.place.path == project.root / "vendor/model.py"


def test_exclude_applies_outside_the_working_directory(project, monkeypatch):
    project.write("", "other/pyproject.toml")
    project.write(SOFTMAX, "other/vendor/model.py")
    monkeypatch.chdir(project.write("", "current/empty.py").parent)

    assert compilefix.check(["../other"]).findings
    for pattern in ("vendor", "../other/vendor"):
        assert not compilefix.check(["../other"], compilefix.Settings(exclude=[pattern])).findings


def test_invalid_exclude_pattern_is_an_error(project):
    with pytest.raises(compilefix.CompilefixError, match="not a valid gitignore pattern"):
        project.check(SOFTMAX, exclude=["vendor\\"])


@pytest.mark.parametrize("line", ["checkpoints\\", "!", "[z-a]", "\\"])
def test_invalid_gitignore_line_is_skipped(project, line):
    project.write(f"{line}\nbuild/\n", ".gitignore")
    project.write(SOFTMAX, "build/model.py")

    assert len(project.check(SOFTMAX).findings) == 1


def test_nested_gitignore_includes_a_file_again(project):
    project.write("*_gen.py\n", ".gitignore")
    project.write("!model_gen.py\n", "src/.gitignore")
    project.write(SOFTMAX, "src/model_gen.py")

    assert project.check().findings


def test_out_of_memory_is_not_reported_as_nesting(project):
    project.write("TABLE = [" + "1.5, " * 1_800_000 + "]\n" + SOFTMAX)
    limit = functools.partial(resource.setrlimit, resource.RLIMIT_AS, (500_000_000,) * 2)

    assert "ran out of memory" in project.run("check", preexec_fn=limit).stdout


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="the syntax is valid")
@pytest.mark.parametrize(
    "code",
    ["lazy import json", "lazy from a import b", "[*p for p in a]", "{**d for d in a}"],
)
def test_newer_syntax_names_the_python_version(project, code):
    [problem] = project.check(code).problems

    assert "may need Python 3.15" in problem.cause
