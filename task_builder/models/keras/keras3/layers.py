"""Makes the Keras 2 layer that computes what a Keras 3 layer does."""

import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from task_builder.models.failures import custom_code_refusal
from task_builder.models.keras.keras2.precision import MIXED_POLICIES
from task_builder.models.keras.keras3 import adapters, attention, values
from task_builder.models.keras.keras3.values import unsupported

_HEIGHT, _WIDTH = -3, -2
_FLIPPED_AXES = {"horizontal": [_WIDTH], "vertical": [_HEIGHT], "horizontal_and_vertical": [_WIDTH, _HEIGHT]}


def _for_each_image(images: tf.Tensor, low: float, high: float) -> tf.Tensor:
    """As in Keras, a tensor with three axes is one image."""
    return tf.random.uniform([tf.shape(images)[0], 1, 1, 1] if images.shape.rank == 4 else [], low, high)


class RandomFlip(tf.keras.layers.Layer):
    def __init__(self, release: values.Release, name: str, mode: str) -> None:
        super().__init__(name=name)
        self.axes = tuple(_FLIPPED_AXES[mode])
        self.flips_both_or_none = release >= values.IMAGE_LAYERS_DRAW_ONCE_PER_IMAGE

    @tf.autograph.experimental.do_not_convert
    def call(self, images: tf.Tensor, training: bool = False) -> tf.Tensor:
        images, is_flipped = tf.cast(images, tf.float32), None
        for axis in self.axes if training else ():
            if is_flipped is None or not self.flips_both_or_none:
                is_flipped = tf.cast(_for_each_image(images, 0, 1) <= 0.5, tf.float32)
            images = is_flipped * tf.reverse(images, [axis]) + (1 - is_flipped) * images
        return images


class RandomContrast(tf.keras.layers.Layer):
    def __init__(
        self, release: values.Release, name: str, factor: Any, value_range: Sequence[float] = (0, 255)
    ) -> None:
        super().__init__(name=name)
        self.less, self.more = factor if isinstance(factor, Sequence) else (factor, factor)
        self.darkest, self.brightest = value_range
        self.is_per_image = release >= values.IMAGE_LAYERS_DRAW_ONCE_PER_IMAGE

    @tf.autograph.experimental.do_not_convert
    def call(self, images: tf.Tensor, training: bool = False) -> tf.Tensor:
        images, bounds = tf.cast(images, tf.float32), (1 - self.less, 1 + self.more)
        if not training:
            return images
        factor = _for_each_image(images, *bounds) if self.is_per_image else tf.random.uniform([], *bounds)
        mean = tf.reduce_mean(images, [_HEIGHT, _WIDTH], keepdims=True)
        return tf.clip_by_value((images - mean) * factor + mean, self.darkest, self.brightest)


class CategoryEncoding(tf.keras.layers.Layer):
    def __init__(self, release: values.Release, name: str, num_tokens: int, output_mode: str) -> None:
        super().__init__(name=name)
        self.num_tokens, self.output_mode = num_tokens, output_mode

    @tf.autograph.experimental.do_not_convert
    def call(self, ids: tf.Tensor, training: bool = False) -> tf.Tensor:
        if ids.dtype != tf.int64:
            ids = tf.cast(ids, tf.int32)
        if self.output_mode == "one_hot":
            has_spare_axis = ids.shape.rank > 1 and ids.shape[-1] == 1
            return tf.one_hot(tf.squeeze(ids, -1) if has_spare_axis else ids, self.num_tokens)
        if (
            ids.shape.rank != 2
        ):  # With one axis Keras counts over the batch, and with more its back ends differ.
            raise ValueError(f"{self.output_mode} takes one vector of ids for each example, not {ids.shape}")
        return tf.raw_ops.DenseBincount(
            input=ids,
            size=tf.constant(self.num_tokens, ids.dtype),
            weights=tf.zeros([0]),
            binary_output=self.output_mode == "multi_hot",
        )


def ordered(factor: Any) -> Any:
    """Keras 3 takes a range in either order, and a number with either sign."""
    return factor and (tuple(sorted(factor)) if isinstance(factor, Sequence) else abs(factor))


