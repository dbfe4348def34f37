"""TFF's optimizers, and the server's step that applies the mean update to the model with one."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from task_builder.compiler.graph.nodes import Mark
from task_builder.compiler.processes import packing
from task_builder.compiler.processes.packing import has_finite_norm, zero_unless
from task_builder.privacy.server_steps import Decay, Schedule
from task_builder.spec.catalog import OPTIMIZERS
from task_builder.spec.task import Optimizer, Training


def build_optimizer(optimizer: Optimizer) -> tff.learning.optimizers.Optimizer:
    builder = getattr(tff.learning.optimizers, OPTIMIZERS[optimizer.name].builder)
    return builder(optimizer.learning_rate, **optimizer.parameters)


def schedule_factor(schedule: Schedule, round_index: tf.Tensor) -> tf.Tensor:
    """The formula in Schedule's docstring."""
    step = tf.cast(round_index, tf.float32)
    progress = tf.clip_by_value((step - schedule.warmup_rounds) / schedule.decay_rounds, 0.0, 1.0)
    final = schedule.final_fraction
    factor = tf.constant(1.0)
    if schedule.decay is Decay.COSINE:
        factor = final + (1 - final) * (1 + tf.cos(math.pi * progress)) / 2
    elif schedule.decay is Decay.EXPONENTIAL:
        factor = tf.pow(final, progress)
    if schedule.warmup_rounds:
        factor = tf.where(step < schedule.warmup_rounds, (step + 1) / schedule.warmup_rounds, factor)
    return factor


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
    def apply(state: Any, weights: Any, update: packing.Packed) -> Any:
        rate = training.server_optimizer.learning_rate * schedule_factor(
            training.schedule, state["rounds_done"]
        )
        update = packing.marked(update, Mark.RELEASED)
        # Devices screen their own updates, but one faulty device must not ruin the model.
        update = zero_unless(has_finite_norm(update), update)
        optimizer_state, trainable = optimizer.next(
            collections.OrderedDict(state["optimizer"], learning_rate=rate),
            packing.pack(weights.trainable),
            update,
        )
        return (
            collections.OrderedDict(rounds_done=state["rounds_done"] + 1, optimizer=optimizer_state),
            tff.learning.models.ModelWeights(tuple(packing.unpack(trainable, shapes)), weights.non_trainable),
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
