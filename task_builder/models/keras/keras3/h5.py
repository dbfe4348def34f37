"""Reads a Keras 3 .h5 file, and writes it again with other weights.

It has the configuration of a .keras file without the modules, and one list of weights for each outermost layer.
"""

import json
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import h5py
import numpy as np
import tensorflow as tf

from task_builder.models import containers, weights
from task_builder.models.formats import Format
from task_builder.models.keras.keras2.precision import policy_warnings
from task_builder.models.keras.keras3 import values
from task_builder.models.keras.keras3.adapters import adapted_layers
from task_builder.models.keras.keras3.building import Builder, stored_value, weight_positions
from task_builder.models.keras.tracing import KerasSource, finalize_layers
from task_builder.models.losses import known
from task_builder.models.saving import Origin
from task_builder.support.diagnostics import InputError

_LAYOUT_FILE = "keras3/h5_layout.json"
_WEIGHTS = "model_weights"
_AS_AN_ARCHIVE = 'save the model with model.save("model.keras")'


def read_keras3_h5(path: pathlib.Path) -> KerasSource:
    containers.check_hdf5(path)
    with containers.open_hdf5(path) as file:
        attributes = _attributes(file)
        config = _with_modules(json.loads(attributes["model_config"]))
        builder = Builder({}, lambda name: None, values.release_of(attributes["keras_version"]))
        with weights.blank_variables():
            model = builder.build(config)
            warnings = model.make_weights()
        if adapted := adapted_layers(model):
            found = f"the layer {adapted[0].name!r} has LoRA adapters, which cannot be read from an .h5 file"
            raise InputError.of(found, _AS_AN_ARCHIVE)
        variables = dict(_weight_paths(file, config, builder))
        _assign(file, variables)
        layout = _layout(file, model, variables)
    finalize_layers(model)
    training = json.loads(attributes.get("training_config", "{}"))
    loss = known.compiled_loss(training.get("loss"), training.get("loss_weights"))
    files = {_LAYOUT_FILE: json.dumps(layout).encode()}
    return KerasSource(model, loss, Origin(Format.KERAS3_H5, files, (*warnings, *policy_warnings(config))))


def _attributes(group: h5py.Group) -> dict[str, Any]:
    """Each is a text or a list of texts."""

    def text(value: Any) -> str:
        return value.decode() if isinstance(value, bytes) else str(value)

    return {
        key: [text(each) for each in value] if isinstance(value, np.ndarray) else text(value)
        for key, value in group.attrs.items()
    }


def _with_modules(item: Any) -> Any:
    """Keras takes a class without a module for its own. Only layers have `trainable`, and operations do not."""
    if isinstance(item, list):
        return [_with_modules(value) for value in item]
    if not isinstance(item, dict):
        return item
    item = {key: _with_modules(value) for key, value in item.items()}
    if "class_name" not in item or "module" in item:
        return item
    is_operation = bool(item.get("inbound_nodes")) and "trainable" not in item["config"]
    return item | {"module": "keras.ops" if is_operation else "keras"}


def _weight_paths(
    file: h5py.File, config: Mapping[str, Any], builder: Builder
) -> Iterator[tuple[str, tf.Variable]]:
    for item in config["config"]["layers"]:
        name = item["config"].get("name")
        if not (listed := builder.weights_of(item)):
            continue
        if item["config"].get("trainable", True):
            listed.sort(key=lambda pair: not pair[1])  # The trainable ones come first.
        stored = _attributes(file[_WEIGHTS][name])["weight_names"]
        if len(stored) != len(listed):
            raise ValueError(
                f"it has {len(stored)} weights for the layer {name!r}, which needs {len(listed)}"
            )
        for path, (weight, _) in zip(stored, listed, strict=True):
            yield f"{_WEIGHTS}/{name}/{path}", weight


def _assign(file: h5py.File, variables: Mapping[str, tf.Variable]) -> None:
    first_paths: dict[int, str] = {}
    for path, variable in variables.items():
        value = stored_value(path, file[path], variable)
        # Only its name shows that a layer is shared between inner models.
        first = first_paths.setdefault(id(variable), path)
        if first != path and not np.array_equal(variable.numpy(), value):
            raise InputError.of(
                f"{first!r} and {path!r} belong to different layers with one name, "
                "which an .h5 file does not tell from a shared layer",
                _AS_AN_ARCHIVE,
            )
        variable.assign(value)


def _layout(file: h5py.File, model: tf.keras.Model, variables: Mapping[str, tf.Variable]) -> dict[str, Any]:
    """The file without its arrays. The optimizer's are left out, so that it starts afresh."""
    positions = weight_positions(model)
    groups = ["/", _WEIGHTS, *(f"{_WEIGHTS}/{name}" for name in file[_WEIGHTS])]
    return {
        "attributes": {name: _attributes(file[name]) for name in groups},
        "weights": {
            path: {"dtype": file[path].dtype.str, "weight": positions[id(variable)]}
            for path, variable in variables.items()
        },
    }


def write_keras3_h5(
    folder: pathlib.Path,
    trainable: Sequence[np.ndarray],
    non_trainable: Sequence[np.ndarray],
    output: pathlib.Path,
) -> None:
    layout, arrays = json.loads((folder / _LAYOUT_FILE).read_bytes()), [*trainable, *non_trainable]
    with h5py.File(output, "w", locking=False) as file:
        for name, attributes in layout["attributes"].items():
            file.require_group(name).attrs.update(attributes)
        for path, entry in layout["weights"].items():
            file[path] = arrays[entry["weight"]].astype(entry["dtype"])
