"""Checks a model's inputs, output and label, and names them as features of a tf.train.Example."""

from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from task_builder.diagnostics import Diagnostic, InputError, error, warning
from task_builder.graph.pure_graph import PureGraph
from task_builder.models import flattening
from task_builder.models.failures import summary_of
from task_builder.runtime.schema import ExampleSchema, Feature


def example_schema(x_spec: Any, y_spec: Any, label_name: str) -> tuple[ExampleSchema, list[Diagnostic]]:
    """Returns the schema, and warnings."""
    if not isinstance(y_spec, tf.TensorSpec):
        raise InputError(
            error("the model's label is not one tensor", "give it a single tf.TensorSpec as its label")
        )
    if not isinstance(x_spec, Mapping):
        return _unnamed_schema(x_spec, y_spec, label_name)
    inputs = tuple(_feature(name, x_spec[name]) for name in sorted(x_spec))
    if not label_name:
        raise InputError(
            error(
                "the model has named inputs, so the spec must name the label's feature too",
                'add label_name: "..." with the name that the label has in the examples',
                field="label_name",
            )
        )
    if label_name in x_spec:
        raise InputError(
            error(
                f"label_name is {label_name!r}, which is also one of the model's inputs",
                "name the feature that holds the label, or take that input out of the model",
                field="label_name",
            )
        )
    return ExampleSchema(inputs, _feature(label_name, y_spec)), []


def _unnamed_schema(
    x_spec: Any, y_spec: tf.TensorSpec, label_name: str
) -> tuple[ExampleSchema, list[Diagnostic]]:
    specs = tf.nest.flatten(x_spec)
    if len(specs) != 1:
        raise unnamed_inputs_refusal(len(specs))
    schema = ExampleSchema((_feature("x", specs[0]),), _feature("y", y_spec))
    if label_name in ("", "y"):
        return schema, []
    ignored = warning(
        f"label_name {label_name!r} is ignored: a model with one unnamed input reads the features 'x' and 'y'",
        "remove label_name, or give the model its input as a dict from feature name to tensor",
        field="label_name",
    )
    return schema, [ignored]


def unknown_inputs_refusal() -> InputError:
    return InputError(
        error(
            "the model does not say what its inputs are",
            "start it with keras.Input(shape=...), or call it once on a batch",
        )
    )


def unnamed_inputs_refusal(count: int) -> InputError:
    return InputError(
        error(
            f"the model has {count} inputs without names, so they cannot be found in an example",
            "take the inputs as a dict from feature name to tensor",
        )
    )


def check_input(name: str, spec: Any) -> None:
    if not isinstance(spec, tf.TensorSpec):
        raise InputError(
            error(
                f"the feature {name!r} is not one dense tensor",
                "use inputs that are not nested, sparse or ragged",
            )
        )
    dtype, shape = spec.dtype, spec.shape
    if not (dtype.is_floating or dtype.is_integer or dtype in (tf.string, tf.bool)):
        raise InputError(
            error(
                f"the feature {name!r} is {dtype.name}, which an example cannot hold",
                "use numbers or strings",
            )
        )
    if not shape.rank or not shape[1:].is_fully_defined():
        raise InputError(
            error(
                f"the feature {name!r} has the shape {shape}, and needs a batch dimension and then fixed sizes",
                "give every other dimension a size, and pad or cut the examples to it",
            )
        )
    if shape[0] is not None:
        raise InputError(
            error(
                f"the feature {name!r} has the shape {shape}, which fixes the batch size at {shape[0]}",
                "leave the batch size as None, since a device's last batch may be short",
            )
        )


def _feature(name: str, spec: Any) -> Feature:
    check_input(name, spec)
    return Feature(name, spec.dtype.name, tuple(spec.shape[1:]))


def single_output(outputs: Any) -> tf.Tensor:
    """Returns the model's one output tensor, in whatever structure it came."""
    tensors = tf.nest.flatten(outputs)
    refuse_several_outputs(len(tensors))
    return tensors[0]


def refuse_several_outputs(count: int) -> None:
    if count != 1:
        raise InputError(
            error(
                f"the model has {count} outputs, and a task has one output and one label",
                "keep one output, or join them with a Concatenate layer and store the labels joined likewise",
            )
        )


def check_output(spec: tf.TensorSpec) -> None:
    if not spec.shape.rank or not spec.shape[1:].is_fully_defined():
        raise InputError(
            error(
                f"the model's output has the shape {spec.shape}, and needs a batch dimension and then fixed sizes",
                "end the model with a Reshape",
            )
        )


def label_refusal(output: tf.TensorSpec, label: tf.TensorSpec, reason: str = "") -> InputError:
    return InputError(
        error(
            f"the label, of shape {label.shape}, does not fit the model's output, of shape {output.shape}"
            + (f": {reason}" if reason else ""),
            "a label has the output's shape, or holds one class index in place of the output's last dimension",
        )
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
