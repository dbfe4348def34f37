"""The losses that Keras 3 has and Keras 2 lacks. Each takes the label and the output, and Keras 3's options.

They run on devices, so they keep to ops that TFLite has built in, in their gradients too.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

_EPSILON = 1e-7  # Keras's guard for logarithms and quotients.
_NEVER = -1e9  # The logarithm of 0, kept finite so that gradients are.


def dice(label: tf.Tensor, output: tf.Tensor, axis: Sequence[int] | None = None) -> tf.Tensor:
    return 1 - 2 * tf.reduce_sum(label * output, axis) / (tf.reduce_sum(label + output, axis) + _EPSILON)


def tversky(
    label: tf.Tensor,
    output: tf.Tensor,
    alpha: float = 0.5,
    beta: float = 0.5,
    axis: Sequence[int] | None = None,
) -> tf.Tensor:
    hits = label * output
    cost = hits + alpha * (output - hits) + beta * (label - hits)
    return 1 - tf.reduce_sum(hits, axis) / (tf.reduce_sum(cost, axis) + _EPSILON)


def categorical_generalized_cross_entropy(label: tf.Tensor, output: tf.Tensor, q: float = 0.5) -> tf.Tensor:
    return (1 - _power(tf.reduce_sum(output * _one_hot(label, output), -1), q)) / q


def sparse_categorical_focal_crossentropy(
    label: tf.Tensor,
    output: tf.Tensor,
    alpha: float | Sequence[float] = 0.25,
    gamma: float = 2.0,
    from_logits: bool = False,
) -> tf.Tensor:
    return tf.keras.losses.categorical_focal_crossentropy(
        _one_hot(label, output), output, alpha, gamma, from_logits
    )


def smoothed_sparse_crossentropy(
    label: tf.Tensor, output: tf.Tensor, label_smoothing: float, from_logits: bool = False
) -> tf.Tensor:
    return tf.keras.losses.categorical_crossentropy(
        _one_hot(label, output), output, from_logits, label_smoothing
    )


def circle(
    label: tf.Tensor,
    output: tf.Tensor,
    gamma: float = 80.0,
    margin: float = 0.4,
    remove_diagonal: bool = True,
) -> tf.Tensor:
    """Sun et al. 2020, over the pairs in a batch. The mean is over the examples whose loss is above 0."""
    distances = tf.maximum(1 - tf.matmul(output, output, transpose_b=True), 0.0)
    alike = _equal_pairs(label)
    unlike = 1 - alike
    if remove_diagonal:
        alike -= _equal_pairs(tf.range(tf.shape(label)[0]))
    pulls = gamma * tf.maximum(distances + margin, 0.0) * (distances - margin)
    pushes = gamma * tf.maximum(1 + margin - distances, 0.0) * (1 - margin - distances)
    both = sum(
        _log_sum(pairs * terms + (1 - pairs) * _NEVER, 1)
        for pairs, terms in ((alike, pulls), (unlike, pushes))
    )
    losses = tf.maximum(both, 0.0) + tf.math.log1p(tf.exp(-tf.abs(both)))
    return losses / tf.maximum(tf.reduce_mean(tf.cast(losses > 0, tf.float32)), _EPSILON)


def ctc(label: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
    """Graves et al. 2006, on logits. Class 0 is the blank, and also pads the end of a label.

    `blank[:, j]` and `symbol[:, j]` hold the log probability of having given j symbols and then a blank, and of
    being in symbol j + 1.
    """
    length, logs = label.shape[1], tf.nn.log_softmax(output)
    symbols = tf.unstack(tf.matmul(logs, _one_hot(label, output), transpose_b=True), axis=1)
    blanks = tf.unstack(logs[:, :, :1], axis=1)

    def shifted(values: tf.Tensor) -> tf.Tensor:
        return tf.pad(values, [[0, 0], [1, 0]]) + np.array([_NEVER] + [0] * values.shape[1], np.float32)

    # A symbol that repeats the one before it needs a blank between them.
    repeats = tf.pad(tf.cast(tf.equal(label[:, 1:], label[:, :-1]), tf.float32), [[0, 0], [1, 0]]) * _NEVER
    blank = blanks[0] + np.array([0] + [_NEVER] * length, np.float32)
    symbol = symbols[0] + np.array([0] + [_NEVER] * (length - 1), np.float32)
    for of_blank, of_symbols in zip(blanks[1:], symbols[1:], strict=True):
        after = shifted(symbol)
        ways = [symbol, blank[:, :length], after[:, :length] + repeats]
        blank, symbol = (
            of_blank + _log_sum(tf.stack([blank, after]), 0),
            of_symbols + _log_sum(tf.stack(ways), 0),
        )
    given = tf.reduce_sum(tf.cast(tf.not_equal(label, 0), tf.float32), 1, keepdims=True)
    ends = tf.cast(tf.equal(given, np.arange(length + 1, dtype=np.float32)), tf.float32)
    return -tf.reduce_sum(ends * _log_sum(tf.stack([blank, shifted(symbol)]), 0), 1)


def _one_hot(label: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
    classes = np.arange(output.shape[-1], dtype=np.float32)
    return tf.cast(tf.equal(tf.cast(label, tf.float32)[..., None], classes), tf.float32)


def _equal_pairs(values: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.equal(values[:, None], values[None]), tf.float32)


def _power(values: tf.Tensor, exponent: float) -> tf.Tensor:
    return tf.exp(exponent * tf.math.log(tf.maximum(values, 1e-30)))


def _log_sum(logs: tf.Tensor, axis: int) -> tf.Tensor:
    top = tf.stop_gradient(tf.reduce_max(logs, axis, keepdims=True))
    return tf.squeeze(top, axis) + tf.math.log(tf.reduce_sum(tf.exp(logs - top), axis))
