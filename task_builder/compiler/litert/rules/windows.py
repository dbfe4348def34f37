"""Sliding windows, one image axis at a time, made of gathers: TFLite's quickest way to move data."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import tensorflow as tf


@dataclasses.dataclass(frozen=True)
class Windows:
    """The windows along one axis of a batch of channels-last images. A tap is one place in a window."""

    axis: int
    size: int  # Of the image, without padding.
    taps: int
    stride: int
    dilation: int
    before: int  # Padding.
    after: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def count(self) -> int:
        return (self.before + self.size + self.after - self.span) // self.stride + 1

    @property
    def positions(self) -> np.ndarray:
        """Where each tap (row) of each window (column) lies in the padded image."""
        return np.add.outer(np.arange(self.taps) * self.dilation, np.arange(self.count) * self.stride)


def windows_of(
    op: tf.Operation, image: tf.TensorShape, kernel: Sequence[int | None], dilations: Sequence[int] = (1,) * 4
) -> list[Windows] | None:
    """Returns the windows down and across, or None unless the image is channels-last and of known size."""
    if op.get_attr("data_format") != b"NHWC" or not image[1:].is_fully_defined():
        return None
    windows = []
    for axis, taps in enumerate(kernel, 1):
        if taps is None:
            return None
        size, stride, dilation = image[axis], op.get_attr("strides")[axis], dilations[axis]
        before = after = 0
        if op.get_attr("padding") == b"EXPLICIT":
            before, after = op.get_attr("explicit_paddings")[2 * axis : 2 * axis + 2]
        elif op.get_attr("padding") == b"SAME":
            total = max((size - 1) // stride * stride + (taps - 1) * dilation + 1 - size, 0)
            before, after = total // 2, total - total // 2
        windows.append(Windows(axis, size, taps, stride, dilation, before, after))
    return windows


def pad(images: tf.Tensor, down: Windows, across: Windows, value: float = 0) -> tf.Tensor:
    paddings = [[0, 0], [down.before, down.after], [across.before, across.after], [0, 0]]
    return tf.pad(images, paddings, constant_values=value) if np.any(paddings) else images


def take(values: tf.Tensor, axis: int, positions: np.ndarray) -> tf.Tensor:
    if np.array_equal(positions, np.arange(values.shape[axis] or 0)):
        return values
    return tf.raw_ops.GatherV2(params=values, indices=positions.astype(np.int32), axis=axis)


def scatter(values: tf.Tensor, axis: int, sources: np.ndarray, targets: np.ndarray, size: int) -> tf.Tensor:
    """Adds each source slice of `values` into its target among `size` slices. Targets outside are dropped."""
    sources_by_target: list[list[int]] = [[] for _ in range(size)]
    for source, target in np.broadcast(sources, targets):
        if 0 <= target < size:
            sources_by_target[target].append(source)
    depth = max(1, *map(len, sources_by_target))
    zero = int(sources.max()) + 1
    table = np.array([found + [zero] * (depth - len(found)) for found in sources_by_target])
    if (table == zero).any():
        values = tf.concat([values, tf.zeros_like(take(values, axis, np.array([0])))], axis)
    first, *others = (take(values, axis, column) for column in table.T)
    return sum(others, first)
