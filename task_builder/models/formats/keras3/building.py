"""Builds the Keras 2 twin of a Keras 3 model, and finds each of its weights in the weights file."""

import collections
import functools
import pathlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from task_builder.diagnostics import InputError, error
from task_builder.models import features
from task_builder.models.failures import custom_code_refusal, summary_of
from task_builder.models.formats.keras3 import layers, lookups, operations, values
from task_builder.models.formats.keras3.values import TensorName

Item = Mapping[str, Any]  # A serialized layer, model or operation.

_MODELS = ("Functional", "Sequential")
# Given a mask, these have other values in Keras 3 than in Keras 2, or values that vary by release or back end.
_MASK_REFUSED = (*layers.MERGES, "GroupNormalization", "MultiHeadAttention", "Softmax", "TimeDistributed")
# In this release a recurrent layer uses a mask and does not pass it on. Earlier releases pass it on.
_RELEASE_THAT_ENDS_MASKS = (3, 16)


class Builder:
    def __init__(
        self, entries: Mapping[str, Any], read_asset: Callable[[str], bytes | None], release: tuple[int, ...]
    ) -> None:
        """Takes the entries of the weights file, and the major and minor version that saved it."""
        self._release = release
        self._entries = entries
        self._read_asset = read_asset
        self._folders = {
            str(folder) for name in entries for folder in (name, *pathlib.PurePosixPath(name).parents)
        }
        self.assets: dict[str, bytes] = {}  # Those that the layers use, by their names in the archive.
        self._made: dict[tuple[str, str], Any] = {}
        self._homes: list[tuple[Any, str]] = []

    def build(self, item: Item) -> tf.keras.Model:
        if item["class_name"] not in _MODELS or not values.is_from_keras(item):
            name = item["config"].get("name", item["class_name"])
            raise custom_code_refusal(name, f"is of the custom class {item['class_name']!r}")
        return self._model(item, "", frozen=False)

    def weight_paths(self) -> dict[str, tf.Variable]:
        return {
            path: weight for layer, folder in self._homes for path, weight in self._weights_in(layer, folder)
        }

    def _weights_in(self, layer: Any, folder: str) -> Iterator[tuple[str, tf.Variable]]:
        parts = layers.LAYERS.get(type(layer).__name__, layers.LayerRule()).parts
        for part, attribute in parts.items():
            # Early releases of Keras 3 used the private name.
            name = attribute if f"{folder}/{attribute}" in self._folders else part
            yield from self._weights_in(getattr(layer, attribute), f"{folder}/{name}")
        if not parts:
            yield from ((f"{folder}/vars/{index}", weight) for index, weight in enumerate(layer.weights))

    def _model(self, item: Item, folder: str, *, frozen: bool) -> tf.keras.Model:
        config = item["config"]
        frozen = frozen or not config.get("trainable", True)
        name = layers.scope_name(config["name"])
        seen: collections.Counter[str] = collections.Counter()
        members = []
        for member in config["layers"]:
            if operations.is_operation(member):
                members.append(operations.make_operation(member))
                continue
            # The file names a layer by its class and its place among the layers of that class.
            kind = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", member["class_name"]).lower()
            home = f"{folder}layers/{kind}" + (f"_{seen[kind]}" if seen[kind] else "")
            seen[kind] += 1
            members.append(self._layer(member, home, frozen=frozen))
        if item["class_name"] == "Sequential":
            return _sequential(item, members, name)
        return _Wiring(config, members).model(name)

    def _layer(self, item: Item, folder: str, *, frozen: bool) -> Any:
        key = item["class_name"], item["config"].get("name")
        if key[0] == "InputLayer":
            return _input(values.decode(item["config"]))
        if folder not in self._folders and key in self._made:
            return self._made[key]  # Shared with another model, and stored only where it first appears.
        if key[0] in _MODELS and values.is_from_keras(item):
            layer = self._model(item, f"{folder}/", frozen=frozen)
        elif key[0] in layers.LOOKUPS and values.is_from_keras(item):
            layer = layers.make_layer(item, frozen=frozen, **self._vocabulary(item, folder))
        else:
            layer = layers.make_layer(item, frozen=frozen)
            self._homes.append((layer, folder))
            if getattr(layer, "return_sequences", False) and self._release >= _RELEASE_THAT_ENDS_MASKS:
                layer.compute_mask = functools.partial(self._end_mask, layer.name)
        self._made[key] = layer
        return layer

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

    def _end_mask(self, name: str, inputs: Any, mask: Any) -> None:
        if self._release > _RELEASE_THAT_ENDS_MASKS and tf.nest.flatten(mask)[0] is not None:
            raise values.unsupported(name, "returns a masked sequence in a release of Keras after 3.16")


