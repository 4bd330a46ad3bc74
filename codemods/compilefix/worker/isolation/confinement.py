"""Keeps a job from changing the user's files. It guards against accidents, not hostile code.

An audit hook checks what Python does, on every platform, and names the cause of a denial. Landlock,
where the kernel has it, also covers C code and child processes.
"""

from __future__ import annotations

import builtins
import contextlib
import errno
import functools
import getpass
import io
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from compilefix.protocol.jobs import Subject
from compilefix.worker.isolation import landlock
from compilefix.worker.isolation.write_policy import WritePolicy

WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
ENTRY_EVENTS: dict[str, tuple[tuple[int, int], ...]] = {
    "os.remove": ((0, 1),),
    "os.rmdir": ((0, 1),),
    "os.mkdir": ((0, 2),),
    "os.rename": ((0, 2), (1, 3)),
    "os.link": ((0, 2), (1, 3)),
    "os.symlink": ((1, 2),),
}
"""The audit events that change a directory, with the indices of each path and its `dir_fd`."""
FILE_EVENTS = {"os.chmod": 2, "os.chown": 3, "os.utime": 3, "os.truncate": None}
"""The audit events that change the file in their first argument, with the index of `dir_fd`."""
NETWORK_EVENTS = frozenset({"socket.connect", "socket.getaddrinfo"})
PROCESS_EVENTS = frozenset({"subprocess.Popen", "os.exec", "os.posix_spawn", "os.spawn"})
SYSTEM_PATHS = ("/dev", "/proc", "/dev/stdout", "/dev/stderr", os.devnull)
COMPILER_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
DENIAL_NOTE = "validation denies writes to the project, and a guessed model writes no files at all"

_is_confined = False
_denies_effects = False


def confine(subject: Subject, is_guess: bool) -> None:
    """Deny this process writes to the project; with `is_guess`, to all but its scratch space."""
    global _is_confined
    if _is_confined:
        return
    _is_confined = True
    policy = _create_policy(subject, is_guess)
    _redirect_caches(subject.scratch, policy, is_guess)
    sys.addaudithook(functools.partial(_audit_write, policy, is_guess))
    _audit_torch_save()
    has_landlock = landlock.get_abi_version() > 0
    if is_guess:
        sys.addaudithook(functools.partial(_audit_guess, subject.files, has_landlock))
    else:
        strict_policy = _create_policy(subject, is_guess=True)
        sys.addaudithook(functools.partial(_audit_variation, strict_policy, subject.files))
    if has_landlock:
        needs_broker = not is_guess and policy.has_partly_writable_directory()
        if needs_broker:
            _start_broker()
        paths = [*policy.find_writable_paths(), "/dev/stderr"]
        # Without `all_threads` nothing is lost: no thread that exists yet runs the project's code.
        landlock.restrict_writes(paths, denies_tcp=is_guess, all_threads=not needs_broker)


@contextlib.contextmanager
def deny_effects() -> Iterator[None]:
    """Hold Python code to the limits of a guess, while it runs with values that no user chose.

    A flag such as `pretrained` or `overwrite` must not start a download or delete a file.
    """
    global _denies_effects
    _denies_effects = True
    try:
        yield
    finally:
        _denies_effects = False


def explain_denial(error: BaseException) -> str:
    """Return a suffix for the message of `error` if Landlock may have caused it."""
    is_denial = os.strerror(errno.EACCES) in str(error)
    is_suspect = is_denial or isinstance(error, subprocess.CalledProcessError)
    return f" [{DENIAL_NOTE}]" if is_suspect and _is_confined and landlock.get_abi_version() else ""


@functools.cache
def get_inductor_directory() -> str:
    """Inductor keeps its precompiled headers here, whatever TORCHINDUCTOR_CACHE_DIR says."""
    return os.path.join(tempfile.gettempdir(), f"torchinductor_{_get_user_name()}")


def _create_policy(subject: Subject, is_guess: bool) -> WritePolicy:
    caches = [get_inductor_directory()]
    if not is_guess:
        caches.append(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    protected = [*subject.roots, subject.working_directory]
    for directory in caches:
        # A Landlock rule needs an existing directory.
        if WritePolicy([os.sep], protected).allows_write(Path(os.path.realpath(directory))):
            with contextlib.suppress(OSError):
                os.makedirs(directory, exist_ok=True)
    writable = [subject.scratch, *caches, *SYSTEM_PATHS]
    if not is_guess:
        writable += {Path(path).anchor for path in (*protected, *caches)}
    return WritePolicy(writable, protected)


def _get_user_name() -> str:
    """Return the user name as Inductor spells it in the name of its cache directory."""
    try:
        return re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, ImportError, OSError):
        return f"uid_{os.getuid()}" if hasattr(os, "getuid") else "unknown_user"


