"""Makes a Model of a Keras 2 model, by tracing it for training and for evaluation."""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from task_builder.compiler.graph.internals import (
    all_layers,
    clear_losses,
    keras_mask,
    takes_training_argument,
)
from task_builder.compiler.graph.pure_graph import PureGraph
from task_builder.models import features, flattening, op_rules, vocabularies, weights
from task_builder.models.keras import adapted
from task_builder.models.keras.outputs import TracedOutput, describe_outputs, lost_masks
from task_builder.models.keras.plain_forms import is_standard, plain_forms
from task_builder.models.losses import known
from task_builder.models.model import Model, Prediction, Weights
from task_builder.models.saving import Origin, source_files
from task_builder.models.scoring import Output
from task_builder.spec.task import ModelSettings
from task_builder.support.diagnostics import Diagnostic, InputError, warning


@dataclasses.dataclass(frozen=True)
class KerasSource:
    model: tf.keras.Model
    compiled_loss: known.CompiledLoss
    origin: Origin


def finalize_layers(model: tf.keras.Model) -> None:
    """To be called once weights are set: Normalization computes with a copy of its own."""
    for layer in all_layers(model):
        layer.finalize_state()


@dataclasses.dataclass(frozen=True)
class _Trace:
    graph: (
        PureGraph  # It gives each output, the regularization loss, and the mask of each output that has one.
    )
    outputs: Sequence[TracedOutput]

    def mask_result(self, output: int) -> int:
        return len(self.outputs) + 1 + sum(each.mask is not None for each in self.outputs[:output])


def from_keras(source: KerasSource, settings: ModelSettings, *, unroll: bool = True) -> Model:
    model, origin = source.model, source.origin
    x_spec = _input_spec(model)
    trainable, non_trainable = vocabularies.task_weights(model)
    weights.check_weights([(w.name, w) for w in trainable], [(w.name, w) for w in non_trainable])
    lookups = vocabularies.Lookups(model)
    traced = functools.partial(_trace, model, x_spec, lookups, unroll=unroll)
    inference = traced(training=False)
    training_trace = traced(training=True) if _may_differ_in_training(model) else inference
    label_name, name_warnings = features.label_name_for(x_spec, settings.label_name, len(inference.outputs))
    outputs, warnings = describe_outputs(inference.outputs, source.compiled_loss, settings, label_name)
    schema = features.example_schema(x_spec, [each.label for each in outputs.values()], settings.weight_name)
    if not any(found.field.endswith("ignore_class") for found in (*origin.warnings, *warnings)):
        warnings += lost_masks(all_layers(model), schema.inputs, outputs.values())

    def forward(trainable: Weights, non_trainable: Weights, x: Any, training: bool) -> Prediction:
        trace = training_trace if training else inference
        results = trace.graph([*trainable, *non_trainable, *tf.nest.flatten(x)])
        values, masks = [], []
        for index, output in outputs.items():
            value, traced, mask = results[index], trace.outputs[index], None
            value.set_shape(traced.spec.shape)
            values.append(value if value.shape.rank == output.spec.shape.rank else value[..., None])
            if output.is_masked and traced.mask is not None:
                mask = results[trace.mask_result(index)]
                mask.set_shape(output.spec.shape[: traced.mask.rank])
            masks.append(mask)
        return Prediction(values, masks, results[len(trace.outputs)])

    batch_spec, names = features.batch_spec(x_spec, schema), [each.names[0] for each in inference.outputs]
    return Model(
        kind=origin.kind,
        trainable=tuple(w.numpy() for w in trainable),
        non_trainable=tuple(w.numpy() for w in non_trainable),
        batch_spec=batch_spec,
        schema=schema,
        outputs=tuple(outputs.values()),
        forward=forward,
        source_files=source_files(origin, inference.graph, batch_spec[:2], names),
        warnings=(
            *_unanswered(origin.warnings, outputs.values()),
            *warnings,
            *name_warnings,
            *_constant_normalizations(model),
        ),
        lookups=lookups.found,
        fitted_parts=adapted.parts_of_layers(model) or adapted.parts_of_graph(inference.graph),
    )


def _unanswered(warnings: Sequence[Diagnostic], outputs: Iterable[Output]) -> list[Diagnostic]:
    """A reader warns of a mask that is lost on the way to an output. That does no harm if labels mark the padding."""
    counts_padding = any(output.positions and not output.has_padding for output in outputs)
    return [found for found in warnings if counts_padding or found.field != "model.ignore_class"]


def unrolled_inference(model: tf.keras.Model) -> PureGraph:
    return _trace(model, _input_spec(model), vocabularies.Lookups(model), unroll=True, training=False).graph


