"""One output of a model against its label: which positions count, what each weighs, and their mean loss.

A position is one prediction: an example, or one step or pixel of it. The output's last axis holds its scores.
These ops run on devices, so they keep to those that TFLite has built in.
"""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from task_builder.runtime.schema import Feature

_TINY = 1e-12


def batch_size(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.shape(tensor)[0], tf.float32)


def mean_of(total: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """0 if nothing was counted."""
    return total / tf.maximum(count, _TINY)


def _with_gradient_of(total: tf.Tensor, mean: tf.Tensor) -> tf.Tensor:
    return tf.stop_gradient(mean) + (total - tf.stop_gradient(total))


@dataclasses.dataclass(frozen=True)
class Scored:
    values: tf.Tensor
    label: tf.Tensor  # With 0 in place of the ignored class.
    real: tf.Tensor | None  # [examples, positions]: 1 where it counts, and else 0. None if all do.
    loss: tf.Tensor  # The mean, before the output's loss weight.
    count: tf.Tensor  # What that mean is over, so that batches can be pooled.

    @property
    def real_examples(self) -> tf.Tensor:
        return tf.reduce_max(self.real, axis=1)


@dataclasses.dataclass(frozen=True)
class Output:
    name: str  # Empty if the model has no other.
    spec: tf.TensorSpec
    label: Feature
    # Whether it is logits (True) or probabilities (False); None if it is neither, or is not known.
    logits: bool | None
    # (output, label) -> float32 losses. With padding or class weights, their shape starts with the positions';
    # with weights for examples, it starts with the batch.
    losses: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
    loss_name: str | None = None  # One of catalog.LOSS_NAMES; None if the loss is the model's own code.
    last_op: str = ""  # The type of the op that gives it, in a Keras model.
    loss_weight: float = 1.0
    is_masked: bool = False
    ignore_class: int | None = None
    class_weights: tuple[float, ...] = ()
    divides_by_weights: bool = False  # Rather than by the number of real positions.
    is_summed: bool = (
        False  # The loss is still the mean, so that it can be pooled, but its gradient is the sum's.
    )

    @property
    def positions(self) -> tuple[int, ...]:
        return tuple(self.spec.shape[1:-1])

    @property
    def class_count(self) -> int:
        """If it is a classifier's. A single value tells two classes apart."""
        return max(2, self.spec.shape[-1] if self.spec.shape.rank > 1 else 1)

    @property
    def has_padding(self) -> bool:
        return self.is_masked or self.ignore_class is not None

    def score(
        self,
        values: tf.Tensor,
        mask: tf.Tensor | None,
        label: tf.Tensor,
        weights: tf.Tensor | None,
        *,
        training: bool,
    ) -> Scored:
        """As in Keras, class weights act in training only."""
        with tf.name_scope("loss"):
            real = None if mask is None else self._by_position(mask)
            if self.ignore_class is not None:
                kept = tf.not_equal(label, self.ignore_class)
                label *= tf.cast(kept, label.dtype)  # The loss's kernel may refuse the ignored class.
                kept = self._by_position(tf.cast(kept, tf.float32))
                real = kept if real is None else real * kept
            factors = [] if real is None else [real]
            if self.class_weights and training:
                factors.append(tf.gather(np.array(self.class_weights, np.float32), self._classes(label)))
            if weights is not None:
                factors.append(tf.reshape(weights, [-1, 1]))
            losses = self.losses(values, label)
            if not factors:
                loss = tf.reduce_mean(losses)
                if self.is_summed:
                    loss = _with_gradient_of(tf.reduce_sum(losses), loss)
                return Scored(values, label, None, loss, batch_size(label))

            factor = math.prod(factors[1:], start=factors[0])
            width = factor.shape[1]
            rest = losses.shape[1:].num_elements() // width
            losses = tf.reduce_mean(tf.reshape(losses, [-1, width, rest]), axis=2)
            if self.divides_by_weights:
                count = tf.reduce_sum(factor)
            else:
                count = batch_size(label) * width if real is None else tf.reduce_sum(real)
            total = tf.reduce_sum(losses * factor)
            loss = mean_of(total, count)
            if self.is_summed:
                loss = _with_gradient_of(total * rest, loss)
            return Scored(values, label, real, loss, count)

    def weight_share(self, scored: Scored) -> tf.Tensor:
        """The batch's mean class weight, over the largest that there is."""
        if not self.class_weights:
            return tf.constant(1.0)
        shares = tf.gather(
            np.array(self.class_weights, np.float32) / max(self.class_weights), self._classes(scored.label)
        )
        real = tf.ones_like(shares) if scored.real is None else scored.real
        return mean_of(tf.reduce_sum(shares * real), tf.reduce_sum(real))

    def _by_position(self, values: tf.Tensor) -> tf.Tensor:
        """A mask may lack the positions' last axes."""
        size, count = values.shape[1:].num_elements(), math.prod(self.positions)
        if size < count:
            values = tf.reshape(values, [-1, size, 1]) * np.ones(count // size, np.float32)
        return tf.reshape(values, [-1, count])

    def _classes(self, label: tf.Tensor) -> tf.Tensor:
        count = math.prod(self.positions)
        if math.prod(self.label.shape) > count:
            return tf.argmax(tf.reshape(label, [-1, count, self.class_count]), axis=2, output_type=tf.int32)
        return tf.reshape(
            tf.cast(tf.round(label) if label.dtype.is_floating else label, tf.int32), [-1, count]
        )
