"""All that the audit knows of each mechanism: its strategy matrix, and the rounds that reveal the most.

It is written from the mechanisms' definitions, and shares no code with the graphs that it tests.
"""

import dataclasses
import itertools

import numpy as np
from scipy import linalg

from task_builder.privacy.plan import PrivacyPlan


@dataclasses.dataclass(frozen=True)
class Attack:
    """Both have an entry for each round."""

    joins: np.ndarray  # 1 where an included canary takes part, and otherwise 0.
    weights: np.ndarray  # Of the released sums, in a canary's score.

    @property
    def sensitivity(self) -> float:
        """In clip norms, for the weights that `best_attack` gives."""
        return float(np.sqrt(self.joins @ self.weights))


def strategy_matrix(plan: PrivacyPlan, rounds: int) -> np.ndarray:
    """Lower-triangular. It turns the noise of the first `rounds` sums back into independent draws."""
    if lengths := plan.mechanism.tree_lengths(rounds):
        return linalg.block_diag(*map(_tree_strategy, lengths))
    column = np.zeros(rounds)
    column[0] = 1
    if plan.blt:
        column[1:] = np.power(plan.blt.decays, np.arange(rounds - 1)[:, None]) @ plan.blt.scales
    if plan.banded:
        column[: len(plan.banded)] = plan.banded[:rounds]
    return linalg.toeplitz(column, np.zeros(rounds))


def best_attack(plan: PrivacyPlan, rounds: int) -> Attack:
    """Rounds 0, b, 2b and so on are the worst for a Toeplitz matrix. A tree may give more away at a wider step."""
    matrix = strategy_matrix(plan, rounds)
    steps, starts = [max(plan.gap, plan.groups)], [0]
    if lengths := plan.mechanism.tree_lengths(rounds):
        steps.append(1 << (plan.gap - 1).bit_length())
        starts += itertools.accumulate(lengths[:-1])
    schedules = [
        np.isin(np.arange(rounds), range(start, rounds, step)[: plan.participations]).astype(float)
        for start in starts
        for step in steps
    ]
    joins = max(schedules, key=lambda schedule: float(np.linalg.norm(matrix @ schedule)))
    return Attack(joins, matrix.T @ (matrix @ joins))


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
