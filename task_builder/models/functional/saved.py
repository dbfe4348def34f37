"""Reads what tff.learning.models.save_functional_model wrote, as data: none of its graphs is run."""

import collections
import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from task_builder.compiler.graph.internals import TrackableObjectGraph, decode_structure
from task_builder.compiler.graph.nodes import library_of
from task_builder.compiler.graph.pure_graph import PureGraph
from task_builder.models import containers, features, flattening, op_rules
from task_builder.models.functional.tracing import FunctionalParts, check_functional_weights
from task_builder.models.sources import read_meta_graph
from task_builder.support.diagnostics import InputError


def read_functional_model(folder: pathlib.Path) -> FunctionalParts:
    with containers.saved_variables(folder) as prefix:
        return _read_parts(_SavedModel(read_meta_graph(folder), tf.train.load_checkpoint(prefix)))


def _read_parts(saved: "_SavedModel") -> FunctionalParts:
    weight_ids, weight_structure = saved.weights()
    trainable_count = len(tf.nest.flatten(weight_structure[0]))
    weight_specs = tf.nest.flatten(weight_structure)
    check_functional_weights(weight_specs[:trainable_count], weight_specs[trainable_count:])
    values = tuple(saved.value(node_id) for node_id in weight_ids)
    for value, spec in zip(values, weight_specs, strict=True):
        if not spec.is_compatible_with(tf.TensorSpec(value.shape, value.dtype)):
            raise ValueError("its variables/ folder belongs to another model")
    x_spec, y_spec = saved.input_spec()
    output_specs = saved.result_specs("predict_on_batch_inference")
    features.refuse_several_outputs(len(output_specs))
    output_spec = tf.TensorSpec(output_specs[0].shape, output_specs[0].dtype)
    arguments = [*weight_specs, *tf.nest.flatten(x_spec)]
    return FunctionalParts(
        trainable=values[:trainable_count],
        non_trainable=values[trainable_count:],
        x_spec=x_spec,
        y_spec=y_spec,
        output_spec=output_spec,
        training=saved.graph("predict_on_batch_training", arguments),
        inference=saved.graph("predict_on_batch_inference", arguments),
        loss=saved.graph("loss", [output_spec, *tf.nest.flatten(y_spec)]),
    )


def _children(node: Any) -> dict[str, int]:
    return {child.local_name: child.node_id for child in node.children}


class _SavedModel:
    def __init__(self, meta_graph: Any, checkpoint: Any) -> None:
        self._graph_def = meta_graph.graph_def
        self._objects = meta_graph.object_graph_def.nodes
        self._concrete_functions = meta_graph.object_graph_def.concrete_functions
        self._root = _children(self._objects[0])
        self._checkpoint = checkpoint
        # The checkpoint numbers its objects as the SavedModel does.
        self._checkpoint_objects = TrackableObjectGraph.FromString(
            self._checkpoint.get_tensor("_CHECKPOINTABLE_OBJECT_GRAPH")
        ).nodes

    def value(self, node_id: int) -> Any:
        value = self._checkpoint.get_tensor(self._checkpoint_objects[node_id].attributes[0].checkpoint_key)
        return value if isinstance(value, bytes) else np.asarray(value)

    def weights(self) -> tuple[Sequence[int], Any]:
        """Returns the weights' objects, and the pair of structures that holds their specs."""
        name = self._objects[self._root["__call__"]].function.concrete_functions[0]
        function = self._concrete_functions[name]
        return function.bound_inputs, decode_structure(function.output_signature)

    def input_spec(self) -> tuple[Any, Any]:
        from tensorflow_federated.proto.v0 import computation_pb2

        pair = computation_pb2.Type.FromString(self.value(self._root["serialized_input_spec"]))
        x_spec, y_spec = (_spec_of(element.value) for element in pair.struct.element)
        return x_spec, y_spec

    def _function_name(self, attribute: str) -> str:
        return self._objects[self._root[attribute]].bare_concrete_function.concrete_function_name

    def result_specs(self, attribute: str) -> list[tf.TensorSpec]:
        return tf.nest.flatten(
            decode_structure(self._concrete_functions[self._function_name(attribute)].output_signature)
        )

    def graph(self, attribute: str, specs: Sequence[tf.TensorSpec]) -> PureGraph:
        name = self._function_name(attribute)
        arguments = {f"argument_{index}": spec for index, spec in enumerate(specs)}
        captured = [self._captured(node_id) for node_id in self._concrete_functions[name].bound_inputs]
        call = tf.compat.v1.NodeDef(name="call", op="PartitionedCall")
        call.input.extend([*arguments, *(node.name for node in captured)])
        call.attr["f"].func.name = name
        return flattening.flatten([*captured, call], library_of(self._graph_def), arguments, ["call:0"])

    def _captured(self, node_id: int) -> Any:
        captured = self._objects[node_id]
        if captured.HasField("resource"):
            raise op_rules.lookup_table_refusal("the model holds a table")
        if not captured.HasField("constant"):
            raise InputError.of(
                "the model uses a variable or a file that is not among its weights", "pass it in as a weight"
            )
        node = next(node for node in self._graph_def.node if node.name == captured.constant.operation)
        return tf.compat.v1.NodeDef(name=f"constant_{node_id}", op=node.op, attr=dict(node.attr))


def _spec_of(tff_type: Any) -> Any:
    if tff_type.HasField("tensor"):
        tensor = tff_type.tensor
        shape = None if tensor.unknown_rank else [None if size < 0 else size for size in tensor.dims]
        return tf.TensorSpec(shape, tf.as_dtype(tensor.dtype))
    elements = [(element.name, _spec_of(element.value)) for element in tff_type.struct.element]
    if all(name for name, _ in elements):
        return collections.OrderedDict(elements)
    return tuple(spec for _, spec in elements)
