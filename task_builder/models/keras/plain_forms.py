"""Has Keras layers compute the same values with simpler ops while they are traced.

A device has no ops for the gradient of a loop or of a fused normalization, and keeps no random generator.
Without oneDNN, TensorFlow has none for the gradient of a grouped convolution.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from task_builder.compiler.graph import internals

_ABSENT = object()
_RESAMPLING = (tf.keras.layers.RandomRotation, tf.keras.layers.RandomTranslation, tf.keras.layers.RandomZoom)
_MASK_GETTERS = ("get_dropout_mask_for_cell", "get_recurrent_dropout_mask_for_cell")


@contextlib.contextmanager
def overridden(attributes_by_layer: Iterable[tuple[Any, Mapping[str, Any]]]) -> Iterator[None]:
    """Sets the attributes without Keras's tracking, and leaves the layers as they were."""
    changes = [(vars(layer), key, value) for layer, new in attributes_by_layer for key, value in new.items()]
    originals = [(attributes, key, attributes.get(key, _ABSENT)) for attributes, key, _ in changes]
    for attributes, key, value in changes:
        attributes[key] = value
    try:
        yield
    finally:
        for attributes, key, original in originals:
            if original is _ABSENT:
                attributes.pop(key, None)
            else:
                attributes[key] = original


def plain_forms(layers: Iterable[Any], *, unroll: bool) -> contextlib.AbstractContextManager[None]:
    """Without `unroll`, Keras's own recurrent layers stay loops, whose size does not grow with their steps."""
    return overridden(
        (layer, {**internals.without_generator(layer), **_attributes(layer, unroll)}) for layer in layers
    )


def _attributes(layer: Any, unroll: bool) -> Mapping[str, Any]:
    if isinstance(layer, tf.keras.layers.BatchNormalization):
        return {"fused": False}
    if isinstance(layer, tf.keras.layers.LayerNormalization):
        return internals.UNFUSED_NORMALIZATION
    if _is_grouped_convolution(layer):
        return {"groups": 1, "convolution_op": functools.partial(_convolve_groups, layer, layer.groups)}
    if isinstance(layer, _RESAMPLING):
        return {"call": functools.partial(_call_keeping_the_shape, layer.call)}
    if not isinstance(layer, tf.keras.layers.RNN) or layer.unroll:
        return {}
    if all(map(is_standard, internals.all_layers(layer))):
        call = functools.partial(_call_recurrent, layer, layer.call, unroll)
        return {**internals.UNFUSED_RECURRENCE, "call": call}
    # The user's own code may read its weights in any way, which a loop does not allow.
    return {**internals.UNFUSED_RECURRENCE, **_unrolled(layer, layer.call)}


def _is_grouped_convolution(layer: Any) -> bool:
    """A class with a convolution of its own is left as it is."""
    own = getattr(type(layer), "convolution_op", None)
    return own is tf.keras.layers.Conv2D.convolution_op and layer.groups > 1


@tf.autograph.experimental.do_not_convert
def _convolve_groups(layer: Any, groups: int, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    axis = -1 if layer.data_format == "channels_last" else -1 - layer.rank
    is_plain = axis == -1 and inputs.shape.rank == layer.rank + 2 <= 4 and set(layer.dilation_rate) == {1}
    if is_plain and kernel.shape[-2] == 1 and len(set(layer.strides)) == 1:
        return _convolve_channels(layer, inputs, kernel)
    pairs = zip(tf.split(inputs, groups, axis), tf.split(kernel, groups, -1), strict=True)
    return tf.concat([type(layer).convolution_op(layer, *pair) for pair in pairs], axis)


def _convolve_channels(layer: Any, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """A group for each channel is a depthwise convolution: one op in place of hundreds."""
    images = inputs if layer.rank == 2 else tf.expand_dims(inputs, 1)
    outputs = tf.nn.depthwise_conv2d(
        images,
        tf.reshape(kernel, [*(1, *layer.kernel_size)[-2:], inputs.shape[-1], -1]),
        [1, layer.strides[0], layer.strides[0], 1],
        "SAME" if layer.padding == "same" else "VALID",  # The layer has done any causal padding.
    )
    return outputs if layer.rank == 2 else tf.squeeze(outputs, 1)


@tf.autograph.experimental.do_not_convert
def _call_keeping_the_shape(call: Callable[..., Any], images: Any, *arguments: Any, **options: Any) -> Any:
    """Keras only annotates the shape. Without it in the graph, a target would blame the layers that follow too."""
    output = call(images, *arguments, **options)
    return tf.reshape(output, [-1, *output.shape[1:]]) if output.shape[1:].is_fully_defined() else output


def is_standard(layer: Any) -> bool:
    return type(layer).__module__.startswith(("keras.", "task_builder."))


@tf.autograph.experimental.do_not_convert
def _call_recurrent(
    layer: Any, call: Callable[..., Any], unroll: bool, inputs: Any, *arguments: Any, **options: Any
) -> Any:
    steps = tf.nest.flatten(inputs)[0].shape[0 if layer.time_major else 1]
    if unroll and steps is not None:
        attributes = {"call": call, **_unrolled(layer, call)}
        with overridden([(layer, attributes)]):
            return layer.call(inputs, *arguments, **options)
    with overridden((part, _made_before_the_loop(part)) for part in internals.all_layers(layer.cell)):
        return call(inputs, *arguments, **options)


def _made_before_the_loop(cell: Any) -> dict[str, Any]:
    """Its weights, which are arguments of the traced graph, and its dropout masks.

    Keras calls the cell once before the loop. Inside a traced loop it would draw new masks in each step, though
    it keeps one for all steps when it runs eagerly or unrolled.
    """
    weights = {key: tf.convert_to_tensor(v) for key, v in vars(cell).items() if isinstance(v, tf.Variable)}
    return weights | {name: _once(getattr(cell, name)) for name in _MASK_GETTERS if hasattr(cell, name)}


def _once(function: Callable[..., Any]) -> Callable[..., Any]:
    results: list[Any] = []

    @tf.autograph.experimental.do_not_convert
    def first_result(*arguments: Any, **options: Any) -> Any:
        if not results:
            results.append(function(*arguments, **options))
        return results[0]

    return first_result


def _unrolled(layer: Any, call: Callable[..., Any]) -> dict[str, Any]:
    if layer.go_backwards and layer.zero_output_for_mask:
        # Unrolled and going backwards, Keras zeroes the wrong steps, since it does not reverse the mask.
        on_reversed = functools.partial(_call_on_reversed_steps, call, 0 if layer.time_major else 1)
        return {"unroll": True, "go_backwards": False, "call": on_reversed}
    return {"unroll": True}


@tf.autograph.experimental.do_not_convert
def _call_on_reversed_steps(
    call: Callable[..., Any], axis: int, inputs: Any, mask: Any = None, **options: Any
) -> Any:
    def reverse_first(values: Any) -> Any:
        first, *initial_state = tf.nest.flatten(values)
        if first is None:
            return values
        return tf.nest.pack_sequence_as(values, [tf.reverse(first, [axis]), *initial_state])

    return call(reverse_first(inputs), mask=reverse_first(mask), **options)
