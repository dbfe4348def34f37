"""Checks that what the spec says about tables fits the model."""

import math
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from task_builder.models.model import Model
from task_builder.models.scoring import Output
from task_builder.runtime.data_settings import DataSettings
from task_builder.runtime.raw_columns import FIRST_WORD, NUMBER, WORD_IDS
from task_builder.runtime.round.runner import session_config
from task_builder.support.diagnostics import (
    Diagnostic,
    InputError,
    error,
    first_few,
    has_errors,
    quoted,
    warning,
)


def check_data_fit(model: Model, settings: DataSettings) -> list[Diagnostic]:
    """Returns warnings."""
    found = [
        *_label_problems(model, settings),
        *_column_problems(model, settings),
        *_raw_problems(model, settings),
    ]
    if has_errors(found):
        raise InputError(*found)
    return found


def _label_problems(model: Model, settings: DataSettings) -> Iterator[Diagnostic]:
    if len(model.outputs) > 1:
        for field, value in (
            ("model.class_names", settings.class_names),
            ("data.label_column", settings.label_column),
        ):
            if value:
                way_out = 'move it into model { outputs { name: "NAME" } }, with that output\'s name'
                yield error(
                    f"{field} does not say which of the model's outputs it is for", way_out, field=field
                )
                return
    for output in model.outputs:
        column = settings.of_label(output.label.name)
        block = column.field.rpartition(".")[0] if output.name in settings.outputs else "model"
        yield from _class_problems(output, len(column.class_names), f"{block}.class_names")


def _class_problems(output: Output, names: int, field: str) -> Iterator[Diagnostic]:
    classes = output.class_count
    if names and output.label.dtype == "string":
        yield error(f"{field} is set, but the model takes its label as text", "remove it", field=field)
    elif names and names != classes and output.loss_name != "circle":  # Its output is an embedding.
        # A label's other outputs would only never be right; but a one-hot label must have the output's width.
        is_harmless = names < classes and output.label.shape[-1:] != (classes,)
        message = f"{field} has {names} names, but the model's output tells {classes} classes apart"
        yield (warning if is_harmless else error)(message, "give one name for each class", field=field)


def _column_problems(model: Model, settings: DataSettings) -> Iterator[Diagnostic]:
    inputs, field = model.schema.inputs, "data.input_columns"
    if (count := len(settings.input_columns)) and len(inputs) != 1:
        message = f"{field} is for a model with one input, and this one has {len(inputs)}"
        yield error(message, "remove it: each input reads the column of its own name", field=field)
    elif count > 1 and count != (size := math.prod(inputs[0].shape)):
        message = f"{field} names {count} columns, but the model's input takes {size} values"
        yield error(message, "name a column for each value, or one column of lists", field=field)
    field = "data.ignore_columns"
    for feature in inputs:
        if feature.name in settings.ignore_columns and math.prod(feature.shape) == 1 and not count:
            message = f"{field} has {quoted(feature.name)}, which is one of the model's inputs"
            yield error(message, "take it out of the list, or out of the model", field=field)


def _raw_problems(model: Model, settings: DataSettings) -> Iterator[Diagnostic]:
    if not ((columns := settings.columns) and model.outputs):
        return
    (first, *others), width, field = model.schema.inputs, sum(each.width for each in columns), "data.columns"
    needs_floats = any(each.kind == NUMBER for each in columns)
    if others or first.dtype not in ("float32", "float64", *(() if needs_floats else ("int32", "int64"))):
        found = f"has {len(others) + 1} inputs" if others else f"takes {first.dtype}"
        help = f"give it one input, of {width} {'float32' if needs_floats else 'float32 or int32'} values"
        yield error(f"{field} make one vector, but the model {found}", help, field=field)
    elif width != (size := math.prod(first.shape)):
        parts = first_few([f"{each.width} for {quoted(each.name)}" for each in columns])
        help = (
            f"give the model an input of {width} values. A number takes 2, a category 2 more than its categories "
            "or max_categories, and text its sequence_length"
        )
        yield error(f"{field} make {width} values ({parts}), but the model takes {size}", help, field=field)
    elif model.lookups or model.fitted_parts:
        message = f"{field} prepare the input, and so does the model, with {first_few(model.fitted_parts)}"
        yield error(message, "take that out of the model, or use data.input_columns", field=field)
    else:
        yield from _word_problems(model, settings)


def _word_problems(model: Model, settings: DataSettings) -> Iterator[Diagnostic]:
    texts, field = [each for each in settings.columns if each.kind == WORD_IDS], "data.columns"
    if not texts:
        return
    ids = FIRST_WORD + max(len(each.tokens) for each in texts)
    found = f"the vocabulary makes {ids:,} ids, with those for padding, an unknown word and the start"
    for text in (each for each in texts if each.starts):
        output = model.outputs[0]
        if len(model.outputs) > 1 or output.label.shape != (text.length,) or output.class_count < ids:
            help = f"give it one output of shape ({text.length}, {ids}) or wider, and a sparse loss"
            yield error(f"{found}, and the model does not predict one at each word", help, field=field)
            return
        if not output.has_padding:
            help = "add model { ignore_class: 0 }"
            yield error("the padding after a row's last word would be learnt as a label", help, field=field)
    highest = [
        np.full(each.width, FIRST_WORD + len(each.tokens) - 1 if each in texts else 0)
        for each in settings.columns
    ]
    row = model.schema.inputs[0]
    values = np.hstack(highest).reshape(1, *row.shape).astype(row.dtype)
    try:
        with tf.Graph().as_default(), tf.compat.v1.Session(config=session_config()) as session:
            x = tf.nest.pack_sequence_as(model.batch_spec[0], [tf.constant(values)])
            session.run(model.forward(model.trainable, model.non_trainable, x, False).outputs)
    except tf.errors.InvalidArgumentError:
        yield error(
            f"{found}, and the model cannot take the last",
            f"give its Embedding {ids:,} rows or more",
            field=field,
        )
