"""Small models, and the ways in which the tests use a loaded one."""

import numpy as np
import pytest
import tensorflow as tf

from task_builder.models.loading import load_model
from task_builder.spec.task import LabelSettings, ModelSettings
from task_builder.support.diagnostics import InputError

layers = tf.keras.layers
SPARSE = "sparse_categorical_crossentropy"


def load(source, loss=None, from_logits=None, label_name="", weight_name="", outputs=(), **label):
    settings = ModelSettings(
        None, loss, from_logits, label_name, LabelSettings(**label), outputs, weight_name
    )
    return load_model(source, settings)


def refusal(source, *settings, **named_settings):
    """Returns the one diagnostic that loading gives."""
    with pytest.raises(InputError) as raised:
        load(source, *settings, **named_settings)
    (diagnostic,) = raised.value.diagnostics
    assert diagnostic.help
    return diagnostic


def sequential(*members, shape=(4,), dtype=None, loss=None):
    tf.keras.utils.set_random_seed(0)
    model = tf.keras.Sequential([layers.Input(shape, dtype=dtype), *members])
    if loss is not None:
        model.compile("adam", loss)
    return model


def floats(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def evaluate(function):
    """Runs a function in a plain graph, as the compiler does."""
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        return session.run(function())


def predict(model, x, training=False):
    return evaluate(lambda: model.forward(model.trainable, model.non_trainable, x, training).outputs[0])


def loss_and_gradients(model, x, y, *example_weights):
    def compute():
        weights = [tf.constant(weight) for weight in model.trainable]
        with tf.GradientTape() as tape:
            tape.watch(weights)
            batch = x, *tf.nest.map_structure(tf.constant, (y, *example_weights))
            loss = model.score(weights, model.non_trainable, batch, training=True).loss
        return loss, [tf.convert_to_tensor(gradient) for gradient in tape.gradient(loss, weights)]

    return evaluate(compute)


def assert_trains_like_keras(model, keras_model, x, y, *example_weights):
    with tf.GradientTape() as tape:
        output = keras_model(x, training=True)
        by_position = [
            tf.constant(each[:, None] * np.ones(output.shape[1], np.float32)) for each in example_weights
        ]
        expected_loss = keras_model.compute_loss(
            x, tf.nest.map_structure(tf.constant, y), output, *by_position
        )
    expected = tape.gradient(expected_loss, keras_model.trainable_weights)
    loss, gradients = loss_and_gradients(model, x, y, *example_weights)
    np.testing.assert_allclose(loss, expected_loss, rtol=1e-5)
    for gradient, expected_gradient in zip(gradients, expected, strict=True):
        np.testing.assert_allclose(gradient, tf.convert_to_tensor(expected_gradient), rtol=1e-4, atol=1e-6)


def named_model():
    """Its inputs are of every type, and not in the order of their names."""
    inputs = {
        "z-city": layers.Input((1,), dtype="string", name="z-city"),
        "m-price": layers.Input((2,), name="m-price"),
        "b-count": layers.Input((1,), dtype="int32", name="b-count"),
        "a-id": layers.Input((), dtype="int64", name="a-id"),
    }
    city = layers.Flatten()(layers.Embedding(7, 2)(layers.Hashing(7)(inputs["z-city"])))
    parts = [
        city,
        inputs["m-price"],
        tf.cast(inputs["b-count"], tf.float32),
        layers.Embedding(3, 2)(inputs["a-id"]),
    ]
    model = tf.keras.Model(list(inputs.values()), layers.Dense(1, "sigmoid")(layers.Concatenate()(parts)))
    model.compile("sgd", "bce")
    return model


NAMED_X = {
    "z-city": np.array([[b"Oslo"], [b"Lima"]], object),
    "m-price": floats(2, 2),
    "b-count": np.array([[3], [1]], np.int32),
    "a-id": np.array([2, 0], np.int64),
}
