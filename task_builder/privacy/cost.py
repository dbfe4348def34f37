"""What tasks spend, in a form that adds up. An ε does not: two tasks at ε = 3 can spend 4.45."""

import collections
import dataclasses
import math
from typing import NamedTuple


class Sampled(NamedTuple):
    """A Poisson-sampled Gaussian mechanism, and how often it runs."""

    noise_multiplier: float
    probability: float
    times: int


@dataclasses.dataclass(frozen=True)
class Cost:
    mu: float = 0.0  # Of all that counts on no sampling, as one Gaussian mechanism.
    sampled: tuple[Sampled, ...] = ()

    def __add__(self, other: "Cost") -> "Cost":
        counts: collections.Counter[tuple[float, float]] = collections.Counter()
        for noise, probability, count in (*self.sampled, *other.sampled):
            counts[noise, probability] += count
        sampled = tuple(Sampled(*mechanism, count) for mechanism, count in sorted(counts.items()))
        return Cost(math.hypot(self.mu, other.mu), sampled)
