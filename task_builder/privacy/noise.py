"""How much noise a plan puts on the sum of a round's updates, per coordinate and in clip norms.

For an adaptive clip, these hold while the clip norm keeps one value.
"""

import math

import numpy as np

from task_builder.privacy.accountant import Accountant
from task_builder.privacy.plan import PrivacyPlan


def round_stddevs(plan: PrivacyPlan) -> np.ndarray:
    """Entry t is the standard deviation of the noise in round t's sum, counting from 0."""
    return plan.update_noise_multiplier * np.sqrt(plan.strategy.round_variances(plan.request.rounds))


def prefix_stddevs(plan: PrivacyPlan) -> np.ndarray:
    """Entry t is the standard deviation of the noise in the total of rounds 0 to t."""
    return plan.update_noise_multiplier * np.sqrt(plan.strategy.prefix_variances(plan.request.rounds))


def final_model_stddev(plan: PrivacyPlan) -> float:
    """What the server's momentum and schedule leave in the last model, at a server learning rate of 1."""
    variance = plan.strategy.final_variance(plan.request.rounds, plan.request.server)
    return plan.update_noise_multiplier * math.sqrt(variance)


def ranking_stddev(plan: PrivacyPlan) -> float:
    """The noise that the request wants least of."""
    return final_model_stddev(plan) if plan.request.tuned_for_final_model else prefix_stddevs(plan).max()


def max_loss(plan: PrivacyPlan) -> float:
    """The sensitivity times the largest prefix sum's standard deviation, at a multiplier of 1."""
    return math.sqrt(
        Accountant.for_plan(plan).sensitivity_squared()
        * plan.strategy.prefix_variances(plan.request.rounds).max()
    )
