"""How the `--run` command and the worker are stopped, and what is left afterwards."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import psutil
import pytest

from compilefix import CompilefixError, Settings
from compilefix.validation.cancellation import CancellationToken, ValidationCancelled
from compilefix.validation.recording import record_command
from harness import make_source
from processes import BLOCKING_EXAMPLE, is_alive, wait_for_example, wait_for_exit, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs setsid and /dev/shm")

PYTHON = shlex.quote(sys.executable)
NET = make_source("return nn.Tanh()(x)")
TRAINING = """
import atexit, signal, sys, time
from model import *

def save(*_):
    open("best.pt", "w").write("untrained")

signal.signal(signal.SIGTERM, lambda *_: sys.exit(save()))
atexit.register(save)
net = Net()
try:
    open("new.pt", "w").close()
    while True:
        {step}
finally:
    save()
"""
CALL = "net(torch.ones(2))"


@pytest.fixture
def temporary_directory(monkeypatch):
    """A short path, because `multiprocessing` avoids one that is too long for a socket."""
    with tempfile.TemporaryDirectory() as directory:
        monkeypatch.setenv("TMPDIR", directory)
        yield Path(directory)


def record_net(project, command, **settings):
    path = project.write(NET)
    return record_command(Settings(run=command, **settings), [path], str(project.root))


def cancel_command(project, command, marker):
    """Run `command`, and cancel it as soon as the file `marker` exists."""
    token = CancellationToken()

    def cancel_at_marker():
        wait_until((project.root / marker).exists)
        token.cancel()

    threading.Thread(target=cancel_at_marker, daemon=True).start()
    with pytest.raises(ValidationCancelled):
        token.run(lambda: record_net(project, command))


@pytest.mark.parametrize(
    "command",
    [
        f"{PYTHON} train.py && mv new.pt best.pt || rm best.pt; rm best.pt",
        "bash wrapper.sh",
        f"{PYTHON} wrapper.py",
    ],
)
def test_nothing_runs_because_of_the_stop(project, command):
    project.write("trained", "best.pt")
    project.write(TRAINING.format(step=CALL), "train.py")
    project.write(f"trap 'rm best.pt' EXIT TERM\n{PYTHON} train.py\nrm best.pt\n", "wrapper.sh")
    project.write(
        """
        import os, subprocess, sys
        subprocess.run([sys.executable, "train.py"], start_new_session=True)
        os.remove("best.pt")
        """,
        "wrapper.py",
    )
    [call] = record_net(project, command)

    assert (call.name, project.read("best.pt")) == ("Net", "trained")


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_deletes_the_unfinished_target(project):
    project.write("trained", "best.pt")
    project.write(TRAINING.format(step=CALL), "train.py")
    project.write(f"all: new.pt\n\tmv new.pt best.pt\nnew.pt:\n\t-{PYTHON} train.py\n", "Makefile")

    assert record_net(project, "make")
    assert project.read("best.pt") == "trained"
    assert not (project.root / "new.pt").exists()


def test_a_model_that_was_never_called_is_not_saved(project):
    project.write("trained", "best.pt")
    project.write(TRAINING.format(step="time.sleep(1)"), "train.py")
    cancel_command(project, f"{PYTHON} train.py; rm best.pt", "new.pt")

    assert project.read("best.pt") == "trained"


@pytest.mark.parametrize("prefix", ["", "timeout 100", "setsid -w"])
def test_a_process_without_a_model_gets_the_grace_period(project, prefix):
    project.write(
        """
        import signal, sys, time
        import torch

        def clean_up(*_):
            time.sleep(0.5)
            open("cleaned_up", "w").close()
            sys.exit()

        signal.signal(signal.SIGTERM, clean_up)
        open("started", "w").close()
        time.sleep(100)
        """,
        "prepare.py",
    )
    cancel_command(project, f"{prefix} {PYTHON} prepare.py && touch continued", "started")

    assert (project.root / "cleaned_up").exists()
    assert not (project.root / "continued").exists()


def test_a_process_that_ignores_sigterm_is_killed(project, monkeypatch):
    monkeypatch.setattr("compilefix.validation.recording.GRACE_PERIOD", 0.2)
    with pytest.raises(CompilefixError, match="ran for 3 s"):
        record_net(project, "trap '' TERM; sleep 100 & echo $! > pid; wait", timeout=3)

    assert not psutil.pid_exists(int(project.read("pid")))


def test_data_loader_workers_leave_nothing(project, temporary_directory):
    project.write(
        """
        import multiprocessing
        from model import *

        if __name__ == "__main__":
            net, context = Net(), multiprocessing.get_context("forkserver")
            lock = context.Lock()
            open("semaphore", "w").write(lock._semlock.name.lstrip("/"))
            for batch in torch.utils.data.DataLoader(
                torch.ones(400, 2), num_workers=1, multiprocessing_context=context
            ):
                net(batch)
        """,
        "train.py",
    )

    assert record_net(project, f"{PYTHON} train.py")
    assert not Path(f"/dev/shm/sem.{project.read('semaphore')}").exists()
    assert not list(temporary_directory.glob("pymp-*"))


@pytest.mark.parametrize(
    ("option", "signal_number", "expected_status"),
    [
        (f"--run={PYTHON} -c 'import model; model.example()'", signal.SIGHUP, 129),
        (f"--run={PYTHON} -c 'import model; model.example()'", signal.SIGKILL, -9),
        ("--example=model.py:example", signal.SIGTERM, 143),
        ("--example=model.py:example", signal.SIGKILL, -9),
    ],
)
def test_a_signal_leaves_no_process_or_directory(
    project, temporary_directory, option, signal_number, expected_status
):
    project.write(NET + BLOCKING_EXAMPLE)
    host = subprocess.Popen(
        [sys.executable, "-m", "compilefix_cli", "apply", "--jobs=1", option],
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),  # under nohup
    )
    processes = wait_for_example(host.pid)
    os.killpg(host.pid, signal_number)

    assert host.wait(60) == expected_status
    if signal_number == signal.SIGKILL:
        wait_for_exit(processes)
    assert not list(filter(is_alive, processes))
    assert not list(temporary_directory.glob("compilefix-*"))
    assert not (project.root / "unwound").exists()
