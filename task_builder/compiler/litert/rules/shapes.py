"""Rules for ops about shapes and axes."""

import itertools

import numpy as np
import tensorflow as tf

from task_builder.compiler.graph.bodies import Outputs
from task_builder.compiler.litert.rules.windows import scatter

_WHOLE_AXIS = (slice(None, None, 1), slice(0, None, 1))
_MOST_PADDED_AXES = 4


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
    """Puts zeros around and between the values. Android has the op, which is left for a slice of the batch."""
    gradient, shape = op.inputs[-1], op.outputs[0].shape
    if not shape.rank or not shape[1:].is_fully_defined() or 0 in shape:
        return None
    slices = _slice_of_each_axis(op, shape.rank)
    if slices is None or (shape[0] is None and slices[0] not in _WHOLE_AXIS):
        return None
    taken = [range(size or 1)[each] for size, each in zip(shape, slices, strict=True)]
    if not all(taken):
        return None
    gradient = tf.reshape(
        gradient, [len(each) if size else -1 for size, each in zip(shape, taken, strict=True)]
    )
    if shape.rank <= _MOST_PADDED_AXES and all(each.step == 1 for each in taken):
        paddings = [[each.start, (size or 1) - each.stop] for size, each in zip(shape, taken, strict=True)]
        return [tf.pad(gradient, paddings)]
    for axis, (size, each) in enumerate(zip(shape, taken, strict=True)):
        if size:
            gradient = scatter(gradient, axis, np.arange(len(each)), np.array(each), size)
    return [gradient]


def _slice_of_each_axis(op: tf.Operation, rank: int) -> list[slice] | None:
    """Spells out the ellipsis, and leaves out new axes. None unless the bounds are constants."""
    begin, end, strides = map(tf.get_static_value, op.inputs[1:4])
    if begin is None or end is None or strides is None:
        return None

    def has(mask: str, index: int) -> bool:
        return bool(op.get_attr(f"{mask}_mask") >> index & 1)

    slices: list[slice] = []
    ellipsis = None
    for index, (start, stop, step) in enumerate(zip(begin, end, strides, strict=True)):
        if has("ellipsis", index):
            ellipsis = len(slices)
        elif has("new_axis", index):
            continue
        elif has("shrink_axis", index):
            slices.append(slice(start, start + 1 or None, 1))
        else:
            slices.append(
                slice(None if has("begin", index) else start, None if has("end", index) else stop, step)
            )
    place = len(slices) if ellipsis is None else ellipsis
    return [*slices[:place], *[_WHOLE_AXIS[0]] * (rank - len(slices)), *slices[place:]]
