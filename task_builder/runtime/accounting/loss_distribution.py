"""Privacy loss distributions on a grid, and the ε of their composition.

Every approximation errs upwards. dp-accounting does the same job, and is this module's oracle in the tests,
but it takes a second to import and its fixed grid takes minutes and gigabytes on ordinary specs.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy import fft, optimize, special

MAX_TRANSFORM_SIZE = 2**21
# The share of the tilted distribution that may lie beyond either end of the transform's window.
_OUTSIDE_WINDOW = 1e-14


@dataclasses.dataclass(frozen=True)
class LossDistribution:
    """One round's privacy loss: (first + i) · step with probability exp(log_masses[i])."""

    step: float
    first: int
    log_masses: np.ndarray

    @functools.cached_property
    def losses(self) -> np.ndarray:
        return (self.first + np.arange(len(self.log_masses))) * self.step

    def log_moment(self, tilt: float) -> float:
        terms = self.log_masses + tilt * self.losses
        largest = terms.max()
        # The floor keeps exp away from subnormal numbers, which are slow.
        return float(largest + math.log(np.exp(np.maximum(terms - largest, -100)).sum()))


def sampled_gaussian_range(noise: float, probability: float, log_tail: float) -> tuple[float, float]:
    """Losses between which all but 3·exp(log_tail) of the mass lies, with the device or without it."""
    reach = -special.ndtri_exp(log_tail)
    sampled_reach = -special.ndtri_exp(min(log_tail - math.log(probability), math.log(0.5)))

    def loss(output: float) -> float:
        log_ratio = output / noise - 0.5 / noise**2
        if abs(log_ratio) < 1:
            return math.log1p(probability * math.expm1(log_ratio))
        return float(np.logaddexp(math.log1p(-probability), math.log(probability) + log_ratio))

    return loss(-reach), loss(max(reach, 1 / noise + sampled_reach))


def sampled_gaussian(
    noise: float, probability: float, loss_range: tuple[float, float], step: float
) -> tuple[LossDistribution, LossDistribution]:
    """The losses from removing a device and from adding one, leaving out the mass beyond `loss_range`.

    The outputs whose loss lies between two grid points are split between those points so that their mass is
    kept both with the device and without it. Merging them again gives the real mechanism, so the split one
    is no more private (Doroshenko et al. 2022, "Connect the Dots").
    """
    first = math.floor(loss_range[0] / step)
    losses = np.arange(first, math.ceil(loss_range[1] / step) + 1) * step
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        # The likelihood ratio of a sampled round at each grid point is 1 + excess.
        excess = np.expm1(losses) / probability
        log_ratio = np.where(losses < 500, np.log1p(np.maximum(excess, -1)), losses - math.log(probability))
        edges = noise * log_ratio + 0.5 / noise
        absent, sampled = _log_normal_masses(edges), _log_normal_masses(edges - 1 / noise)
        present = np.logaddexp(math.log1p(-probability) + absent, math.log(probability) + sampled)

        surplus = np.exp(sampled - present) - np.exp(absent + log_ratio[:-1] - present)
        if excess[0] < -1:  # The grid starts below the least possible loss.
            surplus[0] -= (1 + excess[0]) * np.exp(absent[0] - present[0])
        present_up = np.clip(np.nan_to_num(probability * surplus / -math.expm1(-step), nan=1), 0, 1)
        absent_up = np.clip(np.nan_to_num(present_up * np.exp(present - absent - losses[1:])), 0, 1)
        return (
            LossDistribution(step, first, _split(present, present_up)),
            LossDistribution(step, -(first + len(losses) - 1), _split(absent, absent_up)[::-1]),
        )


def gaussian_range(mu: float, log_tail: float) -> tuple[float, float]:
    """Losses between which all but 2·exp(log_tail) of an unsampled Gaussian's mass lies."""
    reach = -special.ndtri_exp(log_tail) * mu
    return mu * mu / 2 - reach, mu * mu / 2 + reach


def gaussian(mu: float, loss_range: tuple[float, float], step: float) -> LossDistribution:
    """The same split for an unsampled Gaussian, whose loss is the same for removing and for adding."""
    first = math.floor(loss_range[0] / step)
    losses = np.arange(first, math.ceil(loss_range[1] / step) + 1) * step
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        edges = losses / mu + mu / 2
        absent, present = _log_normal_masses(edges), _log_normal_masses(edges - mu)
        share_up = np.expm1(losses[:-1] + absent - present) / math.expm1(-step)
        return LossDistribution(step, first, _split(present, np.clip(np.nan_to_num(share_up, nan=1), 0, 1)))


def _log_normal_masses(edges: np.ndarray) -> np.ndarray:
    """The log of the standard normal's mass between neighbouring edges, accurate in both tails."""
    tail = special.log_ndtr(-np.abs(edges))
    larger, smaller = np.maximum(tail[:-1], tail[1:]), np.minimum(tail[:-1], tail[1:])
    masses = larger + np.log(-np.expm1(smaller - larger))
    middle = (edges[:-1] < 0) & (edges[1:] > 0)
    masses[middle] = np.log1p(-np.exp(larger[middle]) - np.exp(smaller[middle]))
    return np.where(np.isnan(masses), -np.inf, masses)


