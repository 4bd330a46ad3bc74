"""A process that performs jobs, and the server's handle on it."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Hashable
from multiprocessing.connection import Connection
from typing import Any

from compilefix.protocol.allowances import Allowance
from compilefix.protocol.jobs import Job, JobReply, LoadExportJob, TimingJob, get_job_directory
from compilefix.protocol.results import Failure


class _MemoryRequest:
    """A job is about to take so much memory that no other such job may run beside it."""


def get_reuse_key(job: Job) -> Hashable:
    """Jobs with equal keys may share a process. None means that `job` needs a new one."""
    subject = job.subject
    if isinstance(job, (LoadExportJob, TimingJob)) or Allowance.NEW_WEIGHTS in subject.allowances:
        return None
    # A process cannot leave its confinement.
    return job.is_guess, subject.scratch, subject.roots, subject.working_directory


class JobProcess:
    job: Job

    def __init__(self, context: Any, timeout: float, reuse_key: Hashable) -> None:
        self.reuse_key, self._timeout = reuse_key, timeout
        self.is_huge = self.is_waiting = False
        self.job_count = self._job_index = 0
        self._step: str | None = None
        self._deadline = 0.0
        self.connection, child_connection = context.Pipe()
        arguments = child_connection, os.getpid(), bool(reuse_key)
        self._process = context.Process(target=_serve_jobs, args=arguments)
        self._process.start()
        child_connection.close()

    def start_job(self, index: int, job: Job) -> None:
        self.job, self._job_index, self._step = job, index, None
        self.job_count += 1
        self._deadline = time.monotonic() + self._timeout
        with contextlib.suppress(OSError):  # polling will tell how it died
            self.connection.send(job)

    def poll_reply(self, has_message: bool) -> JobReply | None:
        """Return the reply once there is one. Until then the job names each step that it starts."""
        if has_message or (not self._process.is_alive() and self.connection.poll()):
            with contextlib.suppress(EOFError, ConnectionError):
                return self._handle_message(self.connection.recv())
            self._process.join(1)
        if (code := self._process.exitcode) is not None:
            how = (
                f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
            )
            failure = Failure(f"the process {how}", self._step)
        elif time.monotonic() > self._deadline and not self.is_waiting:
            cause = f"there was no answer in {self._timeout:g} s (see --timeout)"
            failure = Failure(cause, self._step, is_timeout=True)
        else:
            return None
        return JobReply(self._job_index, failure, frozenset())

    def _handle_message(self, message: Any) -> JobReply | None:
        if isinstance(message, _MemoryRequest):
            self.is_huge = self.is_waiting = True
        elif isinstance(message, str):
            self._step, self._deadline = message or None, time.monotonic() + self._timeout
        else:
            return JobReply(self._job_index, *message)
        return None

    def grant_memory(self, thread_count: int) -> None:
        """Jobs with huge models take turns, and each has the cores of all."""
        if self.is_waiting:
            self.is_waiting, self._deadline = False, time.monotonic() + self._timeout
            with contextlib.suppress(OSError):  # it may have died
                self.connection.send(thread_count)

    def stop(self) -> None:
        with contextlib.suppress(AttributeError, OSError):  # Windows has no process groups
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.join()
        self.connection.close()
        directory = get_job_directory(self.job.subject.scratch, self._process.pid)
        shutil.rmtree(directory, ignore_errors=True)


def _serve_jobs(connection: Connection, server_id: int, is_reusable: bool) -> None:
    if sys.platform != "win32":
        os.setsid()
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
            score.write("1000")  # if memory runs out, Linux ends this process and no other
        threading.Thread(target=_exit_with_server, args=(server_id,), daemon=True).start()
    job = connection.recv()
    if is_reusable:
        from compilefix.worker.isolation.reuse import restore_process

        while True:
            with restore_process():
                _perform_job(job, connection)
            job = connection.recv()
    _perform_job(job, connection)
    os._exit(0)


def _perform_job(job: Job, connection: Connection) -> None:
    import torch

    from compilefix.worker.isolation.dependencies import list_dependencies, track_dependencies
    from compilefix.worker.jobs import JobExecution

    @functools.cache
    def acquire_memory() -> None:
        connection.send(_MemoryRequest())
        torch.set_num_threads(connection.recv())

    track_dependencies()
    result = JobExecution(job, connection.send, acquire_memory).perform_job()
    connection.send((result, list_dependencies(job.subject)))


def _exit_with_server(server_id: int) -> None:
    while os.getppid() == server_id:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)
