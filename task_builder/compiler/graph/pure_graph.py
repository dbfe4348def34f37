"""A function from tensors to tensors, held as a flat graph and copied op by op into whichever graph calls it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from task_builder.compiler.graph.internals import add_functions, record_gradient
from task_builder.compiler.graph.nodes import node_name, tensor_name


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class PureGraph:
    """The graph starts with one Placeholder per argument and ends with a node whose inputs are the results.

    Every node comes after its inputs. The library holds only the bodies of loops and conditions.
    """

    graph_def: tf.compat.v1.GraphDef

    def __call__(self, arguments: Sequence[Any]) -> list[tf.Tensor]:
        tensors = [tf.convert_to_tensor(argument) for argument in arguments]
        if tf.executing_eagerly():
            return self._as_function(tensors)
        return self._copy_ops(tensors)

    @property
    def last_op(self) -> str:
        return self.op_of(0)

    def op_of(self, result: int) -> str:
        """The type of the op that gives a result."""
        name = node_name(self.graph_def.node[-1].input[result])
        return next(node.op for node in self.graph_def.node if node.name == name)

    @functools.cached_property
    def _as_function(self) -> Any:
        return tf.function(self._copy_ops, autograph=False)

    def _copy_ops(self, arguments: list[tf.Tensor]) -> list[tf.Tensor]:
        # tf.import_graph_def would be shorter, but a GradientTape does not see the ops that it imports.
        graph = tf.compat.v1.get_default_graph()
        add_functions(self.graph_def.library, graph)
        *nodes, results = self.graph_def.node
        placeholders = [node for node in nodes if node.op == "Placeholder"]
        outputs = {f"{node.name}:0": argument for node, argument in zip(placeholders, arguments, strict=True)}

        def inputs_of(node: Any) -> list[tf.Tensor]:
            return [outputs[tensor_name(name)] for name in node.input]

        for node in nodes[len(placeholders) :]:
            op = graph.create_op(node.op, inputs_of(node), name=node.name, attrs=dict(node.attr))
            outputs.update((f"{node.name}:{index}", tensor) for index, tensor in enumerate(op.outputs))
            if node.input:
                _record_on_tapes(op)
        return inputs_of(results)


def _record_on_tapes(op: tf.Operation) -> None:
    attributes: list[Any] = []
    for attribute in op.op_def.attr:
        attributes += [attribute.name, op.get_attr(attribute.name)]
    # The gradient's ops are named for the scope that this one is recorded in, which tells their layer.
    scope = op.name.rpartition("/")[0]
    with op.graph.name_scope(scope and f"{scope}/"):
        record_gradient(op.type, list(op.inputs), tuple(attributes), op.outputs)
