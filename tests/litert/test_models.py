"""Real layers, losses, optimizers and metrics need only Android's ops, and train as in TensorFlow."""

import numpy as np
import pytest
import tensorflow as tf

from task_builder.compiler.processes.packing import has_finite_norm, zero_unless
from task_builder.spec.catalog import LOSS_NAMES, OPTIMIZERS
from task_builder.spec.metrics import METRICS
from task_builder.spec.task import LabelSettings
from task_builder.targets.odp.android import check_android
from task_builder.targets.odp.flatbuffer import build_flatbuffer
from tests.litert import clients, training

pytestmark = pytest.mark.slow
layers = tf.keras.layers
SPARSE = "sparse_categorical_crossentropy"
ACTIVATIONS = [
    *("relu", "elu", "selu", "gelu", "swish", "mish", "softplus", "softsign", "exponential"),
    *("tanh", "sigmoid", "hard_sigmoid", "softmax", tf.nn.relu6, tf.nn.leaky_relu, tf.nn.log_softmax),
]


def stack(shape, *hidden, dtype="float32", outputs=3, activation=None):
    head = [layers.Flatten(), layers.Dense(outputs, activation)]
    return tf.keras.Sequential([tf.keras.Input(shape, dtype=dtype), *hidden, *head])


def branches(shape, *parts, join=layers.Concatenate, dtype="float32"):
    """Side by side, so that no layer's gradient fades in another's."""
    x = tf.keras.Input(shape, dtype=dtype)
    ends = [layers.Flatten()(tf.keras.Sequential(part)(x)) for part in parts]
    return tf.keras.Model(x, layers.Dense(3)(join()(ends)))


def frozen_batch_norm():
    return layers.BatchNormalization(
        trainable=False, gamma_initializer="random_uniform", moving_mean_initializer="random_normal"
    )


def hashed_features():
    inputs = {
        "city": tf.keras.Input([1], dtype=tf.string),
        "item": tf.keras.Input([2], dtype=tf.int64),
        "age": tf.keras.Input([1]),
    }
    embedded = [
        layers.Flatten()(layers.Embedding(7, 2)(layers.Hashing(7, mask_value=mask)(inputs[name])))
        for name, mask in (("city", None), ("city", ""), ("item", None))
    ]
    return tf.keras.Model(inputs, layers.Dense(3)(layers.Concatenate()([*embedded, inputs["age"]])))


MODELS = {
    "activations": lambda: branches([4], *([layers.Dense(3, name)] for name in ACTIVATIONS)),
    "grouped convolutions": lambda: branches(
        [6, 4], *([layers.Dense(4), layers.Conv1D(8, 2, groups=groups)] for groups in (2, 4))
    ),
    "counted ids": lambda: branches(
        [3], *([layers.CategoryEncoding(9, mode)] for mode in ("count", "multi_hot")), dtype="int64"
    ),
    "no bias": lambda: branches(
        [4],
        [layers.Dense(3, "relu", use_bias=False)],
        [layers.Dense(3, "softplus", use_bias=False)],
        [layers.Reshape([4, 1]), layers.Dense(3, "relu", use_bias=False)],
    ),
    "activation layers": lambda: branches(
        [4],
        *(
            [layers.Dense(3), layer]
            for layer in (
                layers.ReLU(6),
                layers.ReLU(2, 0.1),
                layers.LeakyReLU(),
                layers.PReLU(),
                layers.ELU(0.5),
            )
        ),
    ),
    "cnn": lambda: stack(
        [12, 12, 1],
        layers.Conv2D(4, 3, activation="relu"),
        layers.MaxPool2D(),
        layers.Conv2D(5, 3, activation="relu"),
        layers.MaxPool2D(),
    ),
    "conv2d": lambda: branches(
        [7, 6, 2],
        *(
            [layers.Conv2D(2, 1), layer]
            for layer in (
                layers.Conv2D(3, 3, strides=2, padding="same"),
                layers.Conv2D(3, 2, dilation_rate=2),
                layers.Conv2D(3, 3, dilation_rate=2, padding="same"),
                layers.DepthwiseConv2D(3, depth_multiplier=2),
                layers.DepthwiseConv2D(2, dilation_rate=2),
                layers.SeparableConv2D(3, 2, strides=2),
                layers.Conv2DTranspose(2, 3, strides=2),
            )
        ),
    ),
    "image layers": lambda: branches(
        [7, 6, 2],
        *(
            [layers.Conv2D(2, 1), layer]
            for layer in (
                layers.MaxPool2D(3, 2, "same"),
                layers.AveragePooling2D(3, 2, "same"),
                layers.GlobalAveragePooling2D(),
                layers.GlobalMaxPool2D(),
                layers.ZeroPadding2D(),
                layers.Cropping2D(1),
                layers.UpSampling2D(),
                layers.Permute([2, 1, 3]),
                layers.Reshape([6, -1]),
            )
        ),
    ),
    "conv1d": lambda: branches(
        [9, 2],
        *(
            [layers.Dense(2), layer]
            for layer in (
                layers.Conv1D(3, 3, strides=2, activation="relu"),
                layers.Conv1D(3, 2, dilation_rate=2, padding="causal"),
                layers.SeparableConv1D(2, 3),
                layers.DepthwiseConv1D(3),
                layers.MaxPool1D(),
                layers.AveragePooling1D(),
                layers.GlobalMaxPool1D(),
            )
        ),
    ),
    "embedding": lambda: branches(
        [5],
        [layers.Embedding(4, 3)],
        [layers.Embedding(4, 3, mask_zero=True), layers.Dense(2), layers.GlobalMaxPool1D()],
        [layers.Embedding(4, 3), layers.GlobalAveragePooling1D()],
        dtype="int32",
    ),
    "hashing": hashed_features,
    "normalization": lambda: branches(
        [4, 3, 2],
        [layers.Flatten(), layers.Dense(5), layers.LayerNormalization()],
        [layers.Dense(5), layers.LayerNormalization()],
        [layers.Dense(5), layers.LayerNormalization(epsilon=1e-6)],
        [layers.Dense(4), layers.GroupNormalization(2)],
        [layers.Conv2D(3, 2), frozen_batch_norm()],
        [layers.Flatten(), layers.Dense(5), frozen_batch_norm()],
        [layers.Dense(3), layers.UnitNormalization()],
    ),
    "add": lambda: branches(
        [4], [layers.Dense(3, kernel_regularizer="l1_l2")], [layers.Dense(3)], join=layers.Add
    ),
    "multiply": lambda: branches([4], [layers.Dense(3)], [layers.Dense(3)], join=layers.Multiply),
    "recurrent": lambda: branches([3, 2], [layers.LSTM(3)], [layers.GRU(3)], [layers.SimpleRNN(3)]),
    "attention": lambda: tf.keras.Model(
        x := tf.keras.Input([3, 4]),
        layers.Dense(3)(layers.Flatten()(layers.MultiHeadAttention(2, 3)(h := layers.Dense(4)(x), h))),
    ),
}


