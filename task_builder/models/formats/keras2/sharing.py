"""Layers that several inner models share. Keras writes such a layer once for each, and reads it back as several."""

import copy
import types
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

TIE = "tie"  # Our own key in a layer's entry. Entries with the same value are one layer.


def _entries(model: Any) -> Iterator[dict[str, Any]]:
    for entry in model["config"].get("layers", ()):
        yield entry
        yield from _entries(entry)


def with_ties(architecture: Any) -> Any:
    """Marks the shared layers. Keras gives an id to each copy of one, except sometimes the first."""
    tied = copy.deepcopy(architecture)
    firsts: dict[tuple[str, str], Any] = {}
    for index, entry in enumerate(_entries(tied)):
        first = firsts.setdefault((entry["class_name"], entry["config"].get("name")), entry)
        shared_id = entry.get("shared_object_id")
        is_copy = shared_id is not None and first.get("shared_object_id") in (None, shared_id)
        if is_copy and first is not entry and entry["class_name"] != "InputLayer":
            entry[TIE] = first.setdefault(TIE, index)
    return tied


def deserialize_with_ties(architecture: Any) -> Any:
    """Changes its argument."""
    originals: dict[int, Any] = {}
    made: dict[int, Any] = {}
    for entry in list(_entries(architecture)):
        if TIE in entry:
            originals.setdefault(entry[TIE], {key: entry[key] for key in ("class_name", "config")})
            entry.update({"class_name": TIE, "config": {TIE: entry[TIE]}})
            entry.pop("shared_object_id", None)

    def from_config(config: Any) -> Any:
        if config[TIE] not in made:
            made[config[TIE]] = deserialize(originals[config[TIE]])
        return made[config[TIE]]

    def deserialize(entry: Any) -> Any:
        return tf.keras.layers.deserialize(entry, {TIE: types.SimpleNamespace(from_config=from_config)}, True)

    return deserialize(architecture)
