"""The keras.ops calls and operators, such as `x + y`, that a Keras 3 functional model holds between its layers."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from task_builder.models.formats.keras3 import values


def promoted(operands: Sequence[Any]) -> list[tf.Tensor]:
    """Gives the operands one dtype. Keras 3 does that by itself, and TensorFlow does not."""
    tensors = [tf.convert_to_tensor(operand) for operand in operands]
    if any(tensor.dtype.is_floating for tensor in tensors):
        return [tf.cast(tensor, tf.float32) for tensor in tensors]
    if len({tensor.dtype for tensor in tensors}) > 1:
        return [tf.cast(tensor, tf.int64) for tensor in tensors]
    return tensors


def _binary(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    return lambda x1, x2: function(*promoted([x1, x2]))


def _real(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    return lambda x: function(tf.cast(x, tf.float32))


def _reduction(function: Callable[..., tf.Tensor], dtype: tf.DType | None = None) -> Callable[..., tf.Tensor]:
    return lambda x, axis=None, keepdims=False: function(tf.cast(x, dtype or x.dtype), axis, keepdims)


def _divide(x1: Any, x2: Any) -> tf.Tensor:
    return tf.cast(x1, tf.float32) / tf.cast(x2, tf.float32)


def _cast(x: tf.Tensor, dtype: str) -> tf.Tensor:
    return tf.cast(x, tf.float32 if "float" in dtype else dtype)


def _softmax(x: tf.Tensor, axis: int | None = -1) -> tf.Tensor:
    if axis is None:
        raise ValueError("a softmax over every axis would mix the examples of a batch")
    return tf.nn.softmax(x, axis)


# By the name of the operation's class. Parameters are named as in its configuration and its call.
OPERATIONS: Mapping[str, Callable[..., tf.Tensor]] = {
    "Add": _binary(tf.add),
    "Subtract": _binary(tf.subtract),
    "Multiply": _binary(tf.multiply),
    "Divide": _divide,
    "TrueDivide": _divide,
    "Power": _binary(tf.pow),
    "Maximum": _binary(tf.maximum),
    "Minimum": _binary(tf.minimum),
    "Matmul": _binary(tf.matmul),
    "Equal": _binary(tf.equal),
    "NotEqual": _binary(tf.not_equal),
    "Greater": _binary(tf.greater),
    "Less": _binary(tf.less),
    "LogicalAnd": lambda x1, x2: tf.cast(x1, tf.bool) & tf.cast(x2, tf.bool),
    "LogicalOr": lambda x1, x2: tf.cast(x1, tf.bool) | tf.cast(x2, tf.bool),
    "Negative": lambda x: -x,
    "Absolute": lambda x: tf.abs(x),
    "Square": lambda x: tf.square(x),
    "Sqrt": _real(tf.sqrt),
    "Exp": _real(tf.exp),
    "Log": _real(tf.math.log),
    "Log1p": _real(tf.math.log1p),
    "Tanh": _real(tf.tanh),
    "Sigmoid": _real(tf.sigmoid),
    "Relu": _real(tf.nn.relu),
    "Softmax": _softmax,
    "Clip": lambda x, x_min, x_max: tf.clip_by_value(*promoted([x, x_min, x_max])),
    "Mean": _reduction(tf.reduce_mean, tf.float32),
    "Sum": _reduction(tf.reduce_sum),
    "Max": _reduction(tf.reduce_max),
    "Min": _reduction(tf.reduce_min),
    "Any": _reduction(tf.reduce_any, tf.bool),
    "All": _reduction(tf.reduce_all, tf.bool),
    "Cast": _cast,
    "ExpandDims": lambda x, axis: tf.expand_dims(x, axis),
    "Squeeze": lambda x, axis: tf.squeeze(x, axis),
    "Reshape": lambda x, newshape: tf.reshape(x, newshape),
    "Transpose": lambda x, axes=None: tf.transpose(x, axes),
    "Concatenate": lambda xs, axis=0: tf.concat(promoted(xs), axis),
    "Stack": lambda x, axis=0: tf.stack(promoted(x), axis),
    "GetItem": lambda x, key: x[tuple(key) if isinstance(key, list) else key],
}


def is_operation(item: Mapping[str, Any]) -> bool:
    return str(item.get("module")).startswith(("keras.src.ops.", "keras.ops", "keras.src.activations"))


def make_operation(item: Mapping[str, Any]) -> Callable[..., tf.Tensor]:
    kind, name = item["class_name"], item["name"]
    if kind not in OPERATIONS:
        raise values.unsupported(name, f"is the operation {kind!r}")
    function = OPERATIONS[kind]
    options = {key: value for key, value in values.decode(item["config"]).items() if key != "name"}
    for key in options.keys() - inspect.signature(function).parameters.keys():
        value = options.pop(key)
        if value is not None and not (key == "dtype" and values.policy_name(value) == "float32"):
            raise values.unsupported(name, f"has the setting {key!r} = {value!r:.60}")
    return lambda *arguments, **keywords: function(*arguments, **keywords, **options)


class FunctionLayer(tf.keras.layers.Layer):
    """Calls a function of a list of tensors. As in Keras 3, no mask passes through an operation."""

    def __init__(self, function: Callable[[list[tf.Tensor]], tf.Tensor], name: str) -> None:
        super().__init__(name=name)
        self._function = function

    def call(self, inputs: list[tf.Tensor]) -> tf.Tensor:
        return tf.identity(self._function(inputs))
