"""The vocabularies of a Keras 2 file. A given one is in the configuration, and an adapted one is stored apart."""

import contextlib
import copy
import functools
import json
import pathlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from task_builder.models import containers
from task_builder.models.containers import vocabulary_lines, vocabulary_refusal
from task_builder.models.keras.plain_forms import overridden
from task_builder.models.sources import read_meta_graph
from task_builder.models.vocabularies import LOOKUP_LAYERS, lookup_layers, with_the_table


def _adapted(model: tf.keras.Model) -> list[Any]:
    return [layer for layer in lookup_layers(model) if with_the_table(layer).input_vocabulary is None]


def reading_assets(model: tf.keras.Model, archive: pathlib.Path) -> contextlib.AbstractContextManager[None]:
    """Within it, load_weights() also reads a .keras file's vocabularies, whose folders are named as the weights'."""

    def load(layer: Any, store: Any) -> None:
        folder = pathlib.PurePosixPath(store.name.replace("\\", "/")).parent
        text = containers.read_member(archive, f"assets{folder}/vocabulary.txt")
        tokens = _tokens(layer, text)
        layer.set_vocabulary(tokens, store["idf_weights"][: len(tokens)] if "idf_weights" in store else None)

    return overridden(
        (layer, {"load_own_variables": functools.partial(load, layer)}) for layer in _adapted(model)
    )


def _tokens(layer: Any, asset: bytes) -> list[Any]:
    tokens = vocabulary_lines(layer.name, asset)
    if with_the_table(layer).get_config()["vocabulary_size"] not in (None, len(tokens)):
        raise vocabulary_refusal(
            layer.name, "has a token with a line break, so the file does not tell its tokens"
        )
    return [int(token) for token in tokens] if isinstance(layer, tf.keras.layers.IntegerLookup) else tokens


def read_saved_tables(model: tf.keras.Model, folder: pathlib.Path, metadata: Sequence[Any]) -> None:
    """A SavedModel holds each table's keys as a constant of its graph, which the table's initializer captures."""
    if not (layers := _adapted(model)):
        return
    meta_graph = read_meta_graph(folder)
    objects = meta_graph.object_graph_def
    constants = {node.name: node for node in meta_graph.graph_def.node if node.op == "Const"}

    def descendant(node_id: int, *names: str) -> int:
        for name in names:
            node_id = {each.local_name: each.node_id for each in objects.nodes[node_id].children}[name]
        return node_id

    for layer in layers:
        ids = [node.node_id for node in metadata if json.loads(node.metadata).get("name") == layer.name]
        if len(ids) != 1:
            raise vocabulary_refusal(
                layer.name, "cannot be told from that of another layer with the same name"
            )
        inner = with_the_table(layer)
        path = [*(["_lookup_layer"] if inner is not layer else []), "lookup_table", "_initialize"]
        (function,) = objects.nodes[descendant(ids[0], *path)].function.concrete_functions
        captured = (objects.nodes[each] for each in objects.concrete_functions[function].bound_inputs)
        names = [each.constant.operation for each in captured if each.HasField("constant")]
        if not names:
            continue  # It has no vocabulary, which tracing reports.
        tensor = constants[names[inner.invert]].attr["value"].tensor
        containers.refuse_bomb(tf.TensorShape(tensor.tensor_shape).num_elements(), tensor.ByteSize())
        tokens = [
            each.decode() if isinstance(each, bytes) else each for each in tf.make_ndarray(tensor).tolist()
        ]
        # Any IDF weights are a variable, which is loaded later with the others.
        layer.set_vocabulary(tokens, np.ones(len(tokens)) if inner.output_mode == "tf_idf" else None)


def with_vocabularies(architecture: Any, model: tf.keras.Model) -> Any:
    """Puts each layer's vocabulary into its configuration, so that the model can be built from that alone."""
    if not lookup_layers(model):
        return architecture
    filled = copy.deepcopy(architecture)
    _fill(filled["config"], model)
    return filled


def _fill(config: dict[str, Any], layer: Any) -> None:
    if isinstance(layer, LOOKUP_LAYERS):
        inner = with_the_table(layer)
        config["vocabulary"] = [
            token.item() if isinstance(token, np.generic) else token for token in layer.get_vocabulary()
        ]
        if inner.output_mode == "tf_idf":
            config["idf_weights"] = inner.idf_weights_const.numpy()[: len(config["vocabulary"])].tolist()
    elif isinstance(layer, tf.keras.Model):
        members = {member.name: member for member in layer.layers}
        for entry in config["layers"]:
            _fill(entry["config"], members.get(entry["config"]["name"]))
    elif isinstance(layer, tf.keras.layers.Wrapper):
        _fill(config["layer"]["config"], layer.layer)
