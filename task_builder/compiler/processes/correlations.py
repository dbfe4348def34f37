"""How a round's noise follows from a fresh draw and from earlier rounds. All is in standard deviations.

A memory has any number of rows, each the shape of the draw. It starts as one row of zeros.
"""

import dataclasses
from collections.abc import Callable

import tensorflow as tf

from task_builder.privacy.plan import FIRST_TREE_ROUNDS, LATER_TREE_ROUNDS, BltBuffers

# From the draw, the memory and the rounds done, to the round's noise and the next memory.
Correlation = Callable[[tf.Tensor, tf.Tensor, tf.Tensor], tuple[tf.Tensor, tf.Tensor]]


@dataclasses.dataclass(frozen=True)
class Blt:
    """Buffered linear Toeplitz noise (McMahan, Xu and Zhang 2024): the n that solves C·n = draws.

    Row j of the memory is Σₛ decays[j]^(t−1−s) · nₛ over s < t. So row t of the equation reads
    nₜ + Σⱼ scales[j] · memory[j] = drawₜ, which gives nₜ without inverting anything.
    """

    buffers: BltBuffers

    def __call__(
        self, draw: tf.Tensor, memory: tf.Tensor, rounds_done: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        noise = draw - _combine(tf.constant(self.buffers.scales, tf.float64), memory)
        return noise, _per_row(tf.constant(self.buffers.decays, tf.float64), memory) * memory + noise


@dataclasses.dataclass(frozen=True)
class Banded:
    """The n that solves C·n = c₀·draws, for a banded Toeplitz C. The memory holds the last rounds' n, newest first."""

    coefficients: tuple[float, ...]

    def __call__(
        self, draw: tf.Tensor, memory: tf.Tensor, rounds_done: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        first, *later = self.coefficients
        factors = tf.constant([each / first for each in later] or [0.0], tf.float64)
        noise = draw - _combine(factors[: tf.shape(memory)[0]], memory)
        return noise, tf.concat([[noise], memory[: factors.shape[0] - 1]], 0)


@dataclasses.dataclass(frozen=True)
class Tree:
    """The change in the noise of a binary tree's prefix sum (arXiv:2103.00039), with Honaker's estimates.

    A node's r is its own draw plus half of each child's r, and its estimate is r / (2 − 2^−height). The memory
    holds r for each node of the prefix sum, lowest first. A round completes one node at each height up to h,
    and only the highest is ever used. So their h + 1 draws are made as one, of the same total variance.
    """

    restarts: bool = False

    def is_last_round(self, rounds_done: tf.Tensor) -> tf.Tensor:
        """Whether a new tree starts after the round that follows these."""
        return tf.equal(self._position(rounds_done + 1), 1)

    def _position(self, rounds_done: tf.Tensor) -> tf.Tensor:
        """Of the next round in its tree, from 1."""
        if not self.restarts:
            return rounds_done + 1
        later = (rounds_done - FIRST_TREE_ROUNDS) % LATER_TREE_ROUNDS
        return tf.where(rounds_done < FIRST_TREE_ROUNDS, rounds_done, later) + 1

    def __call__(
        self, draw: tf.Tensor, memory: tf.Tensor, rounds_done: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        position = self._position(rounds_done)
        merged = _ones_in(tf.bitwise.bitwise_and(position, -position) - 1)  # Its trailing zeros.
        children, heights = memory[:merged], tf.cast(tf.range(merged), tf.float64)
        height = tf.cast(merged, tf.float64)
        node = tf.sqrt((1 - 0.25 ** (height + 1)) * 4 / 3) * draw + _combine(
            0.5 ** (height - heights), children
        )
        noise = node / (2 - 0.5**height) - _combine(1 / (2 - 0.5**heights), children)
        # The limit drops the first row of zeros, and the nodes of an earlier tree.
        return noise, tf.concat([[node], memory[merged : merged + _ones_in(position) - 1]], 0)


def _ones_in(number: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.raw_ops.PopulationCount(x=number), tf.int32)


def _per_row(factors: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    return tf.reshape(factors, [-1] + [1] * (rows.shape.rank - 1))


def _combine(factors: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(_per_row(factors, rows) * rows, axis=0)
