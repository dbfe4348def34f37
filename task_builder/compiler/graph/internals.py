"""Every private TensorFlow and Keras name that is used, so that an upgrade has one file to check."""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable
from unittest import mock

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.core.protobuf.config_pb2 import CallableOptions
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph
from tensorflow.lite.python import convert as _convert
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.python.framework import config, function, op_def_registry, tensor_util
from tensorflow.python.saved_model.nested_structure_coder import decode_proto as decode_structure
from tensorflow.python.types import trace

__all__ = [
    "FunctionDef",
    "GraphDef",
    "NodeDef",
    "SavedModel",
    "TrackableObjectGraph",
    "decode_structure",
    "schema",
]

FuncGraph = tf.__internal__.FuncGraph
record_gradient = tf.__internal__.record_gradient
ConverterError = _convert.ConverterError

_EXTERNAL_DATASET = """
    name: "ExternalDataset"
    input_arg { name: "token" type: DT_STRING }
    input_arg { name: "selector" type: DT_STRING }
    output_arg { name: "handle" type: DT_VARIANT }
    is_stateful: true
"""
_CONVERSION = {
    "target_ops": {tf.lite.OpsSet.TFLITE_BUILTINS, tf.lite.OpsSet.SELECT_TF_OPS},
    "allow_all_select_tf_ops": True,
    # Otherwise each tensor of zeros, such as an optimizer's state, is stored at full size.
    "unfold_large_splat_constant": True,
    # Otherwise a loop over a dynamic batch, as in an LSTM, fails to convert.
    "lower_tensor_list_ops": False,
}
_standard_error_lock = threading.RLock()


@functools.cache
def op_definition(op: str) -> Any:
    """Returns an op's OpDef, or None if TensorFlow has no such op."""
    return op_def_registry.get(op)


def partial_shape(shape: tf.Tensor) -> tf.TensorShape:
    """Returns what is known, before the graph runs, of a vector that holds a shape."""
    return tensor_util.constant_value_as_shape(shape)


def bound_run(session: Any, feeds: Sequence[str], fetches: Sequence[str]) -> Callable[..., list[Any]]:
    """Session.run for these tensors, without its checks and conversions. It takes arrays of the exact types."""
    return session._make_callable_from_options(CallableOptions(feed=feeds, fetch=fetches))


def add_functions(library: Any, graph: tf.Graph) -> None:
    for definition in function.from_library(library):
        definition.add_to_graph(graph)


def all_layers(model: Any) -> list[Any]:
    """Returns a Keras model and its layers at every depth, with cells and wrapped layers."""
    return list(model._flatten_layers())


def takes_training_argument(layer: Any) -> bool:
    return layer._expects_training_arg


def keras_mask(tensor: tf.Tensor) -> tf.Tensor | None:
    return getattr(tensor, "_keras_mask", None)


def set_keras_mask(tensor: tf.Tensor, mask: tf.Tensor | None) -> None:
    tensor._keras_mask = mask


def keras_metadata(content: bytes) -> Any:
    """The nodes of a SavedModel's keras_metadata.pb."""
    from keras.protobuf import saved_metadata_pb2

    return saved_metadata_pb2.SavedMetadata.FromString(content).nodes


def inner_lookup(layer: Any) -> Any:
    """The StringLookup of a TextVectorization."""
    return layer._lookup_layer


def text_settings(layer: Any) -> dict[str, Any]:
    """Of a TextVectorization. Its get_config() would run ops in the graph that is being traced."""
    names = ("standardize", "split", "ngrams", "output_mode", "output_sequence_length")
    return {name: getattr(layer, f"_{name}") for name in names}


def keep_tensor_lists(converter: Any) -> None:
    """Otherwise a loop over a batch of any size fails to convert."""
    converter._experimental_lower_tensor_list_ops = False


def clear_losses(model: Any) -> None:
    model._clear_losses()


def losses_as_given(compiled_loss: Any) -> tuple[Any, Any]:
    """The `loss` and `loss_weights` arguments of a Keras model's compile()."""
    return compiled_loss._user_losses, compiled_loss._user_loss_weights


# The attributes that keep a Keras layer from using a fused op.
UNFUSED_NORMALIZATION = {"_fused": False}
UNFUSED_RECURRENCE = {"_could_use_gpu_kernel": False}


def without_generator(layer: Any) -> dict[str, Any]:
    """The attributes that make a Keras layer draw with plain random ops, not from a variable of its own."""
    if not isinstance(layer, tf.keras.__internal__.layers.BaseRandomLayer):
        return {}
    return {"_random_generator": type(layer._random_generator)(rng_type="legacy_stateful")}


@runtime_checkable
class _SupportsTracing(Protocol):
    def __tf_tracing_type__(self, context: Any) -> Any: ...


def mended_tracing_protocol() -> contextlib.AbstractContextManager[Any]:
    """TensorFlow's comes from typing_extensions, which since 4.6 fails on a module's tuple of weights."""
    return mock.patch.object(trace, "SupportsTracingProtocol", _SupportsTracing)


@contextlib.contextmanager
def unseeded_ops_allowed() -> Iterator[None]:
    """After the caller's enable_op_determinism, TensorFlow refuses to trace the noise, which must have no seed."""
    was_deterministic = config.is_op_determinism_enabled()
    config.disable_op_determinism()
    try:
        yield
    finally:
        if was_deterministic:
            config.enable_op_determinism()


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
            **_CONVERSION,
        )


def convert_to_builtins(
    graph: GraphDef, inputs: Mapping[str, Sequence[int]], outputs: Sequence[str]
) -> bytes:
    """Converts a graph with plain inputs and outputs. An op with no built-in stays a TensorFlow op, to be named."""
    with quietly():
        return _convert.convert_graphdef_with_arrays(
            graph,
            input_arrays_with_shape=[(name, list(shape)) for name, shape in inputs.items()],
            output_arrays=list(outputs),
            control_output_arrays=None,
            **_CONVERSION,
        )


def set_attribute(operation: tf.Operation, name: str, value: bytes) -> None:
    operation._set_attr(name, tf.compat.v1.AttrValue(s=value))
