"""The tensorflow-privacy query that carries out each mechanism."""

import collections
import dataclasses
from typing import Any, NamedTuple

import tensorflow as tf
import tensorflow_privacy as tfp

from task_builder.compiler.processes.noisy_sum import NoisySum
from task_builder.privacy import plan as constants
from task_builder.privacy.mechanisms.independent import Strategy
from task_builder.privacy.plan import COUNT_CLIP, PrivacyPlan


class _Parts(NamedTuple):
    """Of an adaptive query's state, parameters or record."""

    sum_state: Any
    quantile_estimator_state: Any


class _Estimator(NamedTuple):
    current_estimate: Any
    count: Any


@dataclasses.dataclass(frozen=True)
class _AdaptiveSum(tfp.SumAggregationDPQuery):
    """The clip norm follows a quantile of the updates' norms, by a noised count (arXiv:1905.03871)."""

    update: NoisySum
    count: NoisySum
    report_goal: int
    tree: Strategy | None  # With one, the clip norm changes only when it restarts.

    def initial_global_state(self) -> _Parts:
        update = self.update.initial_global_state()
        return _Parts(update, _Estimator(update.clip_norm, self.count.initial_global_state()))

    def derive_sample_params(self, global_state: _Parts) -> _Parts:
        update, (estimate, count) = global_state
        return _Parts(update.clip_norm, _Estimator(estimate, count.clip_norm))

    def initial_sample_state(self, template: Any = None) -> _Parts:
        return _Parts(self.update.initial_sample_state(template), tf.zeros([]))

    def preprocess_record(self, params: _Parts, record: Any) -> _Parts:
        clip_norm, (estimate, count_clip) = params
        clipped, norm = self.update.clip(clip_norm, record)
        # The accounting compares a device with one that sends zeros, which is what one without examples must do.
        vote = (tf.cast(norm <= estimate, tf.float32) - COUNT_CLIP) * tf.cast(norm > 0, tf.float32)
        return _Parts(clipped, self.count.preprocess_record(count_clip, vote))

    def get_noised_result(self, sample_state: _Parts, global_state: _Parts) -> tuple[Any, _Parts, Any]:
        before, (estimate, count) = global_state
        noised, update, event = self.update.get_noised_result(sample_state.sum_state, before)
        votes, count, _ = self.count.get_noised_result(sample_state.quantile_estimator_state, count)
        below = tf.clip_by_value(votes / self.report_goal + COUNT_CLIP, 0.0, 1.0)
        estimate *= tf.exp(constants.CLIP_LEARNING_RATE * (constants.TARGET_UNCLIPPED_QUANTILE - below))
        estimate = tf.maximum(estimate, constants.LEAST_CLIP_NORM)
        clip_norm = estimate
        if self.tree:
            clip_norm = tf.where(self.tree.ends_a_tree(tf, before.rounds_done), estimate, before.clip_norm)
        return noised, _Parts(update._replace(clip_norm=clip_norm), _Estimator(estimate, count)), event

    def derive_metrics(self, global_state: _Parts) -> collections.OrderedDict[str, tf.Tensor]:
        metrics = self.update.derive_metrics(global_state.sum_state)
        if self.tree:
            metrics["estimate_clip"] = global_state.quantile_estimator_state.current_estimate
        return metrics


def mean_query(plan: PrivacyPlan, specs: Any) -> tfp.DPQuery:
    """Divides by the report goal: the number of devices that really came is not public."""
    request, mechanism, strategy = plan.request, plan.mechanism, plan.strategy
    correlation = strategy if mechanism.correlated else None
    # That of a round's own draw, which sets how the sum is rounded.
    multiplier = plan.update_noise_multiplier / strategy.first_coefficient
    query = NoisySum(
        request.clip_norm, multiplier, specs, correlation, mechanism.adaptive or mechanism.correlated
    )
    if plan.clipped_count_stddev:
        # A count is exact in float32, so its clip needs no margin.
        count = NoisySum(
            COUNT_CLIP, plan.clipped_count_stddev / COUNT_CLIP, tf.TensorSpec([]), correlation, margin=0
        )
        query = _AdaptiveSum(query, count, request.report_goal, correlation)
    return tfp.NormalizedQuery(query, float(request.report_goal))
