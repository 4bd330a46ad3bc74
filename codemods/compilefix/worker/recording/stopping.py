"""What a process of the `--run` command tells the supervisor that will stop it."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from typing import Any, NoReturn

from compilefix.protocol.examples import StopPaths

STOP_TIMEOUT = 60
STOPPED_STATUS = 143


def register_model_process(paths: StopPaths) -> None:
    """Have this process and its forks killed without a chance to save their untrained weights."""

    def create_pid_file() -> None:
        with contextlib.suppress(OSError):
            open(os.path.join(paths.model_processes, str(os.getpid())), "w").close()

    create_pid_file()
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=create_pid_file)


def track_temporary_directories(paths: StopPaths) -> None:
    """Have the socket directories of `multiprocessing` removed, which it only does at exit."""

    def link_directory(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "tempfile.mkdtemp":
            path = os.path.abspath(os.fsdecode(arguments[0]))
            name = os.path.basename(path)
            if name.startswith("pymp-") and not os.path.lexists(path):
                with contextlib.suppress(OSError):
                    os.symlink(path, os.path.join(paths.temporary_links, name))

    sys.addaudithook(link_directory)


def stop_command(paths: StopPaths) -> NoReturn:
    """Block until the supervisor kills this process. An exit would let its parent go on."""
    try:
        with contextlib.suppress(FileNotFoundError):
            os.remove(paths.run_file)
        time.sleep(STOP_TIMEOUT)
    finally:
        os._exit(STOPPED_STATUS)