def _redirect_caches(scratch: str, policy: WritePolicy, is_guess: bool) -> None:
    """Move the temporary directory and the compilers' caches to `scratch` unless writable."""
    for variable in COMPILER_CACHES:
        if is_guess or (variable in os.environ and not policy.allows_subtree(os.environ[variable])):
            os.environ[variable] = os.path.join(scratch, variable.lower())
    if not policy.allows_subtree(tempfile.gettempdir()):
        tempfile.tempdir = os.environ["TMPDIR"] = scratch


def _audit_write(policy: WritePolicy, is_guess: bool, event: str, details: tuple[Any, ...]) -> None:
    if event == "open" and details[2] & WRITE_FLAGS:
        paths = [_resolve_path(details[0], None, follows_link=True)]
    elif event in FILE_EVENTS:
        index = FILE_EVENTS[event]
        paths = [_resolve_path(details[0], index and details[index], follows_link=True)]
    elif event in ENTRY_EVENTS:
        paths = [_resolve_path(details[i], details[fd], False) for i, fd in ENTRY_EVENTS[event]]
    else:
        return
    for path in filter(None, paths):
        if not (policy.allows_write(path) or (event == "os.mkdir" and path.exists())):
            if is_guess:
                raise PermissionError(errno.EPERM, f"a guessed model may not write to {path}")
            raise PermissionError(
                errno.EPERM,
                f"validation may not write to {path}, as the project and the working directory "
                "are read-only; use tempfile for files that the model creates",
            )


def _resolve_path(path: Any, directory_fd: int | None, follows_link: bool) -> Path | None:
    """Return the real path, or None if only a descriptor identifies the file."""
    if isinstance(path, int):
        return None
    name = os.fsdecode(path)
    if directory_fd is not None and directory_fd >= 0:
        if not os.path.isdir(directory := f"/proc/self/fd/{directory_fd}"):
            return None
        name = os.path.join(directory, name)
    parent, last = os.path.split(name)
    if follows_link or last in ("", os.curdir, os.pardir):
        return Path(os.path.realpath(name))
    return Path(os.path.realpath(parent), last)


def _audit_torch_save() -> None:
    """Make `torch.save` open its file in Python, since no audit hook sees it do so in C++."""
    save = torch.save

    @functools.wraps(save)
    def audited_save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        is_path = isinstance(f, (str, os.PathLike))
        with open(f, "wb") if is_path else contextlib.nullcontext(f) as stream:
            save(obj, stream, *args, **kwargs)

    torch.save = audited_save


def _audit_guess(files: frozenset[str], has_landlock: bool, event: str, _details: object) -> None:
    if event in NETWORK_EVENTS or event == "os.system":
        raise PermissionError("a guessed model may not use the network or a shell")
    if event in PROCESS_EVENTS and not has_landlock and _is_called_by_project(files):
        raise PermissionError(
            "a guessed model may not start a process on a system without Landlock"
        )


def _audit_variation(
    policy: WritePolicy, files: frozenset[str], event: str, details: tuple[Any, ...]
) -> None:
    if _denies_effects:
        try:
            _audit_write(policy, True, event, details)
            _audit_guess(files, False, event, details)
        except PermissionError:
            raise PermissionError(
                "a varied configuration may not write files, use the network or start a process"
            ) from None


def _is_called_by_project(files: frozenset[str]) -> bool:
    """Return whether a frame in `files` is nearer than one of torch or of a library's import."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if os.path.realpath(frame.f_code.co_filename) in files:
            return True
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package in ("torch", "triton") or frame.f_code.co_name == "<module>":
            return False
        frame = frame.f_back
    return False


def _start_broker() -> None:
    """Retry Python's denied file operations in a thread that only the audit hook restricts.

    A Landlock rule covers a whole subtree, so no rule can allow a new file in a directory that
    contains the project, such as the home or the temporary directory.
    """
    broker, process_id = ThreadPoolExecutor(max_workers=1), os.getpid()
    broker.submit(int).result()  # starts the thread

    def add_retry(operation: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(operation)
        def run_with_retry(*args: Any, **kwargs: Any) -> Any:
            try:
                return operation(*args, **kwargs)
            except OSError as error:
                # The audit event of `open` omits `dir_fd`, and a fork has no broker thread.
                is_auditable = not (kwargs.get("opener") or kwargs.get("dir_fd"))
                if error.errno != errno.EACCES or not is_auditable or os.getpid() != process_id:
                    raise
            return broker.submit(operation, *args, **kwargs).result()

        return run_with_retry

    builtins.open = io.open = add_retry(io.open)
    for name in ("open", "mkdir", "rmdir", "remove", "unlink", "rename", "replace"):
        operation = getattr(os, name)
        setattr(os, name, add_retry(operation))
        if operation in os.supports_dir_fd:
            os.supports_dir_fd.add(getattr(os, name))
