"""Requests and plans for tests. The defaults are those of ODP's sample spec, with the sampling that ODP assumes."""

import dataclasses

from task_builder.privacy.mechanisms import Mechanism
from task_builder.privacy.plan import PrivacyRequest, Sampling
from task_builder.privacy.planner import plan_privacy

ODP_SAMPLE = PrivacyRequest(
    mechanism=Mechanism.FIXED_GAUSSIAN,
    rounds=1000,
    minimum_separation=0,
    max_participations=None,
    sampling=Sampling.POISSON,
    population_size=3_000_000,
    report_goal=2,
    max_aggregation_size=2,
    target_epsilon=10.0,
    delta=1 / 3_000_000,
    noise_multiplier=None,
    clip_norm=0.1,
    clipped_count_stddev=None,
)


def request(**changes):
    mechanism = changes.get("mechanism", ODP_SAMPLE.mechanism)
    if not (mechanism and mechanism.gains_from_sampling):
        changes.setdefault("sampling", Sampling.NONE)
    return dataclasses.replace(ODP_SAMPLE, **changes)


def planned(**changes):
    plan, diagnostics = plan_privacy(request(**changes), allow_overspend=True)
    assert plan, diagnostics
    return plan
