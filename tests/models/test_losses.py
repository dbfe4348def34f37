import numpy as np
import pytest
import tensorflow as tf

from task_builder.models.losses.known import LOSSES, compiled_loss
from task_builder.runtime.schema import Feature
from task_builder.spec.catalog import LOSS_NAMES
from tests.models.builders import (
    SPARSE,
    assert_trains_like_keras,
    floats,
    layers,
    load,
    loss_and_gradients,
    refusal,
    sequential,
)


def test_every_name_in_a_spec_has_a_loss():
    assert tuple(LOSSES) == LOSS_NAMES


@pytest.mark.parametrize("name", [name for name in LOSS_NAMES if not LOSSES[name].formula])
def test_each_loss_is_keras_loss(name):
    keras_model = sequential(layers.Dense(3, "sigmoid" if "binary" in name else "softmax"))
    model = load(keras_model, name)
    keras_model.compile("sgd", name)
    y = np.array([[2], [0]]) if name == SPARSE else np.eye(3, dtype=np.float32)[:2]
    assert model.batch_spec[1].is_compatible_with(tf.constant(y))
    assert_trains_like_keras(model, keras_model, floats(2, 4), y)


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (tf.keras.losses.SparseCategoricalCrossentropy(True, ignore_class=0), np.array([[0, 2], [1, 1]])),
        (tf.keras.losses.SparseCategoricalCrossentropy(True), np.array([[0, 2], [1, 1]])),
        (tf.keras.losses.CategoricalCrossentropy(True, 0.2), np.eye(3, dtype=np.float32)[[[0, 2], [1, 1]]]),
    ],
)
def test_compiled_options_apply_to_a_sequence(loss, y):
    keras_model = sequential(layers.Dense(3), shape=(2, 4), loss=loss)
    model = load(keras_model)
    assert model.outputs[0].logits and model.batch_spec[1].is_compatible_with(tf.constant(y))
    assert_trains_like_keras(model, keras_model, floats(2, 2, 4), y)


def test_an_output_of_rank_one_is_not_broadcast_against_its_label():
    keras_model = sequential(layers.Dense(1), layers.Reshape(()), loss="mse")
    model, x, y = load(keras_model), floats(3, 4), np.float32([[1], [2], [3]])
    assert model.schema.label == Feature("y", "float32", (1,))
    assert loss_and_gradients(model, x, y)[0] == pytest.approx(np.mean((keras_model(x) - y[:, 0]) ** 2))


@pytest.mark.parametrize(
    ("units", "activation", "loss"), [(2, "softmax", SPARSE), (1, "sigmoid", "binary_crossentropy")]
)
def test_a_saturated_output_still_has_a_gradient(units, activation, loss):
    keras_model = sequential(layers.Dense(units, use_bias=False), layers.Activation(activation), shape=(1,))
    keras_model.set_weights([np.array([[200.0, 0.0][:units]])])
    value, (gradient,) = loss_and_gradients(
        load(keras_model, loss), np.float32([[1]]), np.array([[units - 1]])
    )
    assert (value, gradient[0, 0]) == (200, 1)


@pytest.mark.parametrize(
    ("activation", "compiled", "loss", "from_logits", "logits", "fields"),
    [
        (None, None, SPARSE, True, True, []),
        (None, SPARSE, None, True, True, []),
        (None, tf.keras.losses.SparseCategoricalCrossentropy(True), SPARSE, None, True, []),
        (None, SPARSE, None, None, False, ["model.from_logits"]),
        ("softmax", None, SPARSE, True, False, ["model.from_logits"]),
        ("softmax", "mse", SPARSE, None, False, ["model.loss"]),
        (None, "mse", None, True, None, ["model.from_logits"]),
        (None, tf.keras.losses.Huber(reduction="sum"), None, None, None, []),
    ],
)
def test_the_spec_against_the_model(activation, compiled, loss, from_logits, logits, fields):
    model = load(sequential(layers.Dense(3, activation), loss=compiled), loss, from_logits)
    assert model.outputs[0].logits is logits
    assert [found.field for found in model.warnings] == fields


@pytest.mark.parametrize("reduction", ["sum", "none"])
@pytest.mark.parametrize("named", [None, "huber"])
@pytest.mark.parametrize("weights", [(), (np.float32([1, 0, 3]),)])
def test_a_loss_that_keras_sums_has_the_gradient_of_the_sum_and_reports_the_mean(reduction, named, weights):
    loss = tf.keras.losses.Huber(reduction=reduction)
    keras_model = sequential(layers.Dense(2), shape=(5, 4), loss=loss)
    keras_model.compile(tf.keras.optimizers.SGD(1.0), loss)
    x, y = floats(3, 5, 4), floats(3, 5, 2)
    model = load(keras_model, named, weight_name="w" if weights else "")
    value, gradients = loss_and_gradients(model, x, y, *weights)
    by_position = [np.tile(each[:, None], 5) for each in weights]
    assert value == pytest.approx(tf.keras.losses.Huber()(y, keras_model(x), *by_position).numpy(), rel=1e-5)
    keras_model.train_on_batch(x, y, *by_position)
    for before, gradient, after in zip(model.trainable, gradients, keras_model.get_weights(), strict=True):
        np.testing.assert_allclose(before - gradient, after, rtol=1e-5, atol=1e-5)


def test_a_sum_is_refused_where_keras_takes_the_batch_for_one_example():
    flat = sequential(layers.Dense(1), layers.Reshape(()), loss=tf.keras.losses.Huber(reduction="sum"))
    assert "reduction='sum'" in refusal(flat).message


@pytest.mark.parametrize(
    ("units", "activation", "loss", "expected"),
    [
        (
            3,
            "sigmoid",
            "categorical_crossentropy",
            "ends in a sigmoid, but categorical_crossentropy is for a",
        ),
        (3, "sigmoid", SPARSE, "is for a softmax"),
        (2, "softmax", "binary_crossentropy", "ends in a softmax, but binary_crossentropy is for a sigmoid"),
        (1, "softmax", "binary_crossentropy", "a softmax over one unit"),
        (1, "softmax", "mse", "a softmax over one unit"),
    ],
)
def test_a_last_activation_that_does_not_fit_is_refused(units, activation, loss, expected):
    assert expected in refusal(sequential(layers.Dense(units, activation), loss=loss)).message


def test_a_missing_or_unfit_loss_points_at_the_spec():
    keras_model = sequential(layers.Dense(1))
    assert refusal(keras_model).field == refusal(keras_model, "no_such_loss").field == "model.loss"
    unfit = refusal(keras_model, SPARSE)
    assert unfit.field == "model.loss" and unfit.message.count("(None, 1)") == 2


@pytest.mark.parametrize(
    ("setting", "name"),
    [
        ("MSE", "mean_squared_error"),
        (["kld"], "kl_divergence"),
        ({"head": "huber"}, "huber"),
        (tf.keras.losses.mae, "mean_absolute_error"),
        ({"class_name": "function", "module": "builtins", "config": "poisson"}, "poisson"),
        ({"class_name": "function", "module": "mine", "config": "poisson"}, None),
        ({"class_name": "Huber", "module": "mine", "registered_name": "Huber", "config": {}}, None),
        ({"class_name": "__lambda__", "config": {"value": []}}, None),
    ],
)
def test_compile_settings_in_each_written_form(setting, name):
    ((loss, _),) = compiled_loss(setting).by_output([[""]])
    assert (loss.name if loss.is_standard else None) == name
