"""A model's tensors as flat vectors, so that screening, clipping, noise and the server's optimizer cost a few ops."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from task_builder.compiler.graph.nodes import Mark

# A tree keeps up to 21 float64 copies of a vector in one tensor, and ODP's server refuses a tensor over 500 MiB.
MAX_VECTOR_SIZE = 1 << 21

UPDATE = "model_update"  # Names the packed update in types and ports.

Packed = collections.OrderedDict[str, list[tf.Tensor]]
# Below float32's largest value by enough that a norm taken in another order cannot overflow either.
_MAX_SQUARED_NORM = 1e37


def vector_sizes(shapes: Sequence[Sequence[int]]) -> list[int]:
    full, rest = divmod(sum(math.prod(shape) for shape in shapes), MAX_VECTOR_SIZE)
    return [MAX_VECTOR_SIZE] * full + [rest] * (rest > 0)


def packed_specs(shapes: Sequence[Sequence[int]]) -> collections.OrderedDict[str, list[tf.TensorSpec]]:
    return collections.OrderedDict({UPDATE: [tf.TensorSpec([size]) for size in vector_sizes(shapes)]})


def pack(tensors: Sequence[tf.Tensor]) -> Packed:
    flat_shape = tf.constant([-1])
    flat = tf.concat([t if t.shape.rank == 1 else tf.reshape(t, flat_shape) for t in tensors], 0)
    sizes = vector_sizes([tensor.shape for tensor in tensors])
    return collections.OrderedDict({UPDATE: tf.split(flat, sizes) if len(sizes) > 1 else [flat]})


def unpack(packed: Packed, shapes: Sequence[Sequence[int]]) -> list[tf.Tensor]:
    parts = tf.split(tf.concat(packed[UPDATE], 0), [math.prod(shape) for shape in shapes])
    return [p if len(shape) == 1 else tf.reshape(p, shape) for p, shape in zip(parts, shapes, strict=True)]


def marked(update: Packed, mark: Mark = Mark.UPDATE) -> Packed:
    vectors = [mark.on(tf.identity(vector), index) for index, vector in enumerate(update[UPDATE])]
    return collections.OrderedDict({UPDATE: vectors})


def has_finite_norm(values: Any) -> tf.Tensor:
    """False if any of the nested tensors holds NaN, infinity, or numbers so large that their norm overflows."""
    return (
        tf.add_n([tf.reduce_sum(tf.square(value)) for value in tf.nest.flatten(values)]) < _MAX_SQUARED_NORM
    )


def zero_unless(keep: tf.Tensor, values: Any) -> Any:
    return tf.nest.map_structure(lambda value: tf.where(keep, value, 0.0), values)
