"""Convolution, pooling and resizing, in one or two dimensions. PyTorch has channels first, and TensorFlow last."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from task_builder.models.torch.archive import Recorded
from task_builder.models.torch.ops import shapes
from task_builder.models.torch.ops.table import (
    LOWEST,
    MOST_PIECES,
    OPS,
    count_table,
    fixed_size,
    moved,
    op,
    require,
    reshaped,
    sizes_of,
    times_matrix,
)

Ints = Sequence[int]
_LONGEST_SIDE = 4096  # Of what is averaged or resized, which is a product with a matrix.


def _each(setting: Ints, count: int) -> list[int]:
    return list(setting) * (count // len(setting))


def _spread(x: tf.Tensor, axis: int, step: int) -> tf.Tensor:
    """With `step` − 1 zeros between each two values."""
    if step == 1:
        return x
    sizes = sizes_of(x)
    flat = tf.reshape(x, [-1, 1, math.prod(sizes[axis + 1 :])])
    spread = reshaped(
        tf.pad(flat, [[0, 0], [0, step - 1], [0, 0]]), [*sizes[:axis], sizes[axis] * step, *sizes[axis + 1 :]]
    )
    return shapes.cut(spread, axis, 0, 1 - step)


def _on_images(
    function: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor, widths: Sequence[Ints], value: float = 0
) -> tf.Tensor:
    """Pads it, and calls a function of NHWC images. A sequence is an image of one row."""
    require(x.shape.rank == len(widths) + 2, "an input with no batch dimension")
    x = shapes.pad(moved(x, 1, -1), [0, 0, *(width for pair in widths[::-1] for width in pair)], value=value)
    return moved(function(x) if len(widths) == 2 else tf.squeeze(function(tf.expand_dims(x, 1)), 1), -1, 1)


def _convolved(
    x: tf.Tensor,
    weight: tf.Tensor,
    bias: Any,
    stride: Ints,
    widths: Sequence[Ints],
    dilation: Ints,
    groups: int,
) -> tf.Tensor:
    """The kernel is dilated with zeros, and groups are split: some processors have no gradient for either."""
    for axis, step in enumerate(dilation, 2):
        weight = _spread(weight, axis, step)
    kernel = tf.transpose(weight if len(widths) == 2 else tf.expand_dims(weight, 2), [2, 3, 1, 0])
    strides = [1, *_each(stride, 2), 1]

    def convolve(images: tf.Tensor) -> tf.Tensor:
        if groups == 1:
            found = tf.nn.conv2d(images, kernel, strides, "VALID")
        elif kernel.shape[2] == 1 and strides[1] == strides[2]:
            found = tf.nn.depthwise_conv2d(
                images, tf.reshape(kernel, [*kernel.shape[:2], groups, -1]), strides, "VALID"
            )
        else:
            require(groups <= MOST_PIECES, "too many groups")
            pairs = zip(tf.split(images, groups, 3), tf.split(kernel, groups, 3), strict=True)
            found = tf.concat([tf.nn.conv2d(part, own, strides, "VALID") for part, own in pairs], 3)
        return found if bias is None else tf.nn.bias_add(found, bias)

    require(groups <= fixed_size(x, 1), "more groups than channels")
    return _on_images(convolve, x, widths)


@op("conv1d", "conv2d")
def convolution(
    x: tf.Tensor,
    weight: tf.Tensor,
    bias: Any = None,
    stride: Ints = (1,),
    padding: Ints | str = (0,),
    dilation: Ints = (1,),
    groups: int = 1,
) -> tf.Tensor:
    dilation = _each(dilation, weight.shape.rank - 2)
    if isinstance(padding, str):
        totals = [
            step * (size - 1) * (padding == "same")
            for step, size in zip(dilation, weight.shape[2:], strict=True)
        ]
        widths = [(total // 2, total - total // 2) for total in totals]
    else:
        widths = [(each, each) for each in _each(padding, len(dilation))]
    return _convolved(x, weight, bias, stride, widths, dilation, groups)


@op("conv_transpose1d", "conv_transpose2d")
def transposed_convolution(
    x: tf.Tensor,
    weight: tf.Tensor,
    bias: Any = None,
    stride: Ints = (1,),
    padding: Ints = (0,),
    output_padding: Ints = (0,),
    groups: int = 1,
    dilation: Ints = (1,),
) -> tf.Tensor:
    """A plain convolution of the spread input, with the kernel turned round."""
    require(groups == 1, "groups")
    rank, widths = weight.shape.rank - 2, []
    settings = zip(*(_each(each, rank) for each in (stride, padding, output_padding, dilation)), strict=True)
    for axis, (step, width, more, gap) in enumerate(settings, 2):
        x, full = _spread(x, axis, step), gap * (weight.shape[axis] - 1) - width
        widths.append((full, full + more))
    kernel = shapes.flip(moved(weight, 0, 1), range(2, 2 + rank))
    return _convolved(x, kernel, bias, (1,), widths, _each(dilation, rank), 1)


@op("max_pool1d", "max_pool2d")
def max_pool(
    x: tf.Tensor,
    kernel_size: Ints,
    recorded: Recorded,
    stride: Ints = (),
    padding: Ints = (0,),
    dilation: Ints = (1,),
    ceil_mode: bool = False,
) -> tf.Tensor:
    require(set(dilation) == {1}, "a dilation")
    rank = x.shape.rank - 2
    require(len(kernel_size) <= rank, "an input with no batch dimension")
    window, strides = _each(kernel_size, rank), _each(stride or kernel_size, rank)
    settings = zip(x.shape[2:], recorded.shape[2:], window, strides, _each(padding, rank), strict=True)
    widths = [
        (width, max(((out or 0) - 1) * step + size - width - own, 0))
        for own, out, size, step, width in settings
    ]
    return _on_images(
        lambda images: tf.nn.max_pool2d(images, [1, *window][-2:], [1, *strides][-2:], "VALID"),
        x,
        widths,
        LOWEST,
    )


def _resampled(
    x: tf.Tensor, recorded: Recorded, rank: int, weights: Callable[[int, np.ndarray, int], np.ndarray]
) -> tf.Tensor:
    """`weights` takes one of the last axes by its number, its places as a column, and the result's size along it."""
    for number, axis in enumerate(range(-rank, 0)):
        size, out = fixed_size(x, axis), recorded.shape[axis] or 0
        require(max(size, out) <= _LONGEST_SIDE, f"a side longer than {_LONGEST_SIDE}")
        count_table(size * out)
        matrix = weights(number, np.arange(size)[:, np.newaxis], out).astype(np.float32)
        x = moved(times_matrix(moved(x, axis, -1), matrix), -1, axis)
    return x


