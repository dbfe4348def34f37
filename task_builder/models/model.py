"""A model as the compiler sees it, whatever file it came from."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from task_builder.diagnostics import Diagnostic
from task_builder.runtime.schema import ExampleSchema

Weights = Sequence[tf.Tensor]


@dataclasses.dataclass(frozen=True)
class Model:
    """Its functions are pure: they hold no variables, and can be traced and differentiated in any graph."""

    kind: str  # In words, for the report.
    trainable: tuple[np.ndarray, ...]
    non_trainable: tuple[np.ndarray, ...]
    # One batch, as nested tf.TensorSpecs: the pair (x, y), or a mapping with those two keys.
    batch_spec: Any
    # schema.inputs is in the order of tf.nest.flatten(x).
    schema: ExampleSchema
    output_spec: tf.TensorSpec
    # Whether the output is logits (True) or probabilities (False); None if it is neither, or is not known.
    outputs_logits: bool | None
    # (trainable, non_trainable, x, training) -> the output and the regularization loss, a float32 scalar.
    forward: Callable[[Weights, Weights, Any, bool], tuple[tf.Tensor, tf.Tensor]]
    # (output, y) -> the batch's mean loss, a float32 scalar.
    loss: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
    # What export needs to give the user's kind of model back, by path under the bundle's model/ folder.
    source_files: Mapping[str, bytes]
    loss_name: str | None = None  # One of catalog.LOSS_NAMES; None if the loss is the model's own code.
    warnings: tuple[Diagnostic, ...] = ()

    def split(self, batch: Any) -> tuple[Any, tf.Tensor]:
        """Returns a batch's input and label."""
        return (batch["x"], batch["y"]) if isinstance(batch, Mapping) else (batch[0], batch[1])
