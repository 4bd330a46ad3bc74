"""`check`. A large project is partitioned, to bound memory and to run in parallel."""

import contextlib
import gc
import itertools
import math
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from compilefix.configuration import load_settings
from compilefix.engine.cache import Cache, PartitionResult
from compilefix.engine.request import Request
from compilefix.project.call_graph import find_captured_scopes
from compilefix.project.files import FileDependencies, Files
from compilefix.project.project import Project
from compilefix.report import Report

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess

MAX_UNPARTITIONED_SIZE = 8_000_000
PARTITION_SIZE = 4_000_000
"""In characters. Shared files are parsed once per partition, so a small project has only one."""

_worker_requests: list[Request] = []


def run_check(request: Request) -> Report:
    with start_check(request) as wait_for_report:
        return wait_for_report()


@contextlib.contextmanager
def start_check(request: Request, niceness: int = 0) -> Iterator[Callable[[], Report]]:
    """Start any worker processes, and yield a function that waits for the report."""
    request = request.copy_without_selection()
    partitions, files = _partition_files(request.files), request.files
    cache = Cache(request) if request.settings.cache and not files.buffers else None
    cached_results = [
        partition_result
        for partition_result in (cache.load_valid_results() if cache else ())
        if partition_result.paths in partitions
    ]
    pending_partitions = [
        partition
        for partition in partitions
        if partition not in [partition_result.paths for partition_result in cached_results]
    ]

    def wait_for_report() -> Report:
        with _disable_gc():
            results = [*cached_results, *new_results]
        if cache and pending_partitions:
            cache.save(results)
        findings = {
            finding for partition_result in results for finding in partition_result.findings
        }
        problems = {
            problem for partition_result in results for problem in partition_result.problems
        }
        return Report(sorted(findings), sorted(problems))

    with _start_partition_checks(request, pending_partitions, niceness) as new_results:
        yield wait_for_report


class IncrementalChecker:
    """Checks a file after each edit, and keeps the rest of its project parsed in memory."""

    def __init__(self) -> None:
        self._last: tuple[object, Request] | None = None

    def __call__(self, path: Path, buffers: Mapping[Path, bytes]) -> Report:
        settings = load_settings(path)
        key, last = (path, settings, set(buffers)), self._last
        request = last[1] if last and last[0] == key else Request([path], settings, buffers)
        request.update_buffers(buffers)
        self._last = key, request
        return run_check(request)

    def detect_changes(self) -> bool:
        """Return whether files have changed on disk, and if so discard the cached state."""
        if (last := self._last) and last[1].files.is_outdated():
            self._last = None
            return True
        return False


@contextlib.contextmanager
def _disable_gc() -> Iterator[None]:
    """Disable garbage collection, which doubles the time by scanning live syntax trees."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _partition_files(files: Files) -> list[list[Path]]:
    sizes = [len(source.text) if (source := files.get_source(p)) else 0 for p in files.selected]
    step = PARTITION_SIZE if sum(sizes) > MAX_UNPARTITIONED_SIZE else math.inf
    partitions: dict[float, list[Path]] = {}
    for path, total_size in zip(files.selected, itertools.accumulate(sizes), strict=True):
        partitions.setdefault(total_size // step, []).append(path)
    return list(partitions.values())


@contextlib.contextmanager
def _start_partition_checks(
    request: Request, partitions: Sequence[list[Path]], niceness: int
) -> Iterator[Iterator[PartitionResult]]:
    jobs = min(request.settings.jobs, len(partitions))
    if jobs < 2 or sys.platform != "linux":  # without fork, the caller's script would run again
        yield (
            _check_partition(request, partition, is_last=partition is partitions[-1])
            for partition in partitions
        )
        return
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    pool = ProcessPoolExecutor(jobs, get_context("fork"), _initialize_worker, (request, niceness))
    try:
        yield pool.map(_check_in_worker, partitions)
    finally:
        pool.shutdown(cancel_futures=True)


def _initialize_worker(request: Request, niceness: int) -> None:
    from multiprocessing import parent_process

    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the parent reports it
    if parent := parent_process():  # which cannot stop this one if it is killed
        threading.Thread(target=_exit_with_parent, args=[parent], daemon=True).start()
    os.nice(niceness)
    gc.disable()
    _worker_requests.append(request)


def _exit_with_parent(parent: BaseProcess) -> None:
    parent.join()
    os._exit(1)


def _check_in_worker(partition: list[Path]) -> PartitionResult:
    return _check_partition(_worker_requests[0], partition, is_last=False)


def _check_partition(request: Request, partition: list[Path], is_last: bool) -> PartitionResult:
    """Check the functions, in any file, that the models in `partition` reach."""
    files = request.files
    outer_dependencies = files.dependencies
    files.dependencies = dependencies = FileDependencies()
    request.depth_problems.clear()
    project = Project(files, focus=partition)
    candidates = filter(
        request.is_enabled, request.find_candidates(project, find_captured_scopes(project))
    )
    findings = [candidate.create_finding() for candidate in candidates]
    partition_result = PartitionResult(
        partition, findings, request.list_problems(partition), dependencies
    )
    files.dependencies = outer_dependencies
    if not is_last:
        project.close()
        files.drop_trees(set(partition), max_size=PARTITION_SIZE)
    return partition_result
