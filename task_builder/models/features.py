"""Checks a model's inputs, output and label, and names them as features of a tf.train.Example."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from task_builder.compiler.graph.pure_graph import PureGraph
from task_builder.models import flattening
from task_builder.models.failures import summary_of
from task_builder.runtime.schema import ExampleSchema, Feature
from task_builder.support.diagnostics import Diagnostic, InputError, warning


def label_name_for(x_spec: Any, stated: str, outputs: int) -> tuple[str, list[Diagnostic]]:
    """The feature that holds the label of a model's only output, and warnings."""
    if outputs == 1 and isinstance(x_spec, Mapping):
        if not stated:
            raise InputError.of(
                "the model has named inputs, so the spec must name the label's feature too",
                'add label_name: "..." with the name that the label has in the examples',
                field="label_name",
            )
        if stated in x_spec:
            raise InputError.of(
                f"label_name is {stated!r}, which is also one of the model's inputs",
                "name the feature that holds the label, or take that input out of the model",
                field="label_name",
            )
        return stated, []
    if stated in ("", "y"):
        return "y", []
    reason = "a model with one unnamed input reads the features 'x' and 'y'"
    way_out = "remove label_name, or give the model its input as a dict from feature name to tensor"
    if outputs > 1:
        reason, way_out = (
            "each of several outputs reads its label from the feature of its own name",
            "remove it",
        )
    return "y", [warning(f"label_name {stated!r} is ignored: {reason}", way_out, field="label_name")]


def example_schema(x_spec: Any, labels: Sequence[Feature], weight_name: str = "") -> ExampleSchema:
    if isinstance(x_spec, Mapping):
        inputs = tuple(feature_of(name, x_spec[name]) for name in sorted(x_spec))
    elif len(specs := tf.nest.flatten(x_spec)) == 1:
        inputs = (feature_of("x", specs[0]),)
    else:
        raise unnamed_inputs_refusal(len(specs))
    names = [feature.name for feature in (*inputs, *labels)]
    if twice := [name for name in names if names.count(name) > 1]:
        message = f"the model has an output named {twice[0]!r}, and an input or another output of that name"
        raise InputError.of(message, "rename it: a label is stored under its output's name")
    if weight_name in names:
        message = f"data.weight_column is {weight_name!r}, which is also one of the model's inputs or labels"
        raise InputError.of(message, "give the weights a name of their own", field="data.weight_column")
    weight = weight_feature(weight_name) if weight_name else None
    return ExampleSchema(inputs, labels[0], tuple(labels[1:]), weight)


def weight_feature(name: str) -> Feature:
    return Feature(name, "float32", (), minimum=0)


def batch_spec(x_spec: Any, schema: ExampleSchema) -> tuple[Any, ...]:
    labels = collections.OrderedDict((label.name, spec_of(label)) for label in schema.labels)
    y_spec = labels if schema.more_labels else spec_of(schema.labels[0])
    return (x_spec, y_spec, spec_of(schema.weight)) if schema.weight else (x_spec, y_spec)


def spec_of(feature: Feature) -> tf.TensorSpec:
    return tf.TensorSpec([None, *feature.shape], feature.dtype)


def unknown_inputs_refusal() -> InputError:
    return InputError.of(
        "the model does not say what its inputs are",
        "start it with keras.Input(shape=...), or call it once on a batch",
    )


def unnamed_inputs_refusal(count: int) -> InputError:
    return InputError.of(
        f"the model has {count} inputs without names, so they cannot be found in an example",
        "take the inputs as a dict from feature name to tensor",
    )


def check_input(name: str, spec: Any) -> None:
    if not isinstance(spec, tf.TensorSpec):
        raise InputError.of(
            f"the feature {name!r} is not one dense tensor",
            "use inputs that are not nested, sparse or ragged",
        )
    dtype, shape = spec.dtype, spec.shape
    if not (dtype.is_floating or dtype.is_integer or dtype in (tf.string, tf.bool)):
        raise InputError.of(
            f"the feature {name!r} is {dtype.name}, which an example cannot hold", "use numbers or strings"
        )
    if not shape.rank or not shape[1:].is_fully_defined():
        raise InputError.of(
            f"the feature {name!r} has the shape {shape}, and needs a batch dimension and then fixed sizes",
            "give every other dimension a size, and pad or cut the examples to it",
        )
    if shape[0] is not None:
        raise InputError.of(
            f"the feature {name!r} has the shape {shape}, which fixes the batch size at {shape[0]}",
            "leave the batch size as None, since a device's last batch may be short",
        )


def feature_of(name: str, spec: Any) -> Feature:
    check_input(name, spec)
    return Feature(name, spec.dtype.name, tuple(spec.shape[1:]))


def single_output(outputs: Any) -> tf.Tensor:
    """Returns the model's one output tensor, in whatever structure it came."""
    tensors = tf.nest.flatten(outputs)
    refuse_several_outputs(len(tensors))
    return tensors[0]


def refuse_several_outputs(count: int) -> None:
    if count != 1:
        raise InputError.of(
            f"the model has {count} outputs, and a FunctionalModel may have only one",
            "give a Keras model, or join the outputs in one tensor and store the labels joined likewise",
        )


def check_output(spec: tf.TensorSpec) -> None:
    if not spec.shape.rank or not spec.shape[1:].is_fully_defined():
        raise InputError.of(
            f"the model's output has the shape {spec.shape}, and needs a batch dimension and then fixed sizes",
            "end the model with a Reshape",
        )


def label_refusal(output: tf.TensorSpec, label: tf.TensorSpec, reason: str = "") -> InputError:
    return InputError.of(
        f"the label, of shape {label.shape}, does not fit the model's output, of shape {output.shape}"
        + (f": {reason}" if reason else ""),
        "a label has the output's shape, or holds one class index in place of the output's last dimension; "
        "for a loss of your own, state it with model { label_dtype: ...  label_shape: [...] }",
    )


def trace_loss(
    loss: Callable[[tf.Tensor, tf.Tensor], Any], output: tf.TensorSpec, label: tf.TensorSpec
) -> PureGraph:
    """Returns the graph of a loss's mean, or reports a label that the loss does not take."""
    try:
        return flattening.trace(
            lambda *pair: [tf.reduce_mean(tf.cast(loss(*pair), tf.float32))], [output, label]
        )[0]
    except (ValueError, TypeError) as cause:
        raise label_refusal(output, label, summary_of(cause)) from cause
