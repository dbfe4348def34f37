"""A Keras 2 model's configuration, reduced to standard parts before Keras sees it.

Left to itself, Keras imports any module and calls any function that a configuration names.
"""

import copy
import json
import re
import types
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from task_builder.models import weights
from task_builder.models.containers import vocabulary_refusal
from task_builder.models.failures import custom_code_refusal
from task_builder.support.diagnostics import InputError

TIE = "tie"  # Our own key in a layer's entry. Entries with the same value are one layer.


def _public_names(*modules: Any) -> set[str]:
    return {name for module in modules for name in dir(module) if not name.startswith("_")}


_OP_LAYERS = {"SlicingOpLambda", "TFOpLambda"}
_CLASSES = {
    name
    for name in _public_names(
        tf.keras.layers, tf.keras.initializers, tf.keras.regularizers, tf.keras.constraints
    )
    if name[0].isupper()
} - {"DenseFeatures", "Input", "Lambda", "Layer"}
_CLASSES |= {"AddLoss", "Functional", "Model", "Policy", "Sequential", *_OP_LAYERS}
_ACTIVATIONS = _public_names(tf.keras.activations) - {"deserialize", "get", "serialize"}
_ACTIVATIONS |= {"leaky_relu", "log_softmax", "log_softmax_v2", "relu6", "silu", "softmax_v2"}
# What an op layer may call. The rest of TensorFlow includes functions that delete files as soon as they are called.
_TENSOR_FUNCTIONS = re.compile(
    r"(compat\.v1\.)?((__operators__|bitwise|linalg|math|nn|signal|strings)\.[a-z]\w*|image\.resize"
    r"|random\.(normal|uniform)|broadcast_to|cast|clip_by_norm|clip_by_value|concat|convert_to_tensor|einsum"
    r"|expand_dims|fill|gather|gather_nd|identity|norm|one_hot|ones|ones_like|pad|range|repeat|reshape|reverse|roll"
    r"|sequence_mask|shape|size|slice|split|squeeze|stack|stop_gradient|strided_slice|tensordot|tile|transpose"
    r"|unstack|where|zeros|zeros_like)"
)
_ELLIPSIS = {"class_name": "__ellipsis__"}
# Settings that tf_keras added. Keras 2.14 computes the same as it does when they are off.
_LATER_SWITCHES = {"MultiHeadAttention": "softmax_robust_masking", "Softmax": "robust_masking"}


def standard_architecture(item: Any, layer: str = "") -> Any:
    """Returns the configuration as plain JSON values that name no module, or refuses the layer that needs one."""
    if isinstance(item, list):
        return [standard_architecture(value, layer) for value in item]
    if not isinstance(item, dict) or item == _ELLIPSIS:
        return item
    if "class_name" not in item:
        return {key: _standard_setting(key, value, layer) for key, value in item.items()}
    kind, config = item["class_name"], item.get("config", {})
    if kind in ("__tuple__", "TensorShape") and "items" in item:
        return standard_architecture(item["items"], layer)
    if kind in ("__bytes__", "__numpy__", "__tensor__"):
        return standard_architecture(config["value"], layer)
    module = str(item.get("module") or "keras")
    if kind == "function":
        if config not in _ACTIVATIONS or not re.match(r"(builtins|keras|tensorflow|tf_keras)\b", module):
            raise custom_code_refusal(layer, f"uses the function {config!r}")
        return config
    own_name = config.get("name") if isinstance(config, dict) and kind != "Policy" else None
    is_standard = (
        kind in _CLASSES
        and re.match(r"(tf_)?keras\b", module)
        and item.get("registered_name") in (None, kind)
    )
    if not is_standard or not isinstance(config, dict):
        if kind == "__lambda__":
            raise custom_code_refusal(layer, "uses a lambda")
        if own_name or not layer:
            found = "is a Lambda" if kind == "Lambda" else f"is of the custom class {kind!r}"
            raise custom_code_refusal(own_name or kind, found)
        raise custom_code_refusal(layer, f"uses the custom class {kind!r}")
    return _standard_object(item, own_name or layer)


def _standard_object(item: dict[str, Any], layer: str) -> dict[str, Any]:
    kind, config = item["class_name"], item["config"]
    if kind in _OP_LAYERS and not _TENSOR_FUNCTIONS.fullmatch(config["function"]):
        raise custom_code_refusal(
            layer, f"calls {'tf.' + config['function']!r}, which is not a plain tensor operation"
        )
    if config.get("stateful"):
        raise InputError.of(
            f"the layer {layer!r} keeps state from one batch to the next", "build it with stateful=False"
        )
    kept = {
        key: item[key] for key in ("config", "name", "inbound_nodes", "shared_object_id", TIE) if key in item
    }
    kept["config"] = _without_later_settings(kind, config, layer)
    return {"class_name": kind, **standard_architecture(kept, layer)}


def _without_later_settings(kind: str, config: dict[str, Any], layer: str) -> dict[str, Any]:
    config = dict(config)
    if kind == "InputLayer":
        config.pop("optional", None)  # A task gives every input.
    if (switch := _LATER_SWITCHES.get(kind)) and config.pop(switch, False):
        raise InputError.of(
            f"the layer {layer!r} has {switch}=True, which Keras 2.14 lacks",
            f"build it with {switch}=False",
        )
    return config


def _standard_setting(key: str, value: Any, layer: str) -> Any:
    if key.endswith("_initializer"):
        return _standard_initializer(value, layer)
    value = standard_architecture(value, layer)
    if key in ("activation", "recurrent_activation") and isinstance(value, str) and value not in _ACTIVATIONS:
        raise custom_code_refusal(layer, f"uses the function {value!r}")
    if key == "vocabulary" and isinstance(value, str):
        raise vocabulary_refusal(layer, f"is in the file {value!r}, outside the model")
    if key in ("batch_input_shape", "build_input_shape") and isinstance(value, list) and value:
        return [None, *value[1:]]  # The batch size is the spec's to choose.
    return value


def _standard_initializer(value: Any, layer: str) -> Any:
    try:
        return standard_architecture(value, layer)
    except InputError:
        return "zeros"  # The weights come from the file, so a custom initializer has no work left.


def _with_python_values(item: dict[str, Any]) -> Any:
    if isinstance(widths := item.get("ngrams"), list):
        # Keras cannot read back a file in which this is a tuple, so a number stands for one where it can.
        item["ngrams"] = len(widths) if widths == list(range(1, len(widths) + 1)) else tuple(widths)
    return ... if item == _ELLIPSIS else item


def build_model(architecture: Any) -> tf.keras.Model:
    """Builds a standard architecture, with weights that are yet to be set."""
    decoded = json.loads(json.dumps(architecture), object_hook=_with_python_values)
    with weights.blank_variables():
        model = deserialize_with_ties(decoded)
    if not isinstance(model, tf.keras.Model):
        raise ValueError("it holds a single layer, not a model")
    return model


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
