"""A task computes in float32: devices have no ops for 16-bit floats, and those would round an update away."""

import json
from typing import Any

import tensorflow as tf

from task_builder.models.keras.keras2.architecture import build_model
from task_builder.models.keras.tracing import finalize_layers
from task_builder.models.vocabularies import task_weights
from task_builder.support.diagnostics import Diagnostic, warning

MIXED_POLICIES = ("mixed_bfloat16", "mixed_float16")


def policy_warnings(configuration: Any) -> list[Diagnostic]:
    """Takes the configuration of a Keras 2 or a Keras 3 model."""
    text = json.dumps(configuration, default=str)
    return [
        warning(
            f"the model's {policy} policy is ignored: a task computes in float32",
            "save it with a float32 policy",
        )
        for policy in MIXED_POLICIES
        if f'"{policy}"' in text
    ]


def in_float32(model: tf.keras.Model, architecture: Any) -> tf.keras.Model:
    """Returns the model or, if it has mixed precision, a copy without."""
    if not (policy_warnings(architecture) and model.built):
        return model
    copy = build_model(_in_float32(architecture))
    for variables, originals in zip(task_weights(copy), task_weights(model), strict=True):
        for variable, original in zip(variables, originals, strict=True):
            variable.assign(tf.cast(original.numpy(), variable.dtype))
    finalize_layers(copy)
    return copy


def _in_float32(item: Any) -> Any:
    if isinstance(item, list):
        return [_in_float32(value) for value in item]
    if not isinstance(item, dict):
        return item
    dtype = item.get("dtype")
    name = dtype["config"]["name"] if isinstance(dtype, dict) else dtype
    # An inner model's input, or a cast, has the type that the policy computes in.
    is_narrow = name in (*MIXED_POLICIES, "bfloat16", "float16")
    return {
        key: "float32" if key == "dtype" and is_narrow else _in_float32(value) for key, value in item.items()
    }
