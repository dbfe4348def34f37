"""What a spec asks of the accountant, and the mechanism and guarantee that it gets back."""

import dataclasses
import enum

from task_builder.privacy.server_steps import ServerSteps
from task_builder.runtime.accounting.cost import Cost

# The default δ is at most one over this, as in ODP's builder.
ASSUMED_POPULATION = 3_000_000
# Adaptive clipping, with TFF's defaults.
TARGET_UNCLIPPED_QUANTILE = 0.5
CLIP_LEARNING_RATE = 0.2
COUNT_CLIP = 0.5  # A device adds ± this to the count of unclipped updates, or 0 if its update is zero.
# Devices clip to this share below the clip norm, since float32 clipping overshoots by up to 7.4e-6.
CLIP_MARGIN = 2.0**-15
# A noised sum is rounded to the largest power of two that fits this often into the noise's standard deviation.
STEPS_PER_STDDEV = 256
# Float32 squares anything below 1e-19 to zero, so an update could pass a much smaller clip norm unmeasured.
LEAST_CLIP_NORM = 1e-12
# The adaptive tree starts afresh after this many rounds, and then at this period.
FIRST_TREE_ROUNDS = 128
LATER_TREE_ROUNDS = 1024
# With either tree, an update with an element above this multiple of the (initial) clip norm is zeroed.
ZEROING_MULTIPLE = 100
# The server keeps a model-sized vector for each band, so more than this must be asked for.
MOST_CHOSEN_BANDS = 64


class Mechanism(enum.Enum):
    FIXED_GAUSSIAN = enum.auto()
    TREE_AGGREGATION = enum.auto()
    ADAPTIVE_GAUSSIAN = enum.auto()
    ADAPTIVE_TREE = enum.auto()
    BLT = enum.auto()
    BANDED = enum.auto()

    @property
    def adaptive(self) -> bool:
        return self in (Mechanism.ADAPTIVE_GAUSSIAN, Mechanism.ADAPTIVE_TREE)

    @property
    def correlated(self) -> bool:
        """Whether later noise partly cancels earlier noise."""
        return self not in (Mechanism.FIXED_GAUSSIAN, Mechanism.ADAPTIVE_GAUSSIAN)

    @property
    def gains_from_sampling(self) -> bool:
        return self is Mechanism.BANDED or not self.correlated

    def tree_lengths(self, rounds: int) -> tuple[int, ...]:
        """The rounds in each tree, in order. Empty for a mechanism without trees."""
        if self is Mechanism.ADAPTIVE_TREE and rounds > FIRST_TREE_ROUNDS:
            whole, rest = divmod(rounds - FIRST_TREE_ROUNDS, LATER_TREE_ROUNDS)
            return (FIRST_TREE_ROUNDS, *[LATER_TREE_ROUNDS] * whole, *([rest] if rest else []))
        return (rounds,) if self in (Mechanism.TREE_AGGREGATION, Mechanism.ADAPTIVE_TREE) else ()


class Sampling(enum.Enum):
    POISSON = enum.auto()
    NONE = enum.auto()


@dataclasses.dataclass(frozen=True)
class BltBuffers:
    """The strategy matrix is Toeplitz, with c₀ = 1 and cₜ = Σⱼ scales[j] · decays[j]^(t−1).

    The values are exact in float32, with decays in [0, 1] and scales that sum to at most 1.
    """

    decays: tuple[float, ...]
    scales: tuple[float, ...]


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


@dataclasses.dataclass(frozen=True)
class RecordSteps:
    """DP-SGD at each site, which protects a record. All three are public, and none comes from the data."""

    records_per_site: int
    batch_size: int  # Each step draws each record with probability batch_size / records_per_site.
    steps: int  # In a round.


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
    blt: BltBuffers | None = None  # None means fit them.
    metrics: MetricsRequest | None = None  # None means that none are noised beside the updates.
    exact_metrics: bool = False  # Whether any leave participants without noise.
    earlier: Cost = dataclasses.field(default_factory=Cost)  # What earlier tasks have spent.
    total_target_epsilon: float | None = None  # For those and this one together.
    records: RecordSteps | None = None  # None means that the unit is a whole participant.
    bands: int | None = None  # None means choose them.
    band_coefficients: tuple[float, ...] = ()  # Empty means fit them.
    server: ServerSteps = dataclasses.field(default_factory=ServerSteps)
    tuned_for_final_model: bool = False
    servers_sample: bool = False  # Whether every serving target does, when the spec states it.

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
        return self.participations * self.steps_in_a_round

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
    # What is left of it on the update once an adaptive clip has had its share.
    update_noise_multiplier: float
    clipped_count_stddev: float | None  # Set for the adaptive mechanisms.
    blt: BltBuffers | None
    gap: int  # A device that joins round x may next join round x + gap.
    participations: int  # The most rounds that one device joins.
    epsilon: float
    metrics: MetricsNoise | None = None
    total_epsilon: float | None = None  # Set if the request limits it.
    # The first column of BANDED's strategy matrix: non-negative, non-increasing, and of norm at most 1.
    banded: tuple[float, ...] = ()

    @property
    def groups(self) -> int:
        """Round t samples only from group t mod this."""
        return len(self.banded) if self.banded and self.sampling is Sampling.POISSON else 1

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
