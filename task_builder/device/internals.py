"""Every private TensorFlow name that the phone side needs, so that an upgrade has one file to check."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.lite.python import convert as _convert
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.python.framework import op_def_registry, tensor_util

__all__ = [
    "ConverterError",
    "FunctionDef",
    "GraphDef",
    "NodeDef",
    "convert",
    "op_definition",
    "partial_shape",
    "quietly",
    "schema",
]

ConverterError = _convert.ConverterError

_EXTERNAL_DATASET = """
    name: "ExternalDataset"
    input_arg { name: "token" type: DT_STRING }
    input_arg { name: "selector" type: DT_STRING }
    output_arg { name: "handle" type: DT_VARIANT }
    is_stateful: true
"""
_standard_error_lock = threading.RLock()


def op_definition(op: str) -> Any:
    """Returns an op's OpDef, or None if TensorFlow has no such op."""
    return op_def_registry.get(op)


def partial_shape(shape: tf.Tensor) -> tf.TensorShape:
    """Returns what is known, before the graph runs, of a vector that holds a shape."""
    return tensor_util.constant_value_as_shape(shape)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Discards standard error: MLIR and TFLite write to it whatever TensorFlow's log level is."""
    with _standard_error_lock, open(os.devnull, "wb") as sink:
        sys.stderr.flush()
        original = os.dup(2)
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original, 2)
            os.close(original)


@functools.cache
def _register_external_dataset() -> None:
    _convert.register_custom_opdefs([_EXTERNAL_DATASET])


def convert(graph: GraphDef, string_inputs: Sequence[str], target: str) -> bytes:
    """Converts a graph that has scalar string inputs and no outputs, and may read an ExternalDataset.

    This is the layer under tf.lite.TFLiteConverter, which would also import the graph and run Grappler.
    """
    with quietly():
        _register_external_dataset()
        return _convert.convert_graphdef_with_arrays(
            graph,
            input_arrays_with_shape=[(name, []) for name in string_inputs],
            output_arrays=None,
            control_output_arrays=[target],
            target_ops={tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS},
            allow_all_select_tf_ops=True,
            # Otherwise each tensor of zeros, such as an optimizer's state, is stored at full size.
            unfold_large_splat_constant=True,
            # Otherwise a loop over a dynamic batch, as in an LSTM, fails to convert.
            lower_tensor_list_ops=False,
        )
