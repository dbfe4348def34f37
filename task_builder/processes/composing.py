"""Puts the training and evaluation processes together."""

import collections
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from task_builder.metrics.fitting import Metric
from task_builder.models.model import Model
from task_builder.processes import local, packing
from task_builder.processes.aggregator import build_aggregator
from task_builder.processes.client_work import build_client_work, dataset_type
from task_builder.processes.finalizer import build_finalizer
from task_builder.processes.measuring import Meter
from task_builder.task import Training

templates = tff.learning.templates


def _initial_weights(model: Model) -> tff.Computation:
    @tff.tensorflow.computation
    def initial_weights() -> local.ModelWeights:
        return local.ModelWeights(
            *(tuple(map(tf.constant, w)) for w in (model.trainable, model.non_trainable))
        )

    return initial_weights


def compose_training(
    model: Model, metrics: Sequence[Metric], training: Training, max_batches: int | None
) -> tff.learning.templates.LearningProcess:
    initial_weights = _initial_weights(model)
    weights_type = initial_weights.type_signature.result
    shapes = [weight.shape for weight in model.trainable]
    return templates.compose_learning_process(
        initial_weights,
        templates.build_broadcast_process(weights_type),
        build_client_work(model, Meter(metrics), training, max_batches, weights_type),
        build_aggregator(training, packing.packed_specs(shapes)),
        build_finalizer(training, shapes, weights_type),
    )


def weights_only_state(model: Model) -> tff.Computation:
    """An `initialize` for evaluating when the spec describes no training."""
    initial_weights = _initial_weights(model)

    @tff.federated_computation
    def initialize() -> tff.Value:
        weights, nothing = (
            tff.federated_eval(initial_weights, tff.SERVER),
            tff.federated_value((), tff.SERVER),
        )
        return tff.federated_zip(
            templates.LearningAlgorithmState(weights, nothing, nothing, nothing, nothing)
        )

    return initialize


def compose_evaluation(
    model: Model, metrics: Sequence[Metric], max_batches: int | None, initialize: tff.Computation
) -> tff.templates.IterativeProcess:
    """The process takes the state that `initialize` makes, and gives it back unchanged."""
    meter = Meter(metrics)
    state_type = initialize.type_signature.result

    @tff.tensorflow.computation(state_type.member.global_model_weights, dataset_type(model))
    def measure(weights: local.ModelWeights, batches: tf.data.Dataset) -> Any:
        return meter.to_upload(local.evaluate(model, meter, max_batches, weights, batches))

    @tff.federated_computation(state_type, tff.FederatedType(dataset_type(model), tff.CLIENTS))
    def evaluate(state: tff.Value, client_data: tff.Value) -> Any:
        uploads = tff.federated_map(
            measure, (tff.federated_broadcast(state.global_model_weights), client_data)
        )
        results = tff.federated_zip(collections.OrderedDict(eval=meter.aggregate(uploads)))
        return templates.LearningProcessOutput(state, results)

    return tff.templates.IterativeProcess(initialize, evaluate)
