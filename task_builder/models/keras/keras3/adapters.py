"""LoRA layers: a frozen matrix plus the product of two small trained ones.

Keras 3 saves only the sum. It reads that back as the frozen matrix, with both adapters at zero.
"""

import functools
import math
from typing import Any

import numpy as np
import tensorflow as tf

from task_builder.compiler.graph.internals import all_layers
from task_builder.models.keras.plain_forms import overridden
from task_builder.support.diagnostics import Diagnostic, warning

FIELD = "model.initialize_adapters"
KINDS = ("Conv1D", "Conv2D", "Conv3D", "Dense", "EinsumDense", "Embedding")


class Adapted(tf.keras.layers.Layer):
    """Goes before a Keras 2 layer in a class's bases."""

    def __init__(self, *, lora_rank: int, lora_alpha: float | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.lora_rank, self.lora_scale = lora_rank, 1.0 if lora_alpha is None else lora_alpha / lora_rank
        self.matrix = "embeddings" if isinstance(self, tf.keras.layers.Embedding) else "kernel"

    def add_weight(self, name: str, **options: Any) -> tf.Variable:
        if name == self.matrix:
            options |= {"trainable": False, "regularizer": None}
        return super().add_weight(name, **options)

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        self.frozen_matrix = getattr(self, self.matrix)
        *rows, columns = self.frozen_matrix.shape
        options = {"initializer": "zeros", "regularizer": getattr(self, f"{self.matrix}_regularizer")}
        self.adapter_a = self.add_weight(f"lora_{self.matrix}_a", shape=(*rows, self.lora_rank), **options)
        self.adapter_b = self.add_weight(f"lora_{self.matrix}_b", shape=(self.lora_rank, columns), **options)

    @property
    def stored_weights(self) -> list[tf.Variable]:
        bias = getattr(self, "bias", None)
        return [self.frozen_matrix] if bias is None else [self.frozen_matrix, bias]

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        change = tf.reshape(self.adapter_a, (-1, self.lora_rank)) @ self.adapter_b
        matrix = self.frozen_matrix + self.lora_scale * tf.reshape(change, self.frozen_matrix.shape)
        with overridden([(self, {self.matrix: matrix})]):
            return super().call(inputs)


@functools.cache
def adapted_class(kind: str) -> type:
    return type(kind, (Adapted, getattr(tf.keras.layers, kind)), {"__module__": __name__})


def adapted_layers(model: tf.keras.Model) -> list[Adapted]:
    return [layer for layer in all_layers(model) if isinstance(layer, Adapted)]


def prepare_adapters(model: tf.keras.Model, *, initialize: bool) -> list[Diagnostic]:
    """Initializes as enable_lora() does: the first adapter by He's uniform rule. The second stays zero."""
    layers = adapted_layers(model)
    if initialize and not layers:
        return [
            warning(f"{FIELD} is set, but the model has no trainable LoRA layer", "remove it", field=FIELD)
        ]
    if layers and not initialize:
        found = (
            f"the LoRA adapters of {layers[0].name!r}{' and other layers' * (len(layers) > 1)} start at zero, as when "
            "Keras 3 loads the file; no gradient reaches them there, so only noise would move them"
        )
        return [warning(found, "add model { initialize_adapters: true } to the spec", field=FIELD)]
    # The seed is fixed, since a ledger knows a task by its initial weights. This generator's draws never change.
    numbers = np.random.RandomState(0)
    for layer in layers:
        limit = math.sqrt(6 / math.prod(layer.adapter_a.shape[:-1]))
        layer.adapter_a.assign(numbers.uniform(-limit, limit, layer.adapter_a.shape).astype(np.float32))
    return []
