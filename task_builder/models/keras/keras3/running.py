"""Runs a Network. Keras 2's layers do the arithmetic; masks and the training flag go by Keras 3's rules."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from task_builder.models.failures import summary_of
from task_builder.models.keras.keras3 import layers, masks, operations, values
from task_builder.models.keras.keras3.values import TensorName
from task_builder.models.keras.keras3.wiring import Call, Input, Network
from task_builder.support.diagnostics import Diagnostic, InputError, warning

_RECURRENT = ("Bidirectional", "GRU", "LSTM", "SimpleRNN")
_NOISE = (
    "AlphaDropout",
    "Dropout",
    "GaussianDropout",
    "GaussianNoise",
    "SpatialDropout1D",
    "SpatialDropout2D",
)
_USE_A_MASK = (*_RECURRENT, "GlobalAveragePooling1D", "Softmax")
_PASS_A_MASK_ON = (
    *_NOISE,
    *("Activation", "ELU", "LeakyReLU", "PReLU", "ReLU", "Softmax", "ActivityRegularization", "Identity"),
    *("BatchNormalization", "GroupNormalization", "LayerNormalization", "UnitNormalization"),
    *("Dense", "Normalization", "Rescaling"),
)
# The parameters of a layer's call, after its input.
_PARAMETERS = {
    **dict.fromkeys(_RECURRENT, ("initial_state", "mask", "training")),
    **dict.fromkeys(("GlobalAveragePooling1D", "Softmax"), ("mask",)),
    "MultiHeadAttention": ("value", "key", "query_mask", "value_mask", "key_mask", "attention_mask"),
}
_NAMES_OF_THE_INPUT = ("inputs", "sequences", "query", "data")


@dataclasses.dataclass(eq=False)
class Value:
    """A tensor with its mask. As in Keras 3, a change to the mask reaches every later reader of the tensor."""

    tensor: tf.Tensor
    mask: tf.Tensor | None = None
    lost_at: str | None = None  # The layer that dropped the mask of these same positions.


@dataclasses.dataclass(frozen=True)
class _Flag:
    training: bool
    given_to: str | None = None  # None for the model's own flag.


class Run:
    """One call of a whole model."""

    def __init__(self, release: values.Release, *, training: bool) -> None:
        self._release = release
        self._keras = f"Keras {'.'.join(map(str, release))}"
        self._flag = _Flag(training)
        self.warnings: list[Diagnostic] = []

    def outputs(self, network: Network, inputs: Any) -> Any:
        """Returns a structure of Values."""
        outputs = self._network(network, [Value(tensor) for tensor in tf.nest.flatten(inputs)], self._flag)
        for output in tf.nest.flatten(outputs):
            if output.lost_at:
                self.warnings.append(
                    warning(
                        f"{self._keras} drops the padding mask at the layer {output.lost_at!r}, so the loss and "
                        "the metrics count the padding too",
                        "set ignore_class to the label of padding (see docs/keras3.md)",
                        field="model.ignore_class",
                    )
                )
        return outputs

    def _network(self, network: Network, inputs: Sequence[Value], meant: _Flag) -> Any:
        """meant is the flag of the call that the network is in."""
        results = {
            (declared.name, 0): [_as_declared(value, declared)]
            for declared, value in zip(tf.nest.flatten(network.inputs), inputs, strict=True)
        }

        def filled(leaf: Any) -> Any:
            return results[leaf.layer, leaf.call][leaf.output] if isinstance(leaf, TensorName) else leaf

        for call in network.calls:
            arguments, keywords = tf.nest.map_structure(filled, [call.arguments, call.keywords])
            try:
                results[call.name, call.index] = self._call(call, arguments, keywords, meant)
            except (TypeError, ValueError) as cause:
                found = f"the layer {call.name!r} cannot be built as in Keras 3: {summary_of(cause)}"
                raise InputError.of(found, "use other layers there") from cause
        return tf.nest.map_structure(filled, network.outputs)

    def _call(self, call: Call, arguments: Sequence[Any], keywords: Mapping[str, Any], meant: _Flag) -> Any:
        read = [leaf for leaf in tf.nest.flatten([arguments, keywords]) if isinstance(leaf, Value)]
        if isinstance(call.member, operations.Operation):
            outputs = [_operation(call, arguments, keywords)]
        else:
            first, options = _bound(call, arguments, keywords)
            if "training" in options and self._release >= values.STORED_TRAINING_COUNTS:
                meant = self._flag = _Flag(bool(options["training"]), call.name)
            options = {
                key: value
                for key, value in options.items()
                if key != "training" and any(leaf is not None for leaf in tf.nest.flatten(value))
            }
            if not isinstance(call.member, Network):
                self._check_flag(call, meant)
                outputs = self._layer(call, first, options)
            elif call.kind == "TimeDistributed":
                outputs = [self._each_step(call, first, options, meant)]
            else:
                return self._nested(call.member, first, options, meant)
        for output in outputs:
            if output.mask is None and output.lost_at is None:
                output.lost_at = _lost_at(call.name, read, output.tensor.shape)
        return outputs

    def _nested(self, network: Network, first: Any, options: Mapping[str, Any], meant: _Flag) -> list[Value]:
        if isinstance(first, Mapping) and not isinstance(network.inputs, Mapping):
            first = [first[declared.name] for declared in tf.nest.flatten(network.inputs)]
        inputs = tf.nest.flatten(first)
        for value, mask in zip(inputs, tf.nest.flatten(options.get("mask")), strict=False):
            if mask is not None:
                value.mask, value.lost_at = mask.tensor, None
        with tf.name_scope(layers.scope_name(network.name)):
            return tf.nest.flatten(self._network(network, inputs, meant))

    def _each_step(self, call: Call, steps: Value, options: Mapping[str, Any], meant: _Flag) -> Value:
        """Runs a model on the steps of all examples, as one batch."""

        def as_batch(tensor: tf.Tensor) -> tf.Tensor:
            return tf.reshape(tensor, [-1, *tensor.shape[2:]])

        mask = options["mask"].tensor if "mask" in options else steps.mask
        with tf.name_scope(layers.scope_name(call.name)):
            batch = Value(as_batch(steps.tensor), None if mask is None else as_batch(mask))
            (result,) = self._nested(call.member, batch, {}, meant)
            output = tf.reshape(result.tensor, [-1, steps.tensor.shape[1], *result.tensor.shape[1:]])
        passed = mask if self._release >= values.GIVEN_MASK_IS_PASSED_ON else steps.mask
        return Value(output, passed if self._masked_outputs(call, passed) else None)

    def _layer(self, call: Call, first: Any, options: dict[str, Any]) -> list[Value]:
        if call.kind in layers.MERGES:
            return [self._merge(call, first)]
        if call.kind == "MultiHeadAttention":
            return self._attention(call, first, options)
        if call.kind == "Identity":
            return tf.nest.flatten(first)
        given = options.pop("mask").tensor if "mask" in options else None
        if given is None:
            outputs = self._computed(call, first, self._implied_mask(call, first, options), options)
        else:
            outputs = self._computed(call, first, given, options)
        if _returns_its_input(call, self._flag.training):
            outputs = [first]
        passed = (
            given if given is not None and self._release >= values.GIVEN_MASK_IS_PASSED_ON else first.mask
        )
        for output in outputs[: self._masked_outputs(call, passed)]:
            if output.mask is None and passed is not None:
                output.mask, output.lost_at = passed, None
        if call.kind == "Embedding" and call.member.mask_zero:
            outputs[0].mask = tf.not_equal(first.tensor, 0)
        elif call.kind == "Masking":
            outputs[0].mask = tf.reduce_any(tf.cast(first.tensor, tf.float32) != call.member.mask_value, -1)
        return outputs

    def _implied_mask(self, call: Call, first: Value, options: Mapping[str, Any]) -> tf.Tensor | None:
        if not _uses_a_mask(call):
            return None
        way_out = "give the layer its mask, as in layer(x, mask=keras.ops.not_equal(ids, 0))"
        if first.mask is not None and "initial_state" in options:
            found = (
                f"gives the layer {call.name!r} no mask, as it has an initial_state, so it reads the padding"
            )
            self._oddity(found, way_out)
            return None
        if call.kind != "Softmax":
            self._warn_if_lost(call, first, way_out)
        return first.mask

    def _computed(
        self, call: Call, first: Value, mask: tf.Tensor | None, options: Mapping[str, Any]
    ) -> list[Value]:
        layer, x = call.member, first.tensor
        keywords = {**_tensors(options), "training": self._flag.training}
        if mask is None or not _uses_a_mask(call):
            return _values(layer(x, **keywords))
        if call.kind == "Softmax":
            return _values(masks.softmax(layer, x, mask, self._release))
        if call.kind == "GlobalAveragePooling1D":
            return _values(masks.mean_over_steps(x, mask, keepdims=layer.keepdims))
        return _values(layer(x, mask=tf.cast(mask, tf.bool), **keywords))

    def _masked_outputs(self, call: Call, mask: tf.Tensor | None) -> int:
        """How many of the layer's first outputs get its input's mask."""
        if call.kind != "TimeDistributed" and not getattr(call.member, "return_sequences", False):
            return int(call.kind in _PASS_A_MASK_ON)
        if self._release < values.RECURRENCE_ENDS_MASKS:
            return 2 if getattr(call.member, "merge_mode", "") is None else 1
        if mask is not None:
            self._refuse_if_later(call.name, "returns a masked sequence")
        return 0

    def _merge(self, call: Call, inputs: Sequence[Value]) -> Value:
        tensors = operations.promoted([value.tensor for value in inputs])
        given = [value.mask if self._release >= values.MERGES_USE_MASKS else None for value in inputs]
        (output,) = _values(masks.merged(call.kind, call.member, tensors, given))
        output.mask = masks.of_merge(call.kind, call.member, tensors, given)
        return output

    def _attention(self, call: Call, query: Value, options: dict[str, Any]) -> list[Value]:
        value = options.pop("value")
        inputs = {"query": query, "value": value} | ({"key": options.pop("key")} if "key" in options else {})
        if not options.keys() & {"attention_mask", "key_mask", "value_mask"}:
            self._warn_if_lost(call, value, "give the layer an attention_mask")
        erases = self._release >= values.ATTENTION_ERASES_MASKS
        if erases:
            options.pop("query_mask", None)  # Only the query's own mask counts.
        pair_masks = [options.pop("attention_mask").tensor] if "attention_mask" in options else []
        for name, axis in (("query", -1), ("value", -2), ("key", -2)):
            own = inputs[name].mask if name in inputs else None
            mask = options.pop(f"{name}_mask").tensor if f"{name}_mask" in options else own
            pair_masks += [] if mask is None else [tf.expand_dims(mask, axis)]
        tensors = query.tensor, value.tensor, inputs.get("key", value).tensor
        outputs = _values(call.member(*tensors, pair_masks, training=self._flag.training, **options))
        outputs[0].mask = query.mask
        for each in inputs.values():
            if erases and each.mask is not None:
                self._refuse_if_later(call.name, "attends to a masked sequence")
                each.mask, each.lost_at = None, call.name
        return outputs

    def _check_flag(self, call: Call, meant: _Flag) -> None:
        flag = self._flag
        is_as_meant = flag is meant or (meant.given_to is not None and flag.training == meant.training)
        if not is_as_meant and _depends_on_training(call):
            self._oddity(
                f"keeps the training={flag.training} that {flag.given_to!r} is called with for the layers that run "
                f"after it, so {call.name!r} {'always' if flag.training else 'never'} acts as in training",
                "leave training= out of that call; a frozen BatchNormalization does not need it",
            )

    def _warn_if_lost(self, call: Call, value: Value, way_out: str) -> None:
        if value.lost_at:
            found = (
                f"drops the padding mask at the layer {value.lost_at!r}, so {call.name!r} reads the padding"
            )
            self.warnings.append(warning(f"{self._keras} {found}", way_out))

    def _oddity(self, found: str, way_out: str) -> None:
        """Something that the user will not have meant, and that a later release may do otherwise."""
        if self._release > values.LATEST:
            raise InputError.of(f"the file is from {self._keras}, and Keras {_latest()} {found}", way_out)
        self.warnings.append(warning(f"{self._keras} {found}", way_out))

    def _refuse_if_later(self, name: str, found: str) -> None:
        if self._release > values.LATEST:
            raise values.unsupported(name, f"{found} in a release of Keras after {_latest()}")


def _latest() -> str:
    return ".".join(map(str, values.LATEST))


def _as_declared(value: Value, declared: Input) -> Value:
    """A model casts its input, and adds or drops a last axis of size 1."""
    tensor = value.tensor
    dtype = tf.float32 if "float" in declared.dtype else tf.as_dtype(declared.dtype)
    if tensor.dtype != dtype:
        tensor = tf.cast(tensor, dtype)
    if tensor.shape.rank > len(declared.shape):
        tensor = tf.squeeze(tensor, -1)
    elif tensor.shape.rank < len(declared.shape):
        tensor = tf.expand_dims(tensor, -1)
    return value if tensor is value.tensor else dataclasses.replace(value, tensor=tensor)


def _bound(call: Call, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns a layer's input, and its other arguments by name. An array is a tensor like any other."""
    arguments, options = tf.nest.map_structure(
        lambda leaf: Value(tf.constant(leaf)) if isinstance(leaf, np.ndarray) else leaf,
        [list(arguments), dict(keywords)],
    )
    first, *others = arguments or [options.pop(name) for name in _NAMES_OF_THE_INPUT if name in options]
    names = _PARAMETERS.get(call.kind, ("training", "mask"))
    return first, options | dict(zip(names[: len(others)], others, strict=True))


