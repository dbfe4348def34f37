"""Says a client's work again in the ops that TensorFlow runs quickest on one core. Results agree to rounding."""

import functools
from collections.abc import Callable

import tensorflow as tf

from task_builder.compiler.graph import bodies
from task_builder.compiler.graph.bodies import Body, Outputs, Rule
from task_builder.compiler.graph.nodes import needed_nodes, node_name
from task_builder.compiler.graph.probing import fix_shapes

# A result of this op overwrites the step's argument in the same place, so the loop must start from a copy.
IN_PLACE = "InplaceSub"


def quicker_step(step: Body) -> Body:
    """`step` is a ReduceDataset's function: its results are the next values of its first arguments."""
    step = fix_shapes(step.bypassing(["Identity"]))
    rules: dict[str, Rule] = {
        "AddN": _sum_of_products,
        "MatMul": functools.partial(
            _product_with_transpose, functools.cache(lambda x: tf.transpose(x.deref()))
        ),
        "Reshape": _reshape_to_itself,
        "SelectV2": _choice_of_rows,
        "Sub": functools.partial(_update_of_rows, _updates_of_tables(step)),
        "Sum": _sum_over_no_axis,
    }
    return bodies.with_rules(step, rules)


def quicker_ends(client: Body) -> Body:
    """For what comes after the steps, where the whole update is screened."""
    return bodies.with_rules(client, {"SelectV2": _all_or_nothing, "Sum": _sum_of_squares})


def _sum_of_squares(op: tf.Operation) -> Outputs:
    squares = op.inputs[0].op
    if squares.type != "Square" or op.outputs[0].shape.rank != 0 or not op.outputs[0].dtype.is_floating:
        return None
    return [2 * tf.nn.l2_loss(squares.inputs[0])]


def _all_or_nothing(op: tf.Operation) -> Outputs:
    """The older op copies a whole tensor, where this one asks about each element."""
    keep, values, otherwise = op.inputs
    if keep.shape.rank != 0 or otherwise.shape.rank != 0:
        return None
    return [tf.raw_ops.Select(condition=keep, x=values, y=tf.fill(tf.shape(values), otherwise))]


def _sum_over_no_axis(op: tf.Operation) -> Outputs:
    """The gradient of each elementwise op has one, in case an operand was broadcast."""
    return [op.inputs[0]] if op.inputs[1].shape.num_elements() == 0 else None


def _reshape_to_itself(op: tf.Operation) -> Outputs:
    """Both hold equally many values, so one unknown size is the same in both."""
    before, after = op.inputs[0].shape, op.outputs[0].shape
    is_same = before.rank is not None and before == after and before[1:].is_fully_defined()
    return [op.inputs[0]] if is_same and 0 not in before else None


def _is_product(op: tf.Operation, *transposes: bool) -> bool:
    return op.type == "MatMul" and (op.get_attr("transpose_a"), op.get_attr("transpose_b")) == transposes


def _sum_of_products(op: tf.Operation) -> Outputs:
    """An unrolled layer's kernel gets aᵀb from each step. Stacked, they are one product."""
    if len(op.inputs) < 2 or not all(_is_product(term.op, True, False) for term in op.inputs):
        return None
    left, right = (tf.concat([term.op.inputs[side] for term in op.inputs], 0) for side in (0, 1))
    return [tf.matmul(left, right, transpose_a=True)]


def _product_with_transpose(transposed: Callable[[object], tf.Tensor], op: tf.Operation) -> Outputs:
    """An unrolled layer's kernel is transposed once, not in each step."""
    left, right = op.inputs
    if not _is_product(op, False, True) or sum(_is_product(e, False, True) for e in right.consumers()) < 2:
        return None
    return [tf.matmul(left, transposed(right.ref()))]


def _choice_of_rows(op: tf.Operation) -> Outputs:
    """Keras spreads a step's mask over the units. The older op takes it as it is, and copies whole rows."""
    spread, *choices = op.inputs
    if spread.op.type != "Tile" or spread.op.inputs[0].shape != [None, 1]:
        return None
    rows = [each for each in choices if each.shape.rank != 0]
    repeats = tf.get_static_value(spread.op.inputs[1], partial=True)
    if repeats is None or repeats[0] != 1 or not rows or any(e.shape != [None, repeats[1]] for e in rows):
        return None
    first, second = (each if each.shape.rank else tf.fill(tf.shape(rows[0]), each) for each in choices)
    return [tf.raw_ops.Select(condition=tf.squeeze(spread.op.inputs[0], 1), x=first, y=second)]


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
