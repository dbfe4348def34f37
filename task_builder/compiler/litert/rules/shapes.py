"""Rules for ops about shapes and axes."""

import itertools

import tensorflow as tf

from task_builder.compiler.graph.bodies import Outputs


def shape_n(op: tf.Operation) -> Outputs:
    """Android has this op, but each call out of TFLite is slow."""
    return [tf.shape(x, op.get_attr("out_type")) for x in op.inputs]


def concat_offset(op: tf.Operation) -> Outputs:
    """Where each part of a concatenation starts: a running sum of their shapes, along the one axis."""
    axis, *shapes = op.inputs
    rank = tf.size(shapes[0])
    along = tf.cast(tf.equal(tf.range(rank), axis % rank), shapes[0].dtype)
    return list(itertools.accumulate((shape * along for shape in shapes[:-1]), initial=0 * along))


def broadcast_gradient_args(op: tf.Operation) -> Outputs:
    """The axes along which each operand was broadcast, for shapes that probing could not fix.

    Every axis of size 1 is listed: a sum over one element changes nothing.
    """
    ranks = [shape.shape.num_elements() for shape in op.inputs]
    if None in ranks:
        return None
    padded = (
        tf.pad(shape, [[max(ranks) - rank, 0]], constant_values=1)
        for shape, rank in zip(op.inputs, ranks, strict=True)
    )
    return [tf.cast(tf.reshape(tf.where(tf.equal(shape, 1)), [-1]), shape.dtype) for shape in padded]


def reverse(op: tf.Operation) -> Outputs:
    """TFLite's built-in takes several axes, but silently reverses only the first."""
    x, axes = op.inputs
    if (axes.shape.num_elements() or 0) < 2:
        return None
    for axis in tf.unstack(axes):
        x = tf.reverse(x, [axis])
    return [x]


def strided_slice_grad(op: tf.Operation) -> Outputs:
    """Pads with zeros. Android has the op, which is left for slices with steps, new axes or an ellipsis."""
    _, *bounds, gradient = op.inputs
    shape = op.outputs[0].shape
    begin, end, strides = map(tf.get_static_value, bounds)
    if begin is None or end is None or strides is None or (strides != 1).any():
        return None
    has_odd_axes = op.get_attr("ellipsis_mask") or op.get_attr("new_axis_mask")
    if has_odd_axes or shape.rank not in range(1, 5) or not shape[1:].is_fully_defined() or 0 in shape:
        return None
    kept, paddings = [], []
    for axis, size in enumerate(shape):
        start = None if axis >= len(begin) or op.get_attr("begin_mask") >> axis & 1 else begin[axis]
        stop = None if axis >= len(end) or op.get_attr("end_mask") >> axis & 1 else end[axis]
        if op.get_attr("shrink_axis_mask") >> axis & 1:
            start, stop = begin[axis], begin[axis] + 1 or None
        if size is None and (start or stop is not None):
            return None
        taken = range(size or 1)[start:stop]
        if not taken:
            return None
        kept.append(len(taken) if size else -1)
        paddings.append([taken.start, (size or 1) - taken.stop])
    return [tf.pad(tf.reshape(gradient, kept), paddings)]
