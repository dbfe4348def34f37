"""Gives each output of a Keras model its loss and label, and checks that padding and weights can apply to them."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from task_builder.models import features, flattening
from task_builder.models.failures import summary_of
from task_builder.models.losses.choice import choose_loss, subject_of
from task_builder.models.losses.known import PROBABILITY_OPS, CompiledLoss, Label, Loss
from task_builder.models.scoring import Output
from task_builder.runtime.schema import Feature
from task_builder.spec.task import ModelSettings, OutputSettings
from task_builder.support.diagnostics import Diagnostic, InputError, choice_help, error, quoted, warning

_Losses = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
_WHOLE_NUMBERS = (Label.INDEX, Label.GROUP, Label.SYMBOLS)
_ACTIVATIONS = {"Softmax": tf.nn.softmax, "Sigmoid": tf.sigmoid}


@dataclasses.dataclass(frozen=True)
class TracedOutput:
    names: Sequence[str]  # Its own, and then any other that compile() knows it by.
    spec: tf.TensorSpec
    last_op: str
    mask: tf.TensorShape | None


def describe_outputs(
    traced: Sequence[TracedOutput], compiled: CompiledLoss, settings: ModelSettings, label_name: str
) -> tuple[dict[int, Output], list[Diagnostic]]:
    """Returns the outputs that have a loss, by their place in `traced` and in the order of their names."""
    given = _settings_by_output([each.names[0] for each in traced], settings)
    losses = compiled.by_output([each.names for each in traced])
    trained = [i for i, (loss, _) in enumerate(losses) if loss or given[i].loss] or [0]
    outputs, warnings = {}, []
    for index in sorted(trained, key=lambda i: given[i].name):
        own, (loss, weight) = given[index], losses[index]
        if own.loss_weight is None:
            own = dataclasses.replace(own, loss_weight=weight)
        outputs[index], found = _output(
            traced[index], loss, own, settings.weight_name, own.name or label_name
        )
        warnings += found
    for own in (each for index, each in enumerate(given) if index not in trained):
        line = own.line('loss: "..."')
        message = f"the output {quoted(own.name)} has no loss, so it is not trained"
        warnings.append(warning(message, f"to train it, add {line} to the spec", field=own.field("loss")))
    return outputs, warnings


def lost_masks(
    layers: Iterable[Any], inputs: Sequence[Feature], outputs: Iterable[Output]
) -> Iterator[Diagnostic]:
    """Warns of a sequence whose padding the model masks, and the loss would count."""
    masking = [
        layer.name
        for layer in layers
        if getattr(layer, "mask_zero", False) or isinstance(layer, tf.keras.layers.Masking)
    ]
    lengths = {feature.shape[:1] for feature in inputs}
    takes_text = any(feature.dtype == "string" for feature in inputs)  # Its length is the model's to choose.
    for output in outputs:
        is_sequence = output.positions and (output.positions[:1] in lengths or takes_text)
        if masking and is_sequence and output.loss_name != "ctc" and not output.has_padding:
            own = OutputSettings(name=output.name)
            way_out = "carry the mask to the output"
            if (
                math.prod(output.label.shape)
                == math.prod(output.positions)
                < math.prod(output.spec.shape[1:])
            ):
                way_out = f"add {own.line('ignore_class: 0')} to the spec, with the label that pads; -1 if none does"
            yield warning(
                f"the layer {masking[0]!r} masks padding, but no mask reaches the output"
                f"{f' {quoted(output.name)}' * bool(output.name)}, so the loss and the metrics count every step",
                way_out,
                field=own.field("ignore_class"),
            )


def _settings_by_output(names: Sequence[str], settings: ModelSettings) -> list[OutputSettings]:
    shared = OutputSettings(loss=settings.loss, from_logits=settings.from_logits, label=settings.label)
    if len(names) == 1:
        if settings.outputs:
            message = "model.outputs is set, but the model has only one output"
            raise InputError.of(message, "write those settings in model itself", field="model.outputs")
        return [shared]
    if stated := settings.label.stated:
        field, listed = f"model.{stated[0]}", ", ".join(map(quoted, names))
        way_out = f"move it into model {{ outputs {{ name: {quoted(names[0])} }} }}, with that output's name"
        raise InputError.of(f"{field} does not say which output it is for, of {listed}", way_out, field=field)
    by_name = {each.name: each for each in settings.outputs}
    for each in settings.outputs:
        if each.name not in names:
            message = f"{each.field('name')} is {quoted(each.name)}, and the model has no such output"
            raise InputError.of(message, choice_help(each.name, names), field=each.field("name"))
    found = []
    for name in names:
        own = by_name.get(name, OutputSettings(name=name))
        from_logits = shared.from_logits if own.from_logits is None else own.from_logits
        found.append(dataclasses.replace(own, loss=own.loss or shared.loss, from_logits=from_logits))
    return found


def _output(
    traced: TracedOutput, compiled: Loss | None, settings: OutputSettings, weight_name: str, label_name: str
) -> tuple[Output, list[Diagnostic]]:
    _refuse_constant_softmax(traced, settings)
    loss, warnings = choose_loss(compiled, settings, traced.last_op)
    options, spec, is_summed = dict(loss.options), traced.spec, loss.is_summed
    if is_summed and loss.is_standard and (spec.shape.rank == 1 or loss.name == "circle"):
        raise InputError.of(
            f"the loss {loss.name} has reduction={options['reduction']!r}, which a task cannot apply as Keras "
            f"does to an output of shape {spec.shape}",
            "compile the model with the default reduction",
        )
    reduction, ignore_class = options.pop("reduction", None), options.pop("ignore_class", None)
    if settings.label.ignore_class is not None:
        ignore_class = settings.label.ignore_class
    loss = dataclasses.replace(loss, options=options)
    label = _label(loss, spec, settings, label_name)
    if (
        loss.label is Label.VALUES
        and spec.shape.rank > 1
        and spec.shape.is_compatible_with(traced.mask or [])
    ):
        spec = tf.TensorSpec([*spec.shape, 1])  # The mask is for each value, so each is a position.
    is_weighted = bool(weight_name or settings.label.class_weights or ignore_class is not None or traced.mask)
    try:
        losses = (
            _standard(loss, spec) if loss.is_standard else _own(loss.function, traced, label, is_weighted)
        )
        shape = flattening.trace(lambda *pair: [losses(*pair)], [spec, features.spec_of(label)])[1][0].shape
    except (ValueError, TypeError) as cause:
        if isinstance(cause, TypeError) and "unexpected keyword argument" in str(cause):
            message = f"the model's loss {loss.name} has options that are not supported: {options}"
            raise InputError.of(message, "compile the model with the loss's defaults") from cause
        raise features.label_refusal(spec, features.spec_of(label), summary_of(cause)) from cause
    logits = {"ctc": True, "categorical_generalized_cross_entropy": False}.get(loss.name, loss.from_logits)
    output = Output(
        name=settings.name,
        spec=spec,
        label=label,
        logits=False if traced.last_op in PROBABILITY_OPS else logits,
        losses=losses,
        loss_name=loss.name if loss.is_standard else None,
        last_op=traced.last_op,
        loss_weight=1.0 if settings.loss_weight is None else settings.loss_weight,
        ignore_class=ignore_class,
        class_weights=settings.label.class_weights,
        divides_by_weights=reduction == "mean_with_sample_weight",
        is_summed=is_summed,
    )
    if problems := list(_weighing_problems(output, loss, shape, settings, weight_name)):
        raise InputError(*problems)
    if traced.mask is not None:
        by_position = tf.TensorShape([None, *output.positions])
        if traced.mask.is_compatible_with(by_position[: traced.mask.rank]) and _starts_with(
            shape, output.positions
        ):
            return dataclasses.replace(output, is_masked=True), warnings
        warnings.append(
            warning(
                f"the mask on the output, of shape {traced.mask}, is not applied: the loss {loss.name} gives "
                f"values of shape {shape}, so it and the metrics count the padding too",
                "use a loss that gives a value for each masked position",
                field=settings.field("ignore_class"),
            )
        )
    return output, warnings


def _refuse_constant_softmax(traced: TracedOutput, settings: OutputSettings) -> None:
    if traced.last_op == "Softmax" and traced.spec.shape[-1] == 1:
        raise InputError.of(
            f"{subject_of(settings)} ends in a softmax over one unit, which is always 1, so nothing would be learnt",
            "use a sigmoid, or give the last layer one unit for each class",
        )


def _label(loss: Loss, output: tf.TensorSpec, settings: OutputSettings, name: str) -> Feature:
    shape, stated = tuple(output.shape[1:]), settings.label
    if loss.label in (Label.INDEX, Label.ONE_HOT, Label.SYMBOLS) and (not shape or shape[-1] < 2):
        raise InputError.of(
            f"the label does not fit the output: {loss.name} needs a score for each of two or more classes, "
            f"but for labels of shape {tf.TensorShape([None, *(shape or [1])])} "
            f"the output has the shape {output.shape}",
            "use binary_crossentropy, or give the last layer one unit for each class",
            field=settings.field("loss"),
        )
    if loss.label is Label.SYMBOLS and (len(stated.shape) != 1 or len(shape) != 2):
        raise InputError.of(
            f"{loss.name} needs an output with scores for each step, and the length of a label",
            f"add {settings.line('label_shape: [LENGTH]')} to the spec, and pad each label with 0",
            field=settings.field("label_shape"),
        )
    size = math.prod(natural := _label_shape(loss, shape, stated.shape) or (1,))
    if stated.shape and math.prod(stated.shape) != size:
        field = settings.field("label_shape")
        message = (
            f"{field} is {list(stated.shape)}, but {loss.name} takes a label of shape {list(natural)} here"
        )
        raise InputError.of(message, "remove it", field=field)
    is_class = loss.label in _WHOLE_NUMBERS or (_is_binary(loss) and size == 1)
    return Feature(name, stated.dtype or ("int64" if is_class else "float32"), stated.shape or natural)


def _label_shape(loss: Loss, output: tuple[int, ...], stated: tuple[int, ...]) -> tuple[int, ...]:
    """For one example, as the loss takes it."""
    match loss.label:
        case Label.INDEX:
            return output[:-1]
        case Label.GROUP:
            return ()
        case Label.SYMBOLS | None:
            return stated or output
    return output


def _is_binary(loss: Loss) -> bool:
    return loss.is_standard and loss.name.startswith("binary_")


def _standard(loss: Loss, spec: tf.TensorSpec) -> _Losses:
    formula, shape = loss.formula(), tuple(spec.shape[1:]) or (1,)

    def losses(output: tf.Tensor, label: tf.Tensor) -> tf.Tensor:
        if output.shape.rank == 1:  # Keras would take the batch for the axis to average over.
            is_sigmoid = not tf.executing_eagerly() and output.op.type == "Sigmoid"
            output = tf.sigmoid(output.op.inputs[0][:, None]) if is_sigmoid else output[:, None]
        wanted = _label_shape(loss, shape, tuple(label.shape[1:]))
        if label.shape[1:] != wanted:
            label = tf.reshape(label, [-1, *wanted])
        return formula(label if loss.label in _WHOLE_NUMBERS else tf.cast(label, output.dtype), output)

    return losses


def _own(
    function: Callable[..., tf.Tensor], traced: TracedOutput, label: Feature, is_weighted: bool
) -> _Losses:
    """Traces the user's code once, so that what it captures becomes constants."""
    if is_weighted and isinstance(function, tf.keras.losses.Loss) and function.reduction != "sum":
        function = function.call  # Before its mean over the batch.

    def losses(output: tf.Tensor, label: tf.Tensor) -> list[tf.Tensor]:
        if label.shape.rank == 2 and label.shape[1] == 1 and output.shape.rank == 1:
            label = tf.squeeze(label, 1)
        return [tf.cast(function(label, output), tf.float32)]

    specs = [traced.spec, features.spec_of(label)]
    graph, (result,) = flattening.trace(losses, specs)
    # Keras's cross-entropies look behind a last activation for its logits, so that is traced with them.
    activation = _ACTIVATIONS.get(traced.last_op)
    from_logits = activation and flattening.trace(lambda logits, y: losses(activation(logits), y), specs)[0]

    def call(output: tf.Tensor, label: tf.Tensor) -> tf.Tensor:
        has_logits = not tf.executing_eagerly() and output.op.type == traced.last_op
        (values,) = (
            from_logits([output.op.inputs[0], label])
            if from_logits and has_logits
            else graph([output, label])
        )
        values.set_shape(result.shape)
        return values

    return call


