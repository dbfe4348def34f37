"""The statistics of the audit, and its lower bounds on ε.

Each statistic is in standard errors, and is near 0 for a bundle that is as its report says.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy import special

from task_builder.runtime.accounting import gaussian

LIMIT = 6.0  # Chance alone passes it less than once in a million times.
FEWEST_LATTICE_PAIRS = 40  # With these, a lattice gives about 9.
_LATTICE = 2**23
_LARGEST_MU = 1e12  # Stands for no noise at all.
SIGNIFICANCE = 0.05
_BISECTIONS = 40
_LARGEST = 64.0  # No number of canaries that fits in memory shows so large an ε or μ.


def lattice_signal(draws: np.ndarray) -> tuple[float, int]:
    """Also returns how many pairs it rests on. TensorFlow's float32 pairs have exp(−r²/2) on a lattice of 2⁻²³."""
    squares = np.square(draws[: draws.size // 2 * 2], dtype=np.float64).reshape(-1, 2).sum(axis=1)
    # Further out than the lattice's first point, every phase is 0 whatever the noise.
    far = squares[(squares > 9) & (squares < 2 * math.log(_LATTICE))]
    phases = np.cos(2 * np.pi * _LATTICE * np.exp(-far / 2))
    return float(phases.sum() * math.sqrt(2 / max(far.size, 1))), far.size


def shortfall(draws: np.ndarray) -> float:
    """How far the standard deviation is below 1."""
    return (1 - root_mean_square(draws)) * math.sqrt(2 * draws.size)


def repetition(draws: np.ndarray) -> tuple[float, float]:
    """The correlation of each round's draws with the next round's: in standard errors, and as it is."""
    products = draws[:-1] * draws[1:]
    scale = root_mean_square(draws[:-1]) * root_mean_square(draws[1:])
    correlation = float(products.mean()) / scale if scale else 0.0
    return abs(correlation) * math.sqrt(products.size), correlation


def standardized(scores: np.ndarray, included: np.ndarray) -> np.ndarray:
    """In standard deviations of the canaries that were left out. The mean of the others then estimates μ."""
    spread = max(root_mean_square(scores[~included]), root_mean_square(scores) / _LARGEST_MU)
    return scores / (spread or 1)


def mu_error(mu: float, included: np.ndarray) -> float:
    """The standard error of that estimate."""
    return math.sqrt(1 / included.sum() + mu**2 / (2 * (~included).sum()))


def right_guesses(scores: np.ndarray, included: np.ndarray, guesses: int) -> int:
    """Half of the guesses say "in" for the highest scores, and half say "out" for the lowest."""
    ranked = included[np.argsort(scores, kind="stable")]
    return int(ranked[-guesses // 2 :].sum() + (~ranked[: guesses // 2]).sum())


def detection_curve(scores: np.ndarray, included: np.ndarray) -> tuple[tuple[int, float], ...]:
    """For each percentage of the left-out canaries that pass a threshold, the percentage of the included that do."""
    thresholds = np.quantile(scores[~included], np.linspace(1, 0, 101))
    return tuple((at, 100 * float(np.mean(scores[included] > each))) for at, each in enumerate(thresholds))


def root_mean_square(values: np.ndarray) -> float:
    return math.sqrt(np.square(values).mean()) if values.size else 0.0


def epsilon_lower_bound(canaries: int, guesses: int, correct: int, delta: float) -> float:
    """Assumes nothing of the mechanism (Steinke, Nasr and Jagielski 2023).

    Each canary was included with probability ½. `guesses` of them, a number fixed beforehand, were guessed "in" or
    "out", and `correct` were right. The bound exceeds the true ε with probability at most SIGNIFICANCE.
    """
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
