"""Makes a Model of a TFF FunctionalModel, and writes one back."""

import collections
import dataclasses
import math
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from task_builder.compiler.graph.internals import mended_tracing_protocol
from task_builder.compiler.graph.pure_graph import PureGraph
from task_builder.models import features, flattening, saving, weights
from task_builder.models.keras import adapted
from task_builder.models.losses.known import PROBABILITY_OPS
from task_builder.models.model import Model, Prediction, Weights
from task_builder.models.scoring import Output
from task_builder.spec.task import ModelSettings
from task_builder.support.diagnostics import Diagnostic, InputError, warning

_TRAINING_FILE = "training.pb"
_LOSS_FILE = "loss.pb"


@dataclasses.dataclass(frozen=True)
class FunctionalParts:
    trainable: tuple[np.ndarray, ...]
    non_trainable: tuple[np.ndarray, ...]
    x_spec: Any
    y_spec: Any
    output_spec: tf.TensorSpec
    training: PureGraph  # (*trainable, *non_trainable, *inputs) -> output
    inference: PureGraph
    loss: PureGraph  # (output, label) -> loss


def check_functional_weights(trainable: Sequence[Any], non_trainable: Sequence[Any]) -> None:
    weights.check_weights(
        [(f"trainable/{index}", weight) for index, weight in enumerate(trainable)],
        [(f"non_trainable/{index}", weight) for index, weight in enumerate(non_trainable)],
    )


def trace_functional_model(model: Any) -> FunctionalParts:
    structure = tuple(model.initial_weights)
    trainable, non_trainable = (tuple(np.array(w) for w in tf.nest.flatten(group)) for group in structure)
    check_functional_weights(trainable, non_trainable)
    spec = model.input_spec
    x_spec, y_spec = (spec["x"], spec["y"]) if isinstance(spec, Mapping) else spec
    weight_specs = [tf.TensorSpec(weight.shape, weight.dtype) for weight in (*trainable, *non_trainable)]
    outputs = []

    def trace(training: bool) -> tuple[PureGraph, list[tf.TensorSpec]]:
        def predict(*arguments: tf.Tensor) -> list[tf.Tensor]:
            model_weights, x = tf.nest.pack_sequence_as((structure, x_spec), arguments)
            outputs.append(model.predict_on_batch(model_weights, x, training))
            return [features.single_output(outputs[-1])]

        return flattening.trace(predict, [*weight_specs, *tf.nest.flatten(x_spec)])

    def loss(output: tf.Tensor, label: tf.Tensor) -> tf.Tensor:
        return model.loss(tf.nest.pack_sequence_as(outputs[0], [output]), label)

    # A FunctionalModel made from Keras refuses to be traced unless the outermost context is a graph.
    with tf.Graph().as_default():
        inference, (output_spec,) = trace(training=False)
        training, _ = trace(training=True)
        _check_label(output_spec, y_spec)
        loss_graph = features.trace_loss(loss, output_spec, y_spec)
    return FunctionalParts(
        trainable, non_trainable, x_spec, y_spec, output_spec, training, inference, loss_graph
    )


def from_functional(parts: FunctionalParts, settings: ModelSettings) -> Model:
    x_spec = collections.OrderedDict(parts.x_spec) if isinstance(parts.x_spec, Mapping) else parts.x_spec
    _check_label(parts.output_spec, parts.y_spec)
    _refuse_keras_settings(settings)
    label_name, warnings = features.label_name_for(x_spec, settings.label_name, 1)
    schema = features.example_schema(x_spec, [features.feature_of(label_name, parts.y_spec)])

    def forward(trainable: Weights, non_trainable: Weights, x: Any, training: bool) -> Prediction:
        graph = parts.training if training else parts.inference
        (output,) = graph([*trainable, *non_trainable, *tf.nest.flatten(x)])
        output.set_shape(parts.output_spec.shape)
        return Prediction([output], [None], tf.constant(0.0))

    def loss(output: tf.Tensor, label: tf.Tensor) -> tf.Tensor:
        return tf.cast(parts.loss([output, label])[0], tf.float32)

    files = {_TRAINING_FILE: saving.graph_bytes(parts.training), _LOSS_FILE: saving.graph_bytes(parts.loss)}
    origin = saving.Origin(saving.Format.FUNCTIONAL, files)
    return Model(
        kind=origin.kind,
        trainable=parts.trainable,
        non_trainable=parts.non_trainable,
        batch_spec=(x_spec, parts.y_spec),
        schema=schema,
        outputs=(Output("", parts.output_spec, schema.labels[0], _outputs_logits(parts, settings), loss),),
        forward=forward,
        source_files=saving.source_files(origin, parts.inference, (x_spec, parts.y_spec)),
        warnings=(*warnings, *_ignored_settings(parts, settings)),
        fitted_parts=adapted.parts_of_graph(parts.inference),
    )


