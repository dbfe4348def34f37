"""What a model's weights must be for a plan to carry them."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from task_builder.support.diagnostics import InputError

MAX_WEIGHT_BYTES = 500 * 2**20


def size_in_bytes(shape: Iterable[int], dtype: Any) -> int:
    return math.prod(shape) * tf.as_dtype(dtype).size


def refuse_oversized(total_bytes: int) -> None:
    if total_bytes > MAX_WEIGHT_BYTES:
        raise InputError.of(
            f"the model's weights take at least {math.ceil(total_bytes / 2**20):,} MiB, "
            f"over the plan format's limit of {MAX_WEIGHT_BYTES // 2**20} MiB",
            "use a smaller model; frozen layers count too, since every device receives them",
        )


def check_weights(trainable: Sequence[tuple[str, Any]], non_trainable: Sequence[tuple[str, Any]]) -> None:
    """Takes each weight's name, and anything that has its shape and dtype."""
    if not trainable:
        raise InputError.of(
            "the model has no trainable weights", "set trainable = True on at least one layer"
        )
    for name, weight in trainable:
        if (dtype := tf.as_dtype(weight.dtype)) != tf.float32:
            raise InputError.of(
                f"the trainable weight {name!r} is {dtype.name}, and only float32 weights can be trained",
                'build the model with dtype="float32"',
            )
    for name, weight in non_trainable:
        dtype = tf.as_dtype(weight.dtype)
        if not (dtype.is_floating or dtype.is_integer):
            raise InputError.of(
                f"the weight {name!r} is {dtype.name}, not a number", "make it a constant of the model"
            )
    refuse_oversized(
        sum(size_in_bytes(weight.shape, weight.dtype) for _, weight in (*trainable, *non_trainable))
    )


@contextlib.contextmanager
def blank_variables() -> Iterator[None]:
    """For building a model whose weights come from a file: refuses a large one before it takes the memory."""
    total_bytes = 0

    def create(create_next: Any, **options: Any) -> tf.Variable:
        nonlocal total_bytes
        if options.get("shape") is not None and options.get("dtype") is not None:
            shape, dtype = tf.TensorShape(options["shape"]), options["dtype"]
            if shape.is_fully_defined():
                total_bytes += size_in_bytes(shape, dtype)
                refuse_oversized(total_bytes)
                options["initial_value"] = lambda: tf.zeros(shape, dtype)
        return create_next(**options)

    with tf.variable_creator_scope(create):
        yield