def _operation(call: Call, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Value:
    with tf.name_scope(layers.scope_name(call.name)):
        tensor = call.member(*_tensors(arguments), **_tensors(keywords))
    # No mask passes through an operation, except a cast that has nothing to do.
    if call.kind == "Cast" and arguments and tensor.dtype == arguments[0].tensor.dtype:
        return arguments[0]
    return Value(tensor)


def _tensors(structure: Any) -> Any:
    return tf.nest.map_structure(lambda leaf: leaf.tensor if isinstance(leaf, Value) else leaf, structure)


def _values(outputs: Any) -> list[Value]:
    """The copies are without the masks that Keras 2 attaches."""
    return [Value(tf.identity(tensor)) for tensor in tf.nest.flatten(outputs)]


def _uses_a_mask(call: Call) -> bool:
    return (type(call.member.layer).__name__ if call.kind == "TimeDistributed" else call.kind) in _USE_A_MASK


def _returns_its_input(call: Call, training: bool) -> bool:
    if call.kind in _NOISE:
        return not (training and _depends_on_training(call))
    if call.kind == "Activation":
        return call.member.activation is tf.keras.activations.linear
    return call.kind == "ActivityRegularization"


def _depends_on_training(call: Call) -> bool:
    if call.kind == "BatchNormalization":
        return call.member.trainable
    if call.kind in layers.RANDOM_IMAGE_LAYERS:
        return True
    parts = [call.member, *call.member.submodules]
    amounts = [
        getattr(part, key, 0) for part in parts for key in ("rate", "stddev", "dropout", "recurrent_dropout")
    ]
    return any(isinstance(amount, int | float) and amount > 0 for amount in amounts)


def _lost_at(name: str, inputs: Sequence[Value], shape: tf.TensorShape) -> str | None:
    """For an output without a mask: where a mask of the same positions was dropped, if there was one."""
    same = [
        value
        for value in inputs
        if shape.rank > 2 and value.tensor.shape[1:-1].as_list() == shape[1:-1].as_list()
    ]
    earlier = next((value.lost_at for value in same if value.lost_at), None)
    return earlier or (name if any(value.mask is not None for value in same) else None)
