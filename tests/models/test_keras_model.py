import numpy as np
import pytest
import tensorflow as tf

import task_builder
from task_builder.runtime.schema import Feature
from tests.models.builders import (
    NAMED_X,
    SPARSE,
    assert_trains_like_keras,
    floats,
    layers,
    load,
    named_model,
    predict,
    refusal,
    sequential,
)

pytestmark = pytest.mark.slow
LABELS = np.array([[0], [2], [1]])


def traced_ops(model, training=True):
    with tf.Graph().as_default() as graph:
        x, y = tf.nest.map_structure(lambda s: tf.compat.v1.placeholder(s.dtype, s.shape), model.batch_spec)
        model.score(model.trainable, model.non_trainable, (x, y), training=training)
    assert not graph.as_graph_def().library.function
    return graph.get_operations()


def test_regularized_and_frozen_layers_train_as_in_keras():
    frozen = layers.Dense(4, kernel_regularizer="l2", trainable=False)
    inner = tf.keras.Sequential(
        [layers.Dense(4, "tanh", activity_regularizer="l1"), layers.LayerNormalization()]
    )
    keras_model = sequential(frozen, inner, layers.Dense(3, "softmax", bias_regularizer="l2"), loss=SPARSE)
    model = load(keras_model)
    assert_trains_like_keras(model, keras_model, floats(3, 4), LABELS)
    for weight, original in zip(model.non_trainable, frozen.get_weights(), strict=True):
        assert weight.tobytes() == original.tobytes()
    assert (model.outputs[0].logits, model.warnings) == (False, ())


@pytest.mark.parametrize("cell", [layers.LSTM, layers.GRU, layers.SimpleRNN])
def test_masked_recurrent_layers_train_as_in_keras_without_a_loop(cell):
    both_ways = layers.Bidirectional(cell(2, return_sequences=True))
    members = layers.Embedding(4, 2, mask_zero=True), both_ways, layers.Flatten(), layers.Dense(3, "softmax")
    keras_model = sequential(*members, shape=(3,), dtype="int32", loss=SPARSE)
    before = keras_model.to_json()
    model = load(keras_model)
    assert keras_model.to_json() == before and "call" not in vars(both_ways.backward_layer)
    assert_trains_like_keras(
        model, keras_model, np.array([[1, 2, 3], [3, 0, 0], [0, 0, 1]], np.int32), LABELS
    )
    assert not any("While" in op.type for op in traced_ops(model))


def test_dropout_is_active_only_in_training_and_ignores_its_seed():
    model = load(sequential(layers.Dense(64), layers.Dropout(0.5, seed=1)), "huber")
    x = floats(2, 4)
    first, second = predict(model, x, training=True), predict(model, x, training=True)
    assert (first == 0).any() and ((first == 0) != (second == 0)).any()
    np.testing.assert_allclose(first[first != 0], 2 * predict(model, x)[first != 0], rtol=1e-6)


def test_ops_are_stateless_and_named_for_their_layers():
    members = layers.Embedding(3, 2, name="words"), layers.Flatten(), layers.Dense(3, "softmax", name="head")
    ops = traced_ops(load(sequential(*members), SPARSE))
    assert not any(op.op_def.is_stateful for op in ops)
    scopes = {op.type: op.name.split("/")[0] for op in ops}
    assert (scopes["GatherV2"], scopes["MatMul"]) == ("words", "head")
    assert scopes["SparseSoftmaxCrossEntropyWithLogits"] == "loss"


def test_trainable_batch_normalization_is_refused_at_any_depth():
    inner = tf.keras.Sequential([tf.keras.Sequential([layers.BatchNormalization(name="deep_norm")])])
    diagnostic = refusal(sequential(inner, layers.Dense(2)), "huber")
    assert "'deep_norm'" in diagnostic.message and "GroupNormalization" in diagnostic.help


def test_frozen_batch_normalization_uses_its_moving_statistics():
    norm = layers.BatchNormalization(trainable=False)
    keras_model = sequential(layers.Conv2D(2, 1), norm, layers.Flatten(), shape=(2, 2, 1), loss="mse")
    norm.set_weights([np.abs(row) for row in floats(4, 2)])
    assert_trains_like_keras(load(keras_model), keras_model, floats(3, 2, 2, 1), floats(3, 8))


def test_named_inputs_are_matched_by_name():
    keras_model = named_model()
    model = load(keras_model, label_name="clicked")
    assert model.schema.inputs == (
        Feature("a-id", "int64", ()),
        Feature("b-count", "int32", (1,)),
        Feature("m-price", "float32", (2,)),
        Feature("z-city", "string", (1,)),
    )
    assert model.schema.label == Feature("clicked", "int64", (1,))
    assert_trains_like_keras(
        model, keras_model, tf.nest.map_structure(np.asarray, NAMED_X), np.array([[1], [0]])
    )
    assert refusal(keras_model).field == "label_name"
    assert "also one of the model's inputs" in refusal(keras_model, label_name="a-id").message


