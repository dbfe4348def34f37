"""The client work of a training round."""

import collections
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from task_builder.models.model import Model
from task_builder.processes import local, packing
from task_builder.processes.measuring import Meter
from task_builder.task import Algorithm, Training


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
        # Lowering finds the update by these names, to let a site bring one of its own.
        for index, vector in enumerate(update[packing.UPDATE]):
            update[packing.UPDATE][index] = tf.identity(vector, name=f"{packing.UPDATE}/{index}")
        # Each device counts once, whatever its data size: a weight would change the sensitivity.
        return tff.learning.templates.ClientResult(update, update_weight=1.0), meter.to_upload(totals)

    @tff.federated_computation
    def initialize() -> tff.Value:
        return tff.federated_value((), tff.SERVER)

    @tff.federated_computation(
        initialize.type_signature.result,
        tff.FederatedType(weights_type, tff.CLIENTS),
        tff.FederatedType(dataset_type(model), tff.CLIENTS),
    )
    def work(state: tff.Value, weights: tff.Value, client_data: tff.Value) -> Any:
        result, uploads = tff.federated_map(train, (weights, client_data))
        if training.release_only_noised_values:
            metrics = tff.federated_value((), tff.SERVER)
        else:
            metrics = tff.federated_zip(collections.OrderedDict(train=meter.aggregate(uploads)))
        return tff.templates.MeasuredProcessOutput(state, result, metrics)

    return tff.learning.templates.ClientWorkProcess(initialize, work)
