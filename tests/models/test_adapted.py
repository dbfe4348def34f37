"""What adapt() may have taken from data is published only if the spec declares it public."""

import json
import pathlib

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff
from google.protobuf import text_format

import task_builder
from task_builder.models.functional.tracing import save_functional_model
from task_builder.models.loading import load_model
from task_builder.spec.task import ModelSettings
from task_builder.support.diagnostics import InputError
from tests import builds

layers = tf.keras.layers
KERAS3 = pathlib.Path(__file__).parent / "keras3" / "fixtures"
LINE = "model { adapted_to_public_data: true }"
NUMBERS = np.random.default_rng(0).normal(50, 9, (20, 5)).astype("float32")
MOMENTS, BINS = "the mean and variance of the layer 'odd'", "the bin boundaries of the layer 'odd'"
VOCABULARY = "the vocabulary of the layer 'odd'"


def adapted(layer, data=NUMBERS):
    layer.adapt(data)
    return layer


def around(*middle, dtype="float32", width=5):
    return tf.keras.Sequential([layers.Input([width], dtype=dtype), *middle, layers.Dense(3)])


def scaled():
    return around(adapted(layers.Normalization(name="odd")))


def binned():
    bins = layers.Discretization([40.0, 50.0], name="odd")
    return around(bins, layers.Embedding(3, 2), layers.Flatten())


def hidden_in_a_function():
    scale = adapted(layers.Normalization(name="odd"))
    return around(layers.Lambda(lambda x: scale(x)))


def functional(model):
    return tff.learning.models.functional_model_from_keras(
        model,
        tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        (tf.TensorSpec([None, 5]), tf.TensorSpec([None, 1], tf.int64)),
    )


def given():
    return around(layers.Normalization(mean=50, variance=81, name="odd"))


def looking_up(layer, data, dtype):
    return around(adapted(layer, data), dtype=dtype, width=1)


MODELS = {
    "normalization": (scaled, MOMENTS),
    "given values": (given, MOMENTS),
    "discretization": (binned, BINS),
    "nested": (lambda: around(tf.keras.Sequential([scaled()])), MOMENTS),
    "hidden in a function": (hidden_in_a_function, MOMENTS),
    "text": (
        lambda: looking_up(layers.TextVectorization(output_mode="count", name="odd"), ["janedoe"], "string"),
        VOCABULARY,
    ),
    "strings": (
        lambda: looking_up(layers.StringLookup(output_mode="one_hot", name="odd"), ["janedoe"], "string"),
        VOCABULARY,
    ),
    "integers": (
        lambda: looking_up(layers.IntegerLookup(output_mode="one_hot", name="odd"), [7], "int64"),
        VOCABULARY,
    ),
    "functional normalization": (lambda: functional(given()), MOMENTS),
    "functional discretization": (lambda: functional(binned()), BINS),
}


def refusal(tmp_path, model):
    with pytest.raises(InputError) as failure:
        builds.build(tmp_path / "bundle", builds.make_spec(), model, targets=["tff"])
    assert not (tmp_path / "bundle").exists()
    (found,) = (each for each in failure.value.diagnostics if each.field == "model.adapted_to_public_data")
    assert LINE in found.help
    return found.message


@pytest.mark.parametrize("name", MODELS)
def test_the_build_names_the_layer_and_the_line_to_add(name, tmp_path):
    make, part = MODELS[name]
    assert f": {part}. " in refusal(tmp_path, make())


def test_files_are_refused_too(tmp_path):
    scaled().save(tmp_path / "m.keras")
    assert MOMENTS in refusal(tmp_path, tmp_path / "m.keras")
    save_functional_model(functional(given()), tmp_path / "functional")
    assert MOMENTS in refusal(tmp_path, tmp_path / "functional")


def test_keras_3_layers_are_found():
    def parts(name):
        return load_model(KERAS3 / name, ModelSettings(None, "mean_squared_error", None, "y")).fitted_parts

    assert sum("vocabulary" in part for part in parts("lookups.keras")) == 14
    assert sum("mean and variance" in part for part in parts("vectors.keras")) == 2


def test_layers_that_measure_each_batch_need_no_declaration():
    model = functional(around(layers.LayerNormalization(), layers.UnitNormalization()))
    assert not load_model(model, ModelSettings(None, None, None, "")).fitted_parts


def test_tune_refuses_before_it_reads_any_data(tmp_path):
    scaled().save(tmp_path / "m.keras")
    spec = builds.make_spec(more='targets: "tff" model { path: "m.keras" }')
    spec.differential_privacy.ClearField("noise_multiplier")
    (tmp_path / "spec.textproto").write_text(text_format.MessageToString(spec))
    (tmp_path / "empty.csv").touch()
    with pytest.raises(InputError, match="adapted_to_public_data"):
        options = task_builder.TuneOptions(run_dir=tmp_path / "study")
        task_builder.tune(tmp_path / "spec.textproto", tmp_path / "empty.csv", options)


def test_the_declaration_is_among_the_assumptions(tmp_path):
    bundle = builds.build(tmp_path, builds.make_spec(more=LINE), scaled(), targets=["tff"])
    privacy = json.loads((bundle.path / "report.json").read_text())["privacy"]
    assert any(MOMENTS in each and "adapted_to_public_data" in each for each in privacy["assumptions"])
    assert "'odd'" not in str(privacy["not_covered"])
