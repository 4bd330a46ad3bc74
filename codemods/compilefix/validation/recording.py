"""Runs the user's own command once, and collects the model calls that it makes."""

import os
import pickle
import sys
import tempfile
import time
from collections.abc import Collection
from pathlib import Path

from compilefix.errors import CompilefixError
from compilefix.protocol.examples import RECORDING_DIRECTORY_VARIABLE, RecordedExample, StopPaths
from compilefix.protocol.results import Failure
from compilefix.settings import Settings
from compilefix.validation.cancellation import get_cancellation_token
from compilefix.validation.process import WORKER, find_interpreter
from compilefix.validation.supervision import SupervisedCommand
from compilefix.validation.supervisor import MODEL_PROCESSES, POLL_INTERVAL, TEMPORARY_LINKS

GRACE_PERIOD = 10
"""The seconds between SIGTERM and SIGKILL."""


def record_command(
    settings: Settings, files: Collection[Path], scratch: str
) -> list[RecordedExample | Failure]:
    directory = Path(tempfile.mkdtemp(dir=scratch))
    variables, log = _get_variables(settings, directory), directory / "log"
    command = SupervisedCommand()
    options = frozenset(map(str, files)), _create_stop_paths(command)
    (directory / "options").write_bytes(pickle.dumps(options, protocol=4))
    with log.open("wb") as output:
        command.start(
            settings.run or "",
            variables,
            log=output,
            working_directory=settings.working_directory,
            grace_period=GRACE_PERIOD,
        )
    try:
        with get_cancellation_token().register_callback(command.request_stop):
            has_timed_out = _wait_for_command(command, directory, settings.timeout)
    finally:
        command.stop()
    if notes := [pickle.loads(path.read_bytes()) for path in sorted(directory.glob("*.note"))]:
        return notes
    ending = f"ended with status {command.process.returncode}"
    if has_timed_out:
        ending = f"ran for {settings.timeout:g} s (see --timeout)"
    last = log.read_text(errors="replace").strip().rpartition("\n")[2]
    message = f"; its last line was: {last}" if last else ""
    raise CompilefixError(
        f"`{settings.run}` {ending} before it called a model of the project{message}"
    )


def _create_stop_paths(command: SupervisedCommand) -> StopPaths:
    processes, links = command.directory / MODEL_PROCESSES, command.directory / TEMPORARY_LINKS
    processes.mkdir()
    links.mkdir()
    return StopPaths(str(command.run_file), str(processes), str(links))


def _get_variables(settings: Settings, directory: Path) -> dict[str, str]:
    def prepend_path(variable: str, first: Path) -> str:
        return os.pathsep.join(filter(None, (str(first), os.environ.get(variable))))

    python = find_interpreter(settings)
    bin_directory = Path(python).parent
    path = os.environ.get("PATH", "") + os.pathsep + str(bin_directory)
    # `uvx` puts the environment of the tool before the active one.
    if settings.python or bin_directory != Path(sys.executable).parent:
        path = prepend_path("PATH", bin_directory)
    return {
        "PATH": path,
        "PYTHONPATH": prepend_path("PYTHONPATH", WORKER / "startup"),
        "TORCHDYNAMO_DISABLE": "1",  # a profiler cannot see into compiled code
        RECORDING_DIRECTORY_VARIABLE: str(directory),
    }


def _wait_for_command(command: SupervisedCommand, directory: Path, timeout: float) -> bool:
    """Return whether `command` still runs after `timeout` seconds without a new recording."""
    file_count, deadline = 0, time.monotonic() + timeout
    while command.is_running():
        if (new_count := len(os.listdir(directory))) != file_count:
            file_count, deadline = new_count, time.monotonic() + timeout
        if time.monotonic() > deadline:
            return True
        time.sleep(POLL_INTERVAL)
    return False
