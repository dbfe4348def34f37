"""Keeps TFLite 2.14 from overwriting a tensor that is still needed.

Its memory planner lets a reshape share its input's buffer, and lets arithmetic overwrite an input that has no
other reader. It overlooks the readers of a tensor in the middle of such a chain: with `t = a * b + c`,
`reshape(t) / d` is written over `t`, and whatever reads `t` later gets wrong numbers and no error.
"""

import collections
from typing import Any

from task_builder.device import tflite
from task_builder.device.internals import schema

_Builtin = schema.BuiltinOperator
_SHARE_THEIR_INPUT = (_Builtin.RESHAPE, _Builtin.SQUEEZE, _Builtin.EXPAND_DIMS, _Builtin.BITCAST)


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
