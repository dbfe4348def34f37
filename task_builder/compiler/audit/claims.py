"""What the accountant has counted in a round, for the audit to hold the graphs against."""

import dataclasses
from collections.abc import Mapping

from task_builder.compiler.audit.dataflow import METRICS, STATE, WEIGHTS
from task_builder.compiler.processes.record_gradients import GRADIENT, STATISTICS
from task_builder.frontend.task import Task, Training
from task_builder.privacy.noise import round_stddevs
from task_builder.privacy.plan import COUNT_CLIP, PrivacyPlan


@dataclasses.dataclass(frozen=True)
class NoisySumClaim:
    """In the first round."""

    bound: float
    stddev: float


@dataclasses.dataclass(frozen=True)
class Claims:
    # By the furthest that the sum reaches: the update's is WEIGHTS, the count's STATE, and the statistics' METRICS.
    sums: Mapping[str, NoisySumClaim]
    only_noised_values: bool


def training_claims(training: Training, statistics_bound: float) -> Claims | None:
    if not (plan := training.privacy):
        return None
    clip = plan.request.clip_norm
    sums = {WEIGHTS: NoisySumClaim(clip, clip * float(round_stddevs(plan)[0]))}
    if plan.clipped_count_stddev:
        sums[STATE] = NoisySumClaim(COUNT_CLIP, plan.clipped_count_stddev)
    if plan.metrics:
        sums[METRICS] = NoisySumClaim(statistics_bound, statistics_bound * plan.metrics.training)
    return Claims(sums, only_noised_values=not training.sends_exact_values)


def step_claims(plan: PrivacyPlan, statistics_bound: float, *, training: bool) -> dict[str, NoisySumClaim]:
    """For each private step at a site."""
    clip = plan.request.clip_norm
    sums = {GRADIENT: NoisySumClaim(clip, clip * plan.noise_multiplier)} if training else {}
    if noise := plan.metrics and (plan.metrics.training if training else plan.metrics.evaluation):
        sums[STATISTICS] = NoisySumClaim(statistics_bound, statistics_bound * noise)
    return sums


def evaluation_claims(task: Task, statistics_bound: float) -> Claims | None:
    plan = task.plan_with_noised_metrics
    if not (plan and plan.metrics and plan.metrics.evaluation):
        return None
    claim = NoisySumClaim(statistics_bound, statistics_bound * plan.metrics.evaluation)
    return Claims({METRICS: claim}, only_noised_values=True)
