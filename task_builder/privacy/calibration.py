"""From a target ε to the least noise multiplier that meets it."""

import functools
import math
from collections.abc import Callable

from scipy import optimize

from task_builder.privacy.figures import round_up

LEAST_NOISE = 1e-9
MOST_NOISE = 1e9
# The answer is short enough to be written into a spec, where it gives the same ε.
_DIGITS = 6


def least_noise(epsilon_of: Callable[[float], float], target: float, guess: float = 1.0) -> float | None:
    """A multiplier for which `epsilon_of` was seen to meet the target, or None if MOST_NOISE does not."""

    def multiplier(log_noise: float) -> float:
        return min(max(round_up(math.exp(log_noise), _DIGITS), LEAST_NOISE), MOST_NOISE)

    @functools.cache
    def excess(noise: float) -> float:
        """Positive when the noise is too small. Logarithmic, so that it is close to linear in log noise."""
        found = epsilon_of(noise)
        size = abs(math.log(max(found, target * 1e-3, 5e-324)) - math.log(target))
        if found > target:
            return size + 1e-300
        passing.append(noise)
        return -size

    passing: list[float] = []
    near = math.log(min(max(guess, LEAST_NOISE), MOST_NOISE))
    too_small = excess(multiplier(near)) > 0
    stride = 0.2 if too_small else -0.2
    while (excess(multiplier(near + stride)) > 0) == too_small:
        if multiplier(near + stride) in (LEAST_NOISE, MOST_NOISE):
            return min(passing, default=None)
        near, stride = near + stride, stride * 2
    optimize.brentq(lambda log_noise: excess(multiplier(log_noise)), near, near + stride, xtol=1e-5)
    return min(passing)
