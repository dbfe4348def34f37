"""Rules for ops about shapes and axes."""

import tensorflow as tf

from task_builder.device.rules import Outputs


def shape_n(op: tf.Operation) -> Outputs:
    """Android has this op, but each call out of TFLite is slow."""
    return [tf.shape(x, op.get_attr("out_type")) for x in op.inputs]


def reverse(op: tf.Operation) -> Outputs:
    """TFLite's built-in takes several axes, but silently reverses only the first."""
    x, axes = op.inputs
    if (axes.shape.num_elements() or 0) < 2:
        return None
    for axis in tf.unstack(axes):
        x = tf.reverse(x, [axis])
    return [x]
