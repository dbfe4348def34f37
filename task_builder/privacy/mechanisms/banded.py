"""Banded Toeplitz noise: its sensitivity, its variances, and the coefficients that minimise them.

Choquette-Choo et al. 2023, "(Amplified) Banded Matrix Factorization". The strategy matrix's first column is
c₀ … c_{b−1} and then zeros, with a norm of at most 1. So rounds that are b apart have columns that do not overlap.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import numpy as np
from scipy import linalg, optimize

from task_builder.privacy.accountant import Accountant
from task_builder.privacy.mechanisms import Mechanism
from task_builder.privacy.mechanisms.independent import Strategy, combined
from task_builder.privacy.plan import MOST_CHOSEN_BANDS, Parameters, PrivacyRequest, Sampling
from task_builder.privacy.server_steps import ServerSteps, round_weights

_MOST_FITTED_ROUNDS = 10_000  # A longer task is fitted as one of this length.


@dataclasses.dataclass(frozen=True)
class Banded(Strategy):
    band_coefficients: tuple[float, ...]  # Non-negative and non-increasing.

    @classmethod
    def fitted(cls, request: PrivacyRequest, sampling: Sampling) -> "Banded":
        if given := cls.stated(request.parameters):
            return given
        # Whatever noise is given, the choice is made at the budget.
        bands = request.bands or _best_bands(
            dataclasses.replace(request, noise_multiplier=None, parameters=()), sampling
        )
        return cls(best_coefficients(bands, request.rounds, request.fitted_to))

    @classmethod
    def problems(cls, parameters: Parameters, bands: int) -> Iterator[tuple[str, str, str]]:
        name, help = "band_coefficients", "remove it, and they are fitted to the task"
        column = dict(parameters)[name]
        if bands and bands != len(column):
            yield name, f"has {len(column)} entries, and bands is {bands}", help
        elif math.fsum(value * value for value in column) > 1:
            yield name, "has a norm above 1, which the accounting takes as its limit", help
        elif column[0] < 1e-3 or any(later > first for first, later in itertools.pairwise(column)):
            yield (
                name,
                "must start at 0.001 or more and never rise, or the noise could grow without end",
                help,
            )

    @property
    def bands(self) -> int:
        return len(self.band_coefficients)

    def sensitivity_squared(self, rounds: int, gap: int, participations: int) -> float:
        """An upper bound, which is `participations` if the gap is at least the bands.

        A device's l-th next round is at least l·gap later, and its overlap with this one falls with that distance.
        """
        column = np.array(self.band_coefficients)
        overlaps = np.correlate(column, column, "full")[len(column) - 1 :][gap::gap][: participations - 1]
        return float(participations + 2 * overlaps @ (participations - np.arange(1, len(overlaps) + 1)))

    def why_only_a_bound(self, rounds: int, gap: int, participations: int) -> str:
        return "from the overlap of the rounds that one participant joins" if gap < self.bands else ""

    def round_variances(self, rounds: int) -> np.ndarray:
        return np.cumsum(np.diff(solved(self.band_coefficients, np.ones(rounds)), prepend=0) ** 2)

    def prefix_variances(self, rounds: int) -> np.ndarray:
        return np.cumsum(solved(self.band_coefficients, np.ones(rounds)) ** 2)

    def final_variance(self, rounds: int, server: ServerSteps) -> float:
        response = solved(self.band_coefficients, round_weights(server, rounds)[::-1])
        return float(response @ response)

    @property
    def first_coefficient(self) -> float:
        return self.band_coefficients[0]

    def correlate(self, tf: ModuleType, draw: Any, memory: Any, rounds_done: Any) -> tuple[Any, Any]:
        """The n that solves C·n = c₀·draws. The memory holds the last rounds' n, newest first."""
        first, *later = self.band_coefficients
        factors = tf.constant([each / first for each in later] or [0.0], tf.float64)
        noise = draw - combined(tf, factors[: tf.shape(memory)[0]], memory)
        return noise, tf.concat([[noise], memory[: factors.shape[0] - 1]], 0)

    def matrix(self, rounds: int) -> np.ndarray:
        return linalg.toeplitz(np.pad(self.band_coefficients, (0, rounds))[:rounds], np.zeros(rounds))


def solved(coefficients: tuple[float, ...] | np.ndarray, values: np.ndarray) -> np.ndarray:
    """The strategy matrix's inverse times the values."""
    from scipy import signal  # It takes as long to import as all the rest of SciPy that `check` needs.

    return signal.lfilter([1.0], coefficients, values)


@functools.lru_cache(maxsize=256)
def best_coefficients(bands: int, rounds: int, server: ServerSteps | None) -> tuple[float, ...]:
    """Those that leave the least noise in the last prefix sum or, given its steps, in the server's final model.

    They are non-negative and non-increasing, which keeps the noise's recurrence stable.
    """
    weights = round_weights(server or ServerSteps(), rounds)[::-1]
    weights = weights[np.linspace(0, rounds - 1, min(rounds, _MOST_FITTED_ROUNDS)).round().astype(int)]

    def log_loss_and_gradient(drops: np.ndarray) -> tuple[float, np.ndarray]:
        column = np.cumsum(drops[::-1])[::-1]
        response = solved(column, weights)
        variance, norm = response @ response, column @ column
        # Raising cⱼ lowers the response by its own solution, j rounds later.
        lagged = np.correlate(np.pad(response, (0, bands - 1)), solved(column, response), "valid")
        return np.log(variance * norm), np.cumsum(2 * column / norm - 2 * lagged / variance)

    root = np.cumprod([1, *((2 * j - 1) / (2 * j) for j in range(1, bands))])  # Of the prefix-sum matrix.
    search = optimize.minimize(
        log_loss_and_gradient,
        -np.diff(root, append=0),
        jac=True,
        method="L-BFGS-B",
        bounds=[(1e-6, None)] + [(0, None)] * (bands - 1),
        options={"maxfun": 500, "ftol": 1e-8, "maxcor": 20},
    )
    column = np.cumsum(search.x[::-1])[::-1]
    # Rounded down, to keep the norm within 1 and the spec short.
    return tuple((np.floor(1e8 * column / np.linalg.norm(column) / (1 + 1e-12)) / 1e8).tolist())


@functools.lru_cache(maxsize=16)
def _best_bands(request: PrivacyRequest, sampling: Sampling) -> int:
    """More bands cancel more noise, and gain less from sampling. Fewer than the separation would leave rounds short."""
    most = min(MOST_CHOSEN_BANDS, request.rounds)
    if sampling is Sampling.NONE:
        return min(most, request.gap)
    most = min(most, request.most_groups)

    @functools.cache
    def noise_left(bands: int) -> float:
        strategy = Banded(best_coefficients(bands, request.rounds, request.fitted_to))
        noise = Accountant(request, Mechanism.BANDED, sampling, strategy).calibrated_noise()
        return (noise or math.inf) * math.sqrt(
            strategy.final_variance(request.rounds, request.fitted_to or ServerSteps())
        )

    # The figure has one trough, with small steps where ⌈T/b⌉ changes. So each pass looks closer around the best.
    low, high = min(request.gap, most), most
    while True:
        tried = sorted({round(low * (high / low) ** (step / 6)) for step in range(7)})
        best = tried.index(min(tried, key=noise_left))
        nearer = tried[max(best - 1, 0)], tried[min(best + 1, len(tried) - 1)]
        if nearer[1] - nearer[0] <= 2 or nearer == (low, high):
            return tried[best]
        low, high = nearer