@dataclasses.dataclass(frozen=True)
class LayerRule:
    """A setting that is not named here, nor handled for every layer, must be null."""

    same: str = ""  # Settings that mean the same in both versions, separated by spaces.
    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # Settings with one supported value.
    required: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    ignored: str = ""  # Settings with no effect on what a task computes.
    parts: tuple[
        str, ...
    ] = ()  # The sublayers with weights: their attributes, and their folders in the file.


def _each(names: str, rule: LayerRule) -> dict[str, LayerRule]:
    return dict.fromkeys(names.split(), rule)


_WINDOW = "kernel_size strides padding dilation_rate use_bias"
_RECURRENT = (
    "units use_bias dropout recurrent_dropout return_sequences return_state go_backwards zero_output_for_mask"
)


def _recurrent(same: str = "") -> LayerRule:
    ignored = "unroll use_cudnn unit_forget_bias implementation"
    return LayerRule(f"{_RECURRENT} {same}", required={"stateful": False}, ignored=ignored, parts=("cell",))


MERGES = _each("Add Average Maximum Minimum Multiply Subtract", LayerRule()) | {
    "Concatenate": LayerRule("axis"),
    "Dot": LayerRule("axes normalize"),
}
_LOOKUP = "max_tokens output_mode pad_to_max_tokens"
_VOCABULARY = "dtype vocabulary vocabulary_size idf_weights"  # building.py reads these.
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
_RESAMPLING = "fill_mode fill_value interpolation"
RANDOM_IMAGE_LAYERS = {
    "RandomBrightness": LayerRule("factor value_range"),
    "RandomContrast": LayerRule("factor value_range"),
    "RandomFlip": LayerRule("mode"),
    "RandomRotation": LayerRule(f"factor {_RESAMPLING}"),
    **_each("RandomTranslation RandomZoom", LayerRule(f"height_factor width_factor {_RESAMPLING}")),
}
LAYERS: Mapping[str, LayerRule] = {
    **MERGES,
    **LOOKUPS,
    **RANDOM_IMAGE_LAYERS,
    "Dense": LayerRule("units use_bias"),
    "EinsumDense": LayerRule("equation output_shape bias_axes"),
    "Embedding": LayerRule("input_dim output_dim mask_zero"),
    **_each("Conv1D Conv2D Conv3D", LayerRule(f"filters groups {_WINDOW}")),
    **_each("Conv1DTranspose Conv2DTranspose", LayerRule(f"filters {_WINDOW}", required={"groups": 1})),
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
    "CategoryEncoding": LayerRule("num_tokens output_mode", required={"sparse": False}),
    "SimpleRNN": _recurrent(),
    "GRU": _recurrent("reset_after"),
    "LSTM": _recurrent(),
    "Bidirectional": LayerRule(
        "merge_mode", ignored="layer backward_layer", parts=("forward_layer", "backward_layer")
    ),
    "TimeDistributed": LayerRule(ignored="layer", parts=("layer",)),
    "MultiHeadAttention": LayerRule(
        "num_heads key_dim value_dim dropout use_bias output_shape attention_axes",
        required={"use_gate": False},
        ignored="flash_attention",
        parts=attention.PROJECTIONS,
    ),
}
# Keras 2's layers of these names compute something else.
_OUR_OWN = {
    each.__name__: each
    for each in (attention.MultiHeadAttention, CategoryEncoding, RandomContrast, RandomFlip)
}
_ACTIVATION_LAYERS = ("ELU", "LeakyReLU", "ReLU", "Softmax")


def scope_name(name: str) -> str:
    """Keras 3 allows any name, and TensorFlow does not."""
    return re.sub(r"^(?![A-Za-z0-9.])", "layer", re.sub(r"[^A-Za-z0-9_.\-]", "_", name))


