"""Waiting for the processes that a test has started."""

import contextlib
import time

import psutil

BLOCKING_EXAMPLE = """

def example():
    import subprocess, time

    subprocess.run(["setsid", "--fork", "sleep", "120"])
    try:
        time.sleep(120)
    finally:
        open("unwound", "w").close()
    return Net(), (torch.ones(2),), {}
"""


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"{condition} is still false after {timeout} s"
        time.sleep(0.05)


def wait_for_example(host_pid):
    """Return the descendants of `host_pid` once `BLOCKING_EXAMPLE` has started its daemon."""
    host = psutil.Process(host_pid)

    def has_daemon():
        with contextlib.suppress(psutil.NoSuchProcess):
            return any(child.name() == "sleep" for child in host.children(recursive=True))
        return False

    wait_until(has_daemon)
    return host.children(recursive=True)


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_for_exit(processes):
    wait_until(lambda: not any(map(is_alive, processes)), timeout=30)
