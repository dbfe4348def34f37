"""Keeps NaN and infinity out of sums, with ops that a phone has."""

from typing import Any

import tensorflow as tf

# Below float32's largest value by enough that a norm taken in another order cannot overflow either.
_MAX_SQUARED_NORM = 1e37


def has_finite_norm(values: Any) -> tf.Tensor:
    """False if any of the nested tensors holds NaN, infinity, or numbers so large that their norm overflows."""
    return (
        tf.add_n([tf.reduce_sum(tf.square(value)) for value in tf.nest.flatten(values)]) < _MAX_SQUARED_NORM
    )


def zero_unless(keep: tf.Tensor, values: Any) -> Any:
    return tf.nest.map_structure(lambda value: tf.where(keep, value, 0.0), values)
