"""A script that runs one command, and stops all of the command's processes afterwards.

It has a session of its own, so it also cleans up after a host that got SIGKILL. It imports nothing
from compilefix, because that would delay the start of the command.
"""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import psutil

RUN_FILE = "running"
"""The command runs while this file exists. Any thread or process can delete it to stop that."""
MODEL_PROCESSES = "model-processes"
"""A directory with one file, named by its PID, for each process that has constructed a module."""
TEMPORARY_LINKS = "temporary-links"
"""A directory of symbolic links to directories that the command would have removed at its exit."""

POLL_INTERVAL = 0.05
HELPER_TIMEOUT = 5
PR_SET_CHILD_SUBREAPER = 36
SHELLS = {"ash", "bash", "busybox", "csh", "dash", "fish", "ksh", "mksh", "sh", "tcsh", "zsh"}
CLEANUP_HELPERS = ("from multiprocessing.resource_tracker import", "torch_shm_manager")


def supervise_command(
    command: str | list[str],
    variables: dict[str, str],
    directory: Path,
    host_pid: int,
    grace_period: float,
) -> int:
    """Run `command` until it ends, the host ends or `RUN_FILE` is gone. Return its exit status."""
    run_file = directory / RUN_FILE
    signal.signal(signal.SIGTERM, lambda *_: run_file.unlink(missing_ok=True))
    if sys.platform == "linux":  # daemons then stay descendants of this process
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    host = psutil.Process(host_pid)
    child = subprocess.Popen(
        command, shell=isinstance(command, str), env=os.environ | variables, start_new_session=True
    )
    while child.poll() is None and run_file.exists() and _is_alive(host):
        _reap_orphans(child.pid)
        time.sleep(POLL_INTERVAL)
    _stop_descendants(directory, grace_period)
    with contextlib.suppress(AttributeError, OSError):  # orphans, where there is no subreaper
        os.killpg(child.pid, signal.SIGKILL)
    status = child.wait(HELPER_TIMEOUT)
    _reap_orphans(child.pid)
    return status if status >= 0 else 128 - status


def _stop_descendants(directory: Path, grace_period: float) -> None:
    """Send SIGTERM to each process that may handle it, and SIGKILL after `grace_period` seconds.

    A process with a model could save untrained weights from a signal handler, `finally` or
    `atexit`, and a shell could install them from a trap or go on after one. They get SIGKILL only.
    """
    suspended = _suspend_descendants()
    model_pids = {int(path.name) for path in directory.glob(f"{MODEL_PROCESSES}/*")}
    graceful = [
        process
        for process in suspended
        if grace_period
        and process.pid not in model_pids
        and not (model_pids and _is_shell(process))
    ]
    if graceful:
        _signal_children_first(_resume_if_multithreaded, graceful)
        time.sleep(POLL_INTERVAL)
    _signal_children_first(psutil.Process.terminate, graceful)
    _signal_children_first(psutil.Process.resume, graceful)
    _signal_children_first(psutil.Process.kill, (p for p in suspended if p not in graceful))
    _wait_for_descendants(suspended, grace_period)
    _signal_children_first(psutil.Process.kill, [*suspended, *_suspend_descendants()])
    _wait_for_descendants(suspended, HELPER_TIMEOUT)
    _signal_children_first(psutil.Process.kill, _list_descendants())


def _suspend_descendants() -> list[psutil.Process]:
    """Suspend parents before their children, so that none reacts to the exit of another.

    Cleanup helpers get no signal. They unlink semaphores and shared memory when their clients exit.
    """
    suspended: list[psutil.Process] = []
    while running := [
        process
        for process in _list_descendants()
        if process not in suspended and not _is_cleanup_helper(process)
    ]:
        for process in running:
            with contextlib.suppress(psutil.Error):
                process.suspend()
        suspended += running
    return suspended


def _resume_if_multithreaded(process: psutil.Process) -> None:
    """Any thread may take a signal sent during a stop, but Python handles it in the main one."""
    if process.num_threads() > 1:
        process.resume()


def _signal_children_first(
    send: Callable[[psutil.Process], None], processes: Iterable[psutil.Process]
) -> None:
    """The kernel sends SIGHUP to a process group that is orphaned with a suspended member."""
    for process in reversed(list(processes)):
        with contextlib.suppress(psutil.Error):
            send(process)


def _wait_for_descendants(known: list[psutil.Process], timeout: float) -> None:
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline and (any(map(_is_alive, known)) or _list_descendants()):
        time.sleep(POLL_INTERVAL / 5)


def _list_descendants() -> list[psutil.Process]:
    return list(filter(_is_alive, psutil.Process().children(recursive=True)))


def _is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def _is_shell(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return Path(process.exe()).name in SHELLS
    return False


def _is_cleanup_helper(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return any(Path(word).name.startswith(CLEANUP_HELPERS) for word in process.cmdline())
    return False


def _reap_orphans(child_pid: int) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(ChildProcessError):
            flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
            while (exited := os.waitid(os.P_ALL, 0, flags)) and exited.si_pid != child_pid:
                os.waitpid(exited.si_pid, 0)


def _remove_directory(directory: Path) -> None:
    for link in directory.glob(f"{TEMPORARY_LINKS}/*"):
        shutil.rmtree(link.readlink(), ignore_errors=True)
    for _ in range(10):  # the command of another supervisor may still be writing here
        shutil.rmtree(directory, ignore_errors=True)
        if not directory.exists():
            return
        time.sleep(0.2)


if __name__ == "__main__":
    own_directory = Path(sys.argv[1])
    try:
        sys.exit(supervise_command(directory=own_directory, **json.loads(sys.argv[2])))
    finally:
        _remove_directory(own_directory)