def _may_differ_in_training(model: tf.keras.Model) -> bool:
    """A standard layer can only if it takes the `training` argument; a standard model just passes that on."""
    return any(
        not is_standard(layer) or (takes_training_argument(layer) and not isinstance(layer, tf.keras.Model))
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


def _trace(
    model: tf.keras.Model, x_spec: Any, lookups: vocabularies.Lookups, *, unroll: bool, training: bool
) -> _Trace:
    declared = _declared_inputs(model)
    names: list[Sequence[str]] = []
    is_masked: list[bool] = []

    def call(*inputs: tf.Tensor) -> list[tf.Tensor]:
        x = tf.nest.pack_sequence_as(x_spec, inputs)
        if not isinstance(declared, Mapping):
            x = tf.nest.pack_sequence_as(declared, list(x.values()) if isinstance(x, Mapping) else [x])
        with lookups.stateless(inputs):
            returned = model(x, training=training)
        outputs = tf.nest.flatten(returned)
        masks = [keras_mask(output) for output in outputs]
        names.extend(_output_names(model, returned))
        is_masked.extend(mask is not None for mask in masks)
        with tf.name_scope("regularization"):
            terms = [
                tf.cast(tf.reduce_sum(term) if term.shape.rank else term, tf.float32) for term in model.losses
            ]
            regularization = sum(terms[1:], terms[0]) if terms else tf.constant(0.0)
        results = [*outputs, regularization, *(mask for mask in masks if mask is not None)]
        return [tf.cast(result, tf.float32) for result in results]

    _refuse_lost_behaviour(model)
    variables = [weight for group in vocabularies.task_weights(model) for weight in group]
    try:
        with plain_forms(all_layers(model), unroll=unroll):
            graph, specs = flattening.trace(call, tf.nest.flatten(x_spec), variables, model.name)
    except op_rules.StateError:
        _refuse_batch_normalization(model)
        raise
    finally:
        clear_losses(model)  # They are tensors of the traced graph.
    outputs, masks = [], iter(specs[len(names) + 1 :])
    for index, spec in enumerate(specs[: len(names)]):
        features.check_output(spec)
        mask = next(masks).shape if is_masked[index] else None
        outputs.append(TracedOutput(names[index], spec, graph.op_of(index), mask))
    return _Trace(graph, outputs)


def _output_names(model: tf.keras.Model, returned: Any) -> list[Sequence[str]]:
    """For each output, in tf.nest's order: its key in a dict if it has one, and its layer's name."""
    count = len(tf.nest.flatten(returned))
    if count == 1:
        return [[""]]
    members = returned.values() if isinstance(returned, Mapping) else returned
    if not count or any(map(tf.nest.is_nested, members)):
        raise InputError.of("the model's outputs are nested", "return them in one flat list or dict")
    layers = model.output_names or [f"output_{number + 1}" for number in range(count)]
    keys = sorted(returned) if isinstance(returned, Mapping) else layers
    return [[str(key), layer] for key, layer in zip(keys, layers, strict=True)]


def _refuse_batch_normalization(model: tf.keras.Model) -> None:
    names = [
        repr(layer.name)
        for layer in all_layers(model)
        if "BatchNormalization" in [base.__name__.removesuffix("Base") for base in type(layer).__mro__]
        and layer.trainable
    ]
    if names:
        listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
        raise InputError.of(
            f"BatchNormalization is trainable in {listed}: its moving mean and variance are statistics of "
            "a device's data that no gradient carries, so they would be neither trained nor protected",
            "use LayerNormalization after a Dense layer; after a convolution, GroupNormalization with several "
            "channels in each group, such as groups=channels // 8; or freeze the layer with trainable = False",
        )


def _refuse_lost_behaviour(model: tf.keras.Model) -> None:
    """What Keras's fit() would do and a task does not, so that the task would train another model."""
    if constrained := [weight.name for weight in model.trainable_weights if weight.constraint is not None]:
        message = f"a task cannot keep the constraints on {', '.join(map(repr, constrained))}"
        raise InputError.of(message, "remove them, or use a regularizer")
    if type(model).train_step is not tf.keras.Model.train_step:
        help = "remove it, and put extra terms of the loss in add_loss()"
        raise InputError.of("a task cannot run the model's own train_step", help)


def _constant_normalizations(model: tf.keras.Model) -> Iterator[Diagnostic]:
    """One value less its own mean is 0, so nothing before such a layer reaches the output or is trained."""
    for layer in all_layers(model):
        if not isinstance(layer, tf.keras.layers.GroupNormalization | tf.keras.layers.LayerNormalization):
            continue
        shape = (layer.get_build_config() or {}).get("input_shape")
        if shape is None or None in shape[1:]:
            continue
        if isinstance(layer, tf.keras.layers.GroupNormalization):
            count = math.prod(shape[1:]) // layer.groups
            found = f"has {layer.groups} groups of one value each"
            way_out = "use LayerNormalization, or fewer groups" if layer.groups > 1 else "remove it"
        else:
            count = math.prod(shape[axis] or 0 for axis in layer.axis)
            found, way_out = "normalizes one value at a time", "remove it, or give it a longer axis"
        if count == 1:
            yield warning(
                f"the layer {layer.name!r} {found}, so its output is the same for every input", way_out
            )
