"""One party's noise for a round, in whole steps. The root and the keyholder each have their own.

It is that of privacy/mechanisms/, in NumPy, since neither may leave it to a graph that the other could choose.
"""

import math
import os
from collections.abc import Callable

import numpy as np

from ..device.terms import PhaseTerms, SecureAggregation
from ..normals import standard_normals
from .masks import WORD

# From a draw, the memory and the rounds done, to the round's noise and the next memory. A memory starts with no rows.
_Step = Callable[..., tuple[np.ndarray, np.ndarray]]


def _independent(draw: np.ndarray, memory: np.ndarray, rounds_done: int) -> tuple[np.ndarray, np.ndarray]:
    return draw, memory


def _blt(
    draw: np.ndarray,
    memory: np.ndarray,
    rounds_done: int,
    blt_decays: tuple[float, ...],
    blt_scales: tuple[float, ...],
) -> tuple[np.ndarray, np.ndarray]:
    buffers = memory if rounds_done else np.zeros((len(blt_decays), draw.size))
    noise = draw - np.array(blt_scales) @ buffers
    return noise, np.array(blt_decays)[:, None] * buffers + noise


def _banded(
    draw: np.ndarray, memory: np.ndarray, rounds_done: int, band_coefficients: tuple[float, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """The memory is the last rounds' noise, newest first."""
    first, *later = band_coefficients
    noise = (draw - np.array(later[: len(memory)]) @ memory) / first
    return noise, np.vstack([noise, memory])[: len(later)]


def _tree(draw: np.ndarray, memory: np.ndarray, rounds_done: int) -> tuple[np.ndarray, np.ndarray]:
    """The memory has the nodes of the prefix sum, lowest first. `Tree.correlate` explains the weights."""
    position = rounds_done + 1
    height = (position & -position).bit_length() - 1
    children, heights = memory[:height], np.arange(height)
    node = math.sqrt((1 - 0.25 ** (height + 1)) * 4 / 3) * draw + 0.5 ** (height - heights) @ children
    noise = node / (2 - 0.5**height) - 1 / (2 - 0.5**heights) @ children
    return noise, np.vstack([node, memory[height:]])


CORRELATIONS: dict[str, _Step] = {
    "FIXED_GAUSSIAN": _independent,
    "TREE_AGGREGATION": _tree,
    "BLT": _blt,
    "BANDED": _banded,
}


def round_noise(
    secure: SecureAggregation, phase: PhaseTerms, memory: np.ndarray | None, rounds_done: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the noise for a whole upload, modulo 2³², and the memory for the next round."""
    runs, kept = [], np.zeros((0, 0))
    for bound in phase.bounds:
        assert bound.step and bound.stddev
        noise = standard_normals(bound.size, os.urandom)
        if bound.is_correlated:
            if rounds_done and (memory is None or memory.shape[1:] != noise.shape):
                raise ValueError("the noise of the earlier rounds is lost")
            before = memory if rounds_done else np.zeros((0, bound.size))
            noise, kept = CORRELATIONS[secure.mechanism](noise, before, rounds_done, **secure.parameters)
        runs.append(np.rint(noise * (bound.stddev / bound.step)).astype(np.int64).astype(WORD))
    return np.concatenate(runs), kept
