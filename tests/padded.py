"""Tasks on padded sequences, with weights and several outputs, and Keras's own model of each."""

import functools
import pathlib
import tempfile

import numpy as np
import tensorflow as tf
from google.protobuf import text_format

from tests import builds

layers = tf.keras.layers
STEPS, SYMBOLS, IGNORED = 4, 6, -100
CLASS_WEIGHTS = [1, 2, 0.5, 1, 3, 1]
_FOLDER = tempfile.TemporaryDirectory()
_METRICS = 'metrics { name: "perplexity" } '
SPECS = {
    "adam": (_METRICS + "client_optimizer: ADAM", f"model {{ ignore_class: {IGNORED} }}", ["litert", "odp"]),
    "fed_sgd": ("type: FED_SGD", f"model {{ ignore_class: {IGNORED} }}", ["tff"]),
    "two outputs": (
        _METRICS + 'metrics { name: "mean_absolute_error" output: "Length" }',
        f"""data {{ weight_column: "w" }}
        model {{
          outputs {{ name: "next"  ignore_class: {IGNORED}  class_weights: {CLASS_WEIGHTS} }}
          outputs {{ name: "Length"  loss_weight: 0.25 }}
        }}""",
        ["tff", "litert", "odp", "nvflare"],
    ),
}


def keras_model(name):
    builds.seed_weights()
    ids = layers.Input([STEPS], dtype="int32")
    vectors = layers.Embedding(SYMBOLS, 3, mask_zero=True)(ids)
    outputs = [layers.Dense(SYMBOLS, kernel_regularizer="l2", name="next")(vectors)]
    losses = [tf.keras.losses.SparseCategoricalCrossentropy(True, IGNORED)]
    if name == "two outputs":
        outputs.append(layers.Dense(1, name="Length")(layers.GlobalMaxPooling1D()(vectors)))
        losses.append("mse")
    model = tf.keras.Model(ids, outputs)
    model.compile("sgd", losses)
    return model


def spec(name, **more):
    process, settings, _ = SPECS[name]
    config = builds.make_spec(process=process, **{"privacy": "clip_norm: 1000", **more})
    config.ClearField("model")
    return text_format.Merge(settings, config)


@functools.cache
def bundle(name):
    return builds.build(
        pathlib.Path(_FOLDER.name, name), spec(name), keras_model(name), targets=SPECS[name][2]
    )


def examples(count, seed=0):
    """Each has from 1 to STEPS real inputs, and some of their labels are to be ignored."""
    random = np.random.default_rng(seed)
    lengths = random.integers(1, STEPS + 1, (count, 1))
    x = random.integers(1, SYMBOLS, (count, STEPS)) * (np.arange(STEPS) < lengths)
    y = random.integers(0, SYMBOLS, (count, STEPS))
    y[:, 1:][random.random((count, STEPS - 1)) < 0.3] = IGNORED
    weights = random.uniform(0, 2, count).astype(np.float32)
    return {"x": x, "y": y, "next": y, "Length": lengths.astype(np.float32), "w": weights}
