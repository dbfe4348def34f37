"""ε for rounds of a Poisson-sampled Gaussian, under add/remove adjacency."""

import bisect
import functools
import math

from scipy import special

from task_builder.privacy import gaussian, loss_distribution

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
    # More noise is post-processing, so a bound for less noise holds too.
    return min(
        bound, _epsilon_on_grids(min(noise, _MOST_GRID_NOISE), probability, rounds, delta, unsampled_mu)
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


def _epsilon_on_grids(
    noise: float, probability: float, rounds: int, delta: float, unsampled_mu: float
) -> float:
    """Each grid gives an upper bound. Refine until the bound settles or the work reaches its limit."""
    log_tail = math.log(delta) + math.log(_TAIL_SHARE / (3 * (rounds + (unsampled_mu > 0))))
    log_delta = math.log(delta) + math.log1p(-_TAIL_SHARE)
    low, high = loss_distribution.sampled_gaussian_range(noise, probability, log_tail)
    step = 2.0 ** math.floor(math.log2((high - low) / _FIRST_GRID_SIZE))
    unsampled_range = loss_distribution.gaussian_range(unsampled_mu, log_tail)
    span = max(high - low, unsampled_range[1] - unsampled_range[0])
    step = max(step, 2.0 ** math.ceil(math.log2(4 * span / _MAX_GRID_SIZE)))
    best = math.inf
    while span / step <= _MAX_GRID_SIZE:
        unsampled = (
            [(loss_distribution.gaussian(unsampled_mu, unsampled_range, step), 1)] if unsampled_mu else []
        )
        removing, adding = loss_distribution.sampled_gaussian(noise, probability, (low, high), step)
        found, refinable = _composed(
            loss_distribution.Composition([(removing, rounds), *unsampled], log_delta)
        )
        # Adding a device seldom costs more than removing one, and two cheap bounds often show that.
        adding_limit = math.inf if unsampled else -rounds * math.log1p(-probability)
        if adding_limit > found:
            composition = loss_distribution.Composition([(adding, rounds), *unsampled], log_delta)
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
