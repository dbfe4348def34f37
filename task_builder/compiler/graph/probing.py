"""Finds the shapes in a training step that do not depend on the batch's size, and makes them constants.

TensorFlow computes many shapes as the graph runs, and a saved function forgets what Python knew of them.
Rules and the converter need them, and TFLite runs faster with them. So the step's shapes are inferred for
two very different batch sizes, and what comes out the same is taken as fixed.
"""

import itertools

import tensorflow as tf

from task_builder.compiler.graph import bodies
from task_builder.compiler.graph.bodies import Body
from task_builder.compiler.graph.internals import NodeDef, partial_shape
from task_builder.compiler.graph.nodes import constant, node_name

_BATCH_SIZES = (1, 10_007)


def fix_shapes(step: Body) -> Body:
    """`step` is a ReduceDataset's function, where an argument's unknown first dimension is the batch."""
    open_nodes = [
        node
        for node in step.nodes.values()
        if node.op == "BroadcastGradientArgs"
        or (node.op == "Reshape" and step.nodes[node_name(node.input[1])].op != "Const")
    ]
    if not open_nodes:
        return step
    try:
        small, large = (with_batch_size(step, size) for size in _BATCH_SIZES)
    except ValueError:  # The model takes only some batch sizes.
        return step
    nodes, aliases = dict(step.nodes), {}

    def add_constant(name: str, value: list[int], dtype: tf.DType) -> str:
        nodes[name] = constant(name, value, dtype)
        return f"{name}:0"

    for node in open_nodes:
        op = large.get_operation_by_name(node.name)
        dtype = op.inputs[1].dtype
        if node.op == "Reshape":
            shape = _common_shape(small.get_tensor_by_name(f"{node.name}:0").shape, op.outputs[0].shape)
            if shape is not None:
                node.input[1] = add_constant(f"{node.name}.shape", shape, dtype)
        else:
            for index, axes in enumerate(_broadcast_axes(*map(partial_shape, op.inputs))):
                aliases[f"{node.name}:{index}"] = add_constant(f"{node.name}.axes{index}", axes, dtype)
    return step.reconnected(nodes, aliases)


def with_batch_size(step: Body, size: int) -> tf.Graph:
    nodes = dict(step.nodes)
    for argument in step.arguments:
        dimensions = argument.attr["shape"].shape.dim
        if argument.name in nodes and dimensions and dimensions[0].size < 0:
            nodes[argument.name] = sized = NodeDef()
            sized.CopyFrom(argument)
            sized.attr["shape"].shape.dim[0].size = size
    return bodies.to_graph(nodes)


def _common_shape(small: tf.TensorShape, large: tf.TensorShape) -> list[int] | None:
    """Returns the shape with -1 for the dimension that varies, or None if Reshape cannot take it."""
    if not (small.is_fully_defined() and large.is_fully_defined()) or small.rank != large.rank:
        return None
    shape = [a if a == b else -1 for a, b in zip(small, large, strict=True)]
    return shape if shape.count(-1) < 2 and 0 not in shape else None


def _broadcast_axes(left: tf.TensorShape, right: tf.TensorShape) -> tuple[list[int], ...]:
    """Returns the axes to sum each operand's gradient over, or nothing if they are not known.

    Those of a large batch serve for a batch of one too, since a sum over one element changes nothing.
    """
    if not (left.is_fully_defined() and right.is_fully_defined()):
        return ()
    sizes = list(itertools.zip_longest(list(left)[::-1], list(right)[::-1], fillvalue=1))[::-1]
    return tuple(
        [axis for axis, pair in enumerate(sizes) if pair[side] == 1 != pair[1 - side]] for side in (0, 1)
    )
