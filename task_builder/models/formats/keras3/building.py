"""Builds the Keras 2 twin of a Keras 3 model, and finds each of its weights in the weights file."""

import collections
import pathlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from task_builder.diagnostics import InputError, error
from task_builder.models.failures import custom_code_refusal
from task_builder.models.formats.keras3 import layers, lookups, operations, values, wiring
from task_builder.models.formats.keras3.adapters import Adapted
from task_builder.models.formats.keras3.releases import Release
from task_builder.models.formats.keras3.twin import Twin
from task_builder.models.formats.keras3.wiring import Item

_MODELS = {"Functional": wiring.functional, "Sequential": wiring.sequential}


class Builder:
    def __init__(
        self, entries: Mapping[str, Any], read_asset: Callable[[str], bytes | None], release: Release
    ) -> None:
        """Takes the entries of the weights file, and the release that saved it."""
        self._release = release
        self._entries = entries
        self._read_asset = read_asset
        self._folders = {
            str(folder) for name in entries for folder in (name, *pathlib.PurePosixPath(name).parents)
        }
        self.assets: dict[str, bytes] = {}  # Those that the layers use, by their names in the archive.
        self._members: list[Any] = []
        self._made: dict[tuple[str, str], Any] = {}
        self._homes: list[tuple[Any, str]] = []

    def build(self, item: Item) -> Twin:
        if item["class_name"] not in _MODELS or not values.is_from_keras(item):
            name = item["config"].get("name", item["class_name"])
            raise custom_code_refusal(name, f"is of the custom class {item['class_name']!r}")
        # The flag of a model inside it does not count, only that of each layer.
        if not item["config"].get("trainable", True):
            raise InputError(
                error(
                    "the model has no trainable weights: it is frozen as a whole, so Keras 3 trains none of its layers",
                    "set model.trainable = True, and then freeze the layers that are to stay as they are",
                )
            )
        return Twin(self._network(item, ""), self._members, self._release)

    def weight_paths(self) -> dict[str, tf.Variable]:
        return {
            path: weight for layer, folder in self._homes for path, weight in self._weights_in(layer, folder)
        }

    def _weights_in(self, layer: Any, folder: str) -> Iterator[tuple[str, tf.Variable]]:
        parts = layers.LAYERS.get(type(layer).__name__, layers.LayerRule()).parts
        for part in parts:
            # Early releases of Keras 3 used the private name.
            name = f"_{part}" if f"{folder}/_{part}" in self._folders else part
            yield from self._weights_in(getattr(layer, part), f"{folder}/{name}")
        if not parts:
            stored = layer.stored_weights if isinstance(layer, Adapted) else layer.weights
            yield from ((f"{folder}/vars/{index}", weight) for index, weight in enumerate(stored))

    def _network(self, item: Item, folder: str) -> wiring.Network:
        seen: collections.Counter[str] = collections.Counter()
        members = []
        for member in item["config"]["layers"]:
            if operations.is_operation(member):
                members.append(operations.make_operation(member))
                continue
            # The file names a layer by its class and its place among the layers of that class.
            kind = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", member["class_name"]).lower()
            home = f"{folder}layers/{kind}" + (f"_{seen[kind]}" if seen[kind] else "")
            seen[kind] += 1
            members.append(self._member(member, home))
        return _MODELS[item["class_name"]](item, members)

    def _member(self, item: Item, folder: str) -> Any:
        key = item["class_name"], item["config"].get("name")
        if key[0] == "InputLayer":
            return wiring.read_input(item["config"])
        if folder not in self._folders and key in self._made:
            return self._made[key]  # Shared with another model, and stored only where it first appears.
        member: Any
        if key[0] in _MODELS and values.is_from_keras(item):
            member = self._network(item, f"{folder}/")
        elif key[0] in layers.LOOKUPS and values.is_from_keras(item):
            member = layers.make_layer(item, self._release, **self._vocabulary(item, folder))
            self._members.append(member)
        else:
            member = layers.make_layer(item, self._release)
            self._members.append(member)
            self._homes.append((member, folder))
        self._made[key] = member
        return member

    def _vocabulary(self, item: Item, folder: str) -> dict[str, Any]:
        names = [f"assets/{folder}/{name}" for name in lookups.ASSETS]
        self.assets |= {name: asset for name in names if (asset := self._read_asset(name)) is not None}
        idf_weights = self._entries.get(f"{folder}/{lookups.IDF_WEIGHTS}")
        return lookups.vocabulary_options(
            item["class_name"],
            values.decode(item["config"]),
            self.assets.get(names[0]),
            None if idf_weights is None else idf_weights[()],
        )