def _add_average_pools(rank: int) -> None:
    def fixed(
        x: tf.Tensor,
        kernel_size: Ints,
        recorded: Recorded,
        stride: Ints = (),
        padding: Ints = (0,),
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> tf.Tensor:
        require(divisor_override is None, "divisor_override")

        def weights(axis: int, places: np.ndarray, out: int) -> np.ndarray:
            size, step, width = (
                _each(each, rank)[axis] for each in (kernel_size, stride or kernel_size, padding)
            )
            starts = np.arange(out) * step - width
            inside = (starts <= places) & (places < starts + size)
            return inside / (
                np.minimum(size, len(places) + width - starts) if count_include_pad else inside.sum(0)
            )

        return _resampled(x, recorded, rank, weights)

    def adaptive(x: tf.Tensor, output_size: Ints, recorded: Recorded) -> tf.Tensor:
        def weights(_: int, places: np.ndarray, out: int) -> np.ndarray:
            inside = _in_adaptive_window(places, out)
            return inside / inside.sum(0)

        return _resampled(x, recorded, rank, weights)

    def largest(x: tf.Tensor, output_size: Ints, recorded: Recorded) -> list[Any]:
        require(
            all(own % out == 0 for own, out in zip(x.shape[2:], output_size, strict=True)),
            "windows of unequal size",
        )
        window = [own // out for own, out in zip(x.shape[2:], output_size, strict=True)]
        return [max_pool(x, window, recorded), None]

    OPS.update(
        {
            f"avg_pool{rank}d": fixed,
            f"adaptive_avg_pool{rank}d": adaptive,
            f"adaptive_max_pool{rank}d": largest,
        }
    )


def _in_adaptive_window(places: np.ndarray, out: int) -> np.ndarray:
    edges = np.arange(out + 1) * len(places)
    return (edges[:-1] // out <= places) & (places < -(-edges[1:] // out))


def _cubic(distance: np.ndarray) -> np.ndarray:
    """Keys's kernel, with a = −0.75."""
    near, far = 1.25 * distance**3 - 2.25 * distance**2 + 1, -0.75 * (distance - 1) * (distance - 2) ** 2
    return np.where(distance <= 1, near, far) * (distance < 2)


def _add_resizing(name: str, rank: int) -> None:
    def resized(
        x: tf.Tensor,
        output_size: Any,
        recorded: Recorded,
        align_corners: bool = False,
        scale_factors: Sequence[float] | None = None,
    ) -> tf.Tensor:
        def weights(axis: int, places: np.ndarray, out: int) -> np.ndarray:
            last, step = (
                len(places) - 1,
                np.float32(1 / scale_factors[axis] if scale_factors else len(places) / out),
            )
            if "linear" not in name and scale_factors and out in (len(places), 2 * len(places)):
                # PyTorch's own kernels disagree on these.
                require(scale_factors[axis] in (1, 2), "a scale_factor that is rounded down to 1 or 2")
            if out == len(places):
                return np.eye(out)
            if name == "nearest":
                return places == np.minimum(np.floor(np.arange(out, dtype=np.float32) * step), last)
            sources = np.linspace(0, last, out) if align_corners else (np.arange(out) + 0.5) * step - 0.5
            if name == "bicubic":
                taps = (np.floor(sources) + shift for shift in (-1, 0, 1, 2))
                return np.sum(
                    [(places == tap.clip(0, last)) * _cubic(np.abs(sources - tap)) for tap in taps], 0
                )
            return np.maximum(1 - np.abs(places - sources.clip(0, last)), 0)

        return _resampled(x, recorded, rank, weights)

    OPS[f"upsample_{name}{rank}d"] = resized


for _rank, _linear in ((1, "linear"), (2, "bilinear")):
    _add_average_pools(_rank)
    _add_resizing("nearest", _rank)
    _add_resizing(_linear, _rank)
_add_resizing("bicubic", 2)
