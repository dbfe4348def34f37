"""Makes the Keras 2 layer that computes what a Keras 3 layer does."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from task_builder.models.failures import custom_code_refusal
from task_builder.models.formats.keras3 import values
from task_builder.models.formats.keras3.values import unsupported


@dataclasses.dataclass(frozen=True)
class LayerRule:
    """A setting that is not named here, nor handled for every layer, must be null."""

    same: str = ""  # Settings that mean the same in both versions, separated by spaces.
    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)
    required: Mapping[str, Any] = dataclasses.field(
        default_factory=dict
    )  # Settings with one supported value.
    ignored: str = ""  # Settings with no effect on what a task computes.
    # Where sublayers keep their weights: the folder in the weights file -> the Keras 2 layer's attribute.
    parts: Mapping[str, str] = dataclasses.field(default_factory=dict)


def _each(names: str, rule: LayerRule) -> dict[str, LayerRule]:
    return dict.fromkeys(names.split(), rule)


_WINDOW = "kernel_size strides padding dilation_rate use_bias"
_RECURRENT = (
    "units use_bias dropout recurrent_dropout return_sequences return_state go_backwards zero_output_for_mask"
)


def _recurrent(same: str = "") -> LayerRule:
    ignored = "unroll use_cudnn unit_forget_bias implementation"
    return LayerRule(
        f"{_RECURRENT} {same}", required={"stateful": False}, ignored=ignored, parts={"cell": "cell"}
    )


MERGES = _each("Add Average Maximum Minimum Multiply Subtract", LayerRule()) | {
    "Concatenate": LayerRule("axis"),
    "Dot": LayerRule("axes normalize"),
}
_LOOKUP = "max_tokens output_mode pad_to_max_tokens"
_VOCABULARY = "dtype vocabulary vocabulary_size idf_weights"  # lookups.py reads these.
_TOKENS = f"{_LOOKUP} num_oov_indices oov_token mask_token invert"
LOOKUPS = {
    "StringLookup": LayerRule(
        f"{_TOKENS} encoding", required={"sparse": False}, ignored=f"{_VOCABULARY} oov_method"
    ),
    "IntegerLookup": LayerRule(
        _TOKENS,
        required={"sparse": False, "oov_method": "floormod", "vocabulary_dtype": "int64"},
        ignored=_VOCABULARY,
    ),
    "TextVectorization": LayerRule(
        f"{_LOOKUP} standardize split ngrams output_sequence_length encoding",
        required={"sparse": False, "ragged": False},
        ignored=_VOCABULARY,
    ),
}
LAYERS: Mapping[str, LayerRule] = {
    **MERGES,
    **LOOKUPS,
    "Dense": LayerRule("units use_bias"),
    "EinsumDense": LayerRule("equation output_shape bias_axes"),
    "Embedding": LayerRule("input_dim output_dim mask_zero"),
    **_each(
        "Conv1D Conv2D Conv3D Conv1DTranspose Conv2DTranspose",
        LayerRule(f"filters {_WINDOW}", required={"groups": 1}),
    ),
    **_each("DepthwiseConv1D DepthwiseConv2D", LayerRule(f"depth_multiplier {_WINDOW}")),
    **_each("SeparableConv1D SeparableConv2D", LayerRule(f"filters depth_multiplier {_WINDOW}")),
    **{
        f"{kind}Pooling{rank}D": LayerRule("pool_size strides padding")
        for kind in ("Average", "Max")
        for rank in "123"
    },
    **{f"Global{kind}Pooling{rank}D": LayerRule("keepdims") for kind in ("Average", "Max") for rank in "123"},
    "BatchNormalization": LayerRule(
        "axis momentum epsilon center scale",
        required={"renorm": False},
        ignored="synchronized renorm_momentum renorm_clipping",
    ),
    "GroupNormalization": LayerRule("groups axis epsilon center scale"),
    "LayerNormalization": LayerRule("axis epsilon center scale", required={"rms_scaling": False}),
    "UnitNormalization": LayerRule("axis"),
    "Dropout": LayerRule("rate noise_shape"),
    **_each("AlphaDropout GaussianDropout SpatialDropout1D SpatialDropout2D", LayerRule("rate")),
    "GaussianNoise": LayerRule("stddev"),
    "ActivityRegularization": LayerRule("l1 l2", ignored="activity_regularizer"),
    **_each("Activation Flatten Identity", LayerRule()),
    "ELU": LayerRule("alpha"),
    "LeakyReLU": LayerRule(renamed={"negative_slope": "alpha"}),
    "PReLU": LayerRule("shared_axes"),
    "ReLU": LayerRule("max_value negative_slope threshold"),
    "Softmax": LayerRule("axis"),
    "Reshape": LayerRule("target_shape"),
    "Permute": LayerRule("dims"),
    "RepeatVector": LayerRule("n"),
    **_each("Cropping1D Cropping2D", LayerRule("cropping")),
    **_each("ZeroPadding1D ZeroPadding2D", LayerRule("padding")),
    "UpSampling1D": LayerRule("size"),
    "UpSampling2D": LayerRule("size", required={"interpolation": "nearest"}),
    "Masking": LayerRule("mask_value"),
    "Rescaling": LayerRule("scale offset"),
    "Normalization": LayerRule("axis mean variance invert"),
    "Hashing": LayerRule(
        "num_bins salt mask_value", required={"output_mode": "int", "sparse": False}, ignored="dtype"
    ),
    "SimpleRNN": _recurrent(),
    "GRU": _recurrent("reset_after"),
    "LSTM": _recurrent(),
    "Bidirectional": LayerRule(
        "merge_mode",
        ignored="layer backward_layer",
        parts={name: name for name in ("forward_layer", "backward_layer")},
    ),
    "TimeDistributed": LayerRule(ignored="layer", parts={"layer": "layer"}),
    "MultiHeadAttention": LayerRule(
        "num_heads key_dim value_dim dropout use_bias output_shape attention_axes",
        required={"use_gate": False},
        ignored="flash_attention",
        parts={f"{name}_dense": f"_{name}_dense" for name in ("query", "key", "value", "output")},
    ),
}
MIXED_POLICIES = ("mixed_bfloat16", "mixed_float16")


def scope_name(name: str) -> str:
    """Keras 3 allows any name, and TensorFlow does not."""
    return re.sub(r"^(?![A-Za-z0-9.])", "layer", re.sub(r"[^A-Za-z0-9_.\-]", "_", name))


def make_layer(item: Mapping[str, Any], *, frozen: bool, **given: Any) -> Any:
    """frozen says whether a model or layer around this one is frozen. given are further arguments of the layer."""
    kind, config = item["class_name"], values.decode(item["config"])
    name = str(config.get("name", kind))
    if not values.is_from_keras(item) or kind == "Lambda":
        raise custom_code_refusal(
            name, "is a Lambda" if kind == "Lambda" else f"is of the custom class {kind!r}"
        )
    if kind in LOOKUPS and not given:
        raise unsupported(name, f"is a {kind} inside another layer")
    if kind not in LAYERS:
        raise unsupported(name, f"is of the class {kind!r}")
    frozen = frozen or not config.get("trainable", True)
    options = {"name": scope_name(name), **_options(LAYERS[kind], config, name, frozen), **given}
    if isinstance(options.get("ngrams"), list):
        options["ngrams"] = tuple(options["ngrams"])
    if kind == "TextVectorization" and options["output_mode"] == "one_hot":
        raise unsupported(name, "has the setting 'output_mode' = 'one_hot'")
    if kind == "Bidirectional":
        layer = _bidirectional(config, options, frozen)
    elif kind == "TimeDistributed":
        layer = tf.keras.layers.TimeDistributed(make_layer(config["layer"], frozen=frozen), **options)
    elif "cell" in LAYERS[kind].parts:
        # Made this way, it does without the variant for GPUs, which is slow to trace.
        layer = getattr(tf.keras.layers, kind)(unroll=True, **options)
        layer.unroll = False
    else:
        layer = getattr(tf.keras.layers, kind)(**options)
    if frozen:
        layer.trainable = False
    return layer


def _options(rule: LayerRule, config: Mapping[str, Any], name: str, frozen: bool) -> dict[str, Any]:
    required = {"data_format": "channels_last", "autocast": True, **rule.required}
    options = {}
    for key, value in config.items():
        if key in ("name", "trainable", "seed", *rule.ignored.split()) or key.endswith("_initializer"):
            continue
        if key in rule.same.split() or key in rule.renamed:
            options[rule.renamed.get(key, key)] = value
        elif key == "dtype":
            if (policy := values.policy_name(value)) not in ("float32", *MIXED_POLICIES):
                raise unsupported(name, f"has the dtype {policy!r} and not float32")
        elif key in ("activation", "recurrent_activation"):
            is_layer = isinstance(value, dict) and value["class_name"] in (
                "ELU",
                "LeakyReLU",
                "ReLU",
                "Softmax",
            )
            options[key] = make_layer(value, frozen=frozen) if is_layer else values.activation(value, name)
        elif value is None:
            continue
        elif key.endswith("_regularizer"):
            # Unlike Keras 2, Keras 3 leaves frozen weights out of the loss.
            if key == "activity_regularizer" or not frozen:
                options[key] = values.regularizer(value, name)
        elif key.endswith("_constraint"):
            options[key] = tf.keras.constraints.Constraint()  # Never applied; it is there to be warned of.
        elif key not in required or required[key] != value:
            raise unsupported(name, f"has the setting {key!r} = {value!r:.60}")
    return options


def _bidirectional(config: Mapping[str, Any], options: Mapping[str, Any], frozen: bool) -> Any:
    forward, backward = (make_layer(config[key], frozen=frozen) for key in ("layer", "backward_layer"))
    forward.zero_output_for_mask = backward.zero_output_for_mask = forward.return_sequences
    # Keras 2 would copy the layer through its configuration, which cannot hold Keras 3's activations.
    stand_in = tf.keras.layers.SimpleRNN(
        1, return_sequences=forward.return_sequences, return_state=forward.return_state
    )
    layer = tf.keras.layers.Bidirectional(stand_in, **options)
    layer.forward_layer, layer.backward_layer = forward, backward
    return layer
