"""The keras.ops calls and operators, such as `x + y`, that a Keras 3 functional model holds between its layers."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from task_builder.models.keras.keras3 import values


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
    @functools.wraps(function)  # The signature says which settings it has.
    def on_floats(x: tf.Tensor, **options: Any) -> tf.Tensor:
        return function(tf.cast(x, tf.float32), **options)

    return on_floats


def _reduction(function: Callable[..., tf.Tensor], dtype: tf.DType | None = None) -> Callable[..., tf.Tensor]:
    return lambda x, axis=None, keepdims=False: function(tf.cast(x, dtype or x.dtype), axis, keepdims)


def _divide(x1: Any, x2: Any) -> tf.Tensor:
    return tf.cast(x1, tf.float32) / tf.cast(x2, tf.float32)


def _cast(x: tf.Tensor, dtype: Any = None) -> tf.Tensor:
    if not isinstance(dtype, str):  # Early releases keep an operation's policy under this name.
        return x
    return tf.cast(x, tf.float32 if "float" in dtype else dtype)


def _over_an_axis(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    def checked(x: tf.Tensor, axis: int | None = -1) -> tf.Tensor:
        if axis is None:
            raise ValueError("a softmax over every axis would mix the examples of a batch")
        return function(x, axis)

    return checked


def _cumsum(x: tf.Tensor, axis: int | None = None, dtype: Any = None) -> tf.Tensor:
    if axis is None:
        raise ValueError("a cumsum without an axis would mix the examples of a batch")
    x = _cast(x, dtype)
    return tf.cumsum(tf.cast(x, tf.int32) if x.dtype == tf.bool else x, axis)


def _relu(
    x: tf.Tensor, negative_slope: float = 0.0, max_value: Any = None, threshold: float = 0.0
) -> tf.Tensor:
    return tf.keras.activations.relu(x, negative_slope, max_value, threshold)


def _where(condition: Any, x1: Any, x2: Any) -> tf.Tensor:
    return tf.where(tf.cast(condition, tf.bool), *promoted([x1, x2]))


_ACTIVATIONS = (
    "celu elu hard_shrink hard_sigmoid hard_silu hard_tanh leaky_relu log_sigmoid relu6 selu silu soft_shrink "
    "softplus softsign sparse_plus sparse_sigmoid squareplus tanh_shrink"
)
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
    "GreaterEqual": _binary(tf.greater_equal),
    "LessEqual": _binary(tf.less_equal),
    "Where": _where,
    "LogicalNot": lambda x: ~tf.cast(x, tf.bool),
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
    "ReLU": _real(_relu),
    "Gelu": _real(lambda x, approximate=True: tf.nn.gelu(x, approximate)),
    "Threshold": lambda x, threshold, default_value: _where(x > threshold, x, default_value),
    "Softmax": _over_an_axis(tf.nn.softmax),
    "LogSoftmax": _over_an_axis(tf.nn.log_softmax),
    **{name.title().replace("_", ""): _real(values.ACTIVATIONS[name]) for name in _ACTIVATIONS.split()},
    "Clip": lambda x, x_min, x_max: tf.clip_by_value(*promoted([x, x_min, x_max])),
    "Mean": _reduction(tf.reduce_mean, tf.float32),
    "Sum": _reduction(tf.reduce_sum),
    "Max": _reduction(tf.reduce_max),
    "Min": _reduction(tf.reduce_min),
    "Any": _reduction(tf.reduce_any, tf.bool),
    "All": _reduction(tf.reduce_all, tf.bool),
    "Cumsum": _cumsum,
    "Cast": _cast,
    "OnesLike": lambda x, dtype=None: _cast(tf.ones_like(x), dtype),
    "ZerosLike": lambda x, dtype=None: _cast(tf.zeros_like(x), dtype),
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


@dataclasses.dataclass(frozen=True)
class Operation:
    function: Callable[..., tf.Tensor]
    options: Mapping[str, Any]

    def __call__(self, *arguments: Any, **keywords: Any) -> tf.Tensor:
        return self.function(*arguments, **{**self.options, **keywords})


def make_operation(item: Mapping[str, Any]) -> Operation:
    kind, name = item["class_name"], item["name"]
    if kind not in OPERATIONS:
        raise values.unsupported(name, f"is the operation {kind!r}")
    function = OPERATIONS[kind]
    options = {key: value for key, value in values.decode(item["config"]).items() if key != "name"}
    for key in options.keys() - inspect.signature(function).parameters.keys():
        value = options.pop(key)
        if value is not None and not (key == "dtype" and values.policy_name(value) == "float32"):
            raise values.unsupported(name, f"has the setting {key!r} = {value!r:.60}")
    return Operation(function, options)