def check(model, folder, **options):
    client, inputs = training.training_client(model, **options)
    program = build_flatbuffer(client, b"")
    android = check_android(program)
    assert [str(diagnostic) for diagnostic in android.diagnostics] == []
    assert android.min_client_version == "341812000"
    examples = training.made_up_examples(model)
    expected = clients.run_in_tensorflow(client, inputs, examples)
    actual = clients.run_on_device(program, inputs, examples, folder)
    assert np.abs(expected["update"]).max() > 1e-3
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-5, atol=1e-5, err_msg=name)
    return actual


@pytest.mark.parametrize("name", MODELS)
def test_layers(name, tmp_path):
    check(training.load(MODELS[name](), SPARSE, True), tmp_path)


@pytest.mark.parametrize("loss", LOSS_NAMES)
def test_losses(loss, tmp_path):
    if loss == "ctc":
        steps = tf.keras.Sequential([tf.keras.Input([5, 4]), layers.Dense(3)])
        check(training.load(steps, loss, label=LabelSettings(shape=(2,))), tmp_path)
        return
    activation = "softmax" if "categorical" in loss else "sigmoid"
    check(training.load(stack([4], activation=activation), loss), tmp_path)


@pytest.mark.parametrize("loss", [name for name in LOSS_NAMES if "crossentropy" in name])
@pytest.mark.parametrize("from_logits", [True, False])
def test_cross_entropy_of_a_sequence(loss, from_logits, tmp_path):
    # After the Reshape, Keras no longer finds the logits behind the probabilities.
    head = [layers.Dense(3, None if from_logits else "softmax"), layers.Reshape([2, 3])]
    check(training.load(tf.keras.Sequential([tf.keras.Input([2, 4]), *head]), loss, from_logits), tmp_path)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_optimizers_with_two_epochs_and_a_proximal_term(optimizer, tmp_path):
    momentum = {"momentum": 0.9} if optimizer == "SGD" else {}
    recipe = training.recipe(optimizer, epochs=2, proximal=0.1, **momentum)
    check(training.load(stack([4], layers.Dense(3, "tanh")), SPARSE, True), tmp_path, training=recipe)


def test_every_metric(tmp_path):
    choices = [(name, "") for name in METRICS]
    choices += [(name, "top_k=2") for name in METRICS if "top_k" in METRICS[name].parameters]
    choices += [("auc-pr", "multi_label=true"), ("recall", "class_id=1")]
    measured = set()
    for loss, activation in [
        *((SPARSE, activation) for activation in ("softmax", None)),
        *(("categorical_crossentropy", activation) for activation in ("softmax", None)),
        *(("binary_crossentropy", activation) for activation in ("sigmoid", None)),
    ]:
        model = training.load(stack([4], activation=activation), loss, activation is None)
        measured |= check(model, tmp_path, metrics=choices).keys()
    assert measured >= {training.choose_metric(*choice).key for choice in choices}


@pytest.mark.parametrize("wild", [np.nan, np.inf, -np.inf, 3e38, 1e25, 1.0])
def test_an_update_that_is_not_finite_is_still_zeroed(wild, tmp_path):
    """TFLite's arithmetic turns infinity into the largest float, which must not pass for an update."""
    inputs = {"old": np.zeros(37, np.float32), "new": np.zeros(37, np.float32)}

    def work(_, fed):
        update = 0.1 * (fed["old"] - fed["new"])
        screened = zero_unless(has_finite_norm(update), update)
        return {"update": tf.clip_by_global_norm([screened], 0.05)[0][0]}

    program = build_flatbuffer(clients.client_graph(work, inputs), b"")
    for place in (0, 36):  # Within the vectorized part of each kernel, and after it.
        new = np.full(37, 0.01, np.float32)
        new[place] = wild
        update = clients.run_on_device(program, {**inputs, "new": new}, [], tmp_path)["update"]
        assert np.linalg.norm(update) == pytest.approx(0.05 if wild == 1 else 0, rel=1e-6, abs=0)
