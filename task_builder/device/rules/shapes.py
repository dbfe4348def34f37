"""Rules for ops about shapes and axes. Android has some of them, but each call out of TFLite is slow."""

import itertools

import tensorflow as tf

from task_builder.device.internals import partial_shape
from task_builder.device.rules.elementwise import Outputs


def shape_n(op: tf.Operation) -> Outputs:
    return [tf.shape(x, op.get_attr("out_type")) for x in op.inputs]


def reverse(op: tf.Operation) -> Outputs:
    """TFLite's built-in takes several axes, but silently reverses only the first."""
    x, axes = op.inputs
    if (axes.shape.num_elements() or 0) < 2:
        return None
    for axis in tf.unstack(axes):
        x = tf.reverse(x, [axis])
    return [x]


def broadcast_gradient_args(op: tf.Operation) -> Outputs:
    """Gives the axes to sum each operand's gradient over, when they do not depend on the batch's size.

    It leaves out axes where both operands have size 1. Summing over those changes nothing.
    """
    left, right = map(partial_shape, op.inputs)
    if left.rank is None or right.rank is None:
        return None
    rank = max(left.rank, right.rank)
    axes: tuple[list[int], list[int]] = ([], [])
    for from_end, sizes in enumerate(itertools.zip_longest(list(left)[::-1], list(right)[::-1], fillvalue=1)):
        if sizes.count(1) == 1:
            axes[sizes.index(1)].insert(0, rank - 1 - from_end)
        elif None in sizes:
            return None
    return [tf.constant(found, op.outputs[0].dtype) for found in axes]
