"""What Keras 3's layers compute from a mask, where Keras 2's compute something else."""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from task_builder.models.keras.keras3 import values

Masks = Sequence[tf.Tensor | None]

FAR_BELOW = -1e9  # A logit that softmax turns into 0.


def as_factor(mask: Any) -> tf.Tensor:
    return tf.cast(tf.cast(mask, tf.bool), tf.float32)


def check_alignment(mask: tf.Tensor, rank: int) -> None:
    """Keras broadcasts a mask from its last axis, whatever that does to the batch."""
    sizes = [1] * (rank - mask.shape.rank) + mask.shape.as_list()
    if None in sizes[1:]:
        raise ValueError(
            f"its mask of shape {mask.shape} does not fit a tensor with {rank} axes, so one example's mask "
            "would be applied to another"
        )


def softmax(layer: Any, logits: tf.Tensor, mask: tf.Tensor, release: values.Release) -> tf.Tensor:
    check_alignment(mask, logits.shape.rank)
    kept = tf.cast(mask, tf.float32)
    if release >= values.SOFTMAX_ROUNDS_ITS_MASK and mask.dtype != tf.bool:
        kept = tf.cast(kept > 0.5, tf.float32)
    output = layer(logits + (1 - kept) * FAR_BELOW)
    return output * kept if release >= values.SOFTMAX_ZEROES_MASKED else output


def mean_over_steps(steps: tf.Tensor, mask: tf.Tensor, *, keepdims: bool) -> tf.Tensor:
    """An example that is all padding gives zeros, where Keras gives NaN."""
    kept = as_factor(mask)[..., None]
    count = tf.reduce_sum(kept, 1, keepdims)
    return tf.reduce_sum(tf.cast(steps, tf.float32) * kept, 1, keepdims) / tf.maximum(count, 1.0)


def merged(kind: str, layer: Any, tensors: Sequence[tf.Tensor], masks: Masks) -> tf.Tensor:
    """Multiply, Maximum and Minimum leave out an input where it is masked."""
    rank = max(tensor.shape.rank for tensor in tensors)
    # An input with fewer axes is expanded first, which loses its mask.
    factors = [
        None if mask is None or tensor.shape.rank < rank else tf.cast(mask, tensor.dtype)[..., None]
        for tensor, mask in zip(tensors, masks, strict=True)
    ]
    if kind not in ("Maximum", "Minimum", "Multiply") or all(factor is None for factor in factors):
        return layer(list(tensors))
    if kind == "Multiply":
        product = layer([_either(kept, x, 1) for x, kept in zip(tensors, factors, strict=True)])
        return _either(functools.reduce(_union, factors), product, 0)
    extreme = tf.maximum if kind == "Maximum" else tf.minimum
    result, known = tensors[0], factors[0]
    for tensor, kept in zip(tensors[1:], factors[1:], strict=True):
        result, tensor = _with_axes(result, rank), _with_axes(tensor, rank)
        tensor = _either(kept, tensor, result)
        result, known = extreme(_either(known, result, tensor), tensor), _union(known, kept)
    return result


def _with_axes(tensor: tf.Tensor, rank: int) -> tf.Tensor:
    return tensor if tensor.shape.rank == rank else _with_axes(tf.expand_dims(tensor, 1), rank)


def _either(kept: tf.Tensor | None, tensor: tf.Tensor, otherwise: Any) -> tf.Tensor:
    return tensor if kept is None else kept * tensor + (1 - kept) * otherwise


def _union(first: tf.Tensor | None, second: tf.Tensor | None) -> tf.Tensor | None:
    return None if first is None or second is None else tf.maximum(first, second)


def of_merge(kind: str, layer: Any, tensors: Sequence[tf.Tensor], masks: Masks) -> tf.Tensor | None:
    """A position counts if it does in any input. Except in Concatenate, an input without a mask ends all masks."""
    given = [mask is not None for mask in masks]
    if kind == "Dot" or not (any(given) if kind == "Concatenate" else all(given)):
        return None
    whole = [
        tf.ones(tf.shape(tensor)[:-1], tf.bool) if mask is None else tf.cast(mask, tf.bool)
        for tensor, mask in zip(tensors, masks, strict=True)
    ]
    rank = tensors[0].shape.rank
    if kind == "Concatenate":
        whole = [tf.reduce_any(mask, -1) if mask.shape.rank == rank else mask for mask in whole]
        if (axis := layer.axis % rank) < rank - 1:
            return tf.concat(whole, axis)
    return functools.reduce(tf.logical_or, whole)
