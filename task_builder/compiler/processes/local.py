"""The TensorFlow that one device runs over its own batches."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import tensorflow as tf
import tensorflow_federated as tff

from task_builder.compiler.processes import packing
from task_builder.compiler.processes.measuring import Meter, Totals
from task_builder.compiler.processes.optimizers import build_optimizer
from task_builder.compiler.processes.packing import zero_unless
from task_builder.models.model import Model, Score, Weights
from task_builder.models.scoring import mean_of
from task_builder.spec.task import Training

ModelWeights: TypeAlias = tff.learning.models.ModelWeights
Gradient: TypeAlias = tf.Tensor | tf.IndexedSlices


def fold_batches(
    step: Callable[[Any, Any], Any],
    start: Any,
    batches: tf.data.Dataset,
    epochs: int,
    max_batches: int | None,
) -> Any:
    """Folds `step` over the epochs, and stops after max_batches in all."""

    @tf.autograph.experimental.do_not_convert
    def counted_step(carry: tuple[tf.Tensor, Any], batch: Any) -> tuple[tf.Tensor, Any]:
        return carry[0] + 1, step(carry[1], batch)

    def epoch(carry: tuple[tf.Tensor, Any]) -> tuple[tf.Tensor, Any]:
        remaining = batches if max_batches is None else batches.take(max_batches - carry[0])
        return remaining.reduce(carry, counted_step)

    # Android has no RepeatDataset, so each epoch is a call of one function, traced once.
    run_epoch = tf.function(epoch, autograph=False) if epochs > 1 else epoch
    carry = (tf.constant(0, tf.int64), tf.nest.map_structure(tf.convert_to_tensor, start))
    for _ in range(epochs):
        carry = run_epoch(carry)
    return carry[1]


def _gradients(
    model: Model, weights: ModelWeights, batch: Any, scale: float = 1.0
) -> tuple[list[Gradient], Score]:
    """Of the loss times `scale`. An Embedding's has only the rows that the batch read."""
    trainable = list(weights.trainable)
    with tf.GradientTape() as tape:
        tape.watch(trainable)
        score = model.score(trainable, weights.non_trainable, batch, training=True)
    casts = (op for op in score.loss.graph.get_operations() if op.type == "Cast")
    # Scaled beforehand, a small gradient would round to zero on its way through float16.
    is_narrow = any(op.outputs[0].dtype == tf.float16 for op in casts)
    first = tf.constant(1.0 if is_narrow else scale)
    gradients = tape.gradient(score.loss, trainable, first, tf.UnconnectedGradients.ZERO)
    return [tf.scalar_mul(scale, each) for each in gradients] if is_narrow else gradients, score


def _dense(gradients: Sequence[Gradient], weights: Weights) -> list[tf.Tensor]:
    """With static shapes, which some gradients lack."""
    pairs = zip(map(tf.convert_to_tensor, gradients), weights, strict=True)
    return [g if g.shape.is_fully_defined() else tf.reshape(g, weight.shape) for g, weight in pairs]


def _zero_unless(keep: tf.Tensor, gradient: Gradient) -> Gradient:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(zero_unless(keep, gradient.values), gradient.indices, gradient.dense_shape)
    return zero_unless(keep, gradient)


def model_delta(
    model: Model,
    meter: Meter,
    training: Training,
    max_batches: int | None,
    weights: ModelWeights,
    batches: tf.data.Dataset,
) -> tuple[packing.Packed, Totals]:
    """Trains locally, and returns the old weights minus the new (FED_AVG and FED_PROX)."""
    optimizer = build_optimizer(training.client_optimizer)
    initial, strength = list(weights.trainable), training.proximal_strength

    def plain_step(carry: tuple[Weights, Any, Totals], batch: Any) -> tuple[Weights, Any, Totals]:
        """The learning rate scales the loss, which saves a pass over the weights."""
        trainable, totals = carry[0], carry[2]
        current = ModelWeights(trainable, weights.non_trainable)
        moves, score = _gradients(model, current, batch, training.client_optimizer.learning_rate)
        if model.can_be_all_padding:
            is_real = score.examples > 0
            moves = [_zero_unless(is_real, move) for move in moves]
        moved = tuple(w - move for w, move in zip(trainable, _dense(moves, trainable), strict=True))
        return moved, (), meter.add_batch(totals, score)

    def step(carry: tuple[Weights, Any, Totals], batch: Any) -> tuple[Weights, Any, Totals]:
        trainable, optimizer_state, totals = list(carry[0]), carry[1], carry[2]
        current = ModelWeights(trainable, weights.non_trainable)
        gradients, score = _gradients(model, current, batch)
        gradients = _dense(gradients, trainable)
        if strength:
            gradients = [
                g + strength * (w - w0) for g, w, w0 in zip(gradients, trainable, initial, strict=True)
            ]
        before = optimizer_state, tuple(trainable)
        after = optimizer.next(*before, tuple(gradients))
        if model.can_be_all_padding:  # Then no regularizer, momentum or count of steps moves either.
            is_real = score.examples > 0
            after = tf.nest.map_structure(lambda new, old: tf.where(is_real, new, old), after, before)
        return after[1], after[0], meter.add_batch(totals, score)

    chosen = training.client_optimizer
    is_plain = chosen.name == "SGD" and not chosen.parameters["momentum"] and not strength
    specs = tuple(tf.TensorSpec(weight.shape) for weight in initial)
    start = (tuple(initial), () if is_plain else optimizer.initialize(specs), meter.zeros())
    trained, _, totals = fold_batches(
        plain_step if is_plain else step, start, batches, training.client_epochs, max_batches
    )
    return packing.pack([old - new for old, new in zip(initial, trained, strict=True)]), totals


def mean_gradient(
    model: Model, meter: Meter, max_batches: int | None, weights: ModelWeights, batches: tf.data.Dataset
) -> tuple[packing.Packed, Totals]:
    """Returns the gradient averaged over the device's examples, or its real positions (FED_SGD)."""

    def step(carry: tuple[Weights, Totals], batch: Any) -> tuple[Weights, Totals]:
        gradients, score = _gradients(model, weights, batch)
        count = meter.share_of(meter.measure(score))
        sums = tuple(
            total + count * g for total, g in zip(carry[0], _dense(gradients, carry[0]), strict=True)
        )
        return sums, meter.add_batch(carry[1], score)

    start = (tuple(tf.zeros(weight.shape) for weight in weights.trainable), meter.zeros())
    sums, totals = fold_batches(step, start, batches, 1, max_batches)
    count = meter.share_of(totals)
    return tf.nest.map_structure(lambda vector: mean_of(vector, count), packing.pack(sums)), totals


def evaluate(
    model: Model, meter: Meter, max_batches: int | None, weights: ModelWeights, batches: tf.data.Dataset
) -> Totals:
    def step(totals: Totals, batch: Any) -> Totals:
        return meter.add_batch(
            totals, model.score(weights.trainable, weights.non_trainable, batch, training=False)
        )

    return fold_batches(step, meter.zeros(), batches, 1, max_batches)
