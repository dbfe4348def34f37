"""Loads a model from any of the sources that a task can be built from."""

import pathlib
from typing import Any

import tensorflow as tf

from task_builder.models import functional_model, keras_model, losses, saved_functional_model
from task_builder.models.model import Model
from task_builder.models.saving import Format, Origin
from task_builder.task import ModelSettings


def load_model(source: Any, settings: ModelSettings) -> Model:
    if isinstance(source, pathlib.Path):
        return functional_model.from_functional(
            saved_functional_model.read_functional_model(source), settings
        )
    if isinstance(source, tf.keras.Model):
        compiled = losses.compiled_loss(getattr(source, "loss", None))
        return keras_model.from_keras(source, compiled, settings, Origin(Format.KERAS2_CUSTOM_OBJECT))
    return functional_model.from_functional(functional_model.trace_functional_model(source), settings)
