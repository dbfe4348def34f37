"""Reads and writes a Keras 2 model as a .keras file, an .h5 file or a SavedModel. No graph from a file is run."""

import json
import pathlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from task_builder.compiler.graph.internals import all_layers, keras_metadata, losses_as_given
from task_builder.models import containers, features
from task_builder.models.formats import Format
from task_builder.models.keras.keras2 import folders, lookups, precision
from task_builder.models.keras.keras2.architecture import build_model, standard_architecture, with_ties
from task_builder.models.keras.tracing import KerasSource, finalize_layers
from task_builder.models.losses import known
from task_builder.models.losses.known import CompiledLoss, Loss, compiled_loss
from task_builder.models.saving import Origin
from task_builder.models.sources import KERAS_METADATA
from task_builder.models.vocabularies import task_weights
from task_builder.support.diagnostics import InputError

ARCHITECTURE_FILE = "keras2.json"


def read_configuration(path: pathlib.Path, file_format: Format) -> tuple[Any, Any]:
    """Returns the standard architecture, and the arguments of compile()."""
    if file_format is Format.KERAS2_ARCHIVE:
        config = containers.read_json(path, containers.CONFIG_MEMBER)
        training = config.get("compile_config")
    elif file_format is Format.KERAS2_H5:
        with containers.open_hdf5(path) as file:
            config = json.loads(file.attrs["model_config"])
            training = json.loads(file.attrs.get("training_config", "null"))
    else:
        root = json.loads({node.node_path: node.metadata for node in _saved_metadata(path)}["root"])
        config = {"class_name": root["class_name"], "config": root.get("config", {"name": root["name"]})}
        training = root.get("training_config")
    return standard_architecture(config), training or {}


def _saved_metadata(folder: pathlib.Path) -> Any:
    return keras_metadata((folder / KERAS_METADATA).read_bytes())


def read_keras2(path: pathlib.Path, file_format: Format) -> KerasSource:
    architecture, training = read_configuration(path, file_format)
    # A SavedModel gives ids to unshared layers too, but its checkpoint has nothing for the copy of a shared one.
    if file_format is not Format.KERAS2_SAVED_MODEL:
        architecture = with_ties(architecture)
    try:
        model, layer_folders = _with_weights(architecture, path, file_format)
    except AssertionError:
        architecture = with_ties(architecture)
        model, layer_folders = _with_weights(architecture, path, file_format)
    loss = known.compiled_loss(training.get("loss"), training.get("loss_weights"))
    architecture = lookups.with_vocabularies(architecture, model)
    origin = _origin(file_format, architecture, loss, layer_folders)
    return KerasSource(precision.in_float32(model, architecture), loss, origin)


def _with_weights(
    architecture: Any, path: pathlib.Path, file_format: Format
) -> tuple[tf.keras.Model, list[str | None]]:
    """Also returns the layers' folders, if it is a .keras file."""
    model, layer_folders = build_model(architecture), []
    if not model.built:
        raise features.unknown_inputs_refusal()
    if file_format is Format.KERAS2_ARCHIVE:
        with containers.archived_weights(path) as weights_file, lookups.reading_assets(model, path):
            layer_folders = folders.load_weights(model, weights_file)
    elif file_format is Format.KERAS2_H5:
        containers.check_hdf5(path)
        with containers.aliased(path, "model.h5") as link:
            model.load_weights(str(link))
    else:
        lookups.read_saved_tables(model, path, _saved_metadata(path))
        with containers.saved_variables(path) as prefix:
            model.load_weights(prefix).expect_partial().assert_existing_objects_matched()
    finalize_layers(model)
    return model, layer_folders


def from_object(model: tf.keras.Model) -> KerasSource:
    compiled = model.compiled_loss
    loss = known.compiled_loss(*losses_as_given(compiled)) if compiled else known.CompiledLoss()
    architecture = _architecture_of(model)
    if architecture is None:
        return KerasSource(model, loss, Origin(Format.KERAS2_CUSTOM_OBJECT))
    model = precision.in_float32(model, architecture)
    return KerasSource(model, loss, _origin(Format.KERAS2_OBJECT, architecture, loss))


def _architecture_of(model: tf.keras.Model) -> Any | None:
    """Returns None if the model could not be built again without the user's code."""
    if not all(type(layer).__module__.startswith("keras.") for layer in all_layers(model)):
        return None
    try:
        return with_ties(standard_architecture(lookups.with_vocabularies(json.loads(model.to_json()), model)))
    except (InputError, NotImplementedError, TypeError, ValueError):
        return None


def _origin(
    file_format: Format, architecture: Any, loss: known.CompiledLoss, layer_folders: Sequence[str | None] = ()
) -> Origin:
    stored = {"architecture": architecture, "compile": loss.stored()}
    if layer_folders:
        stored["folders"] = layer_folders
    content = json.dumps(stored, default=lambda value: tf.constant(value).numpy().tolist())
    return Origin(
        file_format, {ARCHITECTURE_FILE: content.encode()}, tuple(precision.policy_warnings(architecture))
    )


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
            raise InputError.of(
                "Keras does not build this model again with the same weights",
                "export to .npz, and assign the arrays to the model's own weights",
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
    if "folders" in stored:
        folders.rename_folders(output, model, stored["folders"])


def _compiled_loss(stored: Mapping[str, Any]) -> CompiledLoss | None:
    if single := stored.get("loss"):  # As bundles of the first release hold it.
        weights = None if single["weight"] == 1 else [single["weight"]]
        return CompiledLoss(Loss(single["name"], single["options"]), weights)
    arguments = stored.get("compile")
    return arguments and compiled_loss(arguments["loss"], arguments["loss_weights"])
