"""The TFLite flatbuffer that an ODP phone runs: the client graph, wired to its example store and two files."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from task_builder.compiler.graph import internals
from task_builder.compiler.graph.bodies import SHAPES
from task_builder.compiler.graph.internals import GraphDef
from task_builder.compiler.graph.nodes import constant, make_node, node_name, placeholder
from task_builder.compiler.litert import tflite
from task_builder.compiler.litert.blame import TensorFlowOp, first_cause, tensorflow_ops
from task_builder.compiler.litert.repairs import compact, protect_shared_buffers
from task_builder.compiler.litert.rewrite import prepare
from task_builder.runtime.round import graphs
from task_builder.runtime.round.graphs import Graph, Role
from task_builder.support.diagnostics import InputError

TOKEN = "dataset_token"
INPUT_PATH = "input_filepath"
OUTPUT_PATH = "output_filepath"
TARGET = "save_update"
_RESTORE = "device/restore"
_INPUTS = (TOKEN, INPUT_PATH, OUTPUT_PATH)  # The flatbuffer's tensors 0, 1 and 2.


@dataclasses.dataclass(frozen=True)
class DeviceProgram:
    flatbuffer: bytes
    ops: tuple[TensorFlowOp, ...]  # Sorted by name.


def build_flatbuffer(client: Graph, selector: bytes) -> DeviceProgram:
    """Returns the same bytes for the same arguments.

    Args:
      client: The work of one device.
      selector: The serialized ExampleSelector that the device hands to its example store.
    """
    graph = tf.compat.v1.GraphDef.FromString(client.graph_def)
    read_checkpoint_and_write_update(graph, client)
    graph, _ = prepare(graph, [TARGET])
    read_example_store(graph, selector)
    try:
        model = tflite.unpack(internals.convert(graph, _INPUTS, TARGET))
    except internals.ConverterError as failure:
        raise InputError.of(
            f"TensorFlow Lite cannot convert the device's graph: {first_cause(str(failure))}",
            "replace that part of the model (docs/odp.md lists what runs), or leave odp out of --targets",
            field="model",
        ) from failure
    ops = tensorflow_ops(model)
    protect_shared_buffers(model)
    compact(model, _INPUTS)
    return DeviceProgram(tflite.pack(model), ops)


def read_checkpoint_and_write_update(graph: GraphDef, client: graphs.Graph) -> None:
    """Feeds the inputs, but for the examples, from one file, and writes the outputs to another."""
    graph.node.extend(placeholder(name, tf.string, ()) for name in (INPUT_PATH, OUTPUT_PATH))
    restored = [port for port in client.inputs if port.role is not Role.EXAMPLES]
    if restored:
        inputs = [INPUT_PATH, *_add_names(graph, _RESTORE, restored)]
        restore = make_node(_RESTORE, "RestoreV2", inputs, dtypes=_types(restored))
        restore.attr[SHAPES].list.shape.extend(tf.TensorShape(port.shape).as_proto() for port in restored)
        graph.node.append(restore)
    nodes = {node.name: node for node in graph.node}
    for index, port in enumerate(restored):
        node = nodes[node_name(port.tensor)]
        node.CopyFrom(make_node(node.name, "Identity", [f"{_RESTORE}:{index}"], T=tf.as_dtype(port.dtype)))
    inputs = [OUTPUT_PATH, *_add_names(graph, TARGET, client.outputs), *(p.tensor for p in client.outputs)]
    graph.node.append(make_node(TARGET, "SaveSlices", inputs, T=_types(client.outputs)))


def read_example_store(graph: GraphDef, selector: bytes) -> None:
    """Puts ExternalDataset in place of the dataset of examples."""
    inputs = [placeholder(TOKEN, tf.string, ()), constant("device/selector", selector)]
    graph.node.extend(inputs)
    for node in graph.node:
        if node.name == graphs.EXAMPLES_DATASET:
            node.CopyFrom(make_node(node.name, "ExternalDataset", [each.name for each in inputs]))


def _types(ports: Sequence[graphs.Port]) -> list[tf.DType]:
    return [tf.as_dtype(port.dtype) for port in ports]


def _add_names(graph: GraphDef, scope: str, ports: Sequence[graphs.Port]) -> list[str]:
    """Adds what a checkpoint op takes after the path: the tensors' names, and their slices (all whole)."""
    added = [
        constant(f"{scope}/names", [p.name for p in ports]),
        constant(f"{scope}/slices", [""] * len(ports)),
    ]
    graph.node.extend(added)
    return [node.name for node in added]
