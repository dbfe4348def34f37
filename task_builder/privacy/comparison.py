"""The mechanisms side by side, each calibrated to one request's budget."""

from collections.abc import Iterable

from task_builder.privacy import noise
from task_builder.privacy.accountant import Accountant
from task_builder.privacy.plan import MOST_CHOSEN_BANDS, Mechanism, PrivacyPlan, PrivacyRequest, Sampling

Choice = tuple[Mechanism, Sampling]


def automatic_choices(request: PrivacyRequest) -> list[Choice]:
    """What AUTO picks from, simplest first. It counts on sampling only when the spec states it."""
    choices = [(Mechanism.FIXED_GAUSSIAN, Sampling.NONE)]
    if request.sampling is Sampling.POISSON:
        choices.append((Mechanism.FIXED_GAUSSIAN, Sampling.POISSON))
    # When a device may join every round, no correlated noise beats independent noise.
    if request.participations < request.rounds:
        choices += [(Mechanism.TREE_AGGREGATION, Sampling.NONE), (Mechanism.BLT, Sampling.NONE)]
    # A device that must rest for longer than the groups take to come around would leave its group's rounds short.
    bands = request.bands or min(MOST_CHOSEN_BANDS, request.most_groups, request.rounds)
    if request.sampling is Sampling.POISSON and request.servers_sample and bands >= max(request.gap, 2):
        choices.append((Mechanism.BANDED, Sampling.POISSON))
    return choices


def compare(request: PrivacyRequest, choices: Iterable[Choice]) -> list[PrivacyPlan]:
    """A plan for each choice that can meet the budget, least noise first, ties in order."""
    plans = []
    for mechanism, sampling in dict.fromkeys(choices):
        accountant = Accountant.for_request(request, mechanism, sampling)
        if (multiplier := accountant.calibrated_noise()) and (plan := accountant.plan(multiplier)):
            plans.append(plan)
    return sorted(plans, key=noise.ranking_stddev)
