"""Checks that what the spec says about tables fits the model."""

import math
from collections.abc import Iterator

from task_builder.models.model import Model
from task_builder.models.scoring import Output
from task_builder.runtime.data_settings import DataSettings
from task_builder.support.diagnostics import Diagnostic, InputError, error, has_errors, quoted, warning


def check_data_fit(model: Model, settings: DataSettings) -> list[Diagnostic]:
    """Returns warnings."""
    found = [*_label_problems(model, settings), *_column_problems(model, settings)]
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
