"""Turns SIGTERM and SIGHUP into an exception, so that a command cleans up as after Ctrl-C."""

import contextlib
import os
import signal
from collections.abc import Iterator


class TerminationRequested(BaseException):
    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.exit_status = 128 + signal_number


@contextlib.contextmanager
def raise_on_termination() -> Iterator[None]:
    """A signal that the caller ignores, as `nohup` does, stays ignored."""
    host_pid = os.getpid()

    def handle_signal(signal_number: int, _frame: object) -> None:
        request = TerminationRequested(signal_number)
        if os.getpid() != host_pid:  # a forked process has nothing to clean up
            os._exit(request.exit_status)
        for number in handled:  # a closed terminal sends SIGHUP twice
            signal.signal(number, signal.SIG_IGN)
        raise request

    handled = [
        number
        for number in signal.Signals
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) == signal.SIG_DFL
    ]
    for number in handled:
        signal.signal(number, handle_signal)
    try:
        yield
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)
