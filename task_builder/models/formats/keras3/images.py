"""The random image layers that draw differently in Keras 3 than in Keras 2."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from task_builder.models.formats.keras3 import releases

_HEIGHT, _WIDTH = -3, -2
_FLIPPED_AXES = {"horizontal": [_WIDTH], "vertical": [_HEIGHT], "horizontal_and_vertical": [_WIDTH, _HEIGHT]}


def _for_each_image(images: tf.Tensor, low: float, high: float) -> tf.Tensor:
    """As in Keras, a tensor with three axes is one image."""
    return tf.random.uniform([tf.shape(images)[0], 1, 1, 1] if images.shape.rank == 4 else [], low, high)


class RandomFlip(tf.keras.layers.Layer):
    def __init__(self, release: releases.Release, name: str, mode: str) -> None:
        super().__init__(name=name)
        self.axes = tuple(_FLIPPED_AXES[mode])
        self.flips_both_or_none = release >= releases.IMAGE_LAYERS_DRAW_ONCE_PER_IMAGE

    @tf.autograph.experimental.do_not_convert
    def call(self, images: tf.Tensor, training: bool = False) -> tf.Tensor:
        images, is_flipped = tf.cast(images, tf.float32), None
        for axis in self.axes if training else ():
            if is_flipped is None or not self.flips_both_or_none:
                is_flipped = tf.cast(_for_each_image(images, 0, 1) <= 0.5, tf.float32)
            images = is_flipped * tf.reverse(images, [axis]) + (1 - is_flipped) * images
        return images


class RandomContrast(tf.keras.layers.Layer):
    def __init__(
        self, release: releases.Release, name: str, factor: Any, value_range: Sequence[float] = (0, 255)
    ) -> None:
        super().__init__(name=name)
        self.less, self.more = factor if isinstance(factor, Sequence) else (factor, factor)
        self.darkest, self.brightest = value_range
        self.is_per_image = release >= releases.IMAGE_LAYERS_DRAW_ONCE_PER_IMAGE

    @tf.autograph.experimental.do_not_convert
    def call(self, images: tf.Tensor, training: bool = False) -> tf.Tensor:
        images, bounds = tf.cast(images, tf.float32), (1 - self.less, 1 + self.more)
        if not training:
            return images
        factor = _for_each_image(images, *bounds) if self.is_per_image else tf.random.uniform([], *bounds)
        mean = tf.reduce_mean(images, [_HEIGHT, _WIDTH], keepdims=True)
        return tf.clip_by_value((images - mean) * factor + mean, self.darkest, self.brightest)


def ordered(factor: Any) -> Any:
    """Keras 3 takes a range in either order, and a number with either sign."""
    return factor and (tuple(sorted(factor)) if isinstance(factor, Sequence) else abs(factor))
