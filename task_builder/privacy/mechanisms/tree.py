"""Tree aggregation: its sensitivity, and the noise that it leaves.

arXiv:2103.00039, "Practical and Private (Deep) Learning without Sampling or Shuffling". Every complete
node of a binary tree over the rounds is noised once.
"""

import dataclasses
import functools
from types import ModuleType
from typing import Any

import numpy as np
from scipy import linalg

from task_builder.privacy.mechanisms import FIRST_TREE_ROUNDS, LATER_TREE_ROUNDS
from task_builder.privacy.mechanisms.independent import Strategy, combined
from task_builder.privacy.server_steps import ServerSteps, round_weights

# The exact search's work grows with the square of the participations, and with the restarts.
_ALWAYS_EXACT_ROUNDS = 2048
_MAX_EXACT_PARTICIPATIONS = 128
_MAX_EXACT_TREES = 12


@dataclasses.dataclass(frozen=True)
class Tree(Strategy):
    zeroes_above = 100

    def trees(self, rounds: int) -> tuple[int, ...]:
        return (rounds,)

    def sensitivity_squared(self, rounds: int, gap: int, participations: int) -> float:
        return sensitivity_squared(self.trees(rounds), gap, participations)

    def why_only_a_bound(self, rounds: int, gap: int, participations: int) -> str:
        return "" if is_exact(self.trees(rounds), participations) else "taken level by level"

    def round_variances(self, rounds: int) -> np.ndarray:
        return round_variances(self.trees(rounds))

    def prefix_variances(self, rounds: int) -> np.ndarray:
        return prefix_variances(self.trees(rounds))

    def final_variance(self, rounds: int, server: ServerSteps) -> float:
        by_tree = np.split(round_weights(server, rounds), np.cumsum(self.trees(rounds))[:-1])
        return sum(map(_weighted_variance, by_tree))

    def _position(self, tf: ModuleType, rounds_done: Any) -> Any:
        """Of the next round in its tree, from 1."""
        return rounds_done + 1

    def ends_a_tree(self, tf: ModuleType, rounds_done: Any) -> Any:
        return tf.equal(self._position(tf, rounds_done + 1), 1)

    def correlate(self, tf: ModuleType, draw: Any, memory: Any, rounds_done: Any) -> tuple[Any, Any]:
        """The change in the noise of the prefix sum, with Honaker's estimates.

        A node's r is its own draw plus half of each child's r, and its estimate is r / (2 − 2^−height). The memory
        holds r for each node of the prefix sum, lowest first. A round completes one node at each height up to h,
        and only the highest is ever used. So their h + 1 draws are made as one, of the same total variance.
        """

        def ones_in(number: Any) -> Any:
            return tf.cast(tf.raw_ops.PopulationCount(x=number), tf.int32)

        position = self._position(tf, rounds_done)
        merged = ones_in(tf.bitwise.bitwise_and(position, -position) - 1)  # Its trailing zeros.
        children, heights = memory[:merged], tf.cast(tf.range(merged), tf.float64)
        height = tf.cast(merged, tf.float64)
        node = tf.sqrt((1 - 0.25 ** (height + 1)) * 4 / 3) * draw + combined(
            tf, 0.5 ** (height - heights), children
        )
        noise = node / (2 - 0.5**height) - combined(tf, 1 / (2 - 0.5**heights), children)
        # The limit drops the first row of zeros, and the nodes of an earlier tree.
        return noise, tf.concat([[node], memory[merged : merged + ones_in(position) - 1]], 0)

    def matrix(self, rounds: int) -> np.ndarray:
        return linalg.block_diag(*map(_tree_strategy, self.trees(rounds)))


@dataclasses.dataclass(frozen=True)
class RestartingTree(Tree):
    def trees(self, rounds: int) -> tuple[int, ...]:
        whole, rest = divmod(max(rounds - FIRST_TREE_ROUNDS, 0), LATER_TREE_ROUNDS)
        return (min(rounds, FIRST_TREE_ROUNDS), *[LATER_TREE_ROUNDS] * whole, *([rest] if rest else []))

    def _position(self, tf: ModuleType, rounds_done: Any) -> Any:
        later = (rounds_done - FIRST_TREE_ROUNDS) % LATER_TREE_ROUNDS
        return tf.where(rounds_done < FIRST_TREE_ROUNDS, rounds_done, later) + 1


