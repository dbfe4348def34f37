"""Traces Keras's lookup layers with their vocabularies as constants, and says how a device can do their work.

Keras's own code runs, so every setting works in TensorFlow. Only its table, which is state, is replaced.
"""

import contextlib
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from task_builder.compiler.graph.internals import all_layers, inner_lookup, text_settings
from task_builder.compiler.graph.nodes import Mark
from task_builder.models.keras.plain_forms import overridden
from task_builder.runtime.device import vocabulary as words
from task_builder.runtime.device.vocabulary import Vocabulary
from task_builder.support.diagnostics import InputError

_TEXT_VECTORIZATION = tf.keras.layers.TextVectorization
_WITH_A_TABLE = (tf.keras.layers.StringLookup, tf.keras.layers.IntegerLookup)
LOOKUP_LAYERS = (*_WITH_A_TABLE, _TEXT_VECTORIZATION)
_RESHAPES = ("ExpandDims", "Identity", "Reshape", "Squeeze")
UNKNOWN_TOKEN = "token_not_in_the_vocabulary"  # The op that fails for one, with num_oov_indices=0.


@dataclasses.dataclass(frozen=True)
class Obstacle:
    """What keeps a device client from doing a layer's work."""

    found: str  # Completes "the layer ...".
    way_out: str


@dataclasses.dataclass(frozen=True)
class Lookup:
    """One use of a lookup layer."""

    layer: str
    digest: str  # Of its tokens, in order. Ledgers keep it.
    on_device: Vocabulary | Obstacle
    # With a Vocabulary: its place among the model's inputs, the node that gives its result, and one result's shape.
    input: int
    node: str
    shape: tuple[int, ...]


def lookup_layers(model: tf.keras.Model) -> list[Any]:
    """Those that the user made: a TextVectorization has a StringLookup inside it."""
    layers = [layer for layer in all_layers(model) if isinstance(layer, LOOKUP_LAYERS)]
    inner = {id(inner_lookup(layer)) for layer in layers if isinstance(layer, _TEXT_VECTORIZATION)}
    return [layer for layer in layers if id(layer) not in inner]


def with_the_table(layer: Any) -> Any:
    return inner_lookup(layer) if isinstance(layer, _TEXT_VECTORIZATION) else layer


def task_weights(model: tf.keras.Model) -> tuple[list[tf.Variable], list[tf.Variable]]:
    """The trainable and the frozen weights. What Keras lists for a vocabulary is left out: it is constant."""
    constant = {id(weight) for layer in lookup_layers(model) for weight in layer.weights}
    return model.trainable_weights, [w for w in model.non_trainable_weights if id(w) not in constant]


class _Table:
    """Finds a key by binary search. Text is ordered by a hash, which is salted until no two tokens share one."""

    def __init__(self, layer: Any) -> None:
        self._layer = inner = with_the_table(layer)
        if not inner.lookup_table.size():
            help = "give it a vocabulary, or adapt() it to public data"
            raise InputError.of(f"the vocabulary of the layer {layer.name!r} is empty", help)
        keys, values = (each.numpy() for each in inner.lookup_table.export())
        self.tokens = (values[np.argsort(keys)] if inner.invert else keys[np.argsort(values)]).tolist()
        self._default = inner.lookup_table.default_value.numpy()
        for self._salt in itertools.count():
            self._codes, order = np.unique(self._coded(tf.constant(keys)), return_index=True)
            if len(order) == len(keys):
                break
        self._keys, self._values = keys[order], values[order]

    def _coded(self, keys: tf.Tensor) -> tf.Tensor:
        if keys.dtype != tf.string:
            return keys
        return tf.strings.to_hash_bucket_strong(keys, 2**63 - 1, [self._salt, 0])

    def lookup(self, keys: tf.Tensor) -> tf.Tensor:
        layer, flat = self._layer, tf.reshape(keys, [-1])
        places = _last_at_most(self._codes, self._coded(flat))
        is_known = tf.equal(tf.gather(self._keys, places), flat)
        if layer.num_oov_indices or layer.invert:
            values = tf.where(is_known, tf.gather(self._values, places), self._default)
        else:  # Keras asserts that there is no other token, but a traced graph keeps no assertion.
            is_allowed = is_known if layer.mask_token is None else is_known | tf.equal(flat, layer.mask_token)
            values = tf.gather(self._values, tf.where(is_allowed, places, -1), name=UNKNOWN_TOKEN)
        values = tf.reshape(values, tf.shape(keys))
        values.set_shape(keys.shape)
        return values


def _last_at_most(ordered: np.ndarray, values: tf.Tensor) -> tf.Tensor:
    """For each value, the place of the last entry that is no larger, or 0. TFLite has no op for searchsorted."""
    entries, places, span = tf.constant(ordered), tf.zeros(tf.shape(values), tf.int32), len(ordered)
    while half := span // 2:
        middle = places + half
        places = tf.where(tf.gather(entries, middle) <= values, middle, places)
        span -= half
    return places


