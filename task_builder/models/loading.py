"""Loads a model from any of the sources that a task can be built from."""

import dataclasses
import os
import pathlib
from typing import Any

import tensorflow as tf

from task_builder.diagnostics import InputError, error
from task_builder.frontend.task import ModelSettings
from task_builder.models import failures
from task_builder.models.formats import sources
from task_builder.models.formats.functional_model import from_functional, trace_functional_model
from task_builder.models.formats.keras2.reading import from_object, read_keras2
from task_builder.models.formats.keras3.archive import read_keras3
from task_builder.models.formats.saved_functional_model import read_functional_model
from task_builder.models.keras_model import from_keras
from task_builder.models.model import Model
from task_builder.models.saving import Format


def load_model(source: Any, settings: ModelSettings) -> Model:
    """Takes a path, a tf.keras.Model or a TFF FunctionalModel. Runs no code from a file, and changes no object."""
    if not isinstance(source, str | os.PathLike):
        with failures.explained(
            None, "the model cannot be traced", "check that it runs inside a tf.function"
        ):
            return _load_object(source, settings)
    path = pathlib.Path(source)
    with failures.reading(path):
        model = _load_file(path, settings)
    return dataclasses.replace(
        model, warnings=tuple(failures.located(found, path) for found in model.warnings)
    )


def _load_file(path: pathlib.Path, settings: ModelSettings) -> Model:
    match file_format := sources.identify(path):
        case Format.FUNCTIONAL:
            return from_functional(read_functional_model(path), settings)
        case Format.KERAS3_ARCHIVE:
            return from_keras(read_keras3(path), settings)
        case _:
            return from_keras(read_keras2(path, file_format), settings)


def _load_object(source: Any, settings: ModelSettings) -> Model:
    if isinstance(source, tf.keras.Model):
        return from_keras(from_object(source), settings)
    if all(hasattr(source, name) for name in ("initial_weights", "input_spec", "predict_on_batch", "loss")):
        return from_functional(trace_functional_model(source), settings)
    raise InputError(
        error(
            f"the model is a {type(source).__module__}.{type(source).__qualname__}",
            "pass a path, a tf.keras.Model or a tff.learning.models.FunctionalModel",
        )
    )
