"""How much of each round's noise the server's optimizer leaves in the final model."""

import dataclasses
import enum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np


class Decay(enum.Enum):
    CONSTANT = enum.auto()
    COSINE = enum.auto()
    EXPONENTIAL = enum.auto()


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The factor on the server's learning rate in round t, counted from 0.

    While t < warmup_rounds it is (t + 1) / warmup_rounds. Then, with
    p = min((t - warmup_rounds) / decay_rounds, 1), it is f + (1 - f)(1 + cos πp)/2 for COSINE and
    f^p for EXPONENTIAL, where f is final_fraction.
    """

    warmup_rounds: int = 0
    decay: Decay = Decay.CONSTANT
    decay_rounds: int = 1
    final_fraction: float = 1.0


@dataclasses.dataclass(frozen=True)
class ServerSteps:
    """As SGD at a learning rate of 1. With the defaults, the final model is the last prefix sum."""

    momentum: float = 0.0
    schedule: Schedule = Schedule()


def round_weights(server: ServerSteps, rounds: int) -> "np.ndarray":
    """Entry t is what round t's sum counts for in the final model: Σ over s ≥ t of rate(s) · momentum^(s − t)."""
    import numpy as np  # A spec with a syntax error should not have to wait for it.

    schedule, index = server.schedule, np.arange(rounds)
    progress = np.clip((index - schedule.warmup_rounds) / schedule.decay_rounds, 0, 1)
    final = schedule.final_fraction
    weights = {
        Decay.CONSTANT: np.ones(rounds),
        Decay.COSINE: final + (1 - final) * (1 + np.cos(np.pi * progress)) / 2,
        Decay.EXPONENTIAL: final**progress,
    }[schedule.decay]
    weights = np.where(index < schedule.warmup_rounds, (index + 1) / max(schedule.warmup_rounds, 1), weights)
    span = 1
    while span < rounds:  # Each pass doubles the rounds that an entry has gathered.
        weights[:-span] += server.momentum**span * weights[span:]
        span *= 2
    return weights