class Lookups:
    """Gathers the uses of a model's lookup layers over its traces."""

    def __init__(self, model: tf.keras.Model) -> None:
        self._tables = [(layer, _Table(layer)) for layer in lookup_layers(model)]
        self._found: dict[tuple[Any, ...], Lookup] = {}

    @property
    def found(self) -> tuple[Lookup, ...]:
        return tuple(self._found.values())

    def stateless(self, inputs: Sequence[tf.Tensor]) -> contextlib.AbstractContextManager[None]:
        """`inputs` are the model's, in the order of the schema."""
        tables = ((with_the_table(layer), {"lookup_table": table}) for layer, table in self._tables)
        calls = (
            (layer, {"call": functools.partial(self._call, layer, layer.call, table, inputs)})
            for layer, table in self._tables
        )
        return overridden([*tables, *calls])

    @tf.autograph.experimental.do_not_convert
    def _call(
        self,
        layer: Any,
        call: Callable[[Any], Any],
        table: _Table,
        features: Sequence[tf.Tensor],
        inputs: Any,
    ) -> Any:
        output, index = call(inputs), _feature_index(inputs, features)
        if (length := _text_options(layer)["output_sequence_length"]) and output.shape.rank == 2:
            output.set_shape([None, length])  # Keras loses it when it does not split.
        key = (id(layer), index, str(inputs.shape))
        if key not in self._found:
            digest = hashlib.sha256(b"".join(b"%d:%s" % (len(t), t) for t in map(_as_bytes, table.tokens)))
            feature = None if index is None else features[index]
            work = _obstacle(layer, table, feature, inputs, output) or _vocabulary(layer, table, feature)
            shape = tuple(output.shape[1:])
            name = f"lookup{len(self._found)}_result"
            self._found[key] = Lookup(layer.name, digest.hexdigest(), work, index or 0, name, shape)
        lookup = self._found[key]
        if isinstance(lookup.on_device, Obstacle):
            return output
        # A device's program starts here. Taking the size from the input lets shape inference follow the batch.
        return Mark.LOOKED_UP.on(tf.reshape(output, [tf.shape(inputs)[0], *lookup.shape]), lookup.node)


def _as_bytes(token: bytes | str | int) -> bytes:
    return token if isinstance(token, bytes) else str(token).encode()


def _feature_index(tensor: Any, features: Sequence[tf.Tensor]) -> int | None:
    """Of the model's input that has the same values in each row."""
    if not (isinstance(tensor, tf.Tensor) and tensor.shape.rank and tensor.shape[1:].is_fully_defined()):
        return None
    size = tensor.shape[1:].num_elements()
    while tensor.op.type in _RESHAPES or (tensor.op.type == "Cast" and tensor.dtype == tf.int64):
        tensor = tensor.op.inputs[0]
    matches = (
        i for i, each in enumerate(features) if each is tensor and each.shape[1:].num_elements() == size
    )
    return next(matches, None)


def _obstacle(layer: Any, table: _Table, feature: Any, inputs: Any, output: Any) -> Obstacle | None:
    inner, options = with_the_table(layer), _text_options(layer)
    if type(layer) not in LOOKUP_LAYERS:
        return Obstacle("is of a class of your own", "use Keras's own layer")
    for setting in ("standardize", "split"):
        if callable(options[setting]):
            return Obstacle(
                f"has a function as its {setting!r}", "do that step before the examples are stored"
            )
    if inner.invert or options["output_mode"] is None:
        return Obstacle("gives tokens and not ids", "take it out of the model, and apply it in the app")
    if not isinstance(output, tf.Tensor):
        return Obstacle("gives a ragged or sparse tensor", "set ragged=False and sparse=False")
    if feature is None:
        return Obstacle("does not read an input of the model as it is", "apply it directly to an Input")
    if feature.dtype.is_floating and feature.dtype.size < 4:
        return Obstacle(f"takes {feature.dtype.name} values", 'give its Input the dtype "int64"')
    if not output.shape[1:].is_fully_defined():
        return Obstacle("gives sequences of any length", "set its output_sequence_length")
    by_row = options["ngrams"] or options["output_sequence_length"] or inner.output_mode != "int"
    rank, is_split = inputs.shape.rank, options["split"] is not None
    # Keras works along the last axis, and a client along a whole example.
    is_one_row = rank == 2 or (rank == 1 and (is_split or inner.output_mode == "one_hot"))
    if (by_row or is_split) and not is_one_row:
        return Obstacle(f"takes a batch of shape {inputs.shape}", "give it one vector for each example")
    if tf.as_dtype(inner.vocabulary_dtype) not in (tf.string, tf.int64):
        return Obstacle("has a vocabulary_dtype other than int64", "leave that at its default")
    try:
        [_as_bytes(token).decode() for token in table.tokens]
    except UnicodeDecodeError:
        return Obstacle("has a token that is not UTF-8", "give it a vocabulary of text")
    return None


def _text_options(layer: Any) -> dict[str, Any]:
    """A StringLookup or an IntegerLookup is like a TextVectorization that does nothing to its input."""
    if isinstance(layer, _TEXT_VECTORIZATION):
        return text_settings(layer)
    return dict.fromkeys(("standardize", "split", "ngrams", "output_sequence_length")) | {
        "output_mode": layer.output_mode
    }


def _vocabulary(layer: Any, table: _Table, feature: Any) -> Vocabulary:
    inner, options = with_the_table(layer), _text_options(layer)
    standardize = options["standardize"] or ""
    return Vocabulary(
        takes=words.TEXT
        if feature.dtype == tf.string
        else words.FLOAT
        if feature.dtype.is_floating
        else words.WHOLE,
        shape=tuple(feature.shape[1:]),
        lower="lower" in standardize,
        strip_punctuation="strip_punctuation" in standardize,
        split=options["split"],
        ngrams=tuple(options["ngrams"] or ()),
        mask_token=None if inner.mask_token is None else _as_bytes(inner.mask_token).decode(),
        oov_buckets=inner.num_oov_indices,
        output=words.MULTI_HOT if inner.output_mode == "one_hot" else inner.output_mode,
        idf_weights=tuple(inner.idf_weights_const.numpy().tolist()) if inner.output_mode == "tf_idf" else (),
        tokens=tuple(_as_bytes(token).decode() for token in table.tokens),
    )
