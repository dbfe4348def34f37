"""What the build tells the job, and where it puts it."""

import dataclasses
import hashlib
import json
import pathlib
from collections.abc import Mapping, Sequence
from typing import Any

from ..accounting.cost import Cost
from ..round.graphs import EVALUATION, TRAINING
from ..round.participation import Groups, Limits, is_evaluated
from .errors import JobError

# What a job's folder of assets holds, beside a folder for each phase's round.
WEIGHTS = "weights.npz"
_RULES, _COSTS = "rules.json", "costs.json"
EVALUATIONS = "evaluations"  # The one entry of Rules.noise that is not a field of the spec.


@dataclasses.dataclass(frozen=True)
class TrainingRules:
    rounds: int
    report_goal: int
    gap: int  # A site that joins round x may next join round x + gap.
    max_participations: int
    # With Poisson sampling, a site's chance in its group's rounds is the first in the second.
    sampling_odds: tuple[int, int] | None
    release_only_noised_values: bool
    epochs: int
    max_aggregation_size: int = 0  # For a server that over-selects.
    groups: int = 1
    finds_statistics: bool = False

    @property
    def limits(self) -> Limits:
        return Limits(self.gap, self.max_participations)

    @property
    def records_participants(self) -> bool:
        """A secret sample is written down only for a limit that taking turns in groups does not keep."""
        turns = -(-self.rounds // self.groups)
        return not self.sampling_odds or self.gap > self.groups or self.max_participations < turns

    @property
    def quorum(self) -> int:
        """The sites that a job needs: with sampling, enough to draw the goal on average."""
        if self.sampling_odds is None:
            return self.report_goal
        chosen, population = self.sampling_odds
        return -(-self.report_goal * self.groups * population // min(chosen, population))

    @property
    def sites_to_finish(self) -> int:
        """The fewest sites that can fill every round."""
        return (
            self.quorum
            if self.sampling_odds
            else self.limits.fewest_participants(self.report_goal, self.rounds)
        )


@dataclasses.dataclass(frozen=True)
class EvaluationRules:
    report_goal: int
    every_rounds: int | None  # The last round's model is always evaluated.
    max_participations: int | None = None  # The most evaluations that one site joins.
    max_aggregation_size: int = 0


@dataclasses.dataclass(frozen=True)
class RecordRules:
    """What a site's own ledger keeps, where the unit of privacy is a record or a person."""

    key: str  # The task's Rules.key.
    epsilon: float
    delta: float
    rounds: int  # The most that one site runs.
    evaluations: int
    cost: Cost | None = None  # Of all those. None in a job of the second release.
    unit: str = "record"
    sizes: Mapping[str, int] = dataclasses.field(default_factory=dict)  # By site, if the task lists them.

    def admits(self, site: str) -> bool:
        return not self.sizes or site in self.sizes

    def require_listed(self, site: str) -> None:
        if not self.admits(site):
            raise JobError(f"{site} is not among the task's sites, which are {', '.join(self.sizes)}")


@dataclasses.dataclass(frozen=True)
class Terms:
    """A task's guarantee, as its population's account needs it."""

    unit: str  # Of privacy: "participant", "record", "person" or "person at N sites".
    total: float  # The population's, if this is its first task.
    delta: float
    ids: Sequence[str]  # In the privacy records of the task's builds.
    earlier: Mapping[str, Cost]  # The earlier tasks that those count, by id.
    has_exact_metrics: bool = False

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Terms":
        if not (fields["total"] > 0 and 0 < fields["delta"] < 1):
            raise ValueError("a budget is out of range")
        earlier = {key: Cost.from_json(cost) for key, cost in fields["earlier"].items()}
        return cls(**{**fields, "ids": list(map(str, fields["ids"])), "earlier": earlier})


@dataclasses.dataclass(frozen=True)
class Rules:
    name: str
    training: TrainingRules | None
    evaluation: EvaluationRules | None
    batch_size: int
    max_batches: int | None
    min_example_count: int
    identity: str = ""  # Names the training that a ledger accounts for.
    # The spec's privacy fields that may not change during a task, and that its identity leaves out.
    noise: dict[str, Any] = dataclasses.field(default_factory=dict)
    noised_metrics: bool = False
    records: RecordRules | None = None
    # This build's, in its JSON form, for the checkpoints. Empty in a job of the first two releases.
    privacy_record: dict[str, Any] = dataclasses.field(default_factory=dict)
    # With a guarantee: its terms, and what the task has spent by each of some rounds, the last among them.
    terms: Terms | None = None
    costs: Sequence[tuple[int, Cost]] = dataclasses.field(default=(), repr=False)

    def cost_after(self, rounds_done: int) -> Cost:
        whole = self.costs[-1][1] if self.costs else Cost()
        return next((cost for rounds, cost in self.costs if rounds >= rounds_done), whole)

    @property
    def key(self) -> str:
        """Names the task together with all that its ε rests on. Sites' ledgers are filed under it."""
        return hashlib.sha256(json.dumps([self.name, self.identity, self.noise]).encode()).hexdigest()[:32]

    @property
    def groups(self) -> Groups:
        """Every job that may go on from one ledger has the same identity, and so the same groups."""
        return Groups(self.training.groups if self.training else 1, self.identity)

    @property
    def phases(self) -> tuple[str, ...]:
        return tuple(name for name, has in ((TRAINING, self.training), (EVALUATION, self.evaluation)) if has)

    @property
    def sites_needed(self) -> int:
        """For the job to start."""
        if self.training:
            return self.training.quorum
        return self.evaluation.report_goal if self.evaluation else 0

    @property
    def trains_without_metrics(self) -> bool:
        return bool(self.training and self.training.release_only_noised_values)

    def evaluates_after(self, round_number: int) -> bool:
        """After every K-th round of training, and after the last."""
        if not (self.training and self.evaluation):
            return False
        last = self.training.rounds
        return is_evaluated(round_number, self.evaluation.every_rounds or last, last)

    def save(self, assets: pathlib.Path) -> None:
        fields = dataclasses.asdict(self)
        (assets / _COSTS).write_text(json.dumps(fields.pop("costs")) + "\n", encoding="utf-8")
        (assets / _RULES).write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, assets: pathlib.Path) -> "Rules":
        fields = json.loads((assets / _RULES).read_text(encoding="utf-8"))
        if training := fields["training"]:
            odds = training["sampling_odds"]
            fields["training"] = TrainingRules(**{**training, "sampling_odds": odds and tuple(odds)})
        if evaluation := fields["evaluation"]:
            fields["evaluation"] = EvaluationRules(**evaluation)
        if records := fields.get("records"):
            fields["records"] = RecordRules(
                **records | {"cost": records.get("cost") and Cost.from_json(records["cost"])}
            )
        if terms := fields.get("terms"):
            costs = json.loads((assets / _COSTS).read_bytes())
            fields["terms"] = Terms.from_json(terms)
            fields["costs"] = [(rounds, Cost.from_json(cost)) for rounds, cost in costs]
        return cls(**fields)
