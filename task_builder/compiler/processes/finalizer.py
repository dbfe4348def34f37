"""Applies the mean update to the model with the server's optimizer."""

import collections
from collections.abc import Sequence
from typing import Any

import tensorflow_federated as tff

from task_builder.compiler.processes import packing
from task_builder.compiler.processes.finite import has_finite_norm, zero_unless
from task_builder.compiler.processes.local import ModelWeights
from task_builder.compiler.processes.optimizing import build_optimizer, schedule_factor
from task_builder.frontend.task import Training


def build_finalizer(
    training: Training, shapes: Sequence[Sequence[int]], weights_type: tff.Type
) -> tff.learning.templates.FinalizerProcess:
    optimizer = build_optimizer(training.server_optimizer)
    specs = packing.packed_specs(shapes)
    update_type = tff.types.tensorflow_to_type(specs)

    @tff.tensorflow.computation
    def initial_state() -> Any:
        return collections.OrderedDict(rounds_done=0, optimizer=optimizer.initialize(specs))

    @tff.tensorflow.computation(initial_state.type_signature.result, weights_type, update_type)
    def apply(state: Any, weights: ModelWeights, update: packing.Packed) -> Any:
        rate = training.server_optimizer.learning_rate * schedule_factor(
            training.schedule, state["rounds_done"]
        )
        # Devices screen their own updates, but one faulty device must not ruin the model.
        update = zero_unless(has_finite_norm(update), update)
        optimizer_state, trainable = optimizer.next(
            collections.OrderedDict(state["optimizer"], learning_rate=rate),
            packing.pack(weights.trainable),
            update,
        )
        return (
            collections.OrderedDict(rounds_done=state["rounds_done"] + 1, optimizer=optimizer_state),
            ModelWeights(tuple(packing.unpack(trainable, shapes)), weights.non_trainable),
            collections.OrderedDict(learning_rate=rate),
        )

    @tff.federated_computation
    def initialize() -> tff.Value:
        return tff.federated_eval(initial_state, tff.SERVER)

    @tff.federated_computation(
        initialize.type_signature.result,
        tff.FederatedType(weights_type, tff.SERVER),
        tff.FederatedType(update_type, tff.SERVER),
    )
    def finalize(state: tff.Value, weights: tff.Value, update: tff.Value) -> Any:
        return tff.templates.MeasuredProcessOutput(*tff.federated_map(apply, (state, weights, update)))

    return tff.learning.templates.FinalizerProcess(initialize, finalize)
