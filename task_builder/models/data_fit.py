"""Checks that what the spec says about tables fits the model."""

import math
from collections.abc import Iterator

from task_builder.diagnostics import Diagnostic, InputError, error, has_errors, warning
from task_builder.diagnostics.wording import quoted
from task_builder.models.model import Model
from task_builder.runtime.data_settings import DataSettings


def class_count(model: Model) -> int:
    """If the model is a classifier. A single output tells two classes apart."""
    shape = model.output_spec.shape
    return max(2, shape[-1] if shape.rank > 1 else 1)


def check_data_fit(model: Model, settings: DataSettings) -> list[Diagnostic]:
    """Returns warnings."""
    found = [*_class_problems(model, len(settings.class_names)), *_column_problems(model, settings)]
    if has_errors(found):
        raise InputError(*found)
    return found


def _class_problems(model: Model, names: int) -> Iterator[Diagnostic]:
    field, classes = "model.class_names", class_count(model)
    if names and model.schema.label.dtype == "string":
        yield error(f"{field} is set, but the model takes its label as text", "remove it", field=field)
    elif names and names != classes:
        # A label's other outputs would only never be right; but a one-hot label must have the output's width.
        is_harmless = names < classes and model.schema.label.shape[-1:] != (classes,)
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
