"""Compiles the client graph to the TFLite flatbuffer that a phone runs."""

import collections
import dataclasses
import re
from typing import Any

import tensorflow as tf

from task_builder.device import internals, tflite, wiring
from task_builder.device.aliasing import protect_shared_buffers
from task_builder.device.compact import compact
from task_builder.device.rewrite import prepare
from task_builder.diagnostics import InputError, error
from task_builder.runtime.graphs import Graph

_INPUTS = (wiring.TOKEN, wiring.INPUT_PATH, wiring.OUTPUT_PATH)


@dataclasses.dataclass(frozen=True)
class TensorFlowOp:
    """An op that a device needs beyond TFLite's built-ins."""

    name: str
    nodes: tuple[str, ...]  # Where it came from: names in the client graph.


@dataclasses.dataclass(frozen=True)
class DeviceProgram:
    flatbuffer: bytes
    # The names of the flatbuffer's tensors 0, 1 and 2, which are its inputs.
    token_name: str
    input_path_name: str
    output_path_name: str
    target_node_name: str
    ops: tuple[TensorFlowOp, ...]  # Sorted by name.


def build_flatbuffer(client: Graph, selector: bytes, *, rewrite: bool = True) -> DeviceProgram:
    """Returns the same bytes for the same arguments.

    Args:
      client: The work of one device.
      selector: The serialized ExampleSelector that the device hands to its example store.
      rewrite: Whether to replace the ops that Android lacks. Turn it off only to compare: some rules
        also work round faults in TFLite.
    """
    graph = tf.compat.v1.GraphDef.FromString(client.graph_def)
    wiring.read_checkpoint_and_write_update(graph, client)
    graph = prepare(graph, wiring.TARGET, rewrite=rewrite)
    wiring.read_example_store(graph, selector)
    try:
        model = tflite.unpack(internals.convert(graph, _INPUTS, wiring.TARGET))
    except internals.ConverterError as failure:
        raise InputError(
            error(
                f"TensorFlow Lite cannot convert the device's graph: {_first_cause(str(failure))}",
                "replace that part of the model (docs/android.md lists what runs), "
                "or leave odp out of --targets",
                field="model",
            )
        ) from failure
    ops = _tensorflow_ops(model)
    protect_shared_buffers(model)
    compact(model, _INPUTS)
    return DeviceProgram(tflite.pack(model), *_INPUTS, wiring.TARGET, ops)


def _tensorflow_ops(model: Any) -> tuple[TensorFlowOp, ...]:
    nodes: dict[str, list[str]] = collections.defaultdict(list)
    for graph in model.subgraphs:
        for operator in graph.operators or ():
            if code := model.operatorCodes[operator.opcodeIndex].customCode:
                # The converter names a tensor after the nodes it came from, joined by semicolons.
                names = [graph.tensors[index].name.decode() for index in operator.outputs[:1]]
                nodes[code.decode().removeprefix("Flex")] += [name.split(";")[0] for name in names]
    return tuple(TensorFlowOp(op, tuple(nodes[op])) for op in sorted(nodes))


def _first_cause(message: str) -> str:
    """Picks the line that matters from the converter's message, which may run to pages of MLIR."""
    lines = [line for line in message.splitlines() if line.strip()] or ["it gave no reason"]
    line = next((line for line in lines if "error:" in line), lines[0])
    place, _, cause = line.rpartition("): ")
    node = re.search(r'"([^",: @]+)(@\w+)?"', place)
    return f"{cause[:300]} (at the node {node[1]!r})" if node else line[:300]
