"""Rules for a recurrent layer that is written out step by step: what no step waits for is done for all at once.

Most of such a layer's time is TensorFlow's own work for each small op, so fewer ops make it quicker.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

from task_builder.compiler.graph.bodies import Outputs, Rule


class Unrolled:
    """It remembers the ops that it has made, so one serves one pass over one body."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Any] = {}
        # By a tensor's name: the tensor that holds it and the other steps' values, and its place there.
        self._slices: dict[str, tuple[tf.Tensor, int]] = {}

    def rules(self) -> dict[str, Rule]:
        return {
            "AddN": lambda op: self._sum(op.inputs),
            "BiasAdd": self._bias,
            "MatMul": self._product,
            "Pack": self._stacked_products,
            "SelectV2": self._choice_of_rows,
            "Split": self._split,
        }

    def _once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def _slice(self, tensor: tf.Tensor) -> tuple[tf.Tensor, int] | None:
        if tensor.op.type == "Unpack" and tensor.op.get_attr("axis") == 0:
            whole = tensor.op.inputs[0]
            return (whole, tensor.value_index) if whole.shape.rank == 3 and whole.shape[0] else None
        return self._slices.get(tensor.name)

    def _for_all_steps(
        self, op: tf.Operation, place: int, do: Callable[[tf.Tensor], Sequence[tf.Tensor]]
    ) -> Outputs:
        """If that input of the op is one step's, `do` takes the tensor of all steps in its place."""
        if not (found := self._slice(op.inputs[place])) or not found[0].shape[2]:
            return None
        whole, step = found
        others = (each.name for index, each in enumerate(op.inputs) if index != place)
        key = (op.type, len(op.outputs), whole.name, *others)
        results = self._once(key, lambda: [(each, tf.unstack(each)) for each in do(whole)])
        for output, (result, _) in zip(op.outputs, results, strict=True):
            self._slices[output.name] = result, step
        return [steps[step] for _, steps in results]

    def _product(self, op: tf.Operation) -> Outputs:
        left, right = op.inputs
        if _is_product(op, False, False) and _is_shared(right, False, False):

            def for_all(whole: tf.Tensor) -> list[tf.Tensor]:
                rows = tf.matmul(tf.reshape(whole, [-1, whole.shape[2]]), right)
                return [tf.reshape(rows, [whole.shape[0], -1, right.shape[1]])]

            return self._for_all_steps(op, 0, for_all)
        if _is_product(op, False, True) and _is_shared(right, False, True):
            return [tf.matmul(left, self._once(("transpose", right.name), lambda: tf.transpose(right)))]
        return None

    def _bias(self, op: tf.Operation) -> Outputs:
        if op.inputs[0].name not in self._slices:
            return None
        return self._for_all_steps(op, 0, lambda whole: [tf.nn.bias_add(whole, op.inputs[1])])

    def _split(self, op: tf.Operation) -> Outputs:
        if op.inputs[1].name not in self._slices or tf.get_static_value(op.inputs[0]) not in (1, -1):
            return None
        return self._for_all_steps(op, 1, lambda whole: tf.split(whole, len(op.outputs), 2))

    def _joined(self, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
        names, first = tuple(each.name for each in tensors), tensors[0]
        is_every_step = first.op.type == "Unpack" and names == tuple(each.name for each in first.op.outputs)
        if is_every_step and self._slice(first) and first.shape[1]:
            return tf.reshape(first.op.inputs[0], [-1, first.shape[1]])
        self._made.setdefault(frozenset(names), tensors)
        return self._once(names, lambda: tf.concat(list(tensors), 0))

    def _in_known_order(self, ops: Sequence[tf.Operation], place: int) -> list[tf.Operation]:
        """A sum takes its terms in any order. In one that was used before, their rows need no second copy."""
        known = self._made.get(frozenset(op.inputs[place].name for op in ops), ())
        ranks = {tensor.name: rank for rank, tensor in enumerate(known)}
        return sorted(ops, key=lambda op: ranks.get(op.inputs[place].name, 0))

    def _sum(self, terms: Sequence[tf.Tensor]) -> Outputs:
        """A kernel's gradient gets aᵀb from each step, and a bias's the sum of b's rows. Stacked, each is one op."""
        ops = [term.op for term in terms]
        if len(ops) < 3:
            return None
        if all(_is_product(op, True, False) for op in ops):
            ops = self._in_known_order(ops, 1)
            left, right = (self._joined([op.inputs[side] for op in ops]) for side in (0, 1))
            return [tf.matmul(left, right, transpose_a=True)]
        if all(op.type == "BiasAddGrad" and op.inputs[0].shape.rank == 2 for op in ops):
            rows = self._joined([op.inputs[0] for op in self._in_known_order(ops, 0)])
            return [tf.raw_ops.BiasAddGrad(out_backprop=rows)]
        if all(op.type == "Pack" and op.get_attr("axis") == 0 for op in ops):  # A GRU has two biases in one.
            return [tf.stack([tf.add_n(list(each)) for each in zip(*(op.inputs for op in ops), strict=True)])]
        return None

    def _stacked_products(self, op: tf.Operation) -> Outputs:
        """The gradient of a layer's input."""
        ops, shape = [each.op for each in op.inputs], op.outputs[0].shape
        if len(ops) < 3 or op.get_attr("axis") != 0 or not all(_is_product(e, False, True) for e in ops):
            return None
        if len({each.inputs[1].name for each in ops}) > 1 or not shape[2]:
            return None
        rows = tf.matmul(self._joined([each.inputs[0] for each in ops]), ops[0].inputs[1], transpose_b=True)
        return [tf.reshape(rows, [len(ops), -1, shape[2]])]

    def _choice_of_rows(self, op: tf.Operation) -> Outputs:
        """Keras spreads a step's mask over the units. The older op takes it as it is, and copies whole rows."""
        spread, *choices = op.inputs
        if spread.op.type != "Tile" or not (found := self._slice(mask := spread.op.inputs[0])):
            return None
        rows = [each for each in choices if each.shape.rank != 0]
        repeats = tf.get_static_value(spread.op.inputs[1], partial=True)
        if mask.shape != [None, 1] or repeats is None or repeats[0] != 1 or not repeats[1] or not rows:
            return None
        if any(each.shape != [None, repeats[1]] for each in rows):
            return None
        masks, step = found

        def filled(value: tf.Tensor) -> tf.Tensor:
            key = ("fill", masks.name, repeats[1], value.name)
            return self._once(key, lambda: tf.fill([tf.shape(masks)[1], repeats[1]], value))

        first, second = (each if each.shape.rank else filled(each) for each in choices)
        by_step = self._once(("mask", masks.name), lambda: tf.unstack(tf.squeeze(masks, 2)))
        return [tf.raw_ops.Select(condition=by_step[step], x=first, y=second)]


def _is_product(op: tf.Operation, *transposes: bool) -> bool:
    return op.type == "MatMul" and (op.get_attr("transpose_a"), op.get_attr("transpose_b")) == transposes


def _is_shared(kernel: tf.Tensor, *transposes: bool) -> bool:
    uses = (each for each in kernel.consumers() if _is_product(each, *transposes))
    return kernel.shape.is_fully_defined() and len(list(itertools.islice(uses, 2))) == 2