def make_layer(item: Mapping[str, Any], release: values.Release, **given: Any) -> Any:
    """given are further arguments of the Keras 2 layer."""
    kind, config = item["class_name"], values.decode(item["config"])
    name = str(config.get("name", kind))
    if not values.is_from_keras(item) or kind == "Lambda":
        raise custom_code_refusal(
            name, "is a Lambda" if kind == "Lambda" else f"is of the custom class {kind!r}"
        )
    if kind in (*LOOKUPS, "Functional", "Sequential") and not given:
        raise unsupported(name, f"is a {kind} inside another layer")
    if kind not in LAYERS:
        raise unsupported(name, f"is of the class {kind!r}")
    is_trainable = config.get("trainable", True)
    if kind in adapters.KINDS:
        lora = {key: config.pop(key, None) for key in ("lora_rank", "lora_alpha")}
        given |= lora if lora["lora_rank"] and is_trainable else {}
    options = {"name": scope_name(name), **_options(LAYERS[kind], config, name, release), **given}
    # The weights of these two are their inner layers', and those have flags of their own.
    if kind == "Bidirectional":
        return _bidirectional(config, options, release)
    if kind == "TimeDistributed":
        inner = make_layer(config["layer"], release)
        inner.activity_regularizer = None  # Keras 3 calls it in a way that skips this.
        return tf.keras.layers.TimeDistributed(inner, **options)
    layer = _single_layer(kind, name, options, release)
    if kind != "MultiHeadAttention" and "activity_regularizer" in options:
        # Keras 2's EinsumDense drops the argument.
        layer.activity_regularizer = options["activity_regularizer"]
    layer.trainable = is_trainable
    return layer


def _single_layer(kind: str, name: str, options: dict[str, Any], release: values.Release) -> Any:
    if kind in _OUR_OWN:
        return _OUR_OWN[kind](release, **options)
    if kind in RANDOM_IMAGE_LAYERS:
        options |= {key: ordered(value) for key, value in options.items() if key.endswith("factor")}
    if "lora_rank" in options:
        return adapters.adapted_class(kind)(**options)
    if kind == "TextVectorization":
        if options["output_mode"] == "one_hot":
            raise unsupported(name, "has the setting 'output_mode' = 'one_hot'")
        if isinstance(options.get("ngrams"), list):
            options["ngrams"] = tuple(options["ngrams"])
    if "cell" in LAYERS[kind].parts:
        # Made this way, it does without the variant for GPUs, which is slow to trace.
        layer = getattr(tf.keras.layers, kind)(unroll=True, **options)
        layer.unroll = False
        return layer
    layer = getattr(tf.keras.layers, kind)(**options)
    if kind == "ActivityRegularization":
        layer.activity_regularizer = _on_activity(layer.activity_regularizer, release)
    return layer


def _options(
    rule: LayerRule, config: Mapping[str, Any], name: str, release: values.Release
) -> dict[str, Any]:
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
            is_layer = isinstance(value, dict) and value["class_name"] in _ACTIVATION_LAYERS
            options[key] = make_layer(value, release) if is_layer else values.activation(value, name)
        elif value is None:
            continue
        elif key == "activity_regularizer":
            options[key] = _on_activity(values.regularizer(value, name), release)
        elif key.endswith("_regularizer"):
            # Unlike Keras 2, Keras 3 leaves frozen weights out of the loss.
            if config.get("trainable", True):
                options[key] = values.regularizer(value, name)
        elif key.endswith("_constraint"):
            options[key] = tf.keras.constraints.Constraint()  # Never applied; it is there to be refused.
        elif key not in required or required[key] != value:
            raise unsupported(name, f"has the setting {key!r} = {value!r:.60}")
    return options


def _on_activity(regularizer: Any, release: values.Release) -> Any:
    """Keras 2 divides an activity loss by the size of the batch."""
    if release >= values.ACTIVITY_LOSS_IS_A_MEAN:
        return regularizer
    return functools.partial(_times_batch_size, regularizer)


def _times_batch_size(regularizer: Any, output: tf.Tensor) -> tf.Tensor:
    return regularizer(output) * tf.cast(tf.shape(output)[0], tf.float32)


def _bidirectional(config: Mapping[str, Any], options: Mapping[str, Any], release: values.Release) -> Any:
    forward, backward = (make_layer(config[key], release) for key in ("layer", "backward_layer"))
    forward.zero_output_for_mask = backward.zero_output_for_mask = forward.return_sequences
    # Keras 2 would copy the layer through its configuration, which cannot hold Keras 3's activations.
    stand_in = tf.keras.layers.SimpleRNN(
        1, return_sequences=forward.return_sequences, return_state=forward.return_state
    )
    layer = tf.keras.layers.Bidirectional(stand_in, **options)
    layer.forward_layer, layer.backward_layer = forward, backward
    return layer
