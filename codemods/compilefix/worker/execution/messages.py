"""Collects the warnings and log records of the user's code."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import torch

TORCH_DIRECTORY = torch.__path__[0]

shown_warnings: set[str] = set()
"""All that `collect_messages` has seen in this job."""


@contextlib.contextmanager
def collect_messages(found: set[str]) -> Iterator[None]:
    """Collect warnings and log records, other than torch's and numpy's own."""
    handle = logging.Logger.handle

    def handle_record(logger: logging.Logger, record: logging.LogRecord) -> None:
        if record.name.partition(".")[0] == "torch":
            handle(logger, record)
        else:
            found.add(record.getMessage())

    def show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        stack = reversed(traceback.extract_stack()[:-1])
        origin = next(frame for frame in stack if "warnings" not in frame.filename)
        if "warn" in (origin.line or "") and not _is_numerical_library(origin.filename):
            found.add(str(message))
            shown_warnings.add(str(message))

    logging.Logger.handle = handle_record  # type: ignore[method-assign, assignment]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always")
            warnings.showwarning = show_warning
            yield
    finally:
        logging.Logger.handle = handle  # type: ignore[method-assign]


def _is_numerical_library(filename: str) -> bool:
    numpy_directories = getattr(sys.modules.get("numpy"), "__path__", ())
    return filename.startswith(tuple(d + os.sep for d in (TORCH_DIRECTORY, *numpy_directories)))
