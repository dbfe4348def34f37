"""Buffered linear Toeplitz noise: its sensitivity, its variances, and the buffers that minimise them.

McMahan, Xu and Zhang 2024, "A Hassle-free Algorithm for Private Learning in Practice". Multiplying by the
strategy matrix or its inverse is a linear recurrence on the buffers, so a sum of squares over T rounds takes
log T small matrix products.
"""

import array
import dataclasses
import functools
import math
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg, optimize

from task_builder.privacy.mechanisms.independent import Strategy, combined, per_row
from task_builder.privacy.plan import Parameters, PrivacyRequest, Sampling
from task_builder.privacy.server_steps import ServerSteps, round_weights

BUFFERS = 4


@dataclasses.dataclass(frozen=True)
class Blt(Strategy):
    """The strategy matrix is Toeplitz, with c₀ = 1 and cₜ = Σⱼ blt_scales[j] · blt_decays[j]^(t−1).

    The values are exact in float32, with decays in [0, 1] and scales that sum to at most 1.
    """

    blt_decays: tuple[float, ...]
    blt_scales: tuple[float, ...]

    @classmethod
    def fitted(cls, request: PrivacyRequest, sampling: Sampling) -> "Blt":
        if given := cls.stated(request.parameters):
            return cls(*map(_in_float32, (given.blt_decays, given.blt_scales)))
        return best_buffers(request.rounds, request.gap, request.participations, request.fitted_to)

    @classmethod
    def problems(cls, parameters: Parameters, bands: int) -> Iterator[tuple[str, str, str]]:
        decays, scales = (
            _in_float32(dict(parameters).get(name, ())) for name in ("blt_decays", "blt_scales")
        )
        help = "remove both fields, and they are fitted to the task"
        if len(decays) != len(scales):
            yield "blt_scales", f"has {len(scales)} entries, and blt_decays has {len(decays)}", help
        elif sum(scales) > 1:
            yield "blt_scales", "adds up to more than 1, for which no sensitivity is known", help

    def sensitivity_squared(self, rounds: int, gap: int, participations: int) -> float:
        """The squared norm of the sum of columns 0, gap, 2·gap and so on, which is the worst pattern."""
        decays, scales = np.array(self.blt_decays), np.array(self.blt_scales)
        if not (np.all((decays >= 0) & (decays <= 1) & (scales >= 0)) and scales.sum() <= 1):
            raise ValueError(
                f"the worst pattern is known only for non-negative, non-increasing coefficients: {self}"
            )
        return float(_sensitivity_squared(decays, scales, rounds, gap, participations))

    def round_variances(self, rounds: int) -> np.ndarray:
        return np.cumsum(_inverse_coefficients(self, rounds) ** 2)

    def prefix_variances(self, rounds: int) -> np.ndarray:
        return np.cumsum(np.cumsum(_inverse_coefficients(self, rounds)) ** 2)

    def final_variance(self, rounds: int, server: ServerSteps) -> float:
        return _weighted_variance(self, round_weights(server, rounds))

    def correlate(self, tf: ModuleType, draw: Any, memory: Any, rounds_done: Any) -> tuple[Any, Any]:
        """The n that solves C·n = draws.

        Row j of the memory is Σₛ decays[j]^(t−1−s) · nₛ over s < t. So row t of the equation reads
        nₜ + Σⱼ scales[j] · memory[j] = drawₜ, which gives nₜ without inverting anything.
        """
        noise = draw - combined(tf, tf.constant(self.blt_scales, tf.float64), memory)
        return noise, per_row(tf, tf.constant(self.blt_decays, tf.float64), memory) * memory + noise

    def matrix(self, rounds: int) -> np.ndarray:
        later = np.power(self.blt_decays, np.arange(rounds - 1)[:, None]) @ self.blt_scales
        return linalg.toeplitz([1, *later], np.zeros(rounds))


def _in_float32(values: tuple[float, ...]) -> tuple[float, ...]:
    return tuple(array.array("f", values))


class _Stretch(NamedTuple):
    """Rounds of a recurrence whose state x is the buffers, then a constant 1. Leading axes are a batch."""

    transition: np.ndarray  # The state after them is transition @ x.
    squares: np.ndarray  # Their outputs' squares sum to x @ squares @ x.


def _join(first: _Stretch, second: _Stretch) -> _Stretch:
    carried = first.transition.swapaxes(-1, -2) @ second.squares @ first.transition
    return _Stretch(second.transition @ first.transition, first.squares + carried)


def _repeat(stretch: _Stretch, times: int) -> _Stretch:
    """One or more copies end to end, by doubling."""
    result = stretch
    for digit in f"{times:b}"[1:]:
        result = _join(result, result)
        if digit == "1":
            result = _join(result, stretch)
    return result


