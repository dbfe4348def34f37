"""Reads a Keras 3 .keras file, and writes it again with other weights."""

import functools
import json
import pathlib
import shutil
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import h5py
import numpy as np
import tensorflow as tf

from task_builder.models import containers, weights
from task_builder.models.formats import Format
from task_builder.models.keras.keras2.precision import policy_warnings
from task_builder.models.keras.keras3.adapters import adapted_layers
from task_builder.models.keras.keras3.building import IDF_WEIGHTS, Builder, stored_value, weight_positions
from task_builder.models.keras.keras3.values import release_of
from task_builder.models.keras.tracing import KerasSource, finalize_layers
from task_builder.models.losses import known
from task_builder.models.saving import Origin

_KEPT_MEMBERS = (containers.METADATA_MEMBER, containers.CONFIG_MEMBER)
_LAYOUT_FILE = "keras3/layout.json"


def read_keras3(path: pathlib.Path) -> KerasSource:
    members = {name: containers.read_member(path, name) for name in _KEPT_MEMBERS}
    config = json.loads(members[containers.CONFIG_MEMBER])
    release = release_of(json.loads(members[containers.METADATA_MEMBER])["keras_version"])
    with containers.archived_weights(path) as weights_file, containers.open_hdf5(weights_file) as file:
        entries: dict[str, Any] = {}
        # On Windows, some releases wrote backslashes into the names.
        file.visititems(lambda name, entry: entries.update({name.replace("\\", "/"): entry}))
        builder = Builder(entries, functools.partial(_read_asset, path), release)
        with weights.blank_variables():
            model = builder.build(config)
            warnings = model.make_weights()
        variables = builder.weight_paths()
        _assign(variables, entries)
        layout = _layout(model, variables, entries)
    finalize_layers(model)
    training = config.get("compile_config") or {}
    files = {f"keras3/{name}": content for name, content in (members | builder.assets).items()} | {
        _LAYOUT_FILE: json.dumps(layout).encode()
    }
    warnings += policy_warnings(config)
    loss = known.compiled_loss(training.get("loss"), training.get("loss_weights"))
    return KerasSource(model, loss, Origin(Format.KERAS3_ARCHIVE, files, tuple(warnings)))


def _read_asset(archive: pathlib.Path, name: str) -> bytes | None:
    try:
        return containers.read_member(archive, name)
    except (FileNotFoundError, KeyError):
        return None


def _assign(variables: Mapping[str, tf.Variable], entries: Mapping[str, Any]) -> None:
    stored = {
        name
        for name, entry in entries.items()
        if isinstance(entry, h5py.Dataset) and name.startswith("layers/") and not name.endswith(IDF_WEIGHTS)
    }
    if missing := sorted(variables.keys() - stored):
        raise ValueError(f"its weights file lacks {missing[0]!r}")
    if unused := sorted(stored - variables.keys()):
        raise ValueError(f"its weights file has {unused[0]!r}, which no layer uses")
    for name, variable in variables.items():
        variable.assign(stored_value(name, entries[name], variable))


def _layout(
    model: tf.keras.Model, variables: Mapping[str, tf.Variable], entries: Mapping[str, Any]
) -> dict[str, Any]:
    """Describes the weights file without its arrays, so that a bundle holds the weights only once."""
    positions = weight_positions(model)
    adapted = {id(layer.frozen_matrix): layer for layer in adapted_layers(model)}
    layout: dict[str, Any] = {}
    for name, entry in entries.items():
        if isinstance(entry, h5py.Group):
            layout[name] = {
                "attributes": {key: value for key, value in entry.attrs.items() if isinstance(value, str)}
            }
        elif name in variables:
            layout[name] = {"dtype": entry.dtype.str, "weight": positions[id(variables[name])]}
            if layer := adapted.get(id(variables[name])):
                pair = [positions[id(layer.adapter_a)], positions[id(layer.adapter_b)]]
                layout[name] |= {"adapters": pair, "scale": layer.lora_scale}
        elif name.endswith(IDF_WEIGHTS):
            layout[name] = {"dtype": entry.dtype.str, "shape": entry.shape, "fill": entry[()].tolist()}
        else:
            # The optimizer starts afresh: its steps and moments are zero, and its learning rate is kept.
            is_rate = name == "optimizer/vars/1" and entry.shape == () and entry.dtype.kind == "f"
            layout[name] = {
                "dtype": entry.dtype.str,
                "shape": entry.shape,
                "fill": float(entry[()]) if is_rate else 0,
            }
    return layout


def write_keras3(
    folder: pathlib.Path,
    trainable: Sequence[np.ndarray],
    non_trainable: Sequence[np.ndarray],
    output: pathlib.Path,
) -> None:
    arrays = [*trainable, *non_trainable]
    with tempfile.TemporaryFile(dir=output.parent) as weights_file:
        with h5py.File(weights_file, "w") as file:
            for name, entry in json.loads((folder / _LAYOUT_FILE).read_bytes()).items():
                if "attributes" in entry:
                    file.require_group(name).attrs.update(entry["attributes"])
                elif "adapters" in entry:
                    first, second = (arrays[position] for position in entry["adapters"])
                    file[name] = (arrays[entry["weight"]] + entry["scale"] * (first @ second)).astype(
                        entry["dtype"]
                    )
                elif "weight" in entry:
                    file[name] = arrays[entry["weight"]].astype(entry["dtype"])
                else:
                    file[name] = np.full(entry["shape"], entry["fill"], entry["dtype"])
        weights_file.seek(0)
        with zipfile.ZipFile(output, "w") as archive:
            kept = folder / "keras3"
            assets = sorted(path.relative_to(kept).as_posix() for path in kept.glob("assets/**/*.txt"))
            for name in (*_KEPT_MEMBERS, *assets):
                archive.writestr(zipfile.ZipInfo(name), (kept / name).read_bytes())
            with archive.open(zipfile.ZipInfo(containers.WEIGHTS_MEMBER), "w", force_zip64=True) as member:
                shutil.copyfileobj(weights_file, member)
