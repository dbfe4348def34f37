"""A metric that fits a model."""

import dataclasses
from collections.abc import Callable

import tensorflow as tf


@dataclasses.dataclass(frozen=True)
class Metric:
    """Its functions are pure: they hold no variables and need no AutoGraph."""

    key: str
    size: int
    # One batch's (output, label) -> a float32 vector of static shape [size], to be summed over batches and
    # devices. It converts to TFLite built-in ops alone.
    statistics: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
    # The summed vector -> a float32 scalar, which is 0 when there was no data.
    finalize: Callable[[tf.Tensor], tf.Tensor]
