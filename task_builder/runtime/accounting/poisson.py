"""ε for rounds of a Poisson-sampled Gaussian, under add/remove adjacency."""

import bisect
import functools
import math
from collections.abc import Sequence

from scipy import special

from . import gaussian, loss_distribution
from .cost import Cost, Sampled

# Outside these multipliers the grid's arithmetic loses its precision.
_LEAST_GRID_NOISE = 1e-3
_MOST_GRID_NOISE = 1e7
# The share of δ that pays for the tails cut off each round's losses.
_TAIL_SHARE = 1e-4
_FIRST_GRID_SIZE = 256
_MAX_GRID_SIZE = 2**18
# Refining stops once a grid four times finer lowers ε by less than this share.
_SETTLED = 1e-3


def chance_of_joining(probability: float, rounds: int) -> float:
    """The chance that a device is sampled at least once."""
    return 1.0 if probability == 1 else -math.expm1(rounds * math.log1p(-probability))


@functools.lru_cache(maxsize=256)
def epsilon(noise: float, probability: float, rounds: int, delta: float, unsampled_mu: float = 0.0) -> float:
    """An upper bound on ε, which depends on nothing but the arguments.

    `unsampled_mu` is that of one more Gaussian mechanism, which every device joins.
    """
    bound = gaussian.epsilon(math.hypot(math.sqrt(rounds) / noise, unsampled_mu), delta)
    if probability == 1:
        return bound
    total_variation = probability * math.erf(1 / noise / math.sqrt(8))
    if chance_of_joining(total_variation, rounds) + math.erf(unsampled_mu / math.sqrt(8)) <= delta:
        return 0.0
    bound = min(bound, _epsilon_if_sample_were_public(noise, probability, rounds, delta, unsampled_mu))
    if noise < _LEAST_GRID_NOISE:
        return bound
    return min(bound, _epsilon_on_grids([Sampled(noise, probability, rounds)], delta, unsampled_mu))


@functools.lru_cache(maxsize=256)
def composed_epsilon(cost: Cost, delta: float) -> float:
    """The same for any number of sampled mechanisms."""
    if not cost.sampled:
        return gaussian.epsilon(cost.mu, delta) if cost.mu else 0.0
    if len(cost.sampled) == 1:
        return epsilon(*cost.sampled[0], delta, cost.mu)

    def unsampled_mu(parts: Sequence[Sampled]) -> float:
        return math.hypot(cost.mu, *(math.sqrt(part.times) / part.noise_multiplier for part in parts))

    # What no grid can hold is counted as if it were not sampled.
    whole = [p for p in cost.sampled if p.probability == 1 or p.noise_multiplier < _LEAST_GRID_NOISE]
    if whole:
        return composed_epsilon(
            Cost(unsampled_mu(whole), tuple(p for p in cost.sampled if p not in whole)), delta
        )
    return min(
        gaussian.epsilon(unsampled_mu(cost.sampled), delta), _epsilon_on_grids(cost.sampled, delta, cost.mu)
    )


def _epsilon_if_sample_were_public(
    noise: float, probability: float, rounds: int, delta: float, unsampled_mu: float
) -> float:
    """Spends most of δ on the device joining unusually many rounds. Nearly tight when the noise is tiny."""
    if delta < 1e-290:  # The binomial tail would underflow.
        return math.inf
    joined = bisect.bisect_left(
        range(rounds), True, key=lambda count: special.bdtrc(count, rounds, probability) <= 0.98 * delta
    )
    return gaussian.epsilon(math.hypot(math.sqrt(joined) / noise, unsampled_mu), 0.01 * delta)


def _epsilon_on_grids(parts: Sequence[Sampled], delta: float, unsampled_mu: float) -> float:
    """Each grid gives an upper bound. Refine until the bound settles or the work reaches its limit."""
    # More noise is post-processing, so a bound for less noise holds too.
    parts = [part._replace(noise_multiplier=min(part.noise_multiplier, _MOST_GRID_NOISE)) for part in parts]
    rounds = sum(part.times for part in parts)
    log_tail = math.log(delta) + math.log(_TAIL_SHARE / (3 * (rounds + (unsampled_mu > 0))))
    log_delta = math.log(delta) + math.log1p(-_TAIL_SHARE)
    ranges = [loss_distribution.sampled_gaussian_range(z, q, log_tail) for z, q, _ in parts]
    widths = [high - low for low, high in ranges]
    step = 2.0 ** math.floor(math.log2(min(widths) / _FIRST_GRID_SIZE))
    unsampled_range = loss_distribution.gaussian_range(unsampled_mu, log_tail)
    span = max(*widths, unsampled_range[1] - unsampled_range[0])
    step = max(step, 2.0 ** math.ceil(math.log2(4 * span / _MAX_GRID_SIZE)))
    best = math.inf
    while span / step <= _MAX_GRID_SIZE:
        unsampled = (
            [(loss_distribution.gaussian(unsampled_mu, unsampled_range, step), 1)] if unsampled_mu else []
        )
        removing, adding = [], []
        for (noise, probability, times), loss_range in zip(parts, ranges, strict=True):
            removed, added = loss_distribution.sampled_gaussian(noise, probability, loss_range, step)
            removing.append((removed, times))
            adding.append((added, times))
        found, refinable = _composed(loss_distribution.Composition([*removing, *unsampled], log_delta))
        # Adding a device seldom costs more than removing one, and two cheap bounds often show that.
        adding_limit = math.inf if unsampled else -sum(times * math.log1p(-q) for _, q, times in parts)
        if adding_limit > found:
            composition = loss_distribution.Composition([*adding, *unsampled], log_delta)
            if composition.renyi_bound > found:
                found = max(found, min(adding_limit, _composed(composition)[0]))
        settled = found >= best * (1 - _SETTLED)
        best = min(best, found)
        if settled or not refinable:
            break
        step /= 4
    return best


def _composed(composition: loss_distribution.Composition) -> tuple[float, bool]:
    """The best bound within the work limit, and whether the transform was within it."""
    found = composition.epsilon()
    return (composition.renyi_bound, False) if found is None else (found, True)
