"""A killed or concurrent `apply` leaves the project consistent, and the user's edits intact."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import compilefix
from compilefix.source.change import Change
from compilefix.source.file import SourceFile
from compilefix.source.journal import list_journals
from compilefix.source.writing import write_all

NAMES = ("a/model.py", "b/model.py", "c/model.py")
OLD, NEW, EDITED = "VERSION = 1\n", "VERSION = 2\n", "VERSION = 3\n"
WRITER = """
import os, pathlib
from compilefix.source.change import Change
from compilefix.source.file import SourceFile
from compilefix.source.writing import write_all

original, calls = os.{function}, []

def interrupt(*arguments):
    original(*arguments)
    calls.append(arguments)
    if len(calls) == {call_count}:
        {action}

os.{function} = interrupt
paths = [pathlib.Path(name).resolve() for name in {names}]
write_all([Change(SourceFile.read(path), SourceFile(path, {new!r})) for path in paths])
"""


@pytest.fixture(autouse=True)
def create_files(project, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("COMPILEFIX_STATE_DIR", str(tmp_path_factory.mktemp("state")))
    project.write("", "pyproject.toml")
    project.write("", "other.py")
    for name in NAMES:
        project.write(OLD, name)


def build_writer_command(function, call_count, action):
    values = {"function": function, "call_count": call_count, "action": action}
    return [sys.executable, "-c", WRITER.format(names=NAMES, new=NEW, **values)]


def kill_writer(function, call_count):
    assert subprocess.run(build_writer_command(function, call_count, "os._exit(9)")).returncode == 9


def apply_to_other_file():
    return compilefix.apply(["other.py"], compilefix.Settings(validate=False))


def assert_contents(project, *expected):
    assert tuple(map(project.read, NAMES)) == expected
    assert not list(project.root.rglob(".*"))
    assert not list_journals()


@pytest.mark.parametrize(
    ("function", "call_count", "expected"),
    [("fsync", 1, OLD), ("fsync", 6, OLD), ("replace", 2, OLD), ("replace", 3, NEW)],
)
def test_killed_write_is_complete_or_rolled_back(project, function, call_count, expected):
    kill_writer(function, call_count)
    apply_to_other_file()

    assert_contents(project, expected, expected, expected)


@pytest.mark.parametrize("restored", [NAMES[:1], NAMES])
def test_restored_file_is_not_written(project, restored, caplog):
    kill_writer("replace", 2)
    inodes = [project.write(OLD, name).stat().st_ino for name in restored]
    apply_to_other_file()

    assert_contents(project, OLD, OLD, OLD)
    assert [os.stat(name).st_ino for name in restored] == inodes
    assert ("Restored b/model.py" in caplog.text) == (restored != NAMES)


def test_edited_file_stops_the_rollback_once(project):
    kill_writer("replace", 2)
    project.write(EDITED, NAMES[0])
    states = "edited since: a/model.py; rewritten: b/model.py; not rewritten: c/model.py"
    with pytest.raises(compilefix.CompilefixError, match=states):
        apply_to_other_file()

    assert apply_to_other_file().exit_status == 0
    assert_contents(project, EDITED, NEW, OLD)


def test_journal_of_another_project_is_kept(project, tmp_path_factory):
    kill_writer("replace", 1)
    compilefix.apply([tmp_path_factory.mktemp("unrelated")], compilefix.Settings(validate=False))

    assert project.read(NAMES[0]) == NEW
    assert len(list_journals()) == 1


def test_apply_waits_for_a_concurrent_write(project):
    command = build_writer_command("replace", 1, "input('paused\\n')")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ThreadPoolExecutor() as pool, subprocess.Popen(command, **pipes) as writer:
        assert writer.stdout.readline() == "paused\n"
        second_apply = pool.submit(apply_to_other_file)
        with pytest.raises(TimeoutError):
            second_apply.result(timeout=0.5)
        writer.communicate("\n")

    assert (writer.returncode, second_apply.result().exit_status) == (0, 0)
    assert_contents(project, NEW, NEW, NEW)


def test_unusable_state_directory_is_reported(project, monkeypatch):
    monkeypatch.setenv("COMPILEFIX_STATE_DIR", str(project.root / "other.py/state"))
    path = project.root / NAMES[0]
    with pytest.raises(compilefix.CompilefixError, match="set COMPILEFIX_STATE_DIR"):
        write_all([Change(SourceFile.read(path), SourceFile(path, NEW))])

    assert path.read_text() == OLD
