"""Makes a Model of a Keras 2 model, by tracing it for training and for evaluation."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from task_builder.diagnostics import Diagnostic, InputError, error, warning
from task_builder.frontend.task import ModelSettings
from task_builder.graph.internals import all_layers, clear_losses, takes_training_argument
from task_builder.graph.pure_graph import PureGraph
from task_builder.models import features, flattening, losses, op_rules, weights
from task_builder.models.model import Model, Weights
from task_builder.models.plain_forms import plain_forms
from task_builder.models.saving import Origin, source_files


@dataclasses.dataclass(frozen=True)
class KerasSource:
    model: tf.keras.Model
    compiled_loss: losses.Loss | None
    origin: Origin


def finalize_layers(model: tf.keras.Model) -> None:
    """To be called once weights are set: Normalization computes with a copy of its own."""
    for layer in all_layers(model):
        layer.finalize_state()


def from_keras(source: KerasSource, settings: ModelSettings) -> Model:
    model, origin = source.model, source.origin
    x_spec = _input_spec(model)
    _refuse_unsupported_layers(model)
    trainable, non_trainable = model.trainable_weights, model.non_trainable_weights
    weights.check_weights([(w.name, w) for w in trainable], [(w.name, w) for w in non_trainable])
    inference, output_spec, is_masked = _trace(model, x_spec, training=False)
    training_graph = _trace(model, x_spec, training=True)[0] if _may_differ_in_training(model) else inference
    graphs = {False: inference, True: training_graph}
    loss, warnings = losses.choose_loss(source.compiled_loss, settings, inference.last_op)
    y_spec = losses.label_spec(loss, output_spec)
    schema, schema_warnings = features.example_schema(x_spec, y_spec, settings.label_name)
    features.trace_loss(loss, output_spec, y_spec)

    def forward(
        trainable: Weights, non_trainable: Weights, x: Any, training: bool
    ) -> tuple[tf.Tensor, tf.Tensor]:
        output, regularization = graphs[training]([*trainable, *non_trainable, *tf.nest.flatten(x)])
        output.set_shape(output_spec.shape)
        return output, regularization

    values = tuple(w.numpy() for w in trainable), tuple(w.numpy() for w in non_trainable)
    return Model(
        kind=origin.kind,
        trainable=values[0],
        non_trainable=values[1],
        batch_spec=(x_spec, y_spec),
        schema=schema,
        output_spec=output_spec,
        outputs_logits=False if inference.last_op in losses.PROBABILITY_OPS else loss.from_logits,
        forward=forward,
        loss=loss,
        source_files=source_files(origin, inference, (x_spec, y_spec)),
        loss_name=loss.name if loss.is_standard else None,
        warnings=(*origin.warnings, *warnings, *schema_warnings, *_lost_behaviour(model, loss, is_masked)),
    )


def _may_differ_in_training(model: tf.keras.Model) -> bool:
    """A standard layer can only if it takes the `training` argument; a standard model just passes that on."""
    return any(
        not type(layer).__module__.startswith("keras.")
        or (takes_training_argument(layer) and not isinstance(layer, tf.keras.Model))
        for layer in all_layers(model)
    )


def _declared_inputs(model: tf.keras.Model) -> Any:
    """Returns the model's argument as a structure of specs or Keras tensors."""
    if getattr(model, "inputs", None):
        return model.input
    if (call := model.save_spec()) is not None:
        return call[0][0]
    raise features.unknown_inputs_refusal()


def _input_spec(model: tf.keras.Model) -> Any:
    declared = _declared_inputs(model)
    if isinstance(declared, list | tuple) and len(declared) == 1:
        declared = declared[0]
    if isinstance(declared, list | tuple):
        if not getattr(model, "inputs", None):
            raise features.unnamed_inputs_refusal(len(declared))
        declared = dict(zip(model.input_names, tf.nest.flatten(declared), strict=True))

    def spec_of(name: str, value: Any) -> tf.TensorSpec:
        spec = getattr(value, "type_spec", value)
        features.check_input(name, spec)
        return tf.TensorSpec(spec.shape, spec.dtype)

    if isinstance(declared, Mapping):
        return collections.OrderedDict((name, spec_of(name, value)) for name, value in declared.items())
    return spec_of("x", declared)


def _refuse_unsupported_layers(model: tf.keras.Model) -> None:
    lookups = tf.keras.layers.StringLookup, tf.keras.layers.IntegerLookup, tf.keras.layers.TextVectorization
    for layer in all_layers(model):
        if isinstance(layer, lookups):
            raise op_rules.lookup_table_refusal(f"the layer {layer.name!r} is a {type(layer).__name__}")


def _trace(model: tf.keras.Model, x_spec: Any, *, training: bool) -> tuple[PureGraph, tf.TensorSpec, bool]:
    """Returns the graph of the output and the regularization loss, the output's spec, and whether it is masked."""
    declared = _declared_inputs(model)
    masks = []

    def call(*inputs: tf.Tensor) -> list[tf.Tensor]:
        x = tf.nest.pack_sequence_as(x_spec, inputs)
        if not isinstance(declared, Mapping):
            x = tf.nest.pack_sequence_as(declared, list(x.values()) if isinstance(x, Mapping) else [x])
        output = features.single_output(model(x, training=training))
        masks.append(getattr(output, "_keras_mask", None))
        with tf.name_scope("regularization"):
            terms = [
                tf.cast(tf.reduce_sum(term) if term.shape.rank else term, tf.float32) for term in model.losses
            ]
            return [tf.cast(output, tf.float32), sum(terms[1:], terms[0]) if terms else tf.constant(0.0)]

    variables = [*model.trainable_weights, *model.non_trainable_weights]
    try:
        with plain_forms(all_layers(model)):
            graph, (output_spec, _) = flattening.trace(call, tf.nest.flatten(x_spec), variables, model.name)
    except op_rules.StateError:
        _refuse_batch_normalization(model)
        raise
    finally:
        clear_losses(model)  # They are tensors of the traced graph.
    features.check_output(output_spec)
    return graph, output_spec, masks[0] is not None


def _refuse_batch_normalization(model: tf.keras.Model) -> None:
    names = [
        repr(layer.name)
        for layer in all_layers(model)
        if "BatchNormalization" in [base.__name__.removesuffix("Base") for base in type(layer).__mro__]
        and layer.trainable
    ]
    if names:
        listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
        raise InputError(
            error(
                f"BatchNormalization is trainable in {listed}: its moving mean and variance are statistics of "
                "a device's data that no gradient carries, so they would be neither trained nor protected",
                "use GroupNormalization or LayerNormalization, or freeze the layer with trainable = False",
            )
        )


def _lost_behaviour(model: tf.keras.Model, loss: losses.Loss, is_masked: bool) -> Iterator[Diagnostic]:
    """Yields a warning for each thing that Keras's fit() would do and a task does not."""
    if constrained := [weight.name for weight in model.trainable_weights if weight.constraint is not None]:
        yield warning(
            f"the constraints on {', '.join(map(repr, constrained))} are not applied in federated training",
            "remove them, or use a regularizer",
        )
    if is_masked and loss.options.get("ignore_class") is None:
        yield warning(
            "the model's output is masked, but the loss and the metrics count the masked steps too",
            "compile with SparseCategoricalCrossentropy(ignore_class=...) to leave padding out of the loss",
        )
    if type(model).train_step is not tf.keras.Model.train_step:
        yield warning("the model's own train_step is not used", "put extra terms of the loss in add_loss()")
