"""Says a client's work again in the ops that TensorFlow runs quickest on one core. Results agree to rounding."""

import functools
from collections.abc import Hashable

import tensorflow as tf

from task_builder.compiler.graph import bodies
from task_builder.compiler.graph.bodies import Body, Outputs, Rule
from task_builder.compiler.graph.internals import op_definition
from task_builder.compiler.graph.nodes import needed_nodes, node_name, outputs_of
from task_builder.compiler.graph.probing import fix_shapes
from task_builder.local.simulate.unrolled import Unrolled

# A result of this op overwrites the step's argument in the same place, so the loop must start from a copy.
IN_PLACE = "InplaceSub"


def quicker_step(step: Body) -> Body:
    """`step` is a ReduceDataset's function: its results are the next values of its first arguments."""
    step = _without_repeats(fix_shapes(_without_repeats(step.bypassing(["Identity"]))))
    unrolled = Unrolled().rules()
    rules: dict[str, Rule] = unrolled | {
        "Reshape": _reshape_to_itself,
        "SelectV2": lambda op: _all_or_nothing(op) or unrolled["SelectV2"](op),
        "SparseSoftmaxCrossEntropyWithLogits": _cross_entropy_by_softmax,
        "Sub": functools.partial(_update_of_rows, _updates_of_tables(step)),
        "Sum": _sum_over_no_axis,
    }
    return _without_repeats(bodies.with_rules(step, rules))


def quicker_ends(client: Body) -> Body:
    """For what comes after the steps, where the whole update is screened."""
    return bodies.with_rules(client, {"SelectV2": _all_or_nothing, "Sum": _sum_of_squares})


def _without_repeats(body: Body) -> Body:
    """Of nodes that compute the same thing, only the first is kept."""
    firsts: dict[Hashable, str] = {}
    aliases: dict[str, str] = {}
    for node in body.nodes.values():
        if node.op == "Placeholder" or op_definition(node.op).is_stateful:
            continue
        settings = sorted((k, v.SerializeToString()) for k, v in node.attr.items() if k != bodies.SHAPES)
        key = (node.op, *settings, *(aliases.get(tensor, tensor) for tensor in node.input))
        if (first := firsts.setdefault(key, node.name)) != node.name:
            aliases |= {f"{node.name}:{i}": f"{first}:{i}" for i, _ in enumerate(outputs_of(node))}
    return body.reconnected(body.nodes, aliases)


def _sum_of_squares(op: tf.Operation) -> Outputs:
    squares = op.inputs[0].op
    if squares.type != "Square" or op.outputs[0].shape.rank != 0 or not op.outputs[0].dtype.is_floating:
        return None
    return [2 * tf.nn.l2_loss(squares.inputs[0])]


def _all_or_nothing(op: tf.Operation) -> Outputs:
    """SelectV2 asks about each element. This product is zero whatever the values are, even NaN."""
    keep, values, otherwise = op.inputs
    if keep.shape.rank != 0 or otherwise.shape.rank != 0 or values.dtype != tf.float32:
        return None
    if tf.get_static_value(otherwise) != 0:
        return None
    return [tf.math.multiply_no_nan(values, tf.cast(keep, tf.float32))]


def _sum_over_no_axis(op: tf.Operation) -> Outputs:
    """The gradient of each elementwise op has one, in case an operand was broadcast."""
    return [op.inputs[0]] if op.inputs[1].shape.num_elements() == 0 else None


def _cross_entropy_by_softmax(op: tf.Operation) -> Outputs:
    """For a sequence's many rows. The fused op visits each value alone, and a metric may need this softmax too."""
    logits, labels = op.inputs
    if logits.op.type != "Reshape" or logits.op.inputs[0].shape.rank in (None, 2) or not logits.shape[1]:
        return None
    logs = tf.nn.log_softmax(logits)
    # Like the fused op, this fails for a label that is out of range.
    loss = -tf.gather(logs, labels, batch_dims=1)
    return [loss, tf.exp(logs) - tf.one_hot(labels, logits.shape[1], dtype=logits.dtype)]


def _reshape_to_itself(op: tf.Operation) -> Outputs:
    """Both hold equally many values, so one unknown size is the same in both."""
    before, after = op.inputs[0].shape, op.outputs[0].shape
    is_same = before.rank is not None and before == after and before[1:].is_fully_defined()
    return [op.inputs[0]] if is_same and 0 not in before else None


def _updates_of_tables(step: Body) -> set[str]:
    """The nodes that subtract some rows from a carried table, after every other use of it."""
    found = set()
    for argument, result in zip(step.arguments, step.results, strict=False):
        update, table = step.nodes[node_name(result)], f"{argument.name}:0"
        if update.op != "Sub" or update.input[0] != table or table in step.results:
            continue
        if step.nodes[node_name(update.input[1])].op != "UnsortedSegmentSum":
            continue
        earlier = set(needed_nodes(update.input[1:], lambda name: step.nodes[name].input))
        readers = [node for node in step.nodes.values() if table in node.input and node is not update]
        # Another op could pass on the table's own memory.
        if all(node.op == "GatherV2" and node.name in earlier for node in readers):
            found.add(update.name)
    return found


def _update_of_rows(updates: set[str], op: tf.Operation) -> Outputs:
    """An Embedding's step changes only the rows that the batch read. TensorScatterSub would copy the table."""
    if op.name not in updates:
        return None
    table, (values, ids, _) = op.inputs[0], op.inputs[1].op.inputs
    if ids.shape.rank != 1:
        return None
    rows, places = tf.unique(tf.cast(ids, tf.int32))
    return [
        tf.raw_ops.InplaceSub(x=table, i=rows, v=tf.math.unsorted_segment_sum(values, places, tf.size(rows)))
    ]
