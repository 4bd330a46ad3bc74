"""Restricts the writes of a process and its children with Linux's Landlock; see landlock(7)."""

from __future__ import annotations

import contextlib
import ctypes
import os
import stat
import struct
import sys
from collections.abc import Iterable

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
CREATE_RULESET_VERSION = RULE_PATH_BENEATH = 1
PR_SET_NO_NEW_PRIVS = 38
WRITE_FILE = 1 << 1
REMOVE_AND_MAKE = sum(1 << bit for bit in range(4, 13))
# Each of these needs the ABI version beside it.
REFER, REFER_ABI = 1 << 13, 2
TRUNCATE, TRUNCATE_ABI = 1 << 14, 3
CONNECT_TCP, CONNECT_TCP_ABI = 1 << 1, 4
SYNCHRONIZE_THREADS, SYNCHRONIZE_THREADS_ABI = 1 << 3, 8


def get_abi_version() -> int:
    """Return the kernel's Landlock ABI version, or 0 if Landlock is unavailable."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            return _call_kernel(CREATE_RULESET, 0, 0, CREATE_RULESET_VERSION)
    return 0


def restrict_writes(writable_paths: Iterable[str], denies_tcp: bool, all_threads: bool) -> None:
    """Allow writes only beneath `writable_paths`, of which missing ones are skipped.

    The restriction applies to the calling thread and to the threads and processes that it starts.
    `all_threads` adds the existing threads, if the kernel can.
    """
    abi = get_abi_version()
    file_access = WRITE_FILE | (TRUNCATE if abi >= TRUNCATE_ABI else 0)
    directory_access = file_access | REMOVE_AND_MAKE | (REFER if abi >= REFER_ABI else 0)
    network_access = CONNECT_TCP if denies_tcp and abi >= CONNECT_TCP_ABI else 0
    attributes = struct.pack("=QQ", directory_access, network_access)
    ruleset = _call_kernel(CREATE_RULESET, attributes, len(attributes), 0)
    for path in writable_paths:
        with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
            descriptor = os.open(path, os.O_PATH)
            cleanup.callback(os.close, descriptor)
            is_directory = stat.S_ISDIR(os.fstat(descriptor).st_mode)
            rule = struct.pack("=Qi", directory_access if is_directory else file_access, descriptor)
            _call_kernel(ADD_RULE, ruleset, RULE_PATH_BENEATH, rule, 0)
    ctypes.CDLL(None).prctl(*map(ctypes.c_ulong, (PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)))
    flags = SYNCHRONIZE_THREADS if all_threads and abi >= SYNCHRONIZE_THREADS_ABI else 0
    _call_kernel(RESTRICT_SELF, ruleset, flags)
    os.close(ruleset)


def _call_kernel(*arguments: int | bytes) -> int:
    converted = (ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)
    result: int = ctypes.CDLL(None, use_errno=True).syscall(*converted)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result
