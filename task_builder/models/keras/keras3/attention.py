"""Keras 3's MultiHeadAttention. Keras 2's differs where a query has nothing to attend to, as padding has not."""

import functools
import math
import string
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from task_builder.models.keras.keras3 import masks, values

PROJECTIONS = ("query_dense", "key_dense", "value_dense", "output_dense")


class MultiHeadAttention(tf.keras.layers.Layer):
    def __init__(
        self,
        release: values.Release,
        name: str,
        num_heads: int,
        key_dim: int,
        value_dim: int | None = None,
        dropout: float = 0.0,
        use_bias: bool = True,
        output_shape: int | Sequence[int] | None = None,
        attention_axes: int | Sequence[int] | None = None,
        activity_regularizer: Any = None,
        **of_weights: Any,
    ) -> None:
        """of_weights are the regularizers and the constraints of the projections."""
        super().__init__(name=name)
        self.on_projections = (
            None if release == values.ATTENTION_WITHOUT_ACTIVITY_LOSS else activity_regularizer
        )
        self.release, self.use_bias, self.rate = release, use_bias, dropout
        self.heads, self.key_size, self.value_size = num_heads, key_dim, value_dim or key_dim
        self.output_sizes = tuple(tf.nest.flatten(output_shape or ()))
        self.axes = () if attention_axes is None else tuple(tf.nest.flatten(attention_axes))
        self.projection = functools.partial(tf.keras.layers.EinsumDense, **of_weights)

    def build(self, query_shape: tf.TensorShape) -> None:
        lead = string.ascii_lowercase[: query_shape.rank - 1]  # The batch and the positions.
        self.axes = self.axes or tuple(range(1, len(lead)))
        if not all(0 < axis < len(lead) for axis in self.axes):
            raise ValueError(f"its attention_axes are {tuple(self.axes)}, and not axes of positions")
        self.query_dense = self._dense("query", lead, "w", "xy", (self.heads, self.key_size))
        self.key_dense = self._dense("key", lead, "w", "xy", (self.heads, self.key_size))
        self.value_dense = self._dense("value", lead, "w", "xy", (self.heads, self.value_size))
        sizes = tuple(self.output_sizes) or (query_shape[-1],)
        self.output_dense = self._dense("attention_output", lead, "xy", "pqrstuv"[: len(sizes)], sizes)
        self.softmax = tf.keras.layers.Softmax(tuple(range(-len(self.axes), 0)))
        self.dropout = tf.keras.layers.Dropout(self.rate)
        attending = "".join(lead[axis] for axis in self.axes)
        attended = "ijklmno"[: len(attending)]
        apart = "".join(letter for letter in lead if letter not in attending)
        keys = lead.translate(str.maketrans(attending, attended)) + "xy"
        scores = f"{apart}x{attending}{attended}"
        self.scoring, self.mixing = f"{keys},{lead}xy->{scores}", f"{scores},{keys}->{lead}xy"

    def _dense(self, name: str, lead: str, old: str, new: str, sizes: Sequence[int]) -> Any:
        layer = self.projection(
            f"{lead}{old},{old}{new}->{lead}{new}",
            [*[None] * (len(lead) - 1), *sizes],
            bias_axes=new if self.use_bias else None,
            name=name,
            trainable=self.trainable,
        )
        layer.activity_regularizer = self.on_projections
        return layer

    @tf.autograph.experimental.do_not_convert
    def call(
        self,
        query: tf.Tensor,
        value: tf.Tensor,
        key: tf.Tensor,
        pair_masks: Sequence[tf.Tensor],
        use_causal_mask: bool = False,
        return_attention_scores: bool = False,
        training: bool = False,
    ) -> Any:
        """A query attends to a key where each of pair_masks allows it. Their last axes are query and key."""
        factors = [masks.as_factor(mask) for mask in pair_masks]
        if use_causal_mask:
            factors.append(tf.constant(np.tri(query.shape[1], value.shape[1], dtype=np.float32)[None]))
        queries = self.query_dense(query) * (1 / math.sqrt(self.key_size))
        logits = tf.einsum(self.scoring, self.key_dense(key), queries)
        if factors:
            is_fused = not (self.rate or return_attention_scores or query.shape.rank != 3)
            is_fused &= self.release >= values.ATTENTION_IS_FUSED
            scores = self._masked_softmax(logits, functools.reduce(tf.multiply, factors), is_fused)
        else:
            scores = self.softmax(logits)
        mixed = tf.einsum(self.mixing, self.dropout(scores, training=training), self.value_dense(value))
        output = self.output_dense(mixed)
        return [output, scores] if return_attention_scores else output

    def _masked_softmax(self, logits: tf.Tensor, kept: tf.Tensor, is_fused: bool) -> tf.Tensor:
        while kept.shape.rank < logits.shape.rank:
            kept = tf.expand_dims(kept, -2 * len(self.axes) - 1)
        if not is_fused:
            return masks.softmax(self.softmax, logits, kept, self.release)
        masks.check_alignment(kept, logits.shape.rank)
        # A query with no key attends to all of them equally.
        return self.softmax(logits * kept + (1 - kept) * masks.FAR_BELOW)
