"""Averages the devices' updates: screen, then clip, add up and noise."""

import collections
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_federated as tff

from task_builder.compiler.processes import packing
from task_builder.compiler.processes.packing import has_finite_norm, zero_unless
from task_builder.compiler.processes.queries import mean_query
from task_builder.privacy.plan import PrivacyPlan
from task_builder.spec.task import Training


def build_aggregator(training: Training, specs: Any) -> tff.templates.AggregationProcess:
    update_type = tff.types.tensorflow_to_type(specs)
    if training.privacy is None:
        mean = _plain_mean(update_type)
    else:
        mean = tff.aggregators.DifferentiallyPrivateFactory(mean_query(training.privacy, specs)).create(
            update_type
        )
    limit = _largest_element(training.privacy)

    @tff.tensorflow.computation(update_type)
    def screen(update: packing.Packed) -> Any:
        keep = has_finite_norm(update)
        if limit is not None:
            for vector in tf.nest.flatten(update):
                keep &= tf.reduce_max(tf.abs(vector)) <= limit
        return zero_unless(keep, update), collections.OrderedDict(
            zeroed_updates=1.0 - tf.cast(keep, tf.float32)
        )

    @tff.federated_computation(
        mean.state_type,
        tff.FederatedType(update_type, tff.CLIENTS),
        tff.FederatedType(np.float32, tff.CLIENTS),
    )
    def aggregate(state: tff.Value, update: tff.Value, unused_weight: tff.Value) -> Any:
        screened, zeroed = tff.federated_map(screen, update)
        output = mean.next(state, screened)
        metrics = collections.OrderedDict(mean=output.measurements)
        if training.sends_exact_values:
            metrics["zeroed_updates"] = tff.federated_sum(zeroed)[0]
        return tff.templates.MeasuredProcessOutput(output.state, output.result, tff.federated_zip(metrics))

    return tff.templates.AggregationProcess(mean.initialize, aggregate)


def _largest_element(plan: PrivacyPlan | None) -> float | None:
    multiple = plan and plan.strategy.zeroes_above
    return multiple * plan.request.clip_norm if plan and multiple else None


def _plain_mean(update_type: tff.Type) -> tff.templates.AggregationProcess:
    """TFF's unweighted mean does the same, but leaves its count without a name for the report."""

    @tff.federated_computation
    def initialize() -> tff.Value:
        return tff.federated_value((), tff.SERVER)

    @tff.tensorflow.computation(update_type)
    def count(update: packing.Packed) -> Any:
        return collections.OrderedDict(**update, devices=1.0)

    @tff.tensorflow.computation(count.type_signature.result)
    def divide(sums: Any) -> packing.Packed:
        vectors = [tf.math.divide_no_nan(vector, sums["devices"]) for vector in sums[packing.UPDATE]]
        return collections.OrderedDict({packing.UPDATE: vectors})

    @tff.federated_computation(initialize.type_signature.result, tff.FederatedType(update_type, tff.CLIENTS))
    def mean(state: tff.Value, update: tff.Value) -> Any:
        result = tff.federated_map(divide, tff.federated_sum(tff.federated_map(count, update)))
        return tff.templates.MeasuredProcessOutput(state, result, tff.federated_value((), tff.SERVER))

    return tff.templates.AggregationProcess(initialize, mean)
