"""Connects the client graph to a device: its example store, and the two checkpoint files."""

from collections.abc import Sequence

import tensorflow as tf

from task_builder.device.internals import GraphDef, NodeDef
from task_builder.runtime import graphs

TOKEN = "dataset_token"
INPUT_PATH = "input_filepath"
OUTPUT_PATH = "output_filepath"
TARGET = "save_update"
_RESTORE = "device/restore"


def read_checkpoint_and_write_update(graph: GraphDef, client: graphs.Graph) -> None:
    """Feeds the inputs, but for the examples, from one file, and writes the outputs to another."""
    for name in (INPUT_PATH, OUTPUT_PATH):
        _add_string_input(graph, name)
    restored = [port for port in client.inputs if port.name != graphs.EXAMPLES]
    if restored:
        restore = graph.node.add(
            name=_RESTORE, op="RestoreV2", input=[INPUT_PATH, *_add_names(graph, _RESTORE, restored)]
        )
        restore.attr["dtypes"].list.type.extend(_types(restored))
        restore.attr["_output_shapes"].list.shape.extend(
            tf.TensorShape(port.shape).as_proto() for port in restored
        )
    nodes = {node.name: node for node in graph.node}
    for index, port in enumerate(restored):
        node = nodes[port.tensor.partition(":")[0]]
        node.CopyFrom(NodeDef(name=node.name, op="Identity", input=[f"{_RESTORE}:{index}"]))
        node.attr["T"].type = tf.as_dtype(port.dtype).as_datatype_enum
    names = _add_names(graph, TARGET, client.outputs)
    save = graph.node.add(
        name=TARGET, op="SaveSlices", input=[OUTPUT_PATH, *names, *(port.tensor for port in client.outputs)]
    )
    save.attr["T"].list.type.extend(_types(client.outputs))


def read_example_store(graph: GraphDef, selector: bytes) -> None:
    """Puts ExternalDataset in place of the dataset of examples."""
    _add_string_input(graph, TOKEN)
    inputs = [TOKEN, _add_strings(graph, "device/selector", selector)]
    for node in graph.node:
        if node.name == graphs.EXAMPLES_DATASET:
            node.CopyFrom(NodeDef(name=node.name, op="ExternalDataset", input=inputs))


def _types(ports: Sequence[graphs.Port]) -> list[int]:
    return [tf.as_dtype(port.dtype).as_datatype_enum for port in ports]


def _add_string_input(graph: GraphDef, name: str) -> None:
    node = graph.node.add(name=name, op="Placeholder")
    node.attr["dtype"].type = tf.string.as_datatype_enum
    node.attr["shape"].shape.SetInParent()


def _add_names(graph: GraphDef, scope: str, ports: Sequence[graphs.Port]) -> list[str]:
    """Adds what a checkpoint op takes after the path: the tensors' names, and their slices (all whole)."""
    return [
        _add_strings(graph, f"{scope}/names", [port.name for port in ports]),
        _add_strings(graph, f"{scope}/slices", [""] * len(ports)),
    ]


def _add_strings(graph: GraphDef, name: str, value: bytes | list[str]) -> str:
    node = graph.node.add(name=name, op="Const")
    node.attr["dtype"].type = tf.string.as_datatype_enum
    tensor = node.attr["value"].tensor
    tensor.dtype = tf.string.as_datatype_enum
    if isinstance(value, bytes):
        tensor.string_val.append(value)
    else:
        tensor.string_val.extend(text.encode() for text in value)
        tensor.tensor_shape.dim.add(size=len(value))
    return name
