"""The result of a command. Locations refer to the files as they are on disk afterwards."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from compilefix.protocol.blockers import BlockerKind
from compilefix.protocol.results import Capture, Timing
from compilefix.source.change import Change
from compilefix.source.file import Place

BLOCKER = "blocker"
"""The rule name of a blocker that was observed at run time and that no rule matches."""
_SETTINGS = {
    BlockerKind.SCALAR_CONVERSION: "capture_scalar_outputs",
    BlockerKind.DATA_DEPENDENT_SHAPE: "capture_dynamic_output_shape_ops",
}
"""The setting that lets the default mode trace each kind of blocker."""


@dataclass(frozen=True, order=True)
class Finding:
    """A problem that remains in the code."""

    place: Place
    rule: str
    message: str
    advice: str
    why_left: str = ""


@dataclass(frozen=True)
class Evidence:
    """One model on which a rewrite ran and behaved as the original did."""

    example: str
    device: str
    scenarios: int
    largest_difference: float
    """Relative to the largest value of the tensor that it is in."""
    lost_scenarios: int = 0
    """The number of planned scenarios that fail in the original."""
    loss_cause: str | None = None
    """The most frequent of their errors."""
    uncompared: Sequence[str] = ()
    """The attributes whose values cannot be read."""
    is_shrunk: bool = False
    """Whether all but one scenario had smaller inputs than the example."""


@dataclass(frozen=True)
class Rewrite:
    place: Place
    rule: str
    reason: str
    summary: str
    changes: Sequence[Change]
    """The changes of this rewrite alone, relative to the text after all earlier rewrites."""
    evidence: Sequence[Evidence]
    """Empty if validation was turned off."""
    trade_off: str = ""
    """How the rewrite differs on purpose, under `--unsafe-fixes`."""


@dataclass(frozen=True)
class ModelReport:
    name: str
    example: str
    device: str
    is_guessed: bool
    before: Capture
    after: Capture
    timings: Sequence[Timing] = ()

    @property
    def advice(self) -> str:
        """How to compile the model, if only an option keeps it from being one graph."""
        if self.after.works.get("compile") or not self.after.works.get("fullgraph"):
            return ""
        kinds = {blocker.kind for blocker in self.after.blockers}
        settings = " and ".join(
            f"torch.compiler.config.{name}" for kind, name in _SETTINGS.items() if kind in kinds
        )
        advice = "Only fullgraph=True is missing: with it, torch.compile captures one graph."
        return f"{advice} It implies {settings}." if settings else advice


@dataclass(frozen=True, order=True)
class Problem:
    """A file or an example that was skipped because of an error."""

    place: Place
    cause: str
    is_fatal: bool = False
    """Whether the problem makes the command exit with status 2."""


@dataclass(frozen=True)
class Report:
    findings: Sequence[Finding] = ()
    problems: Sequence[Problem] = ()
    rewrites: Sequence[Rewrite] = ()
    changes: Sequence[Change] = ()
    models: Sequence[ModelReport] = ()
    elsewhere: int = 0
    """The number of findings in code that the given examples do not reach."""
    unguessed: Sequence[Problem] = ()
    """The models for which no runnable example could be guessed."""
    evidence: Sequence[Evidence] = ()
    """Of `verify`: the runs in which the edit behaved as the original did."""
    unrun: Sequence[Place] = ()
    """Of `verify`: the edited statements that no run reached."""
    is_written: bool = False

    def as_written(self) -> Report:
        """Return the report with locations in the new text, for a caller that writes it."""
        changes = {change.path: change for change in self.changes}

        def map_location(location: Place) -> Place:
            return (
                changes[location.path].map_location(location)
                if location.path in changes
                else location
            )

        return replace(
            self,
            findings=[
                replace(finding, place=map_location(finding.place)) for finding in self.findings
            ],
            rewrites=[
                replace(rewrite, place=map_location(rewrite.place)) for rewrite in self.rewrites
            ],
            is_written=True,
        )

    @property
    def exit_status(self) -> int:
        if any(problem.is_fatal for problem in self.problems):
            return 2
        return int(bool(self.findings or self.problems or (self.changes and not self.is_written)))
