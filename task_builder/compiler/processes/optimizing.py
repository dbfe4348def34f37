"""TFF's optimizers, and the server's learning-rate schedule."""

import math

import tensorflow as tf
import tensorflow_federated as tff

from task_builder.frontend.catalog import OPTIMIZERS
from task_builder.frontend.task import Optimizer
from task_builder.privacy.server_steps import Decay, Schedule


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
