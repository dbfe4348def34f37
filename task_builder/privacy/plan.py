"""What a spec asks of the accountant, and the mechanism and guarantee that it gets back."""

import dataclasses
import enum

# The population that Poisson sampling draws from when the spec gives none, as in ODP's builder.
ASSUMED_POPULATION = 3_000_000
# Adaptive clipping, with TFF's defaults.
TARGET_UNCLIPPED_QUANTILE = 0.5
CLIP_LEARNING_RATE = 0.2
# The adaptive tree starts afresh after this many rounds, and then at this period.
FIRST_TREE_ROUNDS = 128
LATER_TREE_ROUNDS = 1024
# With either tree, an update with an element above this multiple of the (initial) clip norm is zeroed.
ZEROING_MULTIPLE = 100


class Mechanism(enum.Enum):
    FIXED_GAUSSIAN = enum.auto()
    TREE_AGGREGATION = enum.auto()
    ADAPTIVE_GAUSSIAN = enum.auto()
    ADAPTIVE_TREE = enum.auto()
    BLT = enum.auto()


class Sampling(enum.Enum):
    POISSON = enum.auto()
    NONE = enum.auto()


@dataclasses.dataclass(frozen=True)
class PrivacyRequest:
    """Each value is in range. None means that the spec is silent."""

    mechanism: Mechanism | None  # None is AUTO.
    rounds: int
    minimum_separation: int
    max_participations: int | None
    sampling: Sampling | None
    population_size: int | None
    report_goal: int
    max_aggregation_size: int
    target_epsilon: float
    delta: float
    noise_multiplier: float | None  # None means calibrate.
    clip_norm: float  # The initial one, if it adapts.
    clipped_count_stddev: float | None


@dataclasses.dataclass(frozen=True)
class BltBuffers:
    """The strategy matrix is Toeplitz, with c₀ = 1 and cₜ = Σⱼ scales[j] · decays[j]^(t−1)."""

    decays: tuple[float, ...]
    scales: tuple[float, ...]


@dataclasses.dataclass(frozen=True)
class PrivacyPlan:
    """A mechanism together with the guarantee that it gives."""

    request: PrivacyRequest
    mechanism: Mechanism
    sampling: Sampling
    noise_multiplier: float  # The total, which the guarantee rests on.
    update_noise_multiplier: float  # What is left of it on the update once an adaptive clip has had its share.
    clipped_count_stddev: float | None  # Set for the adaptive mechanisms.
    blt: BltBuffers | None
    gap: int  # A device that joins round x may next join round x + gap.
    participations: int  # The most rounds that one device joins.
    epsilon: float