def _split(log_masses: np.ndarray, share_up: np.ndarray) -> np.ndarray:
    down = np.append(log_masses + np.log1p(-share_up), -np.inf)
    return np.logaddexp(down, np.append(-np.inf, log_masses + np.log(share_up)))


class Composition:
    """The sum of independent losses on one grid, at one δ. A part is a distribution and how often it occurs."""

    def __init__(self, parts: Sequence[tuple[LossDistribution, int]], log_delta: float) -> None:
        self._parts = parts
        self._step = parts[0][0].step
        self._count = sum(count for _, count in parts)
        self._log_delta = log_delta
        self._tilt, bound = self._minimise(self._renyi_epsilon)
        self.renyi_bound = max(bound, 0.0)  # Looser than `epsilon`, but needs no transform.

    def epsilon(self) -> float | None:
        """An upper bound on ε, or None when the transform would pass MAX_TRANSFORM_SIZE.

        The distribution is tilted by e^(tilt · loss) first. That moves the tail which decides ε to the
        middle, where the transform's round-off does not swamp a small δ.
        """
        step, tilt = self._step, self._tilt
        log_moment = self._log_moment(tilt)
        start = math.floor(-self._tilted_reach(-1, log_moment) / step)
        width = math.ceil(self._tilted_reach(1, log_moment) / step) - start + 2
        if width > MAX_TRANSFORM_SIZE:
            return None
        masses, round_off = self._tilted_sum(start, width)

        distances = np.arange(len(masses)) * step
        weights = np.exp(-tilt * distances) * -np.expm1(-distances)
        slack = _OUTSIDE_WINDOW * weights.max() + round_off * math.sqrt(np.sum(weights**2))

        def log_delta_at(index: int) -> float:
            tilted_delta = np.sum(masses[index:] * weights[: len(masses) - index]) + slack
            return log_moment - tilt * (start + index) * step + math.log(tilted_delta)

        low, high = max(0, -start), len(masses) - 1
        if low >= high or slack == 0 or log_delta_at(high) > self._log_delta:
            return self.renyi_bound
        if log_delta_at(low) <= self._log_delta:
            return min((start + low) * step, self.renyi_bound)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if log_delta_at(middle) > self._log_delta else (low, middle)
        # δ is convex in e^ε, so the chord between the two grid points lies above it.
        above = log_delta_at(low)
        short = 1 - math.expm1(self._log_delta - above) / math.expm1(log_delta_at(high) - above)
        back = math.log1p(min(short, 1 - 1e-9) * math.expm1(-step))
        return min((start + high) * step + back, self.renyi_bound)

    def _tilted_sum(self, start: int, width: int) -> tuple[np.ndarray, float]:
        """The tilted sum's masses from grid point `start` on, and an L2 allowance for their round-off.

        Mass beyond the window wraps round into it, which can only raise δ.
        """
        size = fft.next_fast_len(width, real=True)
        product = np.ones(size // 2 + 1, complex)
        for part, count in self._parts:
            tilted = np.exp(part.log_masses + self._tilt * part.losses - part.log_moment(self._tilt))
            spectrum = fft.rfft(np.bincount(np.arange(len(tilted)) % size, tilted, size))
            # Most frequencies vanish in a high power, and complex powers are slow.
            live = np.abs(spectrum) > math.exp(-100 / count)
            product[~live] = 0
            product[live] *= spectrum[live] ** count
        first = sum(count * part.first for part, count in self._parts)
        masses = np.roll(fft.irfft(product, size), (first - start) % size)
        round_off = 4 * np.finfo(float).eps * (self._count + math.log2(size)) * math.sqrt(np.sum(masses**2))
        return np.maximum(masses, 0), float(round_off)

    def _log_moment(self, tilt: float) -> float:
        return sum(count * part.log_moment(tilt) for part, count in self._parts)

    def _renyi_epsilon(self, tilt: float) -> float:
        """ε from the Rényi divergence of order 1 + tilt (Canonne, Kamath and Steinke 2020)."""
        log_moment = self._log_moment(tilt) + self._count * 1e-15
        return (log_moment - self._log_delta - math.log1p(tilt)) / tilt - math.log1p(1 / tilt)

    def _tilted_reach(self, sign: int, log_moment: float) -> float:
        """A Chernoff bound: sign × the tilted sum passes it with probability below _OUTSIDE_WINDOW."""

        def reach(order: float) -> float:
            growth = self._log_moment(self._tilt + sign * order) - log_moment
            return (growth - math.log(_OUTSIDE_WINDOW)) / order

        return self._minimise(reach)[1]

    def _minimise(self, bound: Callable[[float], float]) -> tuple[float, float]:
        """The best order for a bound that holds at every positive order, and the bound there."""
        spread = sum((part.losses[-1] - part.losses[0]) * math.sqrt(count) for part, count in self._parts)
        orders = math.log(1e-3 / spread), math.log(30 / self._step)
        best = optimize.minimize_scalar(
            lambda log_order: bound(math.exp(log_order)), bounds=orders, options={"xatol": 0.005}
        )
        return math.exp(best.x), float(best.fun)
