"""The noisy sum that carries out each mechanism, from tensorflow-privacy's queries."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf
import tensorflow_privacy as tfp

from task_builder.compiler.processes.blt import BltSumQuery
from task_builder.compiler.processes.seeds import reseed
from task_builder.privacy import plan as constants
from task_builder.privacy.plan import Mechanism, PrivacyPlan


class _Tree(tfp.TreeResidualSumQuery):
    def initial_global_state(self) -> Any:
        return reseed(self, super().initial_global_state())


def _with_floor(state: Any) -> Any:
    """While most updates are zero, the estimate of their median falls without end, and 0 is for ever."""
    estimator = state.quantile_estimator_state
    estimate = tf.maximum(estimator.current_estimate, constants.LEAST_CLIP_NORM)
    return state._replace(quantile_estimator_state=estimator._replace(current_estimate=estimate))


class _AdaptiveGaussian(tfp.QuantileAdaptiveClipSumQuery):
    def get_noised_result(self, sample_state: Any, global_state: Any) -> tuple[Any, Any, Any]:
        noised, state, event = super().get_noised_result(sample_state, global_state)
        state = _with_floor(state)
        clip = state.quantile_estimator_state.current_estimate
        sum_state = self._sum_query.make_global_state(clip, clip * state.noise_multiplier)
        return noised, state._replace(sum_state=sum_state), event


class _AdaptiveTree(tfp.QAdaClipTreeResSumQuery):
    def initial_global_state(self) -> Any:
        return reseed(self, super().initial_global_state())

    def get_noised_result(self, sample_state: Any, global_state: Any) -> tuple[Any, Any, Any]:
        noised, state, event = super().get_noised_result(sample_state, global_state)
        return noised, _with_floor(state), event


class _Restarting(tfp.RestartQuery):
    """The stock query, but with the noise added in the caller's graph, where the audit can see it."""

    def get_noised_result(self, sample_state: Any, global_state: Any) -> tuple[Any, Any, Any]:
        noised, running, event = self._inner_query.get_noised_result(
            sample_state, global_state.inner_query_state
        )
        restart, counter = self._restart_indicator.next(global_state.indicator_state)
        state = tf.cond(restart, lambda: self._inner_query.reset_state(None, running), lambda: running)
        return noised, self._GlobalState(state, counter), event


def _adaptive_clipping(plan: PrivacyPlan) -> dict[str, Any]:
    return {
        "initial_l2_norm_clip": plan.request.clip_norm,
        "noise_multiplier": plan.update_noise_multiplier,
        "target_unclipped_quantile": constants.TARGET_UNCLIPPED_QUANTILE,
        "learning_rate": constants.CLIP_LEARNING_RATE,
        "clipped_count_stddev": plan.clipped_count_stddev,
        "expected_num_records": float(plan.request.report_goal),
    }


def _gaussian(plan: PrivacyPlan, specs: Any) -> tfp.DPQuery:
    return tfp.GaussianSumQuery(plan.request.clip_norm, plan.request.clip_norm * plan.update_noise_multiplier)


def _adaptive_gaussian(plan: PrivacyPlan, specs: Any) -> tfp.DPQuery:
    return _AdaptiveGaussian(**_adaptive_clipping(plan))


def _tree(plan: PrivacyPlan, specs: Any) -> tfp.DPQuery:
    return _Tree.build_l2_gaussian_query(plan.request.clip_norm, plan.update_noise_multiplier, specs)


def _adaptive_tree(plan: PrivacyPlan, specs: Any) -> tfp.DPQuery:
    restarts = tfp.restart_query.PeriodicRoundRestartIndicator(
        period=constants.LATER_TREE_ROUNDS, warmup=constants.FIRST_TREE_ROUNDS
    )
    return _Restarting(_AdaptiveTree(record_specs=specs, **_adaptive_clipping(plan)), restarts)


def _blt(plan: PrivacyPlan, specs: Any) -> tfp.DPQuery:
    assert plan.blt is not None
    return BltSumQuery(plan.request.clip_norm, plan.update_noise_multiplier, plan.blt, specs)


SUM_QUERIES: Mapping[Mechanism, Callable[[PrivacyPlan, Any], tfp.DPQuery]] = {
    Mechanism.FIXED_GAUSSIAN: _gaussian,
    Mechanism.ADAPTIVE_GAUSSIAN: _adaptive_gaussian,
    Mechanism.TREE_AGGREGATION: _tree,
    Mechanism.ADAPTIVE_TREE: _adaptive_tree,
    Mechanism.BLT: _blt,
}


def mean_query(plan: PrivacyPlan, specs: Any) -> tfp.DPQuery:
    """Divides by the report goal: the number of devices that really came is not public."""
    return tfp.NormalizedQuery(SUM_QUERIES[plan.mechanism](plan, specs), float(plan.request.report_goal))
