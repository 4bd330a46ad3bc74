"""The project after some rewrites, with what each example did in it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from compilefix.engine.candidates import Candidate
from compilefix.project.files import Files
from compilefix.project.project import Project
from compilefix.protocol.blockers import Blocker
from compilefix.protocol.examples import Example, GuessedExample
from compilefix.protocol.observations import Observations
from compilefix.protocol.results import Capture, Timing
from compilefix.report import Evidence, ModelReport
from compilefix.source.change import Change
from compilefix.source.file import SourceFile
from compilefix.validation.examples import describe_example
from compilefix.validation.subjects import Allowances, Edit
from compilefix.validation.verdicts import Trial


@dataclass(frozen=True)
class ProjectSnapshot:
    files: Files
    edited: Mapping[Path, SourceFile] = field(default_factory=dict)
    trials: Mapping[Example, Trial] = field(default_factory=dict)
    allowances: Allowances = frozenset()
    timings: Mapping[Example, Sequence[Timing]] = field(default_factory=dict)

    @cached_property
    def project(self) -> Project:
        observed: dict[Path, Observations] = {}
        for trial in self.trials.values():
            for path, observations in trial.run.observed.items():
                merged = observed.setdefault(Path(path), {})
                for span, values in observations.items():
                    merged[span] = tuple(dict.fromkeys((*merged.get(span, ()), *values)))
        torch = next((trial.run.torch for trial in self.trials.values()), None)
        return Project(self.files, self.edited, observed, torch)

    @property
    def edit(self) -> Edit:
        return Edit(self.project, self.allowances)

    def find_affected(self, paths: Iterable[Path]) -> list[Example]:
        """Return the examples that are defined in one of `paths`, or that run its functions."""
        names = set(map(str, paths))
        return [e for e, trial in self.trials.items() if names & {e.path, *trial.run.observed}]

    def replace_captures(self, captures: Mapping[Example, Capture]) -> ProjectSnapshot:
        trials = {e: replace(t, capture=captures.get(e, t.capture)) for e, t in self.trials.items()}
        return self if trials == self.trials else replace(self, trials=trials)

    def find_running_examples(self, candidate: Candidate) -> list[Example]:
        """Return the examples that execute `candidate` eagerly, or have a blocker at it."""
        path = str(candidate.location.path)
        return [
            example
            for example, trial in self.trials.items()
            if candidate.scope.has_run(candidate.match.node, trial.run.observed.get(path, {}))
            or (
                candidate.match.needs_no_eager_run
                and any(map(candidate.is_cause_of, trial.capture.blockers))
            )
        ]

    def find_blockers(self, candidate: Candidate) -> Iterator[tuple[Example, Blocker]]:
        for example in self.find_running_examples(candidate):
            blockers = self.trials[example].capture.blockers
            yield from (
                (example, blocker) for blocker in blockers if candidate.is_cause_of(blocker)
            )

    def create_evidence(self, example: Example) -> Evidence:
        run = self.trials[example].run
        errors = Counter(run.scenarios.errors)
        return Evidence(
            describe_example(example),
            run.device,
            run.scenarios.count,
            run.largest_difference,
            lost_scenarios=errors.total(),
            loss_cause=errors.most_common(1)[0][0] if errors else None,
            uncompared=tuple(sorted(run.scenarios.uncompared)),
            is_shrunk=bool(run.input_shapes),
        )

    def create_model_reports(self, first: ProjectSnapshot) -> list[ModelReport]:
        return [
            ModelReport(
                name=trial.run.model,
                example=describe_example(example),
                device=trial.run.device,
                is_guessed=isinstance(example, GuessedExample),
                before=(
                    first.trials[example] if trial.run is not first.trials[example].run else trial
                ).capture,
                after=trial.capture,
                timings=self.timings.get(example, ()),
            )
            for example, trial in self.trials.items()
        ]

    def has_improved(self, example: Example, earlier: ProjectSnapshot) -> bool:
        """Return whether `example` has a new working target, or fewer breaks or graphs."""
        old, new = (snapshot.trials[example].capture for snapshot in (earlier, self))
        has_fewer = (new.graph_breaks or 0) < (old.graph_breaks or 0) or 0 < new.graphs < old.graphs
        return has_fewer or any(new.works[mode] > worked for mode, worked in old.works.items())

    def has_lost_target(self, earlier: ProjectSnapshot) -> bool:
        return any(
            worked and not self.trials[example].capture.works[mode]
            for example, trial in earlier.trials.items()
            for mode, worked in trial.capture.works.items()
        )

    def has_blocker(
        self, example: Example, blocker: Blocker, earlier: ProjectSnapshot, any_cause: bool = False
    ) -> bool:
        """Return whether `blocker` of the snapshot `earlier` remains, after mapping its line."""
        blockers = self.trials[example].capture.blockers
        similar = [
            b
            for b in blockers
            if b.target == blocker.target and (any_cause or b.cause == blocker.cause)
        ]
        if not blocker.stack:
            return bool(similar)
        frame = blocker.stack[-1]
        old, new = (snapshot.project.get_source(Path(frame.path)) for snapshot in (earlier, self))
        lines = Change(old, new).map_line(frame.line) if old and new else range(0)
        return any(f.path == frame.path and f.line in lines for b in similar for f in b.stack[-1:])
