"""The sources of a model and its inputs."""

from dataclasses import dataclass
from typing import NamedTuple

RECORDING_DIRECTORY_VARIABLE = "COMPILEFIX_RECORDING"
"""The environment variable that tells the recorder where to save."""


@dataclass(frozen=True)
class Example:
    """A function that returns `(model, args, kwargs)`."""

    path: str
    name: str


@dataclass(frozen=True)
class GuessedExample(Example):
    """A class or function, with code that builds it and code that gives its inputs by name."""

    model: str
    inputs: str
    training: bool = False


@dataclass(frozen=True)
class RecordedExample(Example):
    """A call that the user's own command made. `path` is its script, `name` the model's class."""

    method: str
    file: str
    argv: tuple[str, ...]
    search_path: tuple[str, ...]


class StopPaths(NamedTuple):
    run_file: str
    model_processes: str
    temporary_links: str
