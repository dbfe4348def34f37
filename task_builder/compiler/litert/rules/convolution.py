"""Rules for the gradients of 2-D convolutions. TensorFlow runs 1-D ones as 2-D."""

import numpy as np
import tensorflow as tf

from task_builder.compiler.graph.bodies import Outputs
from task_builder.compiler.litert.rules.windows import Windows, pad, scatter, take, windows_of


def filter_grad(op: tf.Operation) -> Outputs:
    """One matrix product, of every window's contents and the gradient at that window."""
    images, _, gradient = op.inputs
    kernel = op.outputs[0].shape
    windows = _windows(op, images.shape, kernel)
    if windows is None:
        return None
    down, across = windows
    columns = take(pad(images, down, across), across.axis, across.positions.T.ravel())
    columns = tf.reshape(columns, [-1, columns.shape[1], across.count, across.taps * kernel[2]])
    patches = tf.concat([take(columns, down.axis, rows) for rows in down.positions], axis=3)
    patches = tf.reshape(patches, [-1, kernel[:3].num_elements()])
    product = tf.matmul(patches, tf.reshape(gradient, [-1, kernel[3]]), transpose_a=True)
    return [tf.reshape(product, kernel)]


def input_grad(op: tf.Operation) -> Outputs:
    _, kernel, gradient = op.inputs
    if set(op.get_attr("dilations")) == {1} and op.get_attr("padding") != b"EXPLICIT":
        return None  # TFLite's own transposed convolution does these.
    windows = _windows(op, op.outputs[0].shape, kernel.shape)
    if windows is None:
        return None
    mirrored = tf.transpose(tf.reverse(kernel, [0, 1]), [0, 1, 3, 2])
    return [
        tf.nn.conv2d(
            _undo_strides(gradient, windows), mirrored, 1, "VALID", dilations=op.get_attr("dilations")
        )
    ]


def depthwise_filter_grad(op: tf.Operation) -> Outputs:
    images, _, gradient = op.inputs
    kernel = op.outputs[0].shape
    windows = _windows(op, images.shape, kernel)
    if windows is None:
        return None
    down, across = windows
    channels, multiplier = kernel[2:]
    # Repeat each channel to line up with the outputs that it feeds.
    padded = take(pad(images, down, across), 3, np.arange(channels).repeat(multiplier))
    sums = []
    for rows in down.positions:
        band = take(padded, down.axis, rows)
        for columns in across.positions:
            products = take(band, across.axis, columns) * gradient
            sums.append(tf.reduce_sum(tf.reshape(products, [-1, channels * multiplier]), axis=0))
    return [tf.reshape(tf.concat(sums, axis=0), kernel)]


def depthwise_input_grad(op: tf.Operation) -> Outputs:
    _, kernel, gradient = op.inputs
    image = op.outputs[0].shape
    windows = _windows(op, image, kernel.shape)
    if windows is None:
        return None
    height, width, channels, multiplier = kernel.shape
    by_output = tf.raw_ops.DepthwiseConv2dNative(
        input=_undo_strides(gradient, windows),
        filter=tf.reshape(tf.reverse(kernel, [0, 1]), [height, width, channels * multiplier, 1]),
        strides=[1] * 4,
        padding="VALID",
        dilations=op.get_attr("dilations"),
    )
    if multiplier == 1:
        return [by_output]
    return [tf.reshape(tf.reduce_sum(tf.reshape(by_output, [-1, multiplier]), axis=1), [-1, *image[1:]])]


def _windows(op: tf.Operation, image: tf.TensorShape, kernel: tf.TensorShape) -> list[Windows] | None:
    """Returns None for a grouped convolution too."""
    if not kernel.is_fully_defined() or image[3] != kernel[2]:
        return None
    return windows_of(op, image, kernel[:2], op.get_attr("dilations"))


def _undo_strides(gradient: tf.Tensor, windows: list[Windows]) -> tf.Tensor:
    """Spaces a gradient out with zeros, so that the mirrored kernel, slid over it, gives the image's."""
    for along in windows:
        last_taps = along.positions[-1] - along.before
        gradient = scatter(
            gradient, along.axis, np.arange(along.count), last_taps, along.size + along.span - 1
        )
    return gradient
