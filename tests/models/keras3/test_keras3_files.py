"""The fixtures, and the values that Keras 3 computed for them, come from tools/make_keras3_fixtures.py."""

import functools
import io
import json
import pathlib
import zipfile

import h5py
import numpy as np
import pytest
import tensorflow as tf

from task_builder.models.export import export_model
from task_builder.models.keras.keras3.archive import read_keras3, write_keras3
from task_builder.models.keras.keras3.layers import LAYERS
from task_builder.models.keras.keras3.operations import OPERATIONS
from task_builder.models.keras.keras3.values import ACTIVATIONS
from task_builder.models.saving import save_model
from tests.models.builders import evaluate, load, predict, refusal
from tests.outside import SHARED

pytestmark = pytest.mark.slow
FIXTURES = pathlib.Path(__file__).parent / "fixtures"
SAMPLES = SHARED / "keras3"
VALUES = dict(np.load(FIXTURES / "values.npz"))
NAMES = ["grids", "nested", "operations", "sequences", "shared", "vectors"]
BRANCHES = [(name, branch) for name in NAMES for branch in VALUES[f"{name}/branches"]]


def inputs(name):
    named = {key.split("/")[2]: value for key, value in VALUES.items() if key.startswith(f"{name}/x/")}
    return named or VALUES[f"{name}/x"]


@functools.cache
def loaded(name):
    """Returns the model, its output, its regularization loss, and its loss against zeros."""
    model = load(FIXTURES / f"{name}.keras", label_name="y")

    def compute():
        predicted = model.forward(model.trainable, model.non_trainable, inputs(name), False)
        (output,), (scoring,) = predicted.outputs, model.outputs
        loss = scoring.loss_weight * tf.reduce_mean(scoring.losses(output, tf.zeros_like(output)))
        return output, predicted.regularization, loss

    return model, *evaluate(compute)


