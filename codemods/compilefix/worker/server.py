"""Takes batches of jobs from the host and distributes them over processes."""

from __future__ import annotations

import contextlib
import importlib
import multiprocessing
import os
import pickle
import sys
from collections.abc import Iterator, Sequence
from multiprocessing.connection import wait
from typing import Any

from compilefix.protocol.jobs import InductorJob, Job, JobReply, WorkerOptions
from compilefix.protocol.results import Failure
from compilefix.worker.job_process import JobProcess, get_reuse_key

POLL_INTERVAL = 0.25


def serve_requests() -> None:
    """Answer the options with None or a failure, then each job with a `JobReply`."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # what user code prints must not end up among the replies

    def send_reply(message: object) -> None:
        pickle.dump(message, replies, protocol=4)
        replies.flush()

    options: WorkerOptions = pickle.load(requests)
    try:
        from compilefix.worker.devices import prepare_worker

        importlib.import_module("compilefix.worker.jobs")  # once, for all forks
        pool = _ProcessPool(options, *prepare_worker(options))
    except Exception as error:
        advice = f" in {sys.executable}; see --python" if isinstance(error, ImportError) else ""
        send_reply(Failure(f"{error}{advice}"))
        return
    send_reply(None)
    with contextlib.suppress(EOFError), contextlib.closing(pool):
        while True:
            for reply in pool.run_jobs(pickle.load(requests)):
                send_reply(reply)
    os._exit(0)  # tearing torch down takes half a second


class _ProcessPool:
    def __init__(self, options: WorkerOptions, start_method: str, reuses_processes: bool) -> None:
        self._options, self._reuses_processes = options, reuses_processes
        self._context: Any = multiprocessing.get_context(start_method)
        self._is_inductor_cold = start_method == "fork"
        self._idle: list[JobProcess] = []
        self._running: list[JobProcess] = []

    def run_jobs(self, jobs: Sequence[Job]) -> Iterator[JobReply]:
        waiting = list(enumerate(jobs))
        while waiting or self._running:
            while waiting and len(self._running) < self._options.processes:
                self._start_job(*waiting.pop(0), may_reuse=True)
            if huge := [process for process in self._running if process.is_huge]:
                max(huge, key=lambda p: not p.is_waiting).grant_memory(self._options.processes)
            ready = wait([process.connection for process in self._running], POLL_INTERVAL)
            for process in list(self._running):
                if reply := process.poll_reply(process.connection in ready):
                    yield from self._finish_job(process, reply)

    def close(self) -> None:
        for process in (*self._idle, *self._running):
            process.stop()

    def _start_job(self, index: int, job: Job, may_reuse: bool) -> None:
        if isinstance(job, InductorJob) and self._is_inductor_cold:
            self._warm_up_inductor()
        key = get_reuse_key(job) if self._reuses_processes else None
        process = next((p for p in self._idle if p.reuse_key == key and may_reuse), None)
        if process:
            self._idle.remove(process)
        else:
            if self._idle and len(self._idle) + len(self._running) >= self._options.processes:
                self._idle.pop(0).stop()
            process = JobProcess(self._context, self._options.timeout, key)
        process.start_job(index, job)
        self._running.append(process)

    def _finish_job(self, process: JobProcess, reply: JobReply) -> Iterator[JobReply]:
        self._running.remove(process)
        failure = reply.result if isinstance(reply.result, Failure) else None
        if process.reuse_key and not (failure or process.is_huge):
            self._idle.append(process)
        else:
            process.stop()
        # What an earlier job left behind may be the cause, such as an operator that it defined.
        if failure and not failure.is_timeout and process.job_count > 1:
            self._start_job(reply.job_index, process.job, may_reuse=False)
        else:
            yield reply

    def _warm_up_inductor(self) -> None:
        """Importing Inductor and probing the C++ compiler take seconds, so no fork repeats them."""
        import torch

        from compilefix.worker.backends.inductor import is_inductor_available

        is_inductor_available(torch.device("cpu"))
        self._is_inductor_cold = False
