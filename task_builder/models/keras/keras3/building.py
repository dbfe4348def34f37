"""Builds the Keras 2 twin of a Keras 3 model, and finds each of its weights in the weights file."""

import collections
import itertools
import json
import pathlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from task_builder.compiler.graph.internals import FuncGraph, clear_losses, set_keras_mask
from task_builder.models.containers import vocabulary_lines, vocabulary_refusal
from task_builder.models.failures import custom_code_refusal
from task_builder.models.keras.keras3 import layers, operations, values, wiring
from task_builder.models.keras.keras3.adapters import Adapted
from task_builder.models.keras.keras3.layers import scope_name
from task_builder.models.keras.keras3.running import Run, Value
from task_builder.models.keras.keras3.values import Release
from task_builder.models.keras.keras3.wiring import Item, Network
from task_builder.models.vocabularies import task_weights
from task_builder.support.diagnostics import Diagnostic, InputError

_MODELS = {"Functional": wiring.functional, "Sequential": wiring.sequential}
IDF_WEIGHTS = "vars/idf_weights"
# Under the layer's folder. TextVectorization writes both, and reads both.
ASSETS = ("vocabulary.txt", "_lookup_layer/vocabulary.txt")


class Twin(tf.keras.Model):
    """Has the attributes of a functional model, with Keras 3's output names, and Keras 3's masks on its outputs."""

    def __init__(self, network: Network, members: Sequence[Any], release: Release) -> None:
        """members are the layers at every depth, in the order of Keras 3's weights."""
        super().__init__(name=scope_name(network.name), autocast=False)
        self.network, self.members, self.release = network, list(members), release
        declared = tf.nest.flatten(network.inputs)
        self.inputs = [tf.TensorSpec(each.shape, each.dtype) for each in declared]
        self.input_names = [scope_name(each.name) for each in declared]
        self.output_names = [tensor.layer for tensor in tf.nest.flatten(network.outputs)]

    def make_weights(self) -> list[Diagnostic]:
        """Builds the layers by tracing them once. Returns warnings of what the model does against expectation."""
        run = Run(self.release, training=False)
        with FuncGraph("twin").as_default():
            inputs = [tf.compat.v1.placeholder(spec.dtype, spec.shape) for spec in self.inputs]
            outputs = tf.nest.flatten(run.outputs(self.network, inputs))
        clear_losses(self)
        self.outputs = [tf.TensorSpec(value.tensor.shape, value.tensor.dtype) for value in outputs]
        self.built = True
        return list(dict.fromkeys(run.warnings))

    @property
    def input(self) -> Any:
        return tf.nest.pack_sequence_as(self.network.inputs, list(self.inputs))

    @property
    def output(self) -> Any:
        return tf.nest.pack_sequence_as(self.network.outputs, list(self.outputs))

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs: Any, training: bool | None = None) -> Any:
        outputs = Run(self.release, training=bool(training)).outputs(self.network, inputs)
        return tf.nest.map_structure(_with_mask, outputs)


def _with_mask(value: Value) -> tf.Tensor:
    tensor = tf.identity(value.tensor)
    set_keras_mask(tensor, None if value.mask is None else tf.cast(value.mask, tf.bool))
    return tensor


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
        self._made: dict[str, Any] = {}
        self._homes: list[tuple[Any, str]] = []

    def build(self, item: Item) -> Twin:
        if item["class_name"] not in _MODELS or not values.is_from_keras(item):
            name = item["config"].get("name", item["class_name"])
            raise custom_code_refusal(name, f"is of the custom class {item['class_name']!r}")
        # The flag of a model inside it does not count, only that of each layer.
        if not item["config"].get("trainable", True):
            raise InputError.of(
                "the model has no trainable weights: it is frozen as a whole, so Keras 3 trains none of its layers",
                "set model.trainable = True, and then freeze the layers that are to stay as they are",
            )
        return Twin(self._network(item, ""), self._members, self._release)

    def weight_paths(self) -> dict[str, tf.Variable]:
        return {
            path: weight for layer, folder in self._homes for path, weight in self._weights_in(layer, folder)
        }

    def weights_of(self, item: Item) -> list[tuple[tf.Variable, bool]]:
        """Those of a built member of the model, in Keras 3's order, each with whether it is trainable."""
        inner = _stepped_model(item) or item
        if inner["class_name"] in _MODELS:
            found = {id(w): (w, t) for each in inner["config"]["layers"] for w, t in self.weights_of(each)}
            return list(found.values())
        if item["class_name"] in ("InputLayer", *layers.LOOKUPS) or operations.is_operation(item):
            return []
        layer = self._made[_identity(item)]
        trainable = set(map(id, layer.trainable_weights))
        return [(weight, id(weight) in trainable) for _, weight in self._weights_in(layer, "")]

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
        kind, key = item["class_name"], _identity(item)
        if kind == "InputLayer":
            return wiring.read_input(item["config"])
        if folder not in self._folders and key in self._made:
            return self._made[key]  # Shared with another model, and stored only where it first appears.
        member: Any
        if kind in _MODELS and values.is_from_keras(item):
            member = self._network(item, f"{folder}/")
        elif inner := _stepped_model(item):
            _refuse_activity_losses(item)
            member = self._member(inner, f"{folder}/layer")
        elif kind in layers.LOOKUPS and values.is_from_keras(item):
            member = layers.make_layer(item, self._release, **self._vocabulary(item, folder))
            self._members.append(member)
        else:
            member = layers.make_layer(item, self._release)
            self._members.append(member)
            self._homes.append((member, folder))
        self._made[key] = member
        return member

    def _vocabulary(self, item: Item, folder: str) -> dict[str, Any]:
        names = [f"assets/{folder}/{name}" for name in ASSETS]
        self.assets |= {name: asset for name in names if (asset := self._read_asset(name)) is not None}
        idf_weights = self._entries.get(f"{folder}/{IDF_WEIGHTS}")
        return vocabulary_options(
            item["class_name"],
            values.decode(item["config"]),
            self.assets.get(names[0]),
            None if idf_weights is None else idf_weights[()],
        )


