"""Reading and writing TFLite models, and the TensorFlow ("Flex") ops inside them."""

from typing import Any

import flatbuffers
import numpy as np
import tensorflow as tf
from flatbuffers import flexbuffers

from task_builder.compiler.graph.internals import schema

_FLEX = b"Flex"


class _AligningBuilder(flatbuffers.Builder):
    """TFLite's kernels read constants in place, and its schema aligns them; the Python code does not."""

    def CreateNumpyVector(self, x: np.ndarray) -> int:
        if x.dtype == np.uint8:
            self.Prep(16, x.size)
        return super().CreateNumpyVector(x)


def unpack(flatbuffer: bytes) -> Any:
    """Returns the model as a tree of Python objects, a schema.ModelT."""
    return schema.ModelT.InitFromObj(schema.Model.GetRootAs(flatbuffer, 0))


def pack(model: Any) -> bytes:
    builder = _AligningBuilder(1 << 16)
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def code_index(model: Any, builtin: int, custom: bytes | None = None) -> int:
    """Returns an op's place in the model's table of ops, and adds it if need be."""
    for index, code in enumerate(model.operatorCodes):
        if (code.builtinCode, code.customCode) == (builtin, custom):
            return index
    code = schema.OperatorCodeT()
    code.builtinCode, code.customCode = builtin, custom
    code.deprecatedBuiltinCode = min(builtin, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
    model.operatorCodes.append(code)
    return len(model.operatorCodes) - 1


def flex_node(model: Any, operator: Any) -> tf.compat.v1.NodeDef | None:
    """Returns the TensorFlow node that an operator runs, or None for a built-in."""
    if not (model.operatorCodes[operator.opcodeIndex].customCode or b"").startswith(_FLEX):
        return None
    options = flexbuffers.GetRoot(bytes(operator.customOptions)).AsVector
    return tf.compat.v1.NodeDef.FromString(options[1].AsStringBytes)


def set_flex_node(model: Any, operator: Any, node: tf.compat.v1.NodeDef) -> None:
    """Makes an operator run a TensorFlow node."""
    operator.opcodeIndex = code_index(model, schema.BuiltinOperator.CUSTOM, _FLEX + node.op.encode())
    operator.builtinOptionsType, operator.builtinOptions = schema.BuiltinOptions.NONE, None
    # The node must be a FlexBuffer string, which the library makes only from text: leave room, then fill it.
    serialized = node.SerializeToString(deterministic=True)
    room = "?" * len(serialized)
    options = bytes(flexbuffers.Dumps([node.op, room])).replace(room.encode() + b"\0", serialized + b"\0", 1)
    operator.customOptions = np.frombuffer(options, np.uint8)


def drop_unused_codes(model: Any) -> None:
    operators = [operator for graph in model.subgraphs for operator in graph.operators or ()]
    used = sorted({operator.opcodeIndex for operator in operators})
    model.operatorCodes = [model.operatorCodes[index] for index in used]
    for operator in operators:
        operator.opcodeIndex = used.index(operator.opcodeIndex)
