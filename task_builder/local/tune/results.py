"""What a search has found."""

import dataclasses
import enum
import pathlib
from collections.abc import Iterable, Mapping, Sequence

from task_builder.spec.metrics import LOSS, MetricChoice
from task_builder.support.diagnostics import Diagnostic, InputError, choice_help, quoted

AUTO = "auto"  # As --metric: the loss, or the area under the ROC curve where the loss would mislead.
_MAXIMIZED = ("accuracy", "auc-roc", "auc-pr", "precision", "recall")


@dataclasses.dataclass(frozen=True)
class Goal:
    metric: str
    is_maximized: bool

    @classmethod
    def of(cls, wanted: str, metrics: Iterable[MetricChoice]) -> "Goal":
        # A mean of the model's outputs is no better for being higher or lower.
        known = {LOSS: False} | {m.key: m.name.endswith(_MAXIMIZED) for m in metrics if m.name != "mean"}
        if wanted not in known:
            message = f"--metric is {quoted(wanted)}, which is not a score that this task measures"
            raise InputError.of(message, choice_help(wanted, list(known)))
        return cls(wanted, known[wanted])

    def value(self, trial: "Trial") -> float | None:
        """At the trial's last check."""
        curve = trial.curves.get(self.metric)
        return curve[-1][1] if curve and trial.outcome is not Outcome.DIVERGED else None

    def ranked(self, trials: Iterable["Trial"]) -> list["Trial"]:
        """The complete ones, best first. The lower loss settles a tie, and then the earlier trial."""

        def badness(trial: Trial) -> tuple[float, float]:
            value = trial.curves[self.metric][-1][1]
            return -value if self.is_maximized else value, trial.curves[LOSS][-1][1]

        return sorted((each for each in trials if each.outcome is Outcome.COMPLETE), key=badness)


class Outcome(enum.StrEnum):
    COMPLETE = "complete"
    STOPPED = "stopped early"
    DIVERGED = "diverged"


@dataclasses.dataclass(frozen=True)
class Trial:
    number: int
    settings: Mapping[str, float]
    outcome: Outcome
    # (round, value) pairs of each held-out metric, and of the share of updates clipped so far.
    curves: Mapping[str, Sequence[tuple[int, float]]] = dataclasses.field(repr=False)
    is_start: bool  # It has the spec's own settings.


@dataclasses.dataclass(frozen=True)
class Tuning:
    """A search, with the trials of every process that shares its study."""

    path: pathlib.Path  # The run folder.
    spec: pathlib.Path  # With the best settings. It is written once a trial is complete.
    study: str  # Its name in Optuna's storage.
    goal: Goal
    trials: tuple[Trial, ...] = dataclasses.field(repr=False)
    caveats: tuple[str, ...]
    warnings: tuple[Diagnostic, ...] = ()

    @property
    def best(self) -> Trial | None:
        return next(iter(self.goal.ranked(self.trials)), None)

    @property
    def start(self) -> Trial | None:
        return next((each for each in self.trials if each.is_start), None)
