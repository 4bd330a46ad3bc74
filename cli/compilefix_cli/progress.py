"""Shows on a terminal what a long command is doing."""

import sys
from typing import Any


class Spinner:
    """Shown from the first call until `pause` or the end of its `with` block."""

    def __init__(self) -> None:
        self._display: Any = None

    def __enter__(self) -> Spinner:
        return self

    def __exit__(self, *_: object) -> None:
        self.pause()

    def __call__(self, description: str) -> None:
        if not sys.stderr.isatty():
            return
        if not self._display:
            from rich.console import Console
            from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

            text = TextColumn("{task.description}", markup=False)
            columns = SpinnerColumn(), text, TimeElapsedColumn()
            self._display = Progress(*columns, console=Console(stderr=True), transient=True)
            self._display.add_task(description)
            self._display.start()
        self._display.update(self._display.task_ids[0], description=description)

    def pause(self) -> None:
        if self._display:
            self._display.stop()
            self._display = None
