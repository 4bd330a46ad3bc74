"""Lets another thread cancel a command of the API, and stop its processes."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar


class ValidationCancelled(BaseException):
    """Like `KeyboardInterrupt`, it passes through handlers of `Exception`."""


class CancellationToken:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_cancelled = False
        self._callbacks: list[Callable[[], None]] = []

    def run[T](self, function: Callable[[], T]) -> T:
        """Call `function`, with this token in charge of the processes that it uses."""
        with _current_token.set(self):
            self.raise_if_cancelled()
            return function()

    def cancel(self) -> None:
        with self._lock:
            self._is_cancelled = True
            for callback in self._callbacks:
                callback()

    def raise_if_cancelled(self) -> None:
        if self._is_cancelled:
            raise ValidationCancelled

    @contextlib.contextmanager
    def register_callback(self, callback: Callable[[], None]) -> Iterator[None]:
        """Have `cancel` call `callback` during the block, which then raises."""
        with self._lock:
            self.raise_if_cancelled()
            self._callbacks.append(callback)
        try:
            yield
        finally:
            with self._lock:
                self._callbacks.remove(callback)
            self.raise_if_cancelled()


_current_token: ContextVar[CancellationToken] = ContextVar("cancellation_token")


def get_cancellation_token() -> CancellationToken:
    return _current_token.get(CancellationToken())
