"""Converts the three calls of a device program, and joins them into one flatbuffer with signatures."""

from collections.abc import Mapping, Sequence
from typing import Any

from task_builder.compiler.graph import internals
from task_builder.compiler.graph.internals import GraphDef, schema
from task_builder.compiler.graph.nodes import node_name
from task_builder.compiler.litert import blame, tflite
from task_builder.compiler.litert.repairs import compact, protect_shared_buffers, share_transposed_weights
from task_builder.runtime.round.graphs import Graph, Port
from task_builder.runtime.round.seeding import RANDOM_OPS, all_nodes
from task_builder.support.diagnostics import Diagnostic, InputError, error

WAY_OUT = (
    "replace that part of the model (docs/devices.md lists what runs), "
    "or leave litert and edge out of the targets"
)
# By a word in the op's name.
_REMEDIES = {
    "Hash": "hash in the app, and give the model the bucket's number",
    "AsString": "hash in the app, and give the model the bucket's number",
    "TensorList": "set unroll=True on the recurrent layer, or give the Keras model itself",
    "3D": "use TimeDistributed over 2-D layers",
    "ResizeBilinear": 'use interpolation="nearest"',
    "Bincount": "use an Embedding",
}


def convert_program(calls: Mapping[str, Graph]) -> bytes:
    """Raises InputError, naming the layer, if a call needs more than LiteRT's built-in ops."""
    model, *others = models = [_converted(graph) for graph in calls.values()]
    if missing := [op for each in models for op in blame.tensorflow_ops(each)]:
        raise InputError(*(_lacking(op.name, op.nodes) for op in missing))
    firsts = [0, *(_append(model, other) for other in others)]
    protect_shared_buffers(model)
    share_transposed_weights(model)
    model.metadata = None  # It names the oldest runtime for the first call alone.
    compact(model, [port.name for port in next(iter(calls.values())).inputs])
    model.signatureDefs = [
        _signature(model, index, name, graph)
        for index, (name, graph) in zip(firsts, calls.items(), strict=True)
    ]
    return tflite.pack(model)


def _lacking(op: str, nodes: tuple[str, ...]) -> Diagnostic:
    remedy = next((f"{text}; or " for word, text in _REMEDIES.items() if word in op), "")
    return error(
        f"LiteRT has no op for {op}, which comes from {blame.places(nodes)}", remedy + WAY_OUT, field="model"
    )


def _converted(call: Graph) -> Any:
    graph = GraphDef.FromString(call.graph_def)
    if random := [node for node in all_nodes(graph) if node.op in RANDOM_OPS]:
        raise InputError(_lacking(random[0].op, (random[0].name,)))
    inputs = {node_name(port.tensor): port.fixed_shape for port in call.inputs}
    try:
        return tflite.unpack(
            internals.convert_to_builtins(graph, inputs, [node_name(p.tensor) for p in call.outputs])
        )
    except internals.ConverterError as failure:
        message = f"the model cannot be converted for LiteRT: {blame.first_cause(str(failure))}"
        raise InputError.of(message, WAY_OUT, field="model") from failure


def _append(model: Any, other: Any) -> int:
    """Returns the index of the other's subgraph in the model."""
    (graph,) = other.subgraphs  # Only a step has control flow, whose subgraphs would need new numbers.
    for operator in graph.operators:
        code = other.operatorCodes[operator.opcodeIndex]
        operator.opcodeIndex = tflite.code_index(model, code.builtinCode)
        shared = model.operatorCodes[operator.opcodeIndex]
        shared.version = max(shared.version, code.version)
    for tensor in graph.tensors:
        tensor.buffer += len(model.buffers)
    model.buffers += other.buffers
    model.subgraphs.append(graph)
    return len(model.subgraphs) - 1


def _signature(model: Any, index: int, name: str, call: Graph) -> Any:
    graph = model.subgraphs[index]

    def entries(ports: Sequence[Port], tensors: Sequence[int]) -> list[Any]:
        found = []
        for port, tensor in zip(ports, tensors, strict=True):
            found.append(entry := schema.TensorMapT())
            entry.name, entry.tensorIndex = port.name, tensor
            graph.tensors[tensor].name = f"{name}_{port.name}"
        return found

    signature = schema.SignatureDefT()
    signature.signatureKey = graph.name = name
    signature.subgraphIndex = index
    signature.inputs, signature.outputs = (
        entries(call.inputs, graph.inputs),
        entries(call.outputs, graph.outputs),
    )
    return signature
