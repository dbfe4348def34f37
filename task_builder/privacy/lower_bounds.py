"""Lower bounds on ε from one run with canaries, each of which was included with probability ½.

`guesses` of the `canaries` were guessed "in" or "out", a number that was fixed beforehand, and `correct` were right.
A bound exceeds the true ε with probability at most SIGNIFICANCE.
"""

from collections.abc import Callable

import numpy as np
from scipy import special

from task_builder.runtime.accounting import gaussian

SIGNIFICANCE = 0.05
_BISECTIONS = 40
_LARGEST = 64.0  # No number of canaries that fits in memory shows so large an ε or μ.


def epsilon_lower_bound(canaries: int, guesses: int, correct: int, delta: float) -> float:
    """Assumes nothing of the mechanism (Steinke, Nasr and Jagielski 2023)."""
    shortfalls = np.arange(correct + 1)

    def is_refuted(epsilon: float) -> bool:
        # Entry i is P[W ≥ correct − i], where W counts the right guesses that randomized response allows.
        tails = special.bdtrc(correct - shortfalls - 1, guesses, special.expit(epsilon))
        slope = np.max((tails[1:] - tails[0]) / shortfalls[1:], initial=0)
        return bool(tails[0] + 2 * canaries * delta * slope <= SIGNIFICANCE)

    return _largest(is_refuted)


def gaussian_epsilon_lower_bound(canaries: int, guesses: int, correct: int, delta: float) -> float:
    """Tighter, but only if the privacy curve is a Gaussian's (Mahloujifar, Melis and Chaudhuri 2024)."""

    def is_refuted(mu: float) -> bool:
        # Were this many right guesses likely enough, the curve would force these shares of right and wrong ones.
        right, wrong = (SIGNIFICANCE * count / canaries for count in (correct, guesses - correct))
        for fewer in reversed(range(correct)):
            forced = float(special.ndtr(special.ndtri(right) - mu))
            if forced <= wrong or right + wrong > guesses / canaries:
                break
            right, wrong = right + fewer / (guesses - fewer) * (forced - wrong), forced
        return right + wrong > guesses / canaries

    mu = _largest(is_refuted)
    return gaussian.epsilon(mu, delta) if mu else 0.0


def _largest(is_refuted: Callable[[float], bool]) -> float:
    low, high = 0.0, _LARGEST
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if is_refuted(middle) else (low, middle)
    return low
