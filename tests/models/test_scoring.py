"""Padding, weights, labels and several outputs, at the level of one batch."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from task_builder.models.keras.outputs import TracedOutput, describe_outputs
from task_builder.models.losses.known import compiled_loss
from task_builder.models.metrics.fitting import fit_metrics
from task_builder.runtime.schema import Feature
from task_builder.spec.metrics import choose_metric
from task_builder.spec.task import LabelSettings, ModelSettings, OutputSettings
from tests.models import keras3_losses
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

IDS = np.array([[1, 2, 0], [3, 0, 0], [2, 3, 1]], np.int32)
WEIGHTS = np.float32([0.5, 2, 0])
losses = tf.keras.losses


def masked(*members, loss=None):
    return sequential(layers.Embedding(4, 2, mask_zero=True), *members, shape=(3,), dtype="int32", loss=loss)


def only_output(shape, loss, label=(), weight_name="", mask=None):
    traced = TracedOutput(
        [""], tf.TensorSpec([None, *shape]), "", None if mask is None else tf.TensorShape([None, *mask])
    )
    stated = ModelSettings(None, None, None, "", LabelSettings(**dict(label)), weight_name=weight_name)
    return describe_outputs([traced], compiled_loss(loss), stated, "y")[0][0]


def own_squares(label, output):
    return tf.reduce_sum((label - output) ** 2, -1)


class OwnSquares(losses.Loss):
    def call(self, label, output):
        return own_squares(label, output)


@pytest.mark.parametrize("weights", [(), (WEIGHTS,)], ids=["plain", "weighted"])
@pytest.mark.parametrize(
    ("units", "activation", "loss", "y"),
    [
        (4, "softmax", SPARSE, IDS[::-1].astype(np.int64)),
        (
            4,
            None,
            losses.SparseCategoricalCrossentropy(True, ignore_class=-1),
            IDS[::-1].astype(np.int64) - 1,
        ),
        (4, "softmax", "categorical_crossentropy", np.eye(4, dtype=np.float32)[IDS]),
        (1, "sigmoid", "binary_crossentropy", np.float32(IDS % 2)[..., None]),
        (2, None, "huber", floats(3, 3, 2)),
        (2, None, own_squares, floats(3, 3, 2)),
        (2, None, OwnSquares(), floats(3, 3, 2)),
    ],
)
def test_a_masked_output_trains_as_in_keras(units, activation, loss, y, weights):
    keras_model = masked(layers.Dense(units, activation), loss=loss)
    model = load(keras_model, weight_name="w" * len(weights))
    assert not model.warnings
    assert_trains_like_keras(model, keras_model, IDS, y, *weights)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 2**16), st.lists(st.integers(1, 3), max_size=2), st.booleans(), st.booleans())
def test_the_loss_is_the_weighted_sum_over_the_real_positions(seed, positions, training, one_hot):
    random, shape = np.random.default_rng(seed), (4, *positions)
    probabilities = random.dirichlet(np.ones(3), shape).astype(np.float32)
    classes, by_class, by_example = (
        random.integers(0, 3, shape),
        random.random(3),
        random.random(4, np.float32),
    )
    mask = random.integers(0, 2, shape[:2]).astype(np.float32)
    label = {"class_weights": tuple(by_class)} | ({} if one_hot else {"ignore_class": 1})
    output = only_output(
        [*positions, 3], "categorical_crossentropy" if one_hot else SPARSE, label, "w", shape[1:2]
    )
    y = np.eye(3, dtype=np.float32)[classes] if one_hot else classes.reshape(4, *output.label.shape)
    scored = output.score(*map(tf.constant, (probabilities, mask, y, by_example)), training=training)

    def spread(values):
        return np.broadcast_to(values.reshape(values.shape + (1,) * (len(shape) - values.ndim)), shape)

    real = (spread(mask) > 0) & (one_hot | (classes != 1))
    entropies = -np.log(np.take_along_axis(probabilities, classes[..., None], -1)[..., 0])
    terms = entropies * spread(by_example) * (by_class[classes] if training else 1)
    assert (float(scored.loss), float(scored.count)) == pytest.approx(
        (terms[real].sum() / max(real.sum(), 1), real.sum()), 1e-4
    )


@pytest.mark.parametrize(("units", "loss", "y"), [(1, "bce", [[0], [1], [1]]), (2, SPARSE, [[1], [0], [1]])])
def test_class_weights_give_the_step_that_keras_s_fit_takes(units, loss, y):
    keras_model, x = sequential(layers.Dense(units, "sigmoid" if units == 1 else "softmax")), floats(3, 4)
    keras_model.compile(tf.keras.optimizers.legacy.SGD(1.0), loss)
    model = load(keras_model, class_weights=(1, 8))
    keras_model.train_on_batch(x, np.array(y), class_weight={0: 1, 1: 8})
    gradients = loss_and_gradients(model, x, np.array(y))[1]
    for old, gradient, new in zip(model.trainable, gradients, keras_model.get_weights(), strict=True):
        np.testing.assert_allclose(old - gradient, new, atol=1e-6)


def test_a_mask_for_each_value_makes_each_a_position():
    class Squeezed(layers.Layer):
        def call(self, x):
            return x[..., 0]

        def compute_mask(self, x, mask):
            return mask

    keras_model, y = masked(layers.Dense(1), Squeezed()), floats(3, 3)
    expected = np.mean(np.square(keras_model(IDS) - y)[IDS > 0])
    assert loss_and_gradients(load(keras_model, "mean_squared_error"), IDS, y)[0] == pytest.approx(expected)


@pytest.mark.parametrize("name", keras3_losses.CASES)
def test_keras_3_s_own_losses_and_their_gradients(name):
    kind, options, values, label, is_weighted = keras3_losses.CASES[name]
    stated = {"shape": label.shape[1:]} if name == "ctc" else {}
    output = only_output(values.shape[1:], {"class_name": kind, "config": options}, stated, "w" * is_weighted)
    values, label = tf.constant(values), tf.constant(label.reshape(-1, *output.label.shape))
    with tf.GradientTape() as tape:
        tape.watch(values)
        weights = tf.constant(keras3_losses.WEIGHTS) if is_weighted else None
        loss = output.score(values, None, label, weights, training=True).loss
    slope = np.sum(tape.gradient(loss, values) * np.cos(values))
    assert (float(loss), slope) == pytest.approx(keras3_losses.EXPECTED[name], rel=2e-5, abs=1e-6)


def test_a_loss_of_one_s_own_may_capture_a_constant_and_take_whole_numbers():
    costs = tf.constant(np.linspace(1, 2, 200), tf.float32)

    def loss(label, output):
        return losses.sparse_categorical_crossentropy(label, output) * tf.gather(costs, label[:, 0])

    keras_model = sequential(
        layers.Dense(200, "softmax", kernel_initializer=tf.initializers.RandomNormal(0, 30)), loss=loss
    )
    model = load(keras_model, dtype="int32", shape=(1,))
    assert model.schema.label == Feature("y", "int32", (1,))
    assert_trains_like_keras(
        model, keras_model, floats(2, 4), np.int32([[7], [199]])
    )  # It is saturated, too.
    assert "label_dtype" in refusal(keras_model).help


def two_heads(structure=list, loss=(SPARSE, "mse"), loss_weights=None):
    tf.keras.utils.set_random_seed(0)
    x = layers.Input((4,))
    heads = [layers.Dense(3, "softmax", name="kind")(x), layers.Dense(1, name="cost")(x)]
    model = tf.keras.Model(x, heads if structure is list else dict(zip(structure, heads, strict=True)))
    model.compile(
        "sgd", loss and (list(loss) if isinstance(loss, tuple) else loss), loss_weights=loss_weights
    )
    return model


KIND, COST = np.array([[2], [0]]), floats(2, 1)


@pytest.mark.parametrize(
    ("structure", "loss", "loss_weights"),
    [
        (list, (SPARSE, "mse"), [0.5, 3]),
        (list, {"cost": "mse", "kind": SPARSE}, {"cost": 0.1}),
        (("kind", "cost"), {"cost": "mse", "kind": SPARSE}, {"kind": 2, "cost": 0}),
    ],
)
def test_each_output_has_its_loss_and_weight(structure, loss, loss_weights):
    keras_model, y = two_heads(structure, loss, loss_weights), {"kind": KIND, "cost": COST}
    model = load(keras_model)
    assert model.schema.labels == (Feature("cost", "float32", (1,)), Feature("kind", "int64", (1,)))
    assert_trains_like_keras(model, keras_model, floats(2, 4), y)


def test_an_output_without_a_loss_needs_no_label_and_is_warned_of():
    model = load(two_heads(loss={"kind": SPARSE}))
    assert [label.name for label in model.schema.labels] == ["kind"]
    assert [each.message for each in model.warnings] == [
        'the output "cost" has no loss, so it is not trained'
    ]


def test_a_metric_goes_to_the_outputs_that_it_fits():
    choices = [
        choose_metric("sparse_categorical_accuracy"),
        choose_metric("mean", "class_id=0").of_output("kind"),
    ]
    misfits = [choose_metric("mean_squared_error").of_output("kind"), choose_metric("mean").of_output("knid")]
    accepted, rejected = fit_metrics([*choices, *misfits], load(two_heads()))
    keys = ["cost_loss", "kind_loss", "kind_sparse_categorical_accuracy", "kind_mean_class_id_0"]
    assert [(metric.key, metric.output) for metric in accepted] == list(zip(keys, [0, 1, 1, 1], strict=True))
    assert "meant for regression" in rejected[misfits[0]] and "kind" in rejected[misfits[1]]


@pytest.mark.parametrize(
    ("make", "stated", "field", "words"),
    [
        (two_heads, {"ignore_class": 0}, "model.ignore_class", "does not say which output"),
        (two_heads, {"outputs": (OutputSettings(name="knid", path="o"),)}, "o.name", "no such output"),
        (lambda: two_heads(loss={"knid": SPARSE}), {}, "", "do not match its outputs"),
        (lambda: two_heads(("x", "z"), "mse"), {}, "", "an output named 'x'"),
        (
            lambda: masked(loss="mse"),
            {"outputs": (OutputSettings(name="a"),)},
            "model.outputs",
            "only one output",
        ),
        (lambda: masked(loss="mse"), {"ignore_class": 0}, "model.ignore_class", "needs a class"),
        (lambda: masked(loss="mse"), {"class_weights": (1, 2)}, "model.class_weights", "needs a class"),
        (lambda: masked(loss=SPARSE), {"class_weights": (1, 2, 3)}, "model.class_weights", "tells 2 classes"),
        (lambda: masked(loss=SPARSE), {"shape": (3, 2)}, "model.label_shape", "takes a label of shape [3]"),
        (masked, {"loss": "ctc"}, "model.label_shape", "the length of a label"),
        (masked, {"loss": "dice", "weight_name": "w"}, "data.weight_column", "no value for each example"),
        (
            masked,
            {"loss": "huber", "weight_name": "x"},
            "data.weight_column",
            "also one of the model's inputs",
        ),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(make, stated, field, words):
    found = refusal(make(), **stated)
    assert (found.field, words in found.message) == (field, True), found.message


def test_a_mask_that_ends_before_a_sequence_of_outputs_is_warned_of():
    keras_model = masked(layers.Conv1D(4, 2, padding="causal", activation="softmax"), loss=SPARSE)
    (lost,) = load(keras_model).warnings
    assert "count every step" in lost.message and "model { ignore_class: 0 }" in lost.help
    assert not load(keras_model, ignore_class=0).warnings
    assert not load(masked(layers.GRU(4, "softmax"), loss=SPARSE)).warnings
