"""Keeps the lazy imports of Python 3.15 as lazy as they are in a new process."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Iterable
from typing import Any


class UnresolvedImports:
    """The lazy imports that are unresolved in some modules when the object is created.

    Dynamo cannot trace an unresolved one, so a call that resolves it would hide the graph break
    from each later measurement in the process.
    """

    def __init__(self, module_names: Iterable[str]) -> None:
        self._bindings: list[tuple[dict[str, Any], str, Any]] = []
        if sys.version_info >= (3, 15):
            for module_name in module_names:
                if module_name.partition(".")[0] not in sys.stdlib_module_names | {"torch"}:
                    namespace = getattr(sys.modules.get(module_name), "__dict__", {})
                    self._bindings += [
                        (namespace, name, value)
                        for name, value in namespace.items()
                        if type(value) is types.LazyImportType
                    ]

    def restore(self) -> None:
        """Make each import lazy again, unless the program has assigned to its name."""
        for namespace, name, proxy in self._bindings:
            if namespace.get(name, proxy) is not proxy:
                with contextlib.suppress(ImportError):
                    if namespace[name] is proxy.resolve():
                        namespace[name] = proxy
