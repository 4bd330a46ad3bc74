"""The outcomes of running one example in one version of the project."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

from compilefix.protocol.results import Capture, Difference, EagerResult


@dataclass(frozen=True)
class Trial:
    """The version behaved as the original does."""

    run: EagerResult
    capture: Capture


class RejectionKind(Enum):
    DIFFERENCE = auto()
    """The behaviour differs, or the code fails."""
    LOST_TARGET = auto()
    """The behaviour is the same, but a target stops working."""
    NO_GAIN = auto()
    CONFLICT = auto()
    """The edits cannot be combined with those of another rewrite."""
    REFUSED = auto()
    """The user turned it down in review."""


@dataclass(frozen=True)
class Rejection:
    kind: RejectionKind
    reason: str
    is_eager: bool = False
    """Whether it shows without capturing the model."""


def find_new_difference(differences: Iterable[Difference], control: object) -> Difference | None:
    """Return the first that the original, run in the same way as `control`, does not have too."""
    known = {difference.key for difference in getattr(control, "differences", ())}
    return next((difference for difference in differences if difference.key not in known), None)
