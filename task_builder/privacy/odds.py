"""A guarantee as the odds of the best possible test of whether someone's data was used."""

import dataclasses
import math

from scipy import special

from task_builder.runtime.accounting.cost import Cost

FALSE_ALARMS = 0.01
_HALVINGS, _SMALLER_DELTAS = 7, 6


@dataclasses.dataclass(frozen=True)
class Odds:
    """Upper bounds."""

    best_guess: float  # The chance of being right, where either answer is equally likely.
    most_found: float  # The true positive rate, at a false positive rate of FALSE_ALARMS.
    false_alarms: float = FALSE_ALARMS


def odds_of(cost: Cost) -> Odds:
    """Exact without sampling (Dong, Roth and Su 2019). With it, each point of the accountant's curve gives a bound."""
    mu = math.hypot(cost.mu, *(math.sqrt(each.times) / each.noise_multiplier for each in cost.sampled))
    guesses, found = [float(special.ndtr(mu / 2))], [float(special.ndtr(mu + special.ndtri(FALSE_ALARMS)))]
    for epsilon, delta in _curve(cost) if cost.sampled else ():
        shrunk = math.exp(-epsilon)
        guesses.append((1 + delta * shrunk) / (1 + shrunk))
        found.append(math.exp(min(epsilon, 50)) * FALSE_ALARMS + delta)
    return Odds(min(guesses), min(found))


def _curve(cost: Cost) -> list[tuple[float, float]]:
    """Points near the δ at which ε reaches 0, which bounds a guess, and some below it."""
    low, high, points = 0.0, 1.0, []
    for _ in range(_HALVINGS):
        points.append((epsilon := cost.epsilon(delta := (low + high) / 2), delta))
        low, high = (delta, high) if epsilon > 0 else (low, delta)
    smaller = (high / 2**step for step in range(1, _SMALLER_DELTAS + 1))
    return [*points, *((cost.epsilon(delta), delta) for delta in smaller)]
