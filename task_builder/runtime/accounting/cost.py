"""What tasks spend, in a form that adds up. An ε does not: two tasks at ε = 3 can spend 4.45."""

import collections
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

# This share of δ is kept back for draws so far out that they lose precision. See `Accountant.covers_tails`.
TAIL_SHARE = 1e-9
ROUNDING_SLACK = 1 + 1e-9  # For rounding, where a budget is checked: δ = 1e-5 fits three times into 3e-5.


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

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Cost":
        """The inverse of dataclasses.asdict. Raises ValueError for figures that no task has."""
        sampled = tuple(Sampled(float(z), float(q), int(times)) for z, q, times in fields["sampled"])
        if not (fields["mu"] >= 0 and all(z > 0 and 0 < q <= 1 and times > 0 for z, q, times in sampled)):
            raise ValueError("a cost is out of range")
        return cls(float(fields["mu"]), sampled)

    def epsilon(self, delta: float) -> float:
        from .poisson import composed_epsilon

        return composed_epsilon(self, delta * (1 - TAIL_SHARE))

    def room(self, epsilon: float, delta: float) -> float:
        """The largest ε, taken alone, of a Gaussian mechanism that can be added within `epsilon`. It errs downwards."""
        fits, too_much = 0.0, 1 + math.sqrt(2 * epsilon)
        while (self + Cost(too_much)).epsilon(delta) <= epsilon:
            too_much *= 2
        for _ in range(24):
            mu = (fits + too_much) / 2
            fits, too_much = (mu, too_much) if (self + Cost(mu)).epsilon(delta) <= epsilon else (fits, mu)
        return Cost(fits).epsilon(delta)
