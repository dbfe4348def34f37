"""The table of ops, and what their translations share.

A function takes the op's first argument, and then the others by their names in ATen's schema, with the same defaults.
It may also ask for `in_training`, and for what the export `recorded` of its result. That result is cast afterwards.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import tensorflow as tf

from task_builder.models.flattening import MAX_OPS

Function = TypeVar("Function", bound=Callable[..., Any])
Size: TypeAlias = int | tf.Tensor  # A tensor where it depends on the batch.

OPS: dict[str, Callable[..., Any]] = {}
MOST_PIECES = 4096
_MOST_TABLE_VALUES = 1 << 26
LOWEST = float(np.finfo(np.float32).min)


class Unsupported(Exception):
    """Its arguments are the reason, and a way out or nothing."""


def op(*names: str) -> Callable[[Function], Function]:
    def add(function: Function) -> Function:
        OPS.update(dict.fromkeys(names, function))
        return function

    return add


def require(condition: object, setting: str) -> None:
    if not condition:
        raise Unsupported(f"it has {setting}", "")


def refuse_too_many_ops() -> None:
    """While the graph grows, since one op of a file may stand for thousands."""
    if tf.compat.v1.get_default_graph().version > MAX_OPS:
        raise Unsupported(f"the model takes more than {MAX_OPS:,} of TensorFlow's ops", "use a smaller model")


def count_table(size: int) -> None:
    """Call it before making a constant that the file does not hold, so that a small file cannot fill the memory."""
    sizes = tf.compat.v1.get_collection_ref("sizes_of_tables")
    sizes[:] = [sum(sizes) + size]
    if sizes[0] > _MOST_TABLE_VALUES:
        reason = f"the model's pooling, resizing and slicing need tables of more than {_MOST_TABLE_VALUES:,} values"
        raise Unsupported(reason, "use smaller inputs")


def computed_as(dtype: Any) -> tf.DType:
    """A task computes in float32, whatever the weights are stored as."""
    kind = np.dtype(dtype).kind
    return tf.bool if kind == "b" else tf.int64 if kind in "iu" else tf.float32


def floats(x: Any) -> tf.Tensor:
    return tf.cast(x, tf.float32) if tf.is_tensor(x) else tf.constant(float(x))


def promoted(*operands: Any) -> list[tf.Tensor]:
    """As tensors of one type: floats if any is, and else whole numbers if any is."""
    kinds = {each.dtype if tf.is_tensor(each) else computed_as(type(each)) for each in operands}
    dtype = tf.float32 if tf.float32 in kinds else tf.bool if kinds == {tf.bool} else tf.int64
    return [
        tf.cast(each, dtype) if tf.is_tensor(each) else tf.constant(np.array(each, dtype.as_numpy_dtype))
        for each in operands
    ]


def size_of(x: tf.Tensor, dim: int) -> Size:
    return tf.shape(x)[dim] if x.shape[dim] is None else x.shape[dim]


def sizes_of(x: tf.Tensor) -> list[Size]:
    return [size_of(x, dim) for dim in range(x.shape.rank)]


def fixed_size(x: tf.Tensor, dim: int) -> int:
    if x.shape[dim] is None:
        raise Unsupported("it works along the batch", "treat each example alone")
    return x.shape[dim]


def reshaped(x: tf.Tensor, shape: Sequence[Size | None]) -> tf.Tensor:
    """With a constant shape where that is possible, which is what LiteRT's converter follows best."""
    unknown = [not isinstance(size, int) or size < 0 for size in shape]
    return tf.reshape(
        x,
        shape if sum(unknown) > 1 else [-1 if no else size for size, no in zip(shape, unknown, strict=True)],
    )


def _before_transpose(x: tf.Tensor) -> tuple[tf.Tensor, list[int]]:
    """A tensor, and the order of its axes that gives `x`."""
    if tf.is_symbolic_tensor(x) and x.op.type == "Transpose":
        return x.op.inputs[0], (tf.get_static_value(x.op.inputs[1]) % x.shape.rank).tolist()
    return x, list(range(x.shape.rank))


def _transposed(x: tf.Tensor, order: Sequence[int]) -> tf.Tensor:
    return x if order == sorted(order) else tf.transpose(x, order)


def moved(x: tf.Tensor, source: int, destination: int) -> tf.Tensor:
    """Two moves in a row become one, so images stay channels-last from one convolution to the next."""
    x, order = _before_transpose(x)
    order.insert(destination % len(order), order.pop(source))
    return _transposed(x, order)


def elementwise(function: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    """Applies it before any last transpose, which the next move can then undo."""
    x, order = _before_transpose(x)
    return _transposed(function(x), order)


def times_matrix(x: tf.Tensor, matrix: Any, *, transposed: bool = False) -> tf.Tensor:
    """Along the last axis, as one plain product."""
    product = tf.matmul(
        x if x.shape.rank == 2 else tf.reshape(x, [-1, fixed_size(x, -1)]), matrix, transpose_b=transposed
    )
    return product if x.shape.rank == 2 else reshaped(product, [*sizes_of(x)[:-1], size_of(product, 1)])