def is_exact(lengths: tuple[int, ...], participations: int) -> bool:
    """Whether the exact search is affordable.

    More rounds or participations never turn this back on, so they never lower the sensitivity.
    """
    return sum(lengths) <= _ALWAYS_EXACT_ROUNDS or (
        participations <= _MAX_EXACT_PARTICIPATIONS and len(lengths) <= _MAX_EXACT_TREES
    )


@functools.lru_cache(maxsize=64)
def sensitivity_squared(lengths: tuple[int, ...], gap: int, participations: int) -> int:
    """The most that Σ over nodes of (participations under the node)² can be, or else a bound on it."""
    gap = min(gap, sum(lengths))
    participations = min(participations, -(-sum(lengths) // gap))
    # With every round joined, each level has its worst pattern at once, so the bound is exact.
    if participations < sum(lengths) and is_exact(lengths, participations):
        return _Search(gap, participations).best_score(lengths)
    return bound_by_levels(lengths, gap, participations)


def bound_by_levels(lengths: tuple[int, ...], gap: int, participations: int) -> int:
    """An upper bound, which lets each level of the trees have its own worst pattern: the fullest nodes."""
    total = 0
    for height in range(max(lengths).bit_length()):
        nodes = sum(length >> height for length in lengths)
        capacity = -(-(1 << height) // gap)
        full, rest = divmod(min(participations, nodes * capacity), capacity)
        total += full * capacity**2 + rest**2
    return total


@dataclasses.dataclass(frozen=True)
class _Patterns:
    """The families of participation patterns in a stretch of rounds that no other family beats.

    Entry i has count[i] ≥ 1 participations and scores score[i]. It can wait out up to wait[i] rounds that are
    blocked on entry. With e blocked on entry, it leaves this many blocked on exit:
    max(spill[i], e + count[i]·gap − rounds).
    """

    rounds: int
    count: np.ndarray
    score: np.ndarray
    wait: np.ndarray
    spill: np.ndarray


class _Search:
    """An exact dynamic programme: a tree joins two halves, and a run of rounds joins its trees."""

    def __init__(self, gap: int, participations: int) -> None:
        self._gap = gap
        self._participations = participations
        self._trees: dict[int, _Patterns] = {}

    def best_score(self, lengths: tuple[int, ...]) -> int:
        return int(functools.reduce(self._join, map(self._forest, lengths)).score.max())

    def _forest(self, length: int) -> _Patterns:
        heights = [height for height in reversed(range(length.bit_length())) if length >> height & 1]
        return functools.reduce(self._join, map(self._tree, heights))

    def _tree(self, height: int) -> _Patterns:
        if height not in self._trees:
            rounds = 1 << height
            if rounds <= self._gap:  # One participation fits, and scores the same wherever it is.
                only = np.array([[1], [height + 1], [rounds - 1], [self._gap - rounds]])
                self._trees[height] = _Patterns(rounds, *only)
            else:
                halves = self._join(self._tree(height - 1), self._tree(height - 1))
                self._trees[height] = dataclasses.replace(halves, score=halves.score + halves.count**2)
        return self._trees[height]

    def _join(self, left: _Patterns, right: _Patterns) -> _Patterns:
        gap = self._gap
        i, j = np.nonzero(
            (left.spill[:, None] <= right.wait) & (left.count[:, None] + right.count <= self._participations)
        )
        # Each column lists the patterns that use both sides, then the left alone, then the right alone.
        count = [left.count[i] + right.count[j], left.count, right.count]
        score = [left.score[i] + right.score[j], left.score, right.score]
        wait = [
            np.minimum(left.wait[i], left.rounds + right.wait[j] - left.count[i] * gap),
            left.wait,
            np.minimum(left.rounds + right.wait, gap - 1),
        ]
        spill = [
            np.maximum(right.spill[j], left.spill[i] + right.count[j] * gap - right.rounds),
            np.maximum(left.spill - right.rounds, 0),
            right.spill,
        ]
        return _unbeaten(
            _Patterns(left.rounds + right.rounds, *map(np.concatenate, (count, score, wait, spill)))
        )


def _unbeaten(patterns: _Patterns) -> _Patterns:
    """Drops a family if another of its count waits as long, spills as little and scores as much."""
    count = patterns.count
    row = _rank_within_count(count, patterns.wait.max() - patterns.wait)
    column = _rank_within_count(count, patterns.spill)
    # best[count, row, column] is the top score at that cell or before it. Row 0 and column 0 stay empty.
    best = np.zeros((count.max() + 1, row.max() + 1, column.max() + 1), np.int64)
    cell = np.ravel_multi_index((count, row, column), best.shape)
    np.maximum.at(best.reshape(-1), cell, patterns.score)
    best = np.maximum.accumulate(np.maximum.accumulate(best, axis=1), axis=2).reshape(-1)
    beaten = np.maximum(best[cell - 1], best[cell - (column.max() + 1)]) >= patterns.score
    kept = np.flatnonzero(~beaten & (best[cell] == patterns.score))
    kept = kept[np.unique(cell[kept], return_index=True)[1]]
    return _Patterns(
        patterns.rounds, count[kept], patterns.score[kept], patterns.wait[kept], patterns.spill[kept]
    )


def _rank_within_count(count: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Numbers the distinct non-negative values of each count in ascending order, from 1."""
    span = values.max() + 1
    keys, rank = np.unique(count * span + values, return_inverse=True)
    return rank - np.searchsorted(keys, np.arange(count.max() + 1) * span)[count] + 1


def _node_variance(height: int) -> float:
    """Of a node's estimate, which also draws on the nodes below it (Honaker 2015)."""
    return 1 / (2 - 0.5**height)


def prefix_variances(lengths: tuple[int, ...]) -> np.ndarray:
    """The variance of the noise in each running total, when each node's draw has variance 1."""
    done = np.arange(1, max(lengths) + 1)
    within = np.zeros(len(done))
    for height in range(max(lengths).bit_length()):
        within += (done >> height & 1) * _node_variance(height)
    # A restart keeps the noise of the trees before it.
    earlier = np.cumsum([0.0, *(within[length - 1] for length in lengths[:-1])])
    return np.concatenate([kept + within[:length] for kept, length in zip(earlier, lengths, strict=True)])


def round_variances(lengths: tuple[int, ...]) -> np.ndarray:
    """The same for each round alone, which adds the node it completes and takes back one per lower level."""
    within = np.zeros(max(lengths))
    for height in range(max(lengths).bit_length()):
        taken_back = sum(map(_node_variance, range(height)))
        covariance = (1 - 0.5**height) * _node_variance(height)
        within[(1 << height) - 1 :: 1 << height] = _node_variance(height) + taken_back - 2 * covariance
    return np.concatenate([within[:length] for length in lengths])


def _weighted_variance(weights: np.ndarray) -> float:
    """For one tree. A node's draw counts through its own estimate, and for half as much as its parent's draw."""
    rounds, variance, of_parents = len(weights), 0.0, np.zeros(0)
    from_round = np.concatenate([weights, np.zeros(2 * rounds)])
    for height in reversed(range(rounds.bit_length())):
        size = 1 << height
        last_rounds = np.arange(size - 1, rounds, size)
        # A left child is in the prefix sums from its last round until its parent's, and a right child in none.
        of_draws = (from_round[last_rounds] - from_round[last_rounds + size]) * _node_variance(height)
        of_draws[1::2] = 0
        of_draws[: 2 * len(of_parents)] += np.repeat(of_parents, 2) / 2
        variance, of_parents = variance + of_draws @ of_draws, of_draws
    return float(variance)


def _tree_strategy(rounds: int) -> np.ndarray:
    """A server releases only its estimates of the prefix sums, so the matrix whitens those, not all the nodes.

    An estimate weighs a node's draw by 2^−depth below the prefix's node that holds it (Honaker 2015).
    """
    done = np.arange(1, rounds + 1)
    covariance = np.zeros((rounds, rounds))
    for height in range(rounds.bit_length()):
        ends = np.arange(1, (rounds >> height) + 1) << height  # Of the nodes of this height.
        # A node lies under the prefix's node at the highest bit in which the two counts of rounds differ.
        top = np.frexp(done[:, None] ^ (ends - 1))[1] - 1
        shares = np.where(ends <= done[:, None], 0.5 ** (top - height) / (2 - 0.5 ** np.maximum(top, 0)), 0)
        by_round = np.diff(shares, axis=0, prepend=0)
        covariance += by_round @ by_round.T
    return linalg.solve_triangular(np.linalg.cholesky(covariance), np.eye(rounds), lower=True)
