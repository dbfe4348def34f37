"""The values in a Keras 3 configuration: tuples, slices, arrays, dtype policies, activations and regularizers."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from task_builder.models.failures import PYTHON_API, custom_code_refusal
from task_builder.support.diagnostics import InputError

Release = tuple[int, ...]  # The major and the minor version.

MERGES_USE_MASKS = (3, 4)
IMAGE_LAYERS_DRAW_ONCE_PER_IMAGE = (3, 6)  # Before, a flip drew for each axis, and a contrast for the batch.
ATTENTION_IS_FUSED = (3, 7)  # Unless it has dropout or returns its scores.
ATTENTION_WITHOUT_ACTIVITY_LOSS = (3, 7)  # In this release alone.
ATTENTION_ERASES_MASKS = (3, 8)  # Those of its inputs, for every layer that reads them later.
SOFTMAX_ZEROES_MASKED = (3, 10)
GIVEN_MASK_IS_PASSED_ON = (3, 11)
SOFTMAX_ROUNDS_ITS_MASK = (3, 13)
ACTIVITY_LOSS_IS_A_MEAN = (3, 14)  # Over the batch. Before, it is the sum.
RECURRENCE_ENDS_MASKS = (3, 16)  # So does TimeDistributed.
STORED_TRAINING_COUNTS = (3, 16)  # Also for every layer that runs after the one that it was given to.

# Some of the above look like faults that Keras may mend. A later file that depends on one is refused.
LATEST = (3, 16)


@dataclasses.dataclass(frozen=True)
class TensorName:
    """One output of one call of a layer."""

    layer: str
    call: int
    output: int


def release_of(version: str) -> Release:
    return tuple(map(int, version.split(".")[:2]))


def _hard_sigmoid(x: tf.Tensor) -> tf.Tensor:
    return tf.clip_by_value(x / 6 + 0.5, 0.0, 1.0)  # Keras 2's has the slope 1/5.


def _sparse_plus(x: tf.Tensor) -> tf.Tensor:
    return tf.square(tf.clip_by_value(x, -1.0, 1.0) + 1) / 4 + tf.nn.relu(x - 1)


_SAME_IN_KERAS_2 = "elu exponential gelu linear mish relu selu sigmoid softmax softplus softsign swish tanh"
# Keras 3's activations, with its parameters and their defaults.
ACTIVATIONS: Mapping[str, Any] = {
    **{name: getattr(tf.keras.activations, name) for name in _SAME_IN_KERAS_2.split()},
    "celu": lambda x, alpha=1.0: alpha * tf.nn.elu(x / alpha),
    "hard_shrink": lambda x, threshold=0.5: x * tf.cast(tf.abs(x) > threshold, x.dtype),
    "hard_sigmoid": _hard_sigmoid,
    **dict.fromkeys(("hard_silu", "hard_swish"), lambda x: x * _hard_sigmoid(x)),
    "hard_tanh": lambda x: tf.clip_by_value(x, -1.0, 1.0),
    "leaky_relu": lambda x, negative_slope=0.2: tf.nn.leaky_relu(x, negative_slope),
    "log_sigmoid": tf.math.log_sigmoid,
    "log_softmax": tf.nn.log_softmax,
    "relu6": tf.nn.relu6,
    "silu": tf.keras.activations.swish,
    "soft_shrink": lambda x, threshold=0.5: tf.nn.relu(x - threshold) - tf.nn.relu(-x - threshold),
    "sparse_plus": _sparse_plus,
    "sparse_sigmoid": lambda x: tf.clip_by_value(x / 2 + 0.5, 0.0, 1.0),
    "squareplus": lambda x, b=4: (x + tf.sqrt(tf.square(x) + b)) / 2,
    "tanh_shrink": lambda x: x - tf.tanh(x),
}
_REGULARIZERS = ("L1", "L1L2", "L2")


def unsupported(layer: str, found: str) -> InputError:
    """found completes "the layer ...", as in "is a ConvLSTM2D"."""
    return InputError.of(
        f"the layer {layer!r} {found}, which cannot be read from a Keras 3 file",
        f"leave that out, or {PYTHON_API}",
    )


def is_from_keras(item: Mapping[str, Any]) -> bool:
    module = str(item.get("module"))
    return module.partition(".")[0] == "keras" and item.get("registered_name") in (None, item["class_name"])


def decode(value: Any) -> Any:
    """Replaces Keras 3's stand-ins for Python values. Serialized objects stay as they are."""
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    config = value.get("config", {})
    match value.get("class_name"):
        case None:
            return {key: decode(item) for key, item in value.items()}
        case "__tuple__":
            return tuple(decode(config["value"]))
        case "__slice__":
            return slice(config["start"], config["stop"], config["step"])
        case "__bytes__":
            return config["value"]
        case "__ellipsis__":
            return ...
        case "__numpy__" | "__tensor__":
            return np.array(config["value"], config["dtype"])
        case "__keras_tensor__":
            return TensorName(*config["keras_history"])
    return value


def policy_name(dtype: Any) -> str:
    return str(
        dtype["config"].get("name", dtype["class_name"]) if isinstance(dtype, dict) else dtype or "float32"
    )


def activation(value: Any, layer: str) -> Any:
    if isinstance(value, dict):
        if value["class_name"] != "function" or not str(value.get("module")).startswith("keras."):
            name = value["config"] if value["class_name"] == "function" else value["class_name"]
            raise custom_code_refusal(layer, f"uses the activation {name!r}")
        value = value["config"]
    if value is not None and value not in ACTIVATIONS:
        raise unsupported(layer, f"has the activation {value!r}")
    return value and ACTIVATIONS[value]


def regularizer(value: Any, layer: str) -> Any:
    if not is_from_keras(value):
        raise custom_code_refusal(layer, f"uses the regularizer {value['class_name']!r}")
    if value["class_name"] not in _REGULARIZERS:
        raise unsupported(layer, f"has the regularizer {value['class_name']!r}")
    return getattr(tf.keras.regularizers, value["class_name"])(**value["config"])
