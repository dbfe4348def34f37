"""What a spec asks of the accountant, and the mechanism and guarantee that it gets back."""

import dataclasses
import enum
import math
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

from task_builder.privacy.mechanisms import Mechanism
from task_builder.privacy.server_steps import ServerSteps
from task_builder.runtime.accounting.cost import Cost

if TYPE_CHECKING:
    from task_builder.privacy.mechanisms.independent import Strategy
    from task_builder.targets.target import Target

# The default δ is at most one over this, as in ODP's builder.
ASSUMED_POPULATION = 3_000_000
# Adaptive clipping, with TFF's defaults.
TARGET_UNCLIPPED_QUANTILE = 0.5
CLIP_LEARNING_RATE = 0.2
COUNT_CLIP = 0.5  # A device adds ± this to the count of unclipped updates, or 0 if its update is zero.
# A noised sum is rounded to the largest power of two that fits this often into the noise's standard deviation.
STEPS_PER_STDDEV = 256
# Float32 squares anything below 1e-19 to zero, so an update could pass a much smaller clip norm unmeasured.
LEAST_CLIP_NORM = 1e-12
# The server keeps a model-sized vector for each band, so more than this must be asked for.
MOST_CHOSEN_BANDS = 64

Parameters = tuple[tuple[str, tuple[float, ...]], ...]  # A strategy's, by the names of the spec's fields.


class Unit(enum.Enum):
    """Whose data the guarantee is about. Named as in the spec."""

    PARTICIPANT = "participant"  # A whole device or site.
    RECORD = "record"
    PERSON = "person"  # With all their rows, at each of their sites.

    @property
    def plural(self) -> str:
        return "people" if self is Unit.PERSON else f"{self.value}s"

    @property
    def within_a_site(self) -> bool:
        """Whether each site samples its own data and adds the noise, in private steps."""
        return self is not Unit.PARTICIPANT

    @classmethod
    def named_in(cls, nouns: Collection[str]) -> "Unit":
        return next(
            (unit for unit in cls if unit.value in [noun.partition(" ")[0] for noun in nouns]),
            cls.PARTICIPANT,
        )

    def at(self, sites: int) -> str:
        """An ε for a person at one site is none for a person at several, so those are different units."""
        return f"{self.value} at {sites} sites" if self is Unit.PERSON and sites > 1 else self.value

    def nouns(self, targets: Iterable["Target"], sites_per_person: int = 1) -> list[str]:
        """What a privacy record calls it. A target without a server leaves a participant's kind to its user."""
        if self.within_a_site:
            return [self.at(sites_per_person)]
        return sorted({each.unit for each in targets if each.server})


class Condition(enum.Enum):
    """Something that a guarantee can rest on."""

    SAMPLING = enum.auto()  # Secret Poisson sampling, when the spec states it.
    SEPARATION = enum.auto()
    ONCE_A_ROUND = enum.auto()
    FIXED_COHORT = enum.auto()  # Nobody is replaced, whatever they hold or do.
    PARTICIPATION_CAP = enum.auto()
    EVALUATION_CAP = enum.auto()
    ROUND_BUDGET = enum.auto()
    NO_REPLAY = enum.auto()  # No round is applied twice.


class Sampling(enum.Enum):
    POISSON = enum.auto()
    NONE = enum.auto()


@dataclasses.dataclass(frozen=True)
class MetricsRequest:
    share: float  # Of the budget's μ². It is 1 for a task that only evaluates.
    cap: float  # On a device's mean of the loss, or of another metric that has no bound of its own.
    evaluations: int  # In the whole task. 0 if it has no evaluation.
    max_participations: int | None  # In evaluations.

    @property
    def participations(self) -> int:
        return min(self.evaluations, self.max_participations or self.evaluations)

    @property
    def is_capped(self) -> bool:
        return self.participations < self.evaluations


@dataclasses.dataclass(frozen=True)
class MetricsNoise:
    """Noise multipliers for the vector of statistics."""

    training: float  # 0 for a task that only evaluates.
    evaluation: float | None

    def times(self, factor: float) -> "MetricsNoise":
        return MetricsNoise(self.training * factor, self.evaluation and self.evaluation * factor)


@dataclasses.dataclass(frozen=True)
class RecordSteps:
    """DP-SGD at each site. Sizes are in records or in people. All are public, and none comes from the data."""

    records_per_site: int  # The largest, if the sites are listed.
    batch_size: int  # Each step draws each of them with probability batch_size / records_per_site.
    steps: int  # In a round.
    most_rows: int = 1  # Of one person, in a step.
    sizes: tuple[tuple[str, int], ...] = ()  # Each listed site's.

    @property
    def mean_share(self) -> float:
        """The sites' mean size, over the largest."""
        sizes = [size for _, size in self.sizes] or [1]
        return sum(sizes) / len(sizes) / max(sizes)


