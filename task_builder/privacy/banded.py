"""Banded Toeplitz noise: its sensitivity, its variances, and the coefficients that minimise them.

Choquette-Choo et al. 2023, "(Amplified) Banded Matrix Factorization". The strategy matrix's first column is
c₀ … c_{b−1} and then zeros, with a norm of at most 1. So rounds that are b apart have columns that do not overlap.
"""

import functools
from collections.abc import Sequence

import numpy as np
from scipy import optimize

from task_builder.privacy.server_steps import ServerSteps, round_weights

_MOST_FITTED_ROUNDS = 10_000  # A longer task is fitted as one of this length.


def sensitivity_squared(coefficients: Sequence[float], gap: int, participations: int) -> float:
    """An upper bound, which is `participations` if the gap is at least the bands.

    A device's l-th next round is at least l·gap later, and its overlap with this one falls with that distance.
    """
    column = np.array(coefficients)
    overlaps = np.correlate(column, column, "full")[len(column) - 1 :][gap::gap][: participations - 1]
    return float(participations + 2 * overlaps @ (participations - np.arange(1, len(overlaps) + 1)))


def solved(coefficients: Sequence[float] | np.ndarray, values: np.ndarray) -> np.ndarray:
    """The strategy matrix's inverse times the values."""
    from scipy import signal  # It takes as long to import as all the rest of SciPy that `check` needs.

    return signal.lfilter([1.0], coefficients, values)


def round_variances(coefficients: Sequence[float], rounds: int) -> np.ndarray:
    return np.cumsum(np.diff(solved(coefficients, np.ones(rounds)), prepend=0) ** 2)


def prefix_variances(coefficients: Sequence[float], rounds: int) -> np.ndarray:
    return np.cumsum(solved(coefficients, np.ones(rounds)) ** 2)


def final_variance(coefficients: Sequence[float], rounds: int, server: ServerSteps | None) -> float:
    """In the final model or, without the server's steps, in the last prefix sum."""
    response = solved(coefficients, round_weights(server or ServerSteps(), rounds)[::-1])
    return float(response @ response)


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
