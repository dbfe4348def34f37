"""How much noise a plan puts on the sum of a round's updates, per coordinate and in clip norms.

For an adaptive clip, these hold while the clip norm keeps one value.
"""

import math

import numpy as np

from task_builder.privacy import banded, blt, tree
from task_builder.privacy.accountant import Accountant
from task_builder.privacy.plan import PrivacyPlan
from task_builder.privacy.server_steps import round_weights


def round_stddevs(plan: PrivacyPlan) -> np.ndarray:
    """Entry t is the standard deviation of the noise in round t's sum, counting from 0."""
    rounds = plan.request.rounds
    if plan.blt:
        variances = blt.round_variances(plan.blt, rounds)
    elif plan.banded:
        variances = banded.round_variances(plan.banded, rounds)
    elif lengths := plan.mechanism.tree_lengths(rounds):
        variances = tree.round_variances(lengths)
    else:
        variances = np.ones(rounds)
    return plan.update_noise_multiplier * np.sqrt(variances)


def prefix_stddevs(plan: PrivacyPlan) -> np.ndarray:
    """Entry t is the standard deviation of the noise in the total of rounds 0 to t."""
    return plan.update_noise_multiplier * np.sqrt(_prefix_variances(plan))


def final_model_stddev(plan: PrivacyPlan) -> float:
    """What the server's momentum and schedule leave in the last model, at a server learning rate of 1."""
    request = plan.request
    weights = round_weights(request.server, request.rounds)
    if plan.blt:
        variance = blt.final_variance(plan.blt, weights)
    elif plan.banded:
        variance = banded.final_variance(plan.banded, request.rounds, request.server)
    elif lengths := plan.mechanism.tree_lengths(request.rounds):
        variance = tree.final_variance(lengths, weights)
    else:
        variance = float(weights @ weights)
    return plan.update_noise_multiplier * math.sqrt(variance)


def ranking_stddev(plan: PrivacyPlan) -> float:
    """The noise that the request wants least of."""
    return final_model_stddev(plan) if plan.request.tuned_for_final_model else prefix_stddevs(plan).max()


def max_loss(plan: PrivacyPlan) -> float:
    """The sensitivity times the largest prefix sum's standard deviation, at a multiplier of 1."""
    return math.sqrt(Accountant.for_plan(plan).sensitivity_squared() * _prefix_variances(plan).max())


def _prefix_variances(plan: PrivacyPlan) -> np.ndarray:
    rounds = plan.request.rounds
    if plan.blt:
        return blt.prefix_variances(plan.blt, rounds)
    if plan.banded:
        return banded.prefix_variances(plan.banded, rounds)
    if lengths := plan.mechanism.tree_lengths(rounds):
        return tree.prefix_variances(lengths)
    return np.arange(1.0, rounds + 1)