def _input(config: Mapping[str, Any]) -> Any:
    name = config["name"]
    for key in ("sparse", "ragged"):
        if config.get(key):
            raise values.unsupported(name, f"is a {key} input")
    shape = config["batch_shape"][1:]
    return tf.keras.Input(shape, dtype=values.policy_name(config.get("dtype")), name=layers.scope_name(name))


def _sequential(item: Item, members: list[Any], name: str) -> tf.keras.Model:
    items = list(item["config"]["layers"])
    if items and items[0]["class_name"] == "InputLayer":
        start, items, members = members[0], items[1:], members[1:]
    elif shape := values.decode(item.get("build_config") or {}).get("input_shape"):
        start = tf.keras.Input(shape[1:])
    else:
        raise features.unknown_inputs_refusal()
    tensor = start
    for member, layer in zip(items, members, strict=True):
        tensor = _call(member, layer, [tensor], {})
    return tf.keras.Model(start, tensor, name=name)


class _Wiring:
    """Calls the members of a functional model, each call as soon as its inputs exist."""

    def __init__(self, config: Item, members: list[Any]) -> None:
        self._config = config
        self._items = {item["name"]: item for item in config["layers"]}
        self._members = dict(zip(self._items, members, strict=True))
        self._outputs = {
            name: [[self._members[name]]] if item["class_name"] == "InputLayer" else []
            for name, item in self._items.items()
        }

    def model(self, name: str) -> tf.keras.Model:
        while sum(self._make_ready_calls(member) for member in self._items):
            pass
        inputs, outputs = (
            self._ends(values.decode(self._config[key])) for key in ("input_layers", "output_layers")
        )
        return tf.keras.Model(inputs, outputs, name=name)

    def _make_ready_calls(self, name: str) -> int:
        done = self._outputs[name]
        before = len(done)
        for node in self._items[name]["inbound_nodes"][before:]:
            call = values.decode([node["args"], node["kwargs"]])
            needed = [value for value in tf.nest.flatten(call) if isinstance(value, TensorName)]
            if any(len(self._outputs[tensor.layer]) <= tensor.call for tensor in needed):
                break
            arguments, keywords = tf.nest.map_structure(self._tensor, call)
            done.append(tf.nest.flatten(_call(self._items[name], self._members[name], arguments, keywords)))
        return len(done) - before

    def _tensor(self, value: Any) -> Any:
        return (
            self._outputs[value.layer][value.call][value.output] if isinstance(value, TensorName) else value
        )

    def _ends(self, ends: Any) -> Any:
        if isinstance(ends, Mapping):
            return {key: self._ends(end) for key, end in ends.items()}
        if not isinstance(ends[0], str):
            return [self._ends(end) for end in ends]
        name, call, output = ends
        # Here, and only here, a nested functional model's calls are counted from 1.
        is_functional = self._items[name]["class_name"] == "Functional"
        return self._outputs[name][max(call - is_functional, 0)][output]


def _call(item: Item, member: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    kind, name = item["class_name"], item.get("name") or item["config"]["name"]
    # Keras 3 overrides a stored `training` with the model's own.
    keywords = {
        key: value
        for key, value in keywords.items()
        if key != "training" and any(leaf is not None for leaf in tf.nest.flatten(value))
    }
    try:
        if operations.is_operation(item):
            return _apply(member, name, arguments, keywords)
        leaves = tf.nest.flatten([arguments, keywords])
        is_masked = any(getattr(leaf, "_keras_mask", None) is not None for leaf in leaves)
        if kind in _MASK_REFUSED and (
            is_masked or any(re.fullmatch(r"(?!use_).*mask", key) for key in keywords)
        ):
            raise values.unsupported(name, f"is a {kind} that is given a mask, as by mask_zero=True")
        if kind in layers.MERGES:
            return _apply(lambda inputs: member(operations.promoted(inputs)), name, arguments, keywords)
        return member(*arguments, **keywords)
    except (TypeError, ValueError) as cause:
        raise InputError(
            error(
                f"the layer {name!r} cannot be built as in Keras 3: {summary_of(cause)}",
                "use other layers there",
            )
        ) from cause


def _apply(function: Any, name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    """Calls a function of tensors and constants as one layer."""
    leaves = tf.nest.flatten([arguments, keywords])
    places = [index for index, leaf in enumerate(leaves) if tf.is_tensor(leaf)]

    def call(tensors: list[tf.Tensor]) -> tf.Tensor:
        given = dict(zip(places, tensors, strict=True))
        filled = [given.get(index, leaf) for index, leaf in enumerate(leaves)]
        call_arguments, call_keywords = tf.nest.pack_sequence_as([arguments, keywords], filled)
        return function(*call_arguments, **call_keywords)

    return operations.FunctionLayer(call, layers.scope_name(name))([leaves[index] for index in places])
