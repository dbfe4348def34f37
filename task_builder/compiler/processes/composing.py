"""Puts the training and evaluation processes together."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from task_builder.compiler.processes import local, packing
from task_builder.compiler.processes.aggregator import build_aggregator
from task_builder.compiler.processes.measuring import Meter
from task_builder.compiler.processes.optimizers import build_finalizer
from task_builder.models.model import Model
from task_builder.spec.task import Algorithm, Training


def dataset_type(model: Model) -> tff.SequenceType:
    return tff.SequenceType(tff.types.tensorflow_to_type(model.batch_spec))


def build_client_work(
    model: Model, meter: Meter, training: Training, max_batches: int | None, weights_type: tff.Type
) -> tff.learning.templates.ClientWorkProcess:
    @tff.tensorflow.computation(weights_type, dataset_type(model))
    def train(weights: local.ModelWeights, batches: tf.data.Dataset) -> Any:
        if training.algorithm is Algorithm.FED_SGD:
            update, totals = local.mean_gradient(model, meter, max_batches, weights, batches)
        else:
            update, totals = local.model_delta(model, meter, training, max_batches, weights, batches)
        # Each device counts once, whatever its data size: a weight would change the sensitivity.
        return tff.learning.templates.ClientResult(
            packing.marked(update), update_weight=1.0
        ), meter.to_upload(totals)

    @tff.federated_computation
    def initialize() -> tff.Value:
        return meter.initial_state()

    @tff.federated_computation(
        initialize.type_signature.result,
        tff.FederatedType(weights_type, tff.CLIENTS),
        tff.FederatedType(dataset_type(model), tff.CLIENTS),
    )
    def work(state: tff.Value, weights: tff.Value, client_data: tff.Value) -> Any:
        result, uploads = tff.federated_map(train, (weights, client_data))
        if training.sends_exact_values or training.metrics_noise:
            state, measured = meter.aggregate(state, uploads)
            metrics = tff.federated_zip(collections.OrderedDict(train=measured))
        else:
            metrics = tff.federated_value((), tff.SERVER)
        return tff.templates.MeasuredProcessOutput(state, result, metrics)

    return tff.learning.templates.ClientWorkProcess(initialize, work)


templates = tff.learning.templates


def initial_weights_of(model: Model) -> tff.Computation:
    @tff.tensorflow.computation
    def initial_weights() -> local.ModelWeights:
        return local.ModelWeights(
            *(tuple(map(tf.constant, w)) for w in (model.trainable, model.non_trainable))
        )

    return initial_weights


def compose_training(
    model: Model, meter: Meter, training: Training, max_batches: int | None
) -> tff.learning.templates.LearningProcess:
    return compose_round(
        model, training, functools.partial(build_client_work, model, meter, training, max_batches)
    )


def compose_round(model: Model, training: Training, client_work: Callable[[tff.Type], Any]) -> Any:
    initial_weights = initial_weights_of(model)
    weights_type = initial_weights.type_signature.result
    shapes = [weight.shape for weight in model.trainable]
    return templates.compose_learning_process(
        initial_weights,
        templates.build_broadcast_process(weights_type),
        client_work(weights_type),
        build_aggregator(training, packing.packed_specs(shapes)),
        build_finalizer(training, shapes, weights_type),
    )


def untrained_state(model: Model, meter: Meter) -> tff.Computation:
    """An `initialize` for evaluating when the spec describes no training."""
    initial_weights = initial_weights_of(model)

    @tff.federated_computation
    def initialize() -> tff.Value:
        weights, nothing = (
            tff.federated_eval(initial_weights, tff.SERVER),
            tff.federated_value((), tff.SERVER),
        )
        return tff.federated_zip(
            templates.LearningAlgorithmState(weights, nothing, meter.initial_state(), nothing, nothing)
        )

    return initialize


def compose_evaluation(
    model: Model, meter: Meter, max_batches: int | None, initialize: tff.Computation
) -> tff.templates.IterativeProcess:
    """The process takes the state that `initialize` makes, and gives it back unchanged."""
    state_type = initialize.type_signature.result

    @tff.tensorflow.computation(state_type.member.global_model_weights, dataset_type(model))
    def measure(weights: local.ModelWeights, batches: tf.data.Dataset) -> Any:
        return meter.to_upload(local.evaluate(model, meter, max_batches, weights, batches))

    @tff.federated_computation(state_type, tff.FederatedType(dataset_type(model), tff.CLIENTS))
    def evaluate(state: tff.Value, client_data: tff.Value) -> Any:
        uploads = tff.federated_map(
            measure, (tff.federated_broadcast(state.global_model_weights), client_data)
        )
        _, measured = meter.aggregate(state.client_work, uploads)
        return templates.LearningProcessOutput(
            state, tff.federated_zip(collections.OrderedDict(eval=measured))
        )

    return tff.templates.IterativeProcess(initialize, evaluate)
