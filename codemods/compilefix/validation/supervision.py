"""The host's handle on a command that runs under `supervisor.py`."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

from compilefix.validation import supervisor
from compilefix.validation.environment import get_inherited_environment


class SupervisedCommand:
    """Owns a temporary `directory`, which is removed when the command ends."""

    process: subprocess.Popen[bytes]

    def __init__(self) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix="compilefix-"))
        self.run_file = self.directory / supervisor.RUN_FILE
        self.run_file.touch()

    def start(
        self,
        command: str | list[str],
        variables: Mapping[str, str],
        *,
        log: IO[bytes],
        has_pipes: bool = False,
        working_directory: Path | None = None,
        grace_period: float = 0,
    ) -> None:
        """Start `command`, in a shell if it is a string, with `variables` in its environment."""
        arguments = {
            "command": command,
            "variables": dict(variables),
            "host_pid": os.getpid(),
            "grace_period": grace_period,
        }
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", supervisor.__file__, self.directory, json.dumps(arguments)],
                cwd=working_directory,
                stdin=subprocess.PIPE if has_pipes else subprocess.DEVNULL,
                stdout=subprocess.PIPE if has_pipes else log,
                stderr=log,
                env=get_inherited_environment(),
                start_new_session=True,
            )
        except OSError:
            self.request_stop()
            self.directory.rmdir()
            raise

    def is_running(self) -> bool:
        return self.run_file.exists() and self.process.poll() is None

    def request_stop(self) -> None:
        """Return at once. Any thread may call this."""
        self.run_file.unlink(missing_ok=True)

    def stop(self) -> None:
        """Return when all processes of the command have ended."""
        self.request_stop()
        self.process.wait()
        with contextlib.suppress(OSError), self.process:  # closes the pipes
            pass