def stored_value(path: str, dataset: Any, variable: tf.Variable) -> np.ndarray:
    if dataset.shape != tuple(variable.shape):
        raise ValueError(f"{path!r} has the shape {dataset.shape}, where its layer needs {variable.shape}")
    return dataset[()].astype(variable.dtype.as_numpy_dtype)


def weight_positions(model: tf.keras.Model) -> dict[int, int]:
    """By a variable's id: its place among the task's weights, with the trainable ones first."""
    return {id(weight): index for index, weight in enumerate(itertools.chain(*task_weights(model)))}


def _identity(item: Item) -> str:
    """Is the same for each mention of a shared layer. Keras gives ids only to the later mentions."""
    return re.sub(r', "shared_object_id": \d+', "", json.dumps([item["class_name"], item["config"]]))


def _stepped_model(item: Item) -> Item | None:
    """The model inside a TimeDistributed layer."""
    if item["class_name"] != "TimeDistributed" or not values.is_from_keras(item):
        return None
    inner = item["config"]["layer"]
    return inner if inner["class_name"] in _MODELS and values.is_from_keras(inner) else None


def _refuse_activity_losses(item: Item) -> None:
    """Keras 3 adds one for each step, and here all steps run as one batch."""
    if re.search(r'"activity_regularizer": \{|"class_name": "ActivityRegularization"', json.dumps(item)):
        found = "is a TimeDistributed model with an activity regularizer"
        raise values.unsupported(item["config"]["name"], found)


def vocabulary_options(
    kind: str, config: Mapping[str, Any], asset: bytes | None, idf_weights: np.ndarray | None
) -> dict[str, Any]:
    """Returns the arguments that give the Keras 2 layer the same vocabulary."""
    name, vocabulary = config["name"], config.get("vocabulary")
    for key in ("standardize", "split"):
        if isinstance(config.get(key), dict):
            raise custom_code_refusal(name, f"has a function as its {key!r}")
    if isinstance(vocabulary, str):
        raise vocabulary_refusal(name, f"is in the file {vocabulary!r}, outside the model")
    if vocabulary is not None:
        return {"vocabulary": list(vocabulary), "idf_weights": config.get("idf_weights")}
    if asset is None:
        raise vocabulary_refusal(name, "is not in the file", "save the model again, as a .keras file")
    tokens = vocabulary_lines(name, asset)
    if config.get("vocabulary_size") not in (None, len(tokens)):
        raise vocabulary_refusal(name, "has a token with a line break, so Keras 3 cannot read it back")
    is_masked = config.get("mask_token", "") is not None and config["output_mode"] == "int"
    if len(tokens) <= is_masked + config.get("num_oov_indices", 1):
        raise vocabulary_refusal(
            name, "is empty", "give the layer a vocabulary, or adapt() it to public data"
        )
    return {
        "vocabulary": [int(token) for token in tokens] if kind == "IntegerLookup" else tokens,
        "idf_weights": None if idf_weights is None else idf_weights[: len(tokens)],
    }