def members_of(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def entries_of(path):
    entries = {}
    with h5py.File(io.BytesIO(members_of(path)["model.weights.h5"])) as file:
        file.visititems(
            lambda k, v: entries.update({k: v[()] if isinstance(v, h5py.Dataset) else dict(v.attrs)})
        )
    return entries


def edited(tmp_path, fixture, kind, item=None, version="3.16.0", **settings):
    """Returns a copy of a fixture with changes to its first layer of a class."""
    members = members_of(FIXTURES / f"{fixture}.keras")
    config = json.loads(members["config.json"])
    layer = next(layer for layer in config["config"]["layers"] if layer["class_name"] == kind)
    layer.update(item or {})
    layer["config"].update(settings)
    members |= {"config.json": json.dumps(config), "metadata.json": json.dumps({"keras_version": version})}
    with zipfile.ZipFile(tmp_path / "edited.keras", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return tmp_path / "edited.keras"


@pytest.mark.parametrize(("name", "branch"), BRANCHES)
def test_each_layer_and_operation_gives_keras_3_values(name, branch):
    index, widths = list(VALUES[f"{name}/branches"]).index(branch), VALUES[f"{name}/widths"]
    columns = slice(sum(widths[:index]), sum(widths[: index + 1]))
    np.testing.assert_allclose(loaded(name)[1][:, columns], VALUES[f"{name}/output"][:, columns], 1e-5, 1e-5)


def test_lookup_layers_give_keras_3_values_and_are_exported_as_they_came(tmp_path):
    original = FIXTURES / "lookups.keras"
    source = read_keras3(original)
    output = source.model(tf.nest.map_structure(tf.constant, inputs("lookups")))
    np.testing.assert_allclose(output, VALUES["lookups/output"], 1e-6)
    for name, content in source.origin.files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    write_keras3(tmp_path, [w.numpy() for w in source.model.trainable_weights], [], tmp_path / "out.keras")
    np.testing.assert_equal(entries_of(tmp_path / "out.keras"), entries_of(original))
    weights = {"model.weights.h5": b""}
    assert members_of(tmp_path / "out.keras") | weights == members_of(original) | weights


def test_the_fixtures_cover_every_table():
    configs = b"".join(members_of(path)["config.json"] for path in FIXTURES.parent.glob("*/*.keras")).decode()
    assert [name for name in (*LAYERS, *OPERATIONS) if f'"class_name": "{name}"' not in configs] == []
    assert {f"Activation:{name}" for name in ACTIVATIONS} <= set(VALUES["vectors/branches"])


@pytest.mark.parametrize("name", NAMES)
def test_losses_and_weight_order_are_keras_3s(name):
    model, _, regularization, loss = loaded(name)
    assert regularization == pytest.approx(VALUES[f"{name}/regularization"], rel=1e-5)
    assert loss == pytest.approx(VALUES[f"{name}/loss_on_zeros"], rel=1e-5)
    np.testing.assert_array_equal(
        np.concatenate([w.ravel() for w in model.trainable]), VALUES[f"{name}/trainable"]
    )
    # The fixture of sequences has recurrent layers in a row, and Keras 3.16 gives the second no mask.
    assert [found for found in model.warnings if name != "sequences" or "padding" not in found.message] == []


def test_dropout_layers_alone_change_in_training():
    model, output, *_ = loaded("vectors")
    in_training = predict(model, np.tile(inputs("vectors"), (9, 1)), training=True)
    changed = ~np.isclose(in_training, np.tile(output, (9, 1)), atol=1e-5).all(axis=0)
    kinds = {
        branch.split(":")[0]
        for branch in np.repeat(VALUES["vectors/branches"], VALUES["vectors/widths"])[changed]
    }
    assert kinds == {"AlphaDropout", "Dropout", "GaussianDropout", "GaussianNoise"}


@pytest.mark.parametrize("name", NAMES)
def test_exporting_the_initial_weights_gives_keras_3s_own_file_back(name, tmp_path):
    model, original = loaded(name)[0], FIXTURES / f"{name}.keras"
    save_model(model, tmp_path)
    export_model(tmp_path, model.trainable, model.non_trainable, tmp_path / "out.keras")
    np.testing.assert_equal(entries_of(tmp_path / "out.keras"), entries_of(original))
    for member in ("config.json", "metadata.json"):
        assert members_of(tmp_path / "out.keras")[member] == members_of(original)[member]


def test_exported_weights_land_in_their_layers(tmp_path):
    model = loaded("nested")[0]
    trainable, non_trainable = (
        [w + 1 + i for i, w in enumerate(ws)] for ws in (model.trainable, model.non_trainable)
    )
    save_model(model, tmp_path)
    export_model(tmp_path, trainable, non_trainable, tmp_path / "out.keras")
    again = load(tmp_path / "out.keras", label_name="y")
    np.testing.assert_equal([*again.trainable, *again.non_trainable], [*trainable, *non_trainable])


@pytest.mark.parametrize(
    ("item", "settings", "expected"),
    [
        ({"class_name": "Lambda"}, {}, "is a Lambda"),
        ({"module": "my_layers"}, {}, "custom class 'Dense'"),
        ({"class_name": "ConvLSTM2D"}, {}, "of the class 'ConvLSTM2D'"),
        ({}, {"future_option": False}, "'future_option'"),
        ({}, {"activation": "sparsemax"}, "activation 'sparsemax'"),
        ({}, {"activation": {"class_name": "function", "module": "builtins", "config": "mine"}}, "'mine'"),
        ({}, {"dtype": "float64"}, "'float64'"),
        ({}, {"data_format": "channels_first"}, "channels_first"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_its_layer(item, settings, expected, tmp_path):
    message = refusal(edited(tmp_path, "shared", "Dense", item, name="odd", **settings)).message
    assert "the layer 'odd'" in message and expected in message


@pytest.mark.parametrize(
    ("fixture", "kind", "settings", "expected"),
    [
        ("nested", "Dense", {"units": 10**11}, "limit of 500 MiB"),
        ("nested", "Dense", {"use_bias": False}, "which no layer uses"),
        ("sequences", "Embedding", {"version": "3.17.0"}, "after 3.16"),
    ],
)
def test_other_refusals(fixture, kind, settings, expected, tmp_path):
    assert expected in refusal(edited(tmp_path, fixture, kind, **settings), label_name="y").message


def test_mixed_precision_runs_in_float32_with_a_warning(tmp_path):
    model = load(
        edited(tmp_path, "nested", "Dense", dtype="mixed_float16", future_option=None), label_name="y"
    )
    assert ["mixed_float16" in found.message for found in model.warnings] == [True]
    np.testing.assert_array_equal(predict(model, inputs("nested")), loaded("nested")[1])


def test_an_unzipped_model_loads(tmp_path):
    with zipfile.ZipFile(FIXTURES / "shared.keras") as archive:
        archive.extractall(tmp_path)
    np.testing.assert_array_equal(predict(load(tmp_path), inputs("shared")), loaded("shared")[1])


@pytest.mark.skipif(not SAMPLES.exists(), reason="the Keras 3 sample models are not beside the checkout")
@pytest.mark.parametrize("name", ["cnn", "mlp_dropout"])
def test_the_sample_models(name):
    expected = np.load(SAMPLES / f"{name}.npz")
    output = predict(load(SAMPLES / f"{name}.keras"), expected["x"])
    np.testing.assert_allclose(output, expected["predictions"], rtol=0, atol=1e-5)
