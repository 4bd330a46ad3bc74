"""The user's options."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from compilefix.errors import CompilefixError

TARGETS = ("compile", "export", "onnx")
BACKENDS = ("inductor", "aot_eager")
OUTPUT_FORMATS = ("text", "concise", "json", "sarif", "github")
TORCH_VERSION = re.compile(r"(\d+)(?:\.(\d+)(?:\.\d+)?(?:\+\w+)?)?")


@dataclass(frozen=True)
class Settings:
    select: Sequence[str] = ()
    """The rules to use. Empty means all."""
    ignore: Sequence[str] = ()
    exclude: Sequence[str] = ()
    """Patterns as in .gitignore, relative to `root`."""
    per_file_ignores: Mapping[str, Sequence[str]] = field(default_factory=dict)
    examples: Sequence[str] = ()
    """`FILE:FUNC` of functions that return `(model, args, kwargs)`."""
    run: str | None = None
    """A shell command whose calls of the project's models are recorded."""
    python: str | None = None
    """The interpreter that has the project's torch. None means the active environment."""
    device: str | None = None
    """None leaves a model where its example puts it, and puts a guessed one on the accelerator."""
    targets: Sequence[str] = ("compile", "export")
    unsafe_fixes: bool = False
    validate: bool = True
    benchmark: bool = False
    """Whether to time each model that was rewritten."""
    timeout: float = 300
    """The time limit, in seconds, for one step of the user's code."""
    jobs: int = min(os.cpu_count() or 1, 8)
    cache: bool = True
    """Whether results are kept for the next run."""
    output_format: str = "text"
    absolute_paths: bool = False
    root: Path | None = None
    """The directory that patterns are relative to. None means the current directory."""
    working_directory: Path | None = None
    """The directory in which the user's code runs. None means the current directory."""
    min_torch: str | None = None
    """The oldest torch that rewritten code must run on. None means what the project declares."""
    backend: str = "inductor"
    """The backend for the final check. `aot_eager` is faster, but skips code generation."""

    @property
    def min_torch_version(self) -> tuple[int, int] | None:
        """The major and minor version in `min_torch`."""
        match = TORCH_VERSION.fullmatch(self.min_torch or "")
        return (int(match[1]), int(match[2] or 0)) if match else None

    @property
    def is_limited_to_examples(self) -> bool:
        """Whether only the code that the given examples or command reach is rewritten."""
        return self.validate and bool(self.examples or self.run)

    def __post_init__(self) -> None:
        if not self.targets or set(self.targets) - set(TARGETS):
            targets = ",".join(self.targets)
            raise CompilefixError(f"the targets are {', '.join(TARGETS)}, not {targets!r}")
        if (self.run or self.benchmark) and not self.validate:
            raise CompilefixError(
                "--no-validate runs nothing, so it cannot be combined with --run or --benchmark"
            )
        if self.output_format not in OUTPUT_FORMATS:
            raise CompilefixError(f"the output formats are {', '.join(OUTPUT_FORMATS)}")
        if self.backend not in BACKENDS:
            raise CompilefixError(f"the backends are {', '.join(BACKENDS)}, not {self.backend!r}")
        if self.min_torch is not None and not self.min_torch_version:
            raise CompilefixError(f"min-torch takes a version such as 2.3, not {self.min_torch!r}")
        if self.jobs < 1 or self.timeout <= 0:
            raise CompilefixError("jobs and timeout must be positive")
