"""Loads a model from any of the sources that a task can be built from."""

import dataclasses
import os
import pathlib
from typing import Any

import tensorflow as tf

from task_builder.models import failures, sources
from task_builder.models.formats import FORMATS, Format, named
from task_builder.models.functional.saved import read_functional_model
from task_builder.models.functional.tracing import from_functional, trace_functional_model
from task_builder.models.keras.keras2.files import from_object, read_keras2
from task_builder.models.keras.keras3.adapters import prepare_adapters
from task_builder.models.keras.keras3.archive import read_keras3
from task_builder.models.keras.keras3.h5 import read_keras3_h5
from task_builder.models.keras.tracing import KerasSource, from_keras
from task_builder.models.model import Model
from task_builder.spec.task import ModelSettings
from task_builder.support.diagnostics import InputError


def load_model(source: Any, settings: ModelSettings, *, unroll: bool = True) -> Model:
    """Takes a path, a tf.keras.Model or a TFF FunctionalModel. Runs no code from a file, and changes no object.

    `unroll` says whether Keras's recurrent layers are traced step by step, or as loops.
    """
    if not isinstance(source, str | os.PathLike):
        with failures.explained(
            None, "the model cannot be traced", "check that it runs inside a tf.function"
        ):
            return _load_object(source, settings, unroll)
    path = pathlib.Path(source)
    with failures.reading(path):
        file_format = sources.identify(path)
        model = named(FORMATS[file_format].load)(path, file_format, settings, unroll)
    return dataclasses.replace(
        model, warnings=tuple(failures.located(found, path) for found in model.warnings)
    )


def load_functional(path: pathlib.Path, _: Format, settings: ModelSettings, unroll: bool) -> Model:
    return from_functional(read_functional_model(path), settings)


def load_keras(path: pathlib.Path, file_format: Format, settings: ModelSettings, unroll: bool) -> Model:
    return _from_keras(read_keras(path, file_format), settings, unroll)


def _from_keras(source: KerasSource, settings: ModelSettings, unroll: bool) -> Model:
    warnings = prepare_adapters(source.model, initialize=settings.initialize_adapters)
    model = from_keras(source, settings, unroll=unroll)
    return dataclasses.replace(model, warnings=(*model.warnings, *warnings))


def read_keras(path: pathlib.Path, file_format: Format) -> KerasSource:
    if file_format is Format.KERAS3_H5:
        return read_keras3_h5(path)
    return read_keras3(path) if file_format is Format.KERAS3_ARCHIVE else read_keras2(path, file_format)


def _load_object(source: Any, settings: ModelSettings, unroll: bool) -> Model:
    if isinstance(source, tf.keras.Model):
        return _from_keras(from_object(source), settings, unroll)
    if all(hasattr(source, name) for name in ("initial_weights", "input_spec", "predict_on_batch", "loss")):
        return from_functional(trace_functional_model(source), settings)
    raise InputError.of(
        f"the model is a {type(source).__module__}.{type(source).__qualname__}",
        "pass a path, a tf.keras.Model, a torch.nn.Module or a tff.learning.models.FunctionalModel",
    )
