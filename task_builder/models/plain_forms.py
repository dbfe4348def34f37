"""Has Keras layers compute the same values with simpler ops while they are traced.

Android has no ops for the gradient of a loop or of a fused normalization.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from task_builder.graph import internals

_ABSENT = object()


@contextlib.contextmanager
def plain_forms(layers: Iterable[Any]) -> Iterator[None]:
    """Leaves the layers as they were."""
    changes = [(vars(layer), key, value) for layer in layers for key, value in _attributes(layer).items()]
    originals = [(attributes, key, attributes.get(key, _ABSENT)) for attributes, key, _ in changes]
    for attributes, key, value in changes:
        attributes[key] = value
    try:
        yield
    finally:
        for attributes, key, original in originals:
            if original is _ABSENT:
                del attributes[key]
            else:
                attributes[key] = original


def _attributes(layer: Any) -> dict[str, Any]:
    if isinstance(layer, tf.keras.layers.BatchNormalization):
        return {"fused": False}
    if isinstance(layer, tf.keras.layers.LayerNormalization):
        return internals.UNFUSED_NORMALIZATION
    if not isinstance(layer, tf.keras.layers.RNN) or layer.unroll:
        return {}
    unrolled = {"unroll": True, **internals.UNFUSED_RECURRENCE}
    if layer.go_backwards and layer.zero_output_for_mask:
        # Unrolled and going backwards, Keras zeroes the wrong steps, since it does not reverse the mask.
        return unrolled | {"go_backwards": False, "call": functools.partial(_call_on_reversed_steps, layer)}
    return unrolled


@tf.autograph.experimental.do_not_convert
def _call_on_reversed_steps(layer: Any, inputs: Any, mask: Any = None, **options: Any) -> Any:
    def reverse_first(values: Any) -> Any:
        first, *initial_state = tf.nest.flatten(values)
        if first is None:
            return values
        return tf.nest.pack_sequence_as(
            values, [tf.reverse(first, [0 if layer.time_major else 1]), *initial_state]
        )

    return type(layer).call(layer, reverse_first(inputs), mask=reverse_first(mask), **options)
