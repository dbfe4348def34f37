"""Writes a bundle's Keras 2 model with other weights."""

import json
import pathlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from task_builder.diagnostics import InputError, error
from task_builder.models.formats.keras2.architecture import build_model, standard_architecture
from task_builder.models.formats.keras2.reading import ARCHITECTURE_FILE
from task_builder.models.keras_model import finalize_layers
from task_builder.models.losses import CompiledLoss, Loss, compiled_loss
from task_builder.models.vocabularies import task_weights


def write_keras2(
    folder: pathlib.Path,
    trainable: Sequence[np.ndarray],
    non_trainable: Sequence[np.ndarray],
    output: pathlib.Path,
) -> None:
    """Keras chooses the format by the output's extension."""
    stored = json.loads((folder / ARCHITECTURE_FILE).read_bytes())
    model = build_model(standard_architecture(stored["architecture"]))
    for variables, values in zip(task_weights(model), (trainable, non_trainable), strict=True):
        if [tuple(variable.shape) for variable in variables] != [value.shape for value in values]:
            raise InputError(
                error(
                    "Keras does not build this model again with the same weights",
                    "export to .npz, and assign the arrays to the model's own weights",
                )
            )
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
    finalize_layers(model)
    if compiled := _compiled_loss(stored):
        losses = tf.nest.map_structure(lambda loss: loss and loss.to_keras(), compiled.losses)
        model.compile(loss=losses, loss_weights=compiled.weights)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Keras advises against .h5, which is the user's own choice.
        model.save(str(output))


def _compiled_loss(stored: Mapping[str, Any]) -> CompiledLoss | None:
    if single := stored.get("loss"):  # As bundles of the first release hold it.
        weights = None if single["weight"] == 1 else [single["weight"]]
        return CompiledLoss(Loss(single["name"], single["options"]), weights)
    arguments = stored.get("compile")
    return arguments and compiled_loss(arguments["loss"], arguments["loss_weights"])