def _check_label(output: tf.TensorSpec, label: Any) -> None:
    """Refuses a label that could fit the output only by broadcasting, which would train on a wrong loss."""
    features.check_output(output)
    if not isinstance(label, tf.TensorSpec):
        raise InputError.of(
            "the model's label is not one tensor", "give it a single tf.TensorSpec as its label"
        )
    features.check_input("y", label)
    output_sizes, label_size = output.shape[1:].as_list(), math.prod(label.shape[1:])
    if label_size not in (math.prod(output_sizes), math.prod(output_sizes[:-1])):
        raise features.label_refusal(output, label)


def _outputs_logits(parts: FunctionalParts, settings: ModelSettings) -> bool | None:
    if parts.inference.last_op in PROBABILITY_OPS:
        return False
    nodes = parts.loss.graph_def.node
    # Keras feeds a fused op the logarithm of probabilities, and clips them for the binary loss.
    if any(node.op == "Log" for node in nodes) and any("clip_by_value" in node.name for node in nodes):
        return False
    if any(node.op.endswith("CrossEntropyWithLogits") or "logistic_loss" in node.name for node in nodes):
        return True
    return settings.from_logits


def _refuse_keras_settings(settings: ModelSettings) -> None:
    fields = [f"model.{name}" for name in settings.label.stated]
    fields += ["model.outputs"] * bool(settings.outputs) + ["data.weight_column"] * bool(settings.weight_name)
    if fields:
        message = f"{fields[0]} cannot apply to a FunctionalModel, which holds its own label and loss"
        raise InputError.of(message, "remove it, or give a Keras model", field=fields[0])


def _ignored_settings(parts: FunctionalParts, settings: ModelSettings) -> Iterator[Diagnostic]:
    reason = "a FunctionalModel holds its own loss"
    if settings.loss is not None:
        yield warning(f"model.loss is ignored: {reason}", "remove it", field="model.loss")
    if settings.from_logits not in (None, _outputs_logits(parts, settings)):
        yield warning(f"model.from_logits is ignored: {reason}", "remove it", field="model.from_logits")
    if settings.initialize_adapters:
        field = "model.initialize_adapters"
        yield warning(f"{field} is ignored: only a Keras 3 file has adapters", "remove it", field=field)


def write_functional_model(
    folder: pathlib.Path,
    trainable: Sequence[np.ndarray],
    non_trainable: Sequence[np.ndarray],
    output: pathlib.Path,
) -> None:
    """Saves the FunctionalModel of a bundle's model folder with these weights."""
    import tensorflow_federated as tff

    graphs = {
        True: saving.read_graph(folder / _TRAINING_FILE),
        False: saving.read_graph(folder / saving.INFERENCE_FILE),
    }
    loss_graph = saving.read_graph(folder / _LOSS_FILE)

    def predict_on_batch(model_weights: Any, x: Any, training: bool = True) -> tf.Tensor:
        return graphs[training](tf.nest.flatten((model_weights, x)))[0]

    def loss(output: tf.Tensor, label: tf.Tensor, sample_weight: None = None) -> tf.Tensor:
        return loss_graph([output, label])[0]

    model = tff.learning.models.FunctionalModel(
        initial_weights=(tuple(trainable), tuple(non_trainable)),
        predict_on_batch_fn=tf.function(predict_on_batch, autograph=False),
        loss_fn=tf.function(loss, autograph=False),
        input_spec=saving.read_description(folder)[1],
    )
    save_functional_model(model, output)


def save_functional_model(model: Any, folder: pathlib.Path) -> None:
    import tensorflow_federated as tff

    with mended_tracing_protocol():
        tff.learning.models.save_functional_model(model, str(folder))
