"""Rules for the gradients of pooling and upsampling."""

import numpy as np
import tensorflow as tf

from task_builder.compiler.graph.bodies import Outputs
from task_builder.compiler.litert.rules.windows import Windows, pad, scatter, take, windows_of


def max_pool_grad(op: tf.Operation) -> Outputs:
    """A tie goes to the first maximum in reading order: the first row that has it, then the first column."""
    images, maxima, gradient = op.inputs
    windows = _pooling_windows(op, images.shape)
    if windows is None:
        return None
    down, across = windows
    padded = pad(images, down, across, -np.inf)
    row_maxima = tf.nn.max_pool2d(padded, [1, across.taps], [1, across.stride], "VALID")
    gradient = _to_first_maximum(gradient, row_maxima, maxima, down)
    rows = np.arange(down.size) + down.before
    padded, row_maxima = take(padded, down.axis, rows), take(row_maxima, down.axis, rows)
    return [_to_first_maximum(gradient, padded, row_maxima, across)]


def _to_first_maximum(gradient: tf.Tensor, padded: tf.Tensor, maxima: tf.Tensor, along: Windows) -> tf.Tensor:
    shares = []
    for positions in along.positions[:-1]:
        is_maximum = tf.equal(take(padded, along.axis, positions), maxima)
        shares.append(gradient * tf.cast(is_maximum, gradient.dtype))
        gradient -= shares[-1]
    by_tap = tf.concat([*shares, gradient], along.axis)
    sources = np.arange(along.taps * along.count).reshape(along.taps, along.count)
    return scatter(by_tap, along.axis, sources, along.positions - along.before, along.size)


def avg_pool_grad(op: tf.Operation) -> Outputs:
    gradient = op.inputs[1]
    windows = _pooling_windows(op, op.outputs[0].shape)
    if windows is None:
        return None
    for along in windows:
        targets = along.positions - along.before
        counts = np.sum((targets >= 0) & (targets < along.size), axis=0)  # Padding is not averaged in.
        weights = 1 / counts[0] if np.ptp(counts) == 0 else 1 / counts.reshape([-1] + [1] * (3 - along.axis))
        gradient *= tf.constant(weights, gradient.dtype)
        gradient = scatter(gradient, along.axis, np.arange(along.count), targets, along.size)
    return [gradient]


def _pooling_windows(op: tf.Operation, image: tf.TensorShape) -> list[Windows] | None:
    batch, height, width, channels = op.get_attr("ksize")
    return windows_of(op, image, (height, width)) if batch == channels == 1 else None


def resize_nearest_grad(op: tf.Operation) -> Outputs:
    """Only for enlarging by a whole factor, as UpSampling2D does."""
    gradient = op.inputs[0]
    for axis in (1, 2):
        small, large = op.outputs[0].shape[axis], op.inputs[0].shape[axis]
        if not small or not large or large % small or op.get_attr("align_corners"):
            return None
        gradient = scatter(gradient, axis, np.arange(large), np.arange(large) // (large // small), small)
    return [gradient]