def _round(decays: np.ndarray, output: np.ndarray, added: np.ndarray) -> _Stretch:
    """A round that outputs output @ x, decays the buffers and adds added @ x to each."""
    size = decays.shape[-1] + 1
    transition = np.eye(size) * _with_constant(decays, 1)[..., None, :]
    transition[..., :-1, :] += added[..., None, :]
    return _Stretch(transition, output[..., :, None] * output[..., None, :])


def _with_constant(values: np.ndarray, constant: float) -> np.ndarray:
    return np.concatenate([values, np.full((*values.shape[:-1], 1), constant)], axis=-1)


def _sensitivity_squared(
    decays: np.ndarray, scales: np.ndarray, rounds: int, gap: int, participations: int
) -> np.ndarray:
    nothing = np.zeros_like(scales)
    joins = _round(decays, _with_constant(scales, 1), _with_constant(nothing, 1))
    rests = _round(decays, _with_constant(scales, 0), _with_constant(nothing, 0))

    def visit(length: int) -> _Stretch:
        return joins if length == 1 else _join(joins, _repeat(rests, length - 1))

    earlier = min(participations - 1, (rounds - 1) // gap)
    whole = visit(rounds - earlier * gap)
    if earlier:
        whole = _join(_repeat(visit(gap), earlier), whole)
    return whole.squares[..., -1, -1]


def _last_prefix_variance(decays: np.ndarray, scales: np.ndarray, rounds: int) -> np.ndarray:
    output = _with_constant(-scales, 1)
    return _repeat(_round(decays, output, output), rounds).squares[..., -1, -1]


def _inverse_coefficients(buffers: Blt, rounds: int) -> np.ndarray:
    """The first column of the strategy matrix's inverse, which is a BLT too."""
    roots = np.sqrt(buffers.blt_scales)
    decays, vectors = np.linalg.eigh(np.diag(buffers.blt_decays) - np.outer(roots, roots))
    coefficients = np.zeros(rounds)
    coefficients[0] = 1
    for decay, scale in zip(decays, (roots @ vectors) ** 2, strict=True):
        # Stop where the powers no longer matter: subnormal numbers are slow.
        length = min(rounds - 1, math.ceil(80 / max(1 - abs(decay), 1e-12)))
        coefficients[1 : length + 1] -= scale * decay ** np.arange(length)
    return coefficients


def _weighted_variance(buffers: Blt, weights: np.ndarray) -> float:
    """Of the rounds' noise, added up with these weights."""
    size = 1 << (2 * len(weights)).bit_length()
    spectrum = np.fft.rfft(_inverse_coefficients(buffers, len(weights)), size) * np.fft.rfft(
        weights[::-1], size
    )
    return float(np.sum(np.fft.irfft(spectrum, size)[: len(weights)] ** 2))


def _decays_and_scales(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Any parameters give decays in [0, 1] and positive scales that sum to less than 1."""
    weights = np.exp(parameters[..., BUFFERS:])
    return np.exp(-np.exp(parameters[..., :BUFFERS])), weights / (1 + weights.sum(axis=-1, keepdims=True))


@functools.lru_cache(maxsize=64)
def best_buffers(rounds: int, gap: int, participations: int, server: ServerSteps | None = None) -> Blt:
    """The buffers with the least max loss that a local search finds or, given the server's steps, the least noise in
    its final model."""
    weights = round_weights(server, rounds) if server and server != ServerSteps() else None

    def variances(decays: np.ndarray, scales: np.ndarray) -> np.ndarray:
        if weights is None:
            return _last_prefix_variance(decays, scales, rounds)
        return np.array(
            [_weighted_variance(Blt(*each), weights) for each in zip(decays, scales, strict=True)]
        )

    nudge = 1e-5
    nudges = nudge * np.concatenate([np.zeros((1, 2 * BUFFERS)), np.eye(2 * BUFFERS), -np.eye(2 * BUFFERS)])

    def log_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        decays, scales = _decays_and_scales(parameters + nudges)
        sensitivity = _sensitivity_squared(decays, scales, rounds, gap, participations)
        losses = np.log(sensitivity * variances(decays, scales))
        raised, lowered = losses[1:].reshape(2, -1)
        return losses[0], (raised - lowered) / (2 * nudge)

    # Start with memories from one round to all of them, weighted like the prefix-sum matrix's square root.
    log_rates = np.linspace(-math.log(rounds + 1), -0.5, BUFFERS)
    search = optimize.minimize(
        log_loss_and_gradient,
        np.concatenate([log_rates, 0.5 * log_rates - 0.5]),
        jac=True,
        method="L-BFGS-B",
        bounds=[(-25, 3)] * BUFFERS + [(-25, 8)] * BUFFERS,
        options={"maxfun": 400, "ftol": 1e-9, "maxcor": 20},
    )
    # The aggregator computes in float32. Account for the numbers that it will really use.
    decays, scales = (tuple(values.astype(np.float32).tolist()) for values in _decays_and_scales(search.x))
    return Blt(decays, scales)