def _starts_with(losses: tf.TensorShape, positions: Sequence[int]) -> bool:
    """Whether there is a loss, or several, for each position of each example."""
    is_batch = bool(losses.rank) and losses[0] is None and losses[1:].is_fully_defined()
    return is_batch and tuple(losses[1 : 1 + len(positions)]) == tuple(positions)


def _weighing_problems(
    output: Output, loss: Loss, losses: tf.TensorShape, settings: OutputSettings, weight_name: str
) -> Iterator[Diagnostic]:
    if weight_name and not _starts_with(losses, ()):
        yield error(
            f"data.weight_column is set, but the loss {loss.name} gives no value for each example to weigh",
            "use a loss that does, or remove it",
            field="data.weight_column",
        )
    is_index = math.prod(output.label.shape) == math.prod(output.positions) and (
        loss.label in (Label.INDEX, None) or _is_binary(loss)
    )
    is_class = is_index or loss.label is Label.ONE_HOT
    for name, is_set, fits in (
        ("ignore_class", output.ignore_class is not None, is_index),
        ("class_weights", bool(output.class_weights), is_class),
    ):
        field = settings.field(name)
        if is_set and not (fits and _starts_with(losses, output.positions)):
            yield error(
                f"{field} needs a class and a loss for each position, but with the loss {loss.name} the label has "
                f"the shape {list(output.label.shape)} and the output {output.spec.shape}",
                "remove it, or use sparse_categorical_crossentropy",
                field=field,
            )
    if (count := len(output.class_weights)) and is_class and count != output.class_count:
        field = settings.field("class_weights")
        message = f"{field} has {count} weights, but the output tells {output.class_count} classes apart"
        yield error(message, "give one weight for each class, from class 0", field=field)
