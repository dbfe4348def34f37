import json
import zipfile

import numpy as np
import pytest
import tensorflow as tf

from task_builder.models.export import export_model
from task_builder.models.saving import save_model
from task_builder.models.screening import refuse_unsafe_model
from task_builder.support.diagnostics import InputError
from tests.models.builders import (
    NAMED_X,
    assert_trains_like_keras,
    floats,
    layers,
    load,
    named_model,
    predict,
    refusal,
    sequential,
)

NAMES = ["model.keras", "model.h5", "saved_model"]
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")]


def save(keras_model, path):
    keras_model.save(str(path), **({} if path.suffix else {"save_traces": False}))
    return path


@pytest.fixture(scope="module")
def varied():
    x = layers.Input((4,))
    norm = layers.Normalization()
    norm.adapt(floats(9, 4) * 3 + 1)
    base = tf.keras.Sequential([layers.Dense(4, tf.nn.leaky_relu), layers.BatchNormalization()])
    base.trainable = False
    twice = layers.Dense(4, layers.LeakyReLU(0.1), kernel_regularizer="l2")
    hidden = twice(twice(base(norm(x)))) * np.float32([1, 2, 3, 4]) + tf.math.tanh(x)
    model = tf.keras.Model(x, layers.Dense(3)(tf.concat([hidden[:, :2], x], 1)))
    model.compile("adam", tf.keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1))
    return model


@pytest.mark.parametrize("name", NAMES)
def test_a_file_trains_as_its_model_and_exports_in_its_own_form(varied, name, tmp_path):
    # The name says nothing of the content, and TensorFlow would read it as a pattern.
    path = save(varied, tmp_path / name).rename(tmp_path / "my model [1]*.bin")
    refuse_unsafe_model(path)
    model, x = load(path), floats(3, 4)
    assert_trains_like_keras(model, varied, x, np.eye(3, dtype=np.float32))

    save_model(model, tmp_path / "bundle")
    export_model(tmp_path / "bundle", model.trainable, model.non_trainable, tmp_path / "out" / name)
    exported = tf.keras.models.load_model(tmp_path / "out" / name)
    np.testing.assert_allclose(exported(x), varied(x), atol=1e-6)
    assert exported.loss.get_config()["label_smoothing"] == 0.1


@pytest.mark.parametrize("name", NAMES)
def test_named_inputs_survive_a_file(name, tmp_path):
    keras_model = named_model()
    model = load(save(keras_model, tmp_path / name), label_name="clicked")
    np.testing.assert_allclose(predict(model, NAMED_X), keras_model(NAMED_X), atol=1e-6)


@pytest.mark.parametrize("name", NAMES)
def test_a_sequential_model_built_by_a_call_takes_any_batch_size(name, tmp_path):
    keras_model = tf.keras.Sequential(
        [layers.Dense(2, kernel_initializer=lambda shape, dtype: tf.ones(shape))]
    )
    keras_model(floats(5, 4))
    keras_model.layers[0].kernel_initializer = _Ones()
    model = load(save(keras_model, tmp_path / name), "huber")
    np.testing.assert_allclose(predict(model, floats(3, 4)), keras_model(floats(3, 4)), atol=1e-6)


@pytest.mark.parametrize("name", NAMES)
def test_a_layer_shared_by_two_inner_models_stays_one_layer(name, tmp_path):
    shared, x = layers.Dense(4, name="tied"), layers.Input((4,))
    keras_model = tf.keras.Model(x, sequential(shared)(sequential(shared, layers.ReLU())(x)))
    keras_model.compile("sgd", "mse")
    model = load(save(keras_model, tmp_path / name))
    assert_trains_like_keras(model, keras_model, floats(3, 4), floats(3, 4))
    save_model(model, tmp_path / "bundle")
    export_model(tmp_path / "bundle", model.trainable, [], tmp_path / f"new_{name}")
    np.testing.assert_equal(load(tmp_path / f"new_{name}").trainable, model.trainable)


@pytest.mark.parametrize("name", NAMES)
def test_layers_that_share_only_a_name_stay_apart(name, tmp_path):
    keras_model = sequential(*(sequential(layers.Dense(4, name="twin")) for _ in range(2)), loss="mse")
    assert len(load(save(keras_model, tmp_path / name)).trainable) == 4


class _Ones(tf.keras.initializers.Ones):
    pass


class Doubling(layers.Layer):
    def call(self, x):
        return 2 * x


