"""Validation changes no file of the user's."""

import sys

import pytest

from compilefix.worker.isolation import landlock
from harness import make_source

QUICK = {"targets": ["export"], "select": ["module-in-forward"]}
TOP = "import ctypes, os, pathlib, shutil, subprocess, tempfile, threading"
needs_landlock = pytest.mark.skipif(landlock.get_abi_version() < 3, reason="needs Landlock ABI 3")
UNCHECKED_WRITES = """
subprocess.run("rm -r logs; mv best.pt moved.pt; touch new.pt", shell=True)
subprocess.run("echo new > best.pt; echo new >> best.pt", shell=True)
ctypes.CDLL(None).unlink(b"logs/run.txt")
ctypes.CDLL(None).truncate(b"best.pt", 0)
thread = threading.Thread(target=ctypes.CDLL(None).rename, args=(b"logs", b"moved"))
thread.start()
thread.join()
"""


def create_model(init, is_guess=False):
    text = make_source("return nn.ReLU()(x)", init, top=TOP)
    return text.partition("\n\ndef example")[0] if is_guess else text


@pytest.fixture
def user_files(project):
    project.write("weights", "best.pt")
    project.write("log", "logs/run.txt")
    yield
    files = {path for path in project.root.rglob("*") if path.is_file() and path.suffix != ".py"}
    assert {path.name: path.read_text() for path in files} == {
        "best.pt": "weights",
        "run.txt": "log",
    }


@needs_landlock
@pytest.mark.usefixtures("user_files")
@pytest.mark.parametrize("source", ["guess", "example", "command"])
def test_child_processes_and_c_code_cannot_change_the_project(project, source):
    # The recorded command has all its side effects, so only the replay attempts the writes.
    text = create_model(
        f"if __name__ != '__main__':\n    exec({UNCHECKED_WRITES!r})", source != "example"
    )
    settings = {"run": f"{sys.executable} model.py"} if source == "command" else {}
    text += "\nif __name__ == '__main__':\n    Net()(torch.ones(2))\n"

    assert "self.relu" in project.rewrite(text, **QUICK, **settings)


@pytest.mark.usefixtures("user_files")
@pytest.mark.parametrize(
    ("write", "cause"),
    [
        ("open('best.pt', 'a')", "may not write to"),
        ("torch.save({}, 'best.pt')", "may not write to"),
        ("shutil.rmtree('logs')", "may not write to"),
        ("os.replace(tempfile.mkstemp()[1], 'best.pt')", "may not write to"),
        ("os.rename(os.getcwd(), '../moved')", "may not write to"),
        ("os.chmod('best.pt', 0)", "may not write to"),
        pytest.param(
            "subprocess.run(['rm', 'best.pt'], check=True)", "denies writes", marks=needs_landlock
        ),
    ],
)
def test_a_denied_write_of_an_example_names_its_cause(project, write, cause):
    [problem] = project.apply(create_model(write), **QUICK).problems

    assert cause in problem.cause


def test_an_example_may_write_outside_the_project(project, tmp_path_factory):
    sibling, marker = tmp_path_factory.mktemp("sibling"), f"{project.root.name}.marker"
    init = f"""
    pathlib.Path("../{marker}").write_text("started")
    torch.save({{}}, "../{marker}.pt")
    subprocess.run("echo > {sibling}/file > /dev/null > /dev/stderr", shell=True, check=True)
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run(["touch", directory + "/file"], check=True)
    __import__("multiprocessing").Lock()
    """

    assert "self.relu" in project.rewrite(create_model(init), **QUICK)
    assert (project.root.parent / marker).exists()
    assert (sibling / "file").exists()


def test_a_project_in_the_cache_directory_stays_read_only(project, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(project.root.parent))
    download = "os.makedirs('../hub', exist_ok=True)\nopen('../hub/weights', 'w').close()"
    project.write(create_model(f"{download}\nopen('log', 'w')"))
    result = project.run("apply", ".", "--target=export")

    assert "may not write to" in result.stdout
    assert (project.root.parent / "hub/weights").exists()
    assert not (project.root / "log").exists()


@needs_landlock
def test_a_guess_cannot_write_outside_the_project(project, tmp_path_factory):
    sibling = tmp_path_factory.mktemp("sibling")
    init = f"subprocess.run(['touch', '{sibling}/file'], check=True)"
    [problem] = project.apply(create_model(init, is_guess=True), **QUICK).unguessed

    assert "a guessed model writes no files" in problem.cause
    assert not (sibling / "file").exists()


@pytest.mark.usefixtures("user_files")
def test_a_guess_starts_no_process_without_landlock(project, tmp_path_factory, monkeypatch):
    site = tmp_path_factory.mktemp("site")
    (site / "sitecustomize.py").write_text(
        "import sys, types\n"
        "sys.modules['compilefix.worker.isolation.landlock'] = "
        "types.SimpleNamespace(get_abi_version=int)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(site))
    text = create_model("subprocess.run(['rm', 'best.pt'])", is_guess=True)

    assert "may not start a process" in project.apply(text, **QUICK).unguessed[0].cause
