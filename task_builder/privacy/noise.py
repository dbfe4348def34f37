"""How much noise a plan puts on the sum of a round's updates, per coordinate and in clip norms.

For an adaptive clip, these hold while the clip norm keeps one value.
"""

import math

import numpy as np

from task_builder.privacy import blt, tree
from task_builder.privacy.accountant import Accountant
from task_builder.privacy.plan import PrivacyPlan


def round_stddevs(plan: PrivacyPlan) -> np.ndarray:
    """Entry t is the standard deviation of the noise in round t's sum, counting from 0."""
    rounds = plan.request.rounds
    if plan.blt:
        variances = blt.round_variances(plan.blt, rounds)
    elif lengths := plan.mechanism.tree_lengths(rounds):
        variances = tree.round_variances(lengths)
    else:
        variances = np.ones(rounds)
    return plan.update_noise_multiplier * np.sqrt(variances)


def prefix_stddevs(plan: PrivacyPlan) -> np.ndarray:
    """Entry t is the standard deviation of the noise in the total of rounds 0 to t."""
    return plan.update_noise_multiplier * np.sqrt(_prefix_variances(plan))


def max_loss(plan: PrivacyPlan) -> float:
    """The sensitivity times the largest prefix sum's standard deviation, at a multiplier of 1."""
    return math.sqrt(Accountant.for_plan(plan).sensitivity_squared() * _prefix_variances(plan).max())


def _prefix_variances(plan: PrivacyPlan) -> np.ndarray:
    rounds = plan.request.rounds
    if plan.blt:
        return blt.prefix_variances(plan.blt, rounds)
    if lengths := plan.mechanism.tree_lengths(rounds):
        return tree.prefix_variances(lengths)
    return np.arange(1.0, rounds + 1)