def halving(x):
    return x / 2


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("make", "found"),
    [
        (lambda: layers.Lambda(lambda x: x + 1, name="odd"), "is a Lambda"),
        (lambda: Doubling(name="odd"), "'Doubling'"),
        (lambda: layers.Dense(2, halving, name="odd"), "halving"),
    ],
)
def test_python_code_is_refused_by_its_layer(name, make, found, tmp_path):
    diagnostic = refusal(
        save(sequential(tf.keras.Sequential([make()]), layers.Dense(1)), tmp_path / name), "huber"
    )
    assert "the layer 'odd'" in diagnostic.message and found in diagnostic.message
    assert "Python API" in diagnostic.help


def edited(keras_model, path, edit):
    with zipfile.ZipFile(save(keras_model, path)) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    config = json.loads(members["config.json"])
    edit(config)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {"config.json": json.dumps(config)}).items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize("function", ["io.read_file", "io.gfile.remove", "py_function", "raw_ops.WriteFile"])
def test_an_op_layer_may_call_only_tensor_functions(function, tmp_path):
    x = layers.Input((2,))
    keras_model = tf.keras.Model(x, layers.Dense(1)(tf.math.abs(x)))
    path = edited(
        keras_model,
        tmp_path / "m.keras",
        lambda c: c["config"]["layers"][1]["config"].update(function=function),
    )
    assert function in refusal(path, "huber").message
    with pytest.raises(InputError, match=function):
        refuse_unsafe_model(path)


def test_no_module_that_a_file_names_is_imported(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    planted = {"module": "planted", "class_name": "L2", "config": {}, "registered_name": None}
    keras_model = sequential(layers.Dense(1), loss="mse")
    path = edited(keras_model, tmp_path / "a.keras", lambda c: c["compile_config"].update(optimizer=planted))
    assert load(path).loss_name == "mean_squared_error"
    path = edited(
        keras_model,
        tmp_path / "b.keras",
        lambda c: c["config"]["layers"][1]["config"].update(bias_regularizer=planted),
    )
    assert "custom class 'L2'" in refusal(path).message


def test_a_model_over_the_limit_is_refused_before_it_is_built(tmp_path):
    keras_model = sequential(layers.Dense(1), loss="mse")
    path = edited(
        keras_model, tmp_path / "m.keras", lambda c: c["config"]["layers"][1]["config"].update(units=10**11)
    )
    assert "limit of 500 MiB" in refusal(path).message


def test_a_custom_loss_in_a_file_can_be_replaced_by_the_spec(tmp_path):
    path = save(sequential(layers.Dense(1), loss=lambda y, output: y - output), tmp_path / "m.h5")
    assert refusal(path).field == "model.loss"
    assert load(path, "huber").loss_name == "huber"


@pytest.mark.parametrize("name", [*NAMES, None])
def test_mixed_precision_is_computed_in_float32_and_exported_as_it_came(name, tmp_path):
    def made():
        norm = layers.Normalization()
        norm.adapt(floats(9, 4))  # It keeps its statistics in the type that it computes in.
        inner = tf.keras.Sequential([layers.Dense(3, "tanh")])
        return sequential(
            norm, inner, layers.Dense(2), layers.Activation("linear", dtype="float32"), loss="mse"
        )

    plain, x = made(), floats(5, 4)
    tf.keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        mixed = made()
        model = load(save(mixed, tmp_path / name) if name else mixed)
    finally:
        tf.keras.mixed_precision.set_global_policy("float32")
    plain.set_weights(mixed.get_weights())
    assert ["mixed_float16 policy is ignored" in found.message for found in model.warnings] == [True]
    assert_trains_like_keras(model, plain, x, floats(5, 2))
    save_model(model, tmp_path / "model")
    export_model(
        tmp_path / "model", model.trainable, model.non_trainable, out := tmp_path / f"out_{name or '.keras'}"
    )
    assert tf.keras.models.load_model(out).layers[2].compute_dtype == "float16"


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("RandomBrightness", [0.2]),
        ("RandomContrast", [0.5]),
        ("RandomCrop", [3, 3]),
        ("RandomFlip", []),
        ("RandomRotation", [0.2]),
        ("RandomTranslation", [0.2, 0.2]),
        ("RandomZoom", [0.3]),
    ],
)
def test_random_image_layers_draw_anew_in_training_whatever_their_seed(kind, arguments, tmp_path):
    members = getattr(layers, kind)(*arguments, seed=1), layers.Flatten(), layers.Dense(2)
    keras_model, x = sequential(*members, shape=(9, 9, 1), loss="mse"), np.abs(floats(30, 9, 9, 1))
    model = load(save(keras_model, tmp_path / "model.keras"))
    np.testing.assert_allclose(predict(model, x), keras_model(x, training=False), atol=1e-5)
    assert len({predict(model, x, training=True).tobytes() for _ in range(6)}) > 1
