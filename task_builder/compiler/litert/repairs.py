"""Mends a converted model, and takes out of it what a device does not read and whatever varies from run to run.

TFLite 2.14's memory planner lets a reshape share its input's buffer, and lets arithmetic overwrite an input that
has no other reader. It overlooks the readers of a tensor in the middle of such a chain: with `t = a * b + c`,
`reshape(t) / d` is written over `t`, and whatever reads `t` later gets wrong numbers and no error.
"""

import collections
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from task_builder.compiler.graph import internals
from task_builder.compiler.graph.internals import schema
from task_builder.compiler.litert import tflite

_Builtin = schema.BuiltinOperator
_SHARE_THEIR_INPUT = (_Builtin.RESHAPE, _Builtin.SQUEEZE, _Builtin.EXPAND_DIMS, _Builtin.BITCAST)
_LEAST_SHARED_BYTES = 1 << 14


def protect_shared_buffers(model: Any) -> None:
    """Gives each reshape of a tensor with several readers a second reader of its own, which costs nothing."""
    for graph in model.subgraphs:
        operators, graph.operators = graph.operators or [], []
        readers = collections.Counter(index for operator in operators for index in operator.inputs)
        readers.update(() if graph.outputs is None else graph.outputs)
        shared = set()
        for operator in operators:
            graph.operators.append(operator)
            if model.operatorCodes[operator.opcodeIndex].builtinCode not in _SHARE_THEIR_INPUT:
                continue
            source, view = operator.inputs[0], operator.outputs[0]
            if readers[source] > 1 or source in shared:
                shared.add(view)
                if readers[view] == 1:
                    graph.operators.append(_read_shape(model, graph, view))


def _read_shape(model: Any, graph: Any, index: int) -> Any:
    shape = schema.TensorT()
    shape.type, shape.shape = schema.TensorType.INT32, []
    graph.tensors.append(shape)
    operator = schema.OperatorT()
    operator.opcodeIndex = tflite.code_index(model, _Builtin.SHAPE)
    operator.inputs, operator.outputs = [index], [len(graph.tensors) - 1]
    operator.builtinOptionsType = schema.BuiltinOptions.ShapeOptions
    operator.builtinOptions = schema.ShapeOptionsT()
    operator.builtinOptions.outType = shape.type
    return operator


def share_transposed_weights(model: Any) -> None:
    """A gradient passes through a frozen matrix by its transpose, of which the converter stores a copy."""
    for graph in model.subgraphs:
        operators, graph.operators = graph.operators or [], []
        readers = collections.Counter(index for operator in operators for index in operator.inputs)
        by_transpose: dict[tuple[int, bytes], int] = {}
        for operator in operators:
            if model.operatorCodes[operator.opcodeIndex].builtinCode == _Builtin.FULLY_CONNECTED:
                tensor = graph.tensors[index := operator.inputs[1]]
                data = model.buffers[tensor.buffer].data
                if (
                    data is not None
                    and len(data) >= _LEAST_SHARED_BYTES
                    and tensor.type == schema.TensorType.FLOAT32
                ):
                    matrix = np.frombuffer(data, np.float32).reshape(tensor.shape)
                    if readers[index] == 1 and (source := by_transpose.get(_fingerprint(matrix))) is not None:
                        tensor.buffer = 0
                        graph.operators.append(_transpose(model, graph, source, index))
                    else:
                        by_transpose[_fingerprint(matrix.T)] = index
            graph.operators.append(operator)


def _fingerprint(matrix: np.ndarray) -> tuple[int, bytes]:
    return len(matrix), hashlib.sha256(matrix.tobytes()).digest()


def _transpose(model: Any, graph: Any, source: int, result: int) -> Any:
    order, buffer = schema.TensorT(), schema.BufferT()
    buffer.data = np.array([1, 0], "<i4").view(np.uint8)
    order.type, order.shape, order.buffer = schema.TensorType.INT32, [2], len(model.buffers)
    model.buffers.append(buffer)
    graph.tensors.append(order)
    operator = schema.OperatorT()
    operator.opcodeIndex = tflite.code_index(model, _Builtin.TRANSPOSE)
    operator.inputs, operator.outputs = [source, len(graph.tensors) - 1], [result]
    return operator


def compact(model: Any, input_names: Sequence[str]) -> None:
    """Leaves names only on the model's inputs, and on the subgraphs, by which Flex ops find their functions."""
    model.description = model.signatureDefs = None
    for graph in model.subgraphs:
        for tensor in graph.tensors or ():
            tensor.name = tensor.quantization = None
        for operator in graph.operators or ():
            if node := tflite.flex_node(model, operator):
                _drop_needless_attributes(node)
                tflite.set_flex_node(model, operator, node)
    main = model.subgraphs[0]
    for index, name in zip(main.inputs, input_names, strict=True):
        main.tensors[index].name = name.encode()
    _share_buffers(model)


def _drop_needless_attributes(node: Any) -> None:
    """The device fills in defaults itself, and an older one would refuse an attribute that it lacks."""
    definition = internals.op_definition(node.op)
    defaults = {attr.name: attr.default_value for attr in definition.attr if attr.HasField("default_value")}
    for name, value in list(node.attr.items()):
        # A dataset's metadata is a label for profilers, with a counter in it.
        if name.startswith("_") or name == "metadata" or defaults.get(name) == value:
            del node.attr[name]
    node.ClearField("experimental_debug_info")
    node.ClearField("experimental_type")


def _share_buffers(model: Any) -> None:
    """The converter gives each tensor a buffer of its own, and most are empty."""
    original, model.buffers = model.buffers, [internals.schema.BufferT()]
    index_by_content = {b"": 0}
    tensors = [tensor for graph in model.subgraphs for tensor in graph.tensors or ()]
    for owner in (*tensors, *(model.metadata or ())):
        buffer = original[owner.buffer]
        content = b"" if buffer.data is None else bytes(buffer.data)
        if content not in index_by_content:
            index_by_content[content] = len(model.buffers)
            model.buffers.append(buffer)
        owner.buffer = index_by_content[content]
