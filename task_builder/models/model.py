"""A model as the compiler sees it, whatever file it came from."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from task_builder.models.scoring import Output, Scored, batch_size
from task_builder.models.vocabularies import Lookup
from task_builder.runtime.schema import ExampleSchema
from task_builder.support.diagnostics import Diagnostic

Weights = Sequence[tf.Tensor]


@dataclasses.dataclass(frozen=True)
class Prediction:
    outputs: Sequence[tf.Tensor]  # In the order of Model.outputs.
    masks: Sequence[tf.Tensor | None]  # For each output that has one: 1 at real positions and 0 at padding.
    regularization: tf.Tensor  # A float32 scalar.


@dataclasses.dataclass(frozen=True)
class Score:
    """How the model does on one batch. The tensors are float32 scalars."""

    loss: tf.Tensor  # What training lowers: the outputs' weighted losses, and the regularization.
    regularization: tf.Tensor
    examples: tf.Tensor  # Those that are not all padding.
    outputs: Sequence[Scored]


@dataclasses.dataclass(frozen=True)
class Model:
    """Its functions are pure: they hold no variables, and can be traced and differentiated in any graph."""

    kind: str  # In words, for the report.
    trainable: tuple[np.ndarray, ...]
    non_trainable: tuple[np.ndarray, ...]
    # One batch, as nested tf.TensorSpecs: (x, y), or (x, y, the examples' weights). With several outputs, y maps
    # each one's name to its label. tf.nest.flatten gives them in the order of schema.features.
    batch_spec: Any
    schema: ExampleSchema
    outputs: tuple[Output, ...]  # Those that have a loss, in the order of schema.labels.
    # (trainable, non_trainable, x, training)
    forward: Callable[[Weights, Weights, Any, bool], Prediction]
    # What export needs to give the user's kind of model back, by path under the bundle's model/ folder.
    source_files: Mapping[str, bytes]
    warnings: tuple[Diagnostic, ...] = ()
    lookups: tuple[Lookup, ...] = ()
    fitted_parts: tuple[str, ...] = ()  # In words: the constants that may have been computed from data.

    @property
    def loss_name(self) -> str | None:
        """With one output, one of catalog.LOSS_NAMES, or None if the loss is the model's own code."""
        if len(self.outputs) == 1:
            return self.outputs[0].loss_name
        return " + ".join(
            f"{each.loss_weight:g} × {each.loss_name or 'its own loss'} of {each.name}"
            for each in self.outputs
        )

    @property
    def can_be_all_padding(self) -> bool:
        return all(output.has_padding for output in self.outputs)

    def score(self, trainable: Weights, non_trainable: Weights, batch: Any, *, training: bool) -> Score:
        x, y, *weights = batch
        labels, predicted = tf.nest.flatten(y), self.forward(trainable, non_trainable, x, training)
        scored = [
            output.score(values, mask, label, weights[0] if weights else None, training=training)
            for output, values, mask, label in zip(
                self.outputs, predicted.outputs, predicted.masks, labels, strict=True
            )
        ]
        losses = [
            each.loss if output.loss_weight == 1 else output.loss_weight * each.loss
            for output, each in zip(self.outputs, scored, strict=True)
        ]
        if self.can_be_all_padding:
            examples = tf.reduce_sum(functools.reduce(tf.maximum, (each.real_examples for each in scored)))
        else:
            examples = batch_size(labels[0])
        loss = sum(losses[1:], losses[0]) + predicted.regularization
        return Score(loss, predicted.regularization, examples, scored)
