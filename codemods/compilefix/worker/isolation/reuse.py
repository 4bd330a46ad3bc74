"""Restores a process after a job, where jobs cannot each get a fork of a warm one."""

from __future__ import annotations

import contextlib
import gc
import importlib.machinery
import linecache
import os
import sys
from collections.abc import Iterator

from compilefix.worker.imports.importer import find_imported_modules

EXTENSION_SUFFIXES = tuple(importlib.machinery.EXTENSION_SUFFIXES)


@contextlib.contextmanager
def restore_process() -> Iterator[None]:
    """Undo what importing and running a project commonly does to the interpreter and to torch."""
    import torch._dynamo

    search_path, environment = list(sys.path), dict(os.environ)
    dtype, thread_count = torch.get_default_dtype(), torch.get_num_threads()
    settings = {
        name: value
        for name in dir(torch._dynamo.config)
        if isinstance(value := getattr(torch._dynamo.config, name, None), (bool, int, str))
        if not name.startswith("_")
    }
    # Dynamo adapts some libraries once, when it first meets them.
    adapters = getattr(getattr(torch._dynamo, "trace_rules", None), "_lazy_module_init", {})
    pending_adapters = {name: list(functions) for name, functions in adapters.items()}
    yield
    _unload_packages()
    adapters.update(
        {name: pending_adapters[name] for name in pending_adapters if name not in sys.modules}
    )
    torch._dynamo.reset()
    for name, value in settings.items():
        if getattr(torch._dynamo.config, name) != value:
            setattr(torch._dynamo.config, name, value)
    torch.set_default_dtype(dtype)
    torch.set_num_threads(thread_count)
    torch.set_grad_enabled(True)
    sys.path[:] = search_path
    os.environ.clear()
    os.environ.update(environment)
    linecache.clearcache()
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _unload_packages() -> None:
    """A library may set itself up on its first call, which the next job has to see again.

    Python cannot load an extension module twice, so a package that has one stays.
    """
    for package, names in find_imported_modules().items():
        files = (getattr(sys.modules[name], "__dict__", {}).get("__file__") for name in names)
        has_extension = any(str(file).endswith(EXTENSION_SUFFIXES) for file in files)
        if not has_extension and package not in getattr(sys, "stdlib_module_names", ()):
            for name in names:
                del sys.modules[name]