def test_one_input_is_named_only_if_it_is_a_dict():
    x = layers.Input((2,), name="pixels")
    named = load(tf.keras.Model({"image": x}, layers.Dense(1)(x)), "huber", label_name="digit")
    assert [feature.name for feature in named.schema.features] == ["image", "digit"]
    plain = load(tf.keras.Model([x], {"out": layers.Dense(1)(x)}), "huber", label_name="digit")
    assert [feature.name for feature in plain.schema.features] == ["x", "y"]
    assert [found.field for found in plain.warnings] == ["label_name"]


def test_a_subclassed_model_with_a_loss_of_its_own_works_from_memory():
    class Scaled(tf.keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.Dense(2)

        def call(self, x):
            if tf.reduce_sum(x) > 0:
                x = x * 2
            return self.dense(x)

    keras_model = Scaled()
    assert "call it once" in refusal(keras_model, "huber").help
    keras_model(floats(1, 4))
    keras_model.compile("sgd", lambda y, output: tf.reduce_sum((y - output) ** 4, -1), loss_weights=[0.5])
    assert_trains_like_keras(load(keras_model), keras_model, floats(3, 4), floats(3, 2))


def _own_table():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [2.0], tf.int64), 0)
    return lambda keys: table.lookup(keys)


def _nested_outputs():
    x = layers.Input((2,))
    return tf.keras.Model(x, [layers.Dense(1)(x), [layers.Dense(1)(x)]])


class _Counter(layers.Layer):
    def build(self, _):
        self.calls = self.add_weight("calls", (), trainable=False)

    def call(self, x):
        self.calls.assign_add(1.0)
        return x


def _adds_in_place(x):
    """It would carry one record into the gradient of every later one."""
    rows = tf.stop_gradient(tf.reduce_sum(x, 0, keepdims=True))
    return x + tf.raw_ops.InplaceAdd(x=tf.zeros(rows.shape), i=[0], v=rows)


def _python_call(x):
    return tf.reshape(tf.numpy_function(np.sin, [x], tf.float32, stateful=False), [-1, 4])


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (_nested_outputs, "outputs are nested"),
        (lambda: sequential(layers.Dense(1, dtype="float64")), "is float64"),
        (lambda: sequential(layers.Dense(1, trainable=False)), "no trainable weights"),
        (lambda: sequential(layers.Lambda(_own_table()), layers.Dense(1), dtype="int64"), "lookup table"),
        (lambda: sequential(_Counter(), layers.Dense(1)), "keeps state"),
        (lambda: sequential(layers.Lambda(_adds_in_place), layers.Dense(1)), "keeps state"),
        (lambda: sequential(layers.Lambda(_python_call), layers.Dense(1)), "PyFuncStateless"),
        (lambda: sequential(layers.Dense(1), shape=(None, 2)), "fixed sizes"),
        (lambda: tf.keras.Sequential([layers.Input((2,), 8), layers.Dense(1)]), "fixes the batch size at 8"),
        (lambda: 3, "builtins.int"),
    ],
)
def test_refusals(make, expected):
    assert expected in refusal(make(), "huber").message


def test_what_training_leaves_out_is_warned_of():
    members = layers.Embedding(3, 2, mask_zero=True), layers.Dense(2)
    (mask,) = load(sequential(*members), "dice").warnings
    assert "count the padding too" in mask.message


def test_what_fit_would_do_and_a_task_would_not_is_refused():
    class OwnStep(tf.keras.Sequential):
        def train_step(self, data):
            return {}

    with pytest.raises(task_builder.InputError, match="cannot keep the constraints on 'kept/kernel"):
        load(sequential(layers.Dense(2, kernel_constraint="non_neg", name="kept")), "mean_squared_error")
    with pytest.raises(task_builder.InputError, match="own train_step"):
        load(OwnStep([tf.keras.Input([3]), layers.Dense(2)]), "mean_squared_error")
    frozen = layers.Dense(2, kernel_constraint="non_neg", trainable=False)
    assert not load(sequential(frozen, layers.Dense(2)), "mean_squared_error").warnings


@pytest.mark.parametrize(
    ("kind", "argument", "shape", "is_constant"),
    [
        ("GroupNormalization", 4, (4,), True),
        ("GroupNormalization", -1, (1, 4), True),
        ("GroupNormalization", 2, (4,), False),
        ("GroupNormalization", 4, (3, 4), False),
        ("LayerNormalization", -1, (3, 1), True),
        ("LayerNormalization", 1, (3, 1), False),
    ],
)
def test_a_normalization_of_single_values_is_warned_of(kind, argument, shape, is_constant):
    members = getattr(layers, kind)(argument, name="norm"), layers.Flatten(), layers.Dense(1)
    model = load(sequential(*members, shape=shape, loss="mse"))
    assert (np.ptp(predict(model, floats(5, *shape))) < 1e-4) == is_constant
    assert ["'norm'" in found.message for found in model.warnings] == [True] * is_constant
