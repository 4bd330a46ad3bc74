"""The worker process, as the host sees it."""

import atexit
import contextlib
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from compilefix.errors import CompilefixError
from compilefix.protocol.jobs import Job, JobReply, WorkerOptions
from compilefix.protocol.results import Failure
from compilefix.settings import Settings
from compilefix.validation.cancellation import get_cancellation_token
from compilefix.validation.environment import describe_environment
from compilefix.validation.supervision import SupervisedCommand

WORKER = Path(__file__).parents[1] / "worker"
FEWER_PAGE_FAULTS = (
    f"glibc.malloc.hugetlb=1:glibc.malloc.trim_threshold={1 << 27}"
    f":glibc.malloc.mmap_threshold={1 << 23}"
)
"""Jobs make and drop the same tensors many times. Only glibc reads this."""
FIND_TORCH = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch'))"

_idle: dict[object, Worker] = {}


def find_interpreter(settings: Settings) -> str:
    """Return the requested interpreter, the active environment's if it has torch, or ours."""
    if settings.python:
        if not (found := shutil.which(settings.python)):
            raise CompilefixError(f"--python {settings.python}: there is no such program")
        return os.path.abspath(found)
    for prefix in filter(None, map(os.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX"))):
        prefix = os.path.abspath(prefix)
        if prefix == sys.prefix:
            break
        directories = os.pathsep.join(os.path.join(prefix, name) for name in ("bin", "Scripts", ""))
        if (python := shutil.which("python", path=directories)) and _has_torch(python, prefix):
            return python
    return sys.executable


def _has_torch(python: str, prefix: str) -> bool:
    """Ask `python`, since torch may come from an editable install or the system's packages."""
    command = [python, "-c", FIND_TORCH]  # in `prefix`, where no project file shadows a module
    result = subprocess.run(command, cwd=prefix, stdin=subprocess.DEVNULL, capture_output=True)
    return result.returncode == 0


@contextlib.contextmanager
def acquire_worker(settings: Settings) -> Iterator[Worker]:
    """Return a worker that outlives the command, so that a process imports torch only once."""
    may_fork = not os.environ.get("COMPILEFIX_NO_FORK")
    options = WorkerOptions(
        settings.device, settings.jobs, settings.timeout, may_fork, "onnx" in settings.targets
    )
    python = find_interpreter(settings)
    key = python, options, describe_environment()
    worker = _idle.pop(key, None)
    if worker and not worker.command.is_running():
        worker.close()
        worker = None
    worker = worker or Worker(python, options)
    try:
        _close_idle()
        with get_cancellation_token().register_callback(worker.command.request_stop):
            yield worker
    except BaseException:
        worker.close()
        raise
    _idle[key] = worker


@atexit.register
def _close_idle() -> None:
    while _idle:
        _idle.popitem()[1].close()


class Worker:
    """Starts at once, so that torch is imported while the host reads the source."""

    def __init__(self, python: str, options: WorkerOptions) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - closed in close()
        self._is_ready = False
        defaults = {"GLIBC_TUNABLES": FEWER_PAGE_FAULTS, "OMP_WAIT_POLICY": "PASSIVE"}
        variables = {name: os.environ.get(name, value) for name, value in defaults.items()}
        # Sets and dicts of strings have to iterate alike in every process.
        variables["PYTHONHASHSEED"] = "0"
        self.command = SupervisedCommand()
        self.command.start(
            [python, str(WORKER / "launch.py")], variables, log=self._log, has_pipes=True
        )
        self._process = self.command.process
        self._send(options)

    def wait_until_ready(self) -> None:
        """Fails if torch or the device is not there."""
        if not self._is_ready:
            if isinstance(failure := self._receive(), Failure):
                raise CompilefixError(failure.cause)
            self._is_ready = True

    def run_jobs(self, jobs: Sequence[Job], on_reply: Callable[[int], None]) -> list[JobReply]:
        """Return the replies in the order of `jobs`. `on_reply` is told how many have come."""
        self.wait_until_ready()
        self._send(jobs)
        replies: list[JobReply] = []
        while len(replies) < len(jobs):
            replies.append(self._receive())
            on_reply(len(replies))
        return sorted(replies, key=lambda reply: reply.job_index)

    def close(self) -> None:
        with self._log:
            self.command.stop()

    def create_scratch_directory(self) -> tempfile.TemporaryDirectory[str]:
        """Create a directory that is also removed if the worker is stopped or the host killed."""
        return tempfile.TemporaryDirectory(dir=self.command.directory, ignore_cleanup_errors=True)

    def _send(self, message: object) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):  # reading the answer will tell why
            pickle.dump(message, self._process.stdin, protocol=4)
            self._process.stdin.flush()

    def _receive(self) -> Any:
        assert self._process.stdout
        try:
            return pickle.load(self._process.stdout)
        except EOFError, pickle.UnpicklingError:
            self._log.seek(0)
            last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise CompilefixError(f"the validation process stopped: {last}") from None
