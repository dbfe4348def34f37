"""The .keras files of other releases and of Windows, made by renaming what Keras 2.14 writes."""

import io
import json
import re
import zipfile

import h5py
import numpy as np
import pytest
import tensorflow as tf

from task_builder.models.export import export_model
from task_builder.models.saving import save_model
from tests.models.builders import floats, layers, load, predict, refusal, sequential

pytestmark = pytest.mark.slow
X = {"word": np.array([[b"b"], [b"z"]], object), "x": floats(2, 3, 4)}
# What each makes of the folder of a layer.
FOLDERS = {
    "2.13": lambda folder: re.sub(r"dense_(\d+)", lambda match: f"dense_{2 * int(match[1])}", folder),
    "2.15": lambda folder: folder.replace("_layer_checkpoint_dependencies", "layers"),
    "windows": lambda folder: folder.replace("/", "\\"),
}


@pytest.fixture(scope="module")
def keras_model():
    word, x = layers.Input((1,), dtype="string", name="word"), layers.Input((3, 4), name="x")
    lookup = layers.StringLookup(output_mode="multi_hot")
    lookup.adapt(["a", "b"])
    shared = layers.Dense(4)
    hidden = sequential(layers.Dense(4), shared, layers.Dense(4), shape=(3, 4))(x)
    for layer in (shared, *(layers.Dense(4, "tanh") for _ in range(11))):  # dense_10 sorts before dense_2.
        hidden = layer(hidden)
    hidden = layers.MultiHeadAttention(2, 2)(hidden, hidden)
    hidden = layers.Bidirectional(layers.GRU(2, return_sequences=True))(hidden)
    hidden = layers.RNN([layers.LSTMCell(2), layers.LSTMCell(2)])(hidden)
    model = tf.keras.Model([word, x], layers.Dense(2)(layers.Concatenate()([hidden, lookup(word)])))
    model.compile("sgd", "mse")
    return model


def arrays_of(path):
    arrays = {}
    with zipfile.ZipFile(path) as archive, h5py.File(io.BytesIO(archive.read("model.weights.h5"))) as file:
        file.visititems(lambda name, x: arrays.update({name: x[()]}) if isinstance(x, h5py.Dataset) else None)
    return {name: array for name, array in arrays.items() if not name.startswith("optimizer")}


def saved(keras_model, folder, renamed=str, configured=str):
    keras_model.save(folder / "2.14.keras")
    weights = io.BytesIO()
    with zipfile.ZipFile(folder / "2.14.keras") as old, zipfile.ZipFile(folder / "model.keras", "w") as new:
        with h5py.File(io.BytesIO(old.read("model.weights.h5"))) as source, h5py.File(weights, "w") as file:
            names = []
            source.visit(names.append)
            for name in (name for name in names if name.endswith("vars")):
                file.create_group(renamed(name[:-5]) + name[-5:]).update(
                    {key: array[()] for key, array in source[name].items()}
                )
        new.writestr("model.weights.h5", weights.getvalue())
        new.writestr("config.json", configured(old.read("config.json").decode()))
        for name in set(old.namelist()) - set(new.namelist()):
            new.writestr(renamed(name).replace("\\", "/"), old.read(name))
    return folder / "model.keras"


@pytest.mark.parametrize("release", FOLDERS)
def test_a_file_is_read_and_exported_with_its_own_names(keras_model, release, tmp_path):
    path = saved(keras_model, tmp_path, FOLDERS[release])
    model = load(path, label_name="y")
    np.testing.assert_allclose(predict(model, X), keras_model([X["word"], X["x"]]), atol=1e-6)
    save_model(model, tmp_path / "bundle")
    export_model(tmp_path / "bundle", model.trainable, model.non_trainable, tmp_path / "out.keras")
    np.testing.assert_equal(arrays_of(tmp_path / "out.keras"), arrays_of(path))


def test_a_layer_without_its_weights_is_named(tmp_path):
    keras_model = sequential(layers.Dense(2), layers.Dense(2, name="last"), loss="mse")
    path = saved(keras_model, tmp_path, lambda folder: folder.replace("dense_1", "other"))
    assert "'last' expected 2 variables" in refusal(path).message


def from_tf_keras(is_robust):
    def added(item):
        settings = {"InputLayer": {"optional": False}, "Softmax": {"robust_masking": is_robust}}
        if item.get("class_name") in settings:
            item["config"] |= settings[item["class_name"]]
        return item

    return lambda text: json.dumps(json.loads(text.replace('"keras', '"tf_keras'), object_hook=added))


def test_the_settings_that_tf_keras_added(tmp_path):
    keras_model = sequential(layers.Dense(2), layers.Softmax(name="last"), loss="mse")
    model = load(saved(keras_model, tmp_path, FOLDERS["2.15"], from_tf_keras(False)))
    np.testing.assert_allclose(predict(model, floats(3, 4)), keras_model(floats(3, 4)), atol=1e-6)
    refused = refusal(saved(keras_model, tmp_path, FOLDERS["2.15"], from_tf_keras(True)))
    assert "'last' has robust_masking=True" in refused.message
