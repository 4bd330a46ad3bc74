"""A helper that several files of a package need is written once."""

import subprocess
import sys

import pytest

import compilefix
from compilefix.source import writing
from harness import make_source

MASKED_MEAN = make_source(
    "return (x[x > 0] * scale).mean()", top="from .units import scale", inputs="torch.randn(3, 4)"
)
HELPERS = "pkg/_capture_helpers.py"
COMPARISON = """
import torch, pkg.{0}
x = torch.randn(5, 4)
compiled = torch.compile(pkg.{0}.Net(), backend="eager", fullgraph=True)
torch.testing.assert_close(compiled(x), (x[x > 0] * 2.0).mean())
"""


@pytest.fixture
def package(project):
    project.write("", "pkg/__init__.py")
    project.write("scale = 2.0\n", "pkg/units.py")
    for name in "ab":
        project.write(MASKED_MEAN, f"pkg/{name}.py")
    return project


def list_defining_files(project):
    return sorted(
        p.name for p in project.root.glob("pkg/*.py") if "def _masked_mean" in p.read_text()
    )


def assert_compiles_whole(project, name):
    subprocess.run(
        [sys.executable, "-B", "-c", COMPARISON.format(name)], cwd=project.root, check=True
    )


def test_two_files_share_one_module_and_a_later_run_reuses_it(package):
    report = package.apply()

    assert not (report.findings or report.problems)
    assert list_defining_files(package) == ["_capture_helpers.py"]
    assert "from ._capture_helpers import _masked_mean\nfrom .units" in package.read("pkg/a.py")
    assert not package.apply().changes

    helpers = package.read(HELPERS)
    package.write(MASKED_MEAN.replace("from .units", "from pkg.units"), "pkg/c.py")
    package.apply()

    assert package.read(HELPERS) == helpers
    assert "from pkg._capture_helpers import _masked_mean\n" in package.read("pkg/c.py")
    assert_compiles_whole(package, "c")


def test_a_dry_run_creates_the_module_only_in_its_patch(package):
    package.commit()
    report = compilefix.apply(["."], compilefix.Settings(backend="aot_eager"), write=False)

    assert not (package.root / HELPERS).exists()
    patch = b"".join(change.patch() for change in report.changes)
    subprocess.run(["git", "apply"], input=patch, cwd=package.root, check=True)
    assert list_defining_files(package) == ["_capture_helpers.py"]
    assert_compiles_whole(package, "a")


def test_a_file_that_may_run_on_its_own_keeps_its_copy(package):
    package.write(MASKED_MEAN.replace("from .units import scale", "scale = 2.0"), "pkg/b.py")

    package.apply()

    assert list_defining_files(package) == ["a.py", "b.py"]


def test_no_file_is_created_when_only_files_are_given(package):
    compilefix.apply(["pkg/a.py", "pkg/b.py"], compilefix.Settings(backend="aot_eager"))

    assert list_defining_files(package) == ["a.py", "b.py"]


def test_a_failed_write_removes_the_new_module(package, monkeypatch):
    replace = writing.os.replace

    def fail_for_second_file(source, destination):
        if str(destination).endswith("b.py"):
            raise OSError("disk full")
        replace(source, destination)

    monkeypatch.setattr(writing.os, "replace", fail_for_second_file)
    with pytest.raises(compilefix.CompilefixError, match="nothing was written"):
        package.apply()

    assert not (package.root / HELPERS).exists()
    assert package.read("pkg/a.py") == MASKED_MEAN