@dataclasses.dataclass(frozen=True)
class PrivacyRequest:
    """Each value is in range. None means that the spec is silent."""

    mechanism: Mechanism | None  # None is AUTO.
    rounds: int
    minimum_separation: int
    max_participations: int | None
    sampling: Sampling  # What the spec asks of the server.
    population_size: int | None
    report_goal: int
    max_aggregation_size: int
    target_epsilon: float
    delta: float
    noise_multiplier: float | None  # None means calibrate.
    clip_norm: float  # The initial one, if it adapts.
    clipped_count_stddev: float | None
    parameters: Parameters = ()  # Those that are left out are fitted.
    metrics: MetricsRequest | None = None  # None means that none are noised beside the updates.
    exact_metrics: bool = False  # Whether any leave participants without noise.
    earlier: Cost = dataclasses.field(default_factory=Cost)  # What earlier tasks have spent.
    total_target_epsilon: float | None = None  # For those and this one together.
    unit: Unit = Unit.PARTICIPANT
    records: RecordSteps | None = None  # Set for a unit within a site.
    bands: int | None = None  # None means choose them.
    server: ServerSteps = dataclasses.field(default_factory=ServerSteps)
    tuned_for_final_model: bool = False
    servers_sample: bool = False  # Whether every serving target does, when the spec states it.
    finds_statistics: bool = False  # The update is then a tally, and the clip norm its bound.
    sites_per_person: int = 1
    keyholder_key: str = ""  # With secure aggregation: an X25519 key, in hexadecimal.

    @property
    def noise_factor(self) -> float:
        """A sum's noise, over what ε counts on. The root and a keyholder each add all of that."""
        return math.sqrt(2) if self.keyholder_key else 1.0

    @property
    def work(self) -> str:
        """What its rounds are of, in a sentence."""
        return "statistics" if self.finds_statistics else "evaluation" if self.only_evaluates else "training"

    @property
    def only_evaluates(self) -> bool:
        """The noise multiplier is then that of the metrics, and there are no updates."""
        return bool(self.metrics and self.metrics.share == 1)

    @property
    def counts_in_full(self) -> bool:
        """From its first round: sites also pay for rounds that were not applied, and evaluations are no rounds."""
        return bool(self.records) or self.only_evaluates

    @property
    def fitted_to(self) -> ServerSteps | None:
        return self.server if self.tuned_for_final_model else None

    @property
    def most_groups(self) -> int:
        """Of devices, such that each can fill a round."""
        return max(1, self.population // self.max_aggregation_size)

    @property
    def gap(self) -> int:
        return max(self.minimum_separation, 1)

    @property
    def participations(self) -> int:
        room = -(-self.rounds // self.gap)
        return min(room, self.max_participations or room)

    @property
    def steps_in_a_round(self) -> int:
        return self.records.steps if self.records else 1

    @property
    def releases(self) -> int:
        """The most noised sums of updates or gradients that one unit's data can be in."""
        return self.participations * (self.records.steps * self.sites_per_person if self.records else 1)

    @property
    def evaluations_joined(self) -> int:
        """The most noised sums of evaluation that one unit's data can be in."""
        return self.metrics.participations * self.sites_per_person if self.metrics else 0

    @property
    def draws(self) -> int:
        """How often a unit may be sampled. A server draws in every round, and a site only in those that it joins."""
        return self.releases if self.records else self.rounds

    @property
    def limits_participation(self) -> bool:
        return self.minimum_separation > 0 or self.max_participations is not None

    @property
    def population(self) -> int:
        return self.population_size or ASSUMED_POPULATION

    @property
    def sampling_probability(self) -> float:
        """A device's chance of joining a round, if devices are sampled. Over-selected devices count."""
        if self.records:
            return self.records.batch_size / self.records.records_per_site
        return min(1.0, self.max_aggregation_size / self.population)


@dataclasses.dataclass(frozen=True)
class PrivacyPlan:
    """A mechanism together with the guarantee that it gives."""

    request: PrivacyRequest
    mechanism: Mechanism
    sampling: Sampling
    noise_multiplier: float  # For the update and an adaptive clip's count together.
    # All the noise on the update: less an adaptive clip's share, and times the request's noise_factor.
    update_noise_multiplier: float
    clipped_count_stddev: float | None  # Set for the adaptive mechanisms.
    parameters: Parameters
    gap: int  # A device that joins round x may next join round x + gap.
    participations: int  # The most rounds that one device joins.
    epsilon: float
    metrics: MetricsNoise | None = None  # Times the noise_factor too.
    total_epsilon: float | None = None  # Set if the request limits it.

    @property
    def strategy(self) -> "Strategy":
        return self.mechanism.strategy(**dict(self.parameters))

    @property
    def groups(self) -> int:
        """Round t samples only from group t mod this."""
        return self.strategy.bands or 1 if self.sampling is Sampling.POISSON else 1

    @property
    def sampling_odds(self) -> tuple[int, int]:
        """A device's chance of joining one of its group's rounds is the first in the second."""
        return self.request.max_aggregation_size * self.groups, self.request.population

    @property
    def samples_as_stated(self) -> bool:
        """Whether the server samples. A stored task may count on sampling that its spec never asked for."""
        return self.sampling is Sampling.POISSON and self.request.sampling is Sampling.POISSON

    @property
    def over_budget(self) -> bool:
        limit = self.request.total_target_epsilon or 0
        return self.epsilon > self.request.target_epsilon or (self.total_epsilon or 0) > limit
