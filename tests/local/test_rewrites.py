"""The simulator's rewritten client graph, against the graph as it was built."""

import contextlib
import dataclasses

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

from task_builder.local.simulate import devices
from task_builder.local.simulate.devices import GraphDevice, aligned
from task_builder.local.simulate.loops import with_plain_loops
from task_builder.runtime.round.graphs import EXAMPLES
from task_builder.runtime.round.runner import Program
from task_builder.runtime.round.seeding import all_nodes
from tests.litert import clients, training

pytestmark = pytest.mark.slow
layers = tf.keras.layers
ROWS, STEPS, CLASSES = 11, 4, 3


class Tied(layers.Layer):
    """Reads its table as a kernel too."""

    def build(self, _):
        self.table = self.add_weight("table", (ROWS, 5))

    def call(self, ids):
        return tf.matmul(tf.reduce_mean(tf.gather(self.table, ids), 1), self.table, transpose_b=True)


def table(**settings):
    return layers.Embedding(ROWS, 5, **settings)


def read_twice(ids):
    shared = table()
    return layers.Flatten()(shared(ids) * shared(tf.reverse(ids, [1])))


def one_layer_twice(ids):
    shared = layers.GRU(5, return_sequences=True)
    return layers.Flatten()(shared(shared(table()(ids))))


def dropped_twice(ids):
    rows, dropout = table()(ids), layers.Dropout(0.5)
    return layers.Flatten()(dropout(rows) - dropout(rows))


def chain(*stack):
    return tf.keras.Sequential(list(stack))


# The layers, and whether the table may be changed in place.
BODIES = {
    "embedding": (lambda: chain(table(), layers.GlobalAveragePooling1D()), True),
    "read twice": (lambda: read_twice, True),
    "tied": (Tied, False),
    "regularized": (lambda: chain(table(embeddings_regularizer="l2"), layers.Flatten()), False),
    "masked GRU": (lambda: chain(table(mask_zero=True), layers.GRU(6)), True),
    "masked LSTMs": (lambda: chain(table(mask_zero=True), layers.Bidirectional(layers.LSTM(3))), True),
    "two GRUs": (
        lambda: chain(
            table(mask_zero=True),
            layers.GRU(6, return_sequences=True, go_backwards=True),
            layers.GRU(4, reset_after=False, use_bias=False),
        ),
        True,
    ),
    "simple, with no mask": (
        lambda: chain(table(), layers.SimpleRNN(4, return_sequences=True), layers.Flatten()),
        True,
    ),
    "one GRU twice": (lambda: one_layer_twice, True),
    "two equal dropouts": (lambda: dropped_twice, True),
    "convolution": (lambda: chain(table(), layers.Conv1D(4, 2), layers.MaxPool1D(), layers.Flatten()), True),
    "dropouts": (
        lambda: chain(
            table(), layers.Dropout(0.3), layers.GRU(4, recurrent_dropout=0.3), layers.Dropout(0.3)
        ),
        True,
    ),
}


def client_of(name, recipe, **more):
    tf.keras.utils.set_random_seed(0)
    ids = tf.keras.Input([STEPS], dtype="int32")
    model = tf.keras.Model(ids, layers.Dense(CLASSES)(BODIES[name][0]()(ids)))
    return training.training_client(
        training.load(model, "sparse_categorical_crossentropy", True), recipe, **more
    )


def ops_of(client):
    return [node.op for node in all_nodes(tf.compat.v1.GraphDef.FromString(client.graph_def))]


def check(client, broadcast, labels=()):
    generator, untouched = np.random.default_rng(0), {name: v.copy() for name, v in broadcast.items()}
    with contextlib.closing(GraphDevice(client)) as device, contextlib.closing(Program(client)) as built:
        for count in (0, 1, 7):
            x, y = (
                generator.integers(0, ROWS, (count, STEPS)),
                generator.integers(0, CLASSES, (count, *labels)),
            )
            x[::2, 2:] = 0  # Padding, and an id that comes twice.
            examples = clients.serialize(x=x, y=y) if count else []
            found = device.run(broadcast, examples, [1])
            expected = built.run(untouched | {EXAMPLES: np.array(examples, object)}, [1])
            assert np.any(expected["update"]) == bool(count)
            for name, value in expected.items():
                np.testing.assert_allclose(found[name], value, rtol=1e-6, atol=1e-6)
    np.testing.assert_equal(broadcast, untouched)


@pytest.mark.parametrize("name", BODIES)
def test_it_gives_the_same_update_and_leaves_the_broadcast_alone(name):
    client, broadcast = client_of(name, training.recipe(epochs=2))
    ops = ops_of(with_plain_loops(client).work)
    assert "ReduceDataset" not in ops
    assert ("InplaceSub" in ops) == BODIES[name][1]
    check(client, aligned(broadcast))


@pytest.mark.parametrize("settings", [{"momentum": 0.9}, {"proximal": 0.1}])
def test_an_optimizer_that_moves_every_row_keeps_doing_so(settings):
    client, broadcast = client_of("embedding", training.recipe(**settings))
    assert "InplaceSub" not in ops_of(with_plain_loops(client).work)
    check(client, broadcast)


def test_an_unrolled_layer_keeps_only_the_products_that_wait_for_the_step_before():
    client, _ = client_of("masked GRU", training.recipe())
    ops = ops_of(with_plain_loops(client).work)
    # Forwards and backwards in each step; the input's three and the state's kernel; and the head's three.
    assert ops.count("MatMul") == (2 * STEPS - 1) + 4 + 3
    assert ops.count("BiasAddGrad") == 3 and ops.count("Select") >= STEPS


@pytest.mark.parametrize("most", [1, 3, 100])
def test_it_stops_after_as_many_batches_as_the_graph_does(most):
    check(*client_of("embedding", training.recipe(epochs=2), max_batches=most))


def test_a_sequences_loss_is_the_same_and_still_refuses_a_label_out_of_range():
    model = chain(tf.keras.Input([STEPS], dtype="int32"), table(), layers.Dense(CLASSES))
    client, broadcast = training.training_client(
        training.load(model, "sparse_categorical_crossentropy", True)
    )
    assert "SparseSoftmaxCrossEntropyWithLogits" not in ops_of(with_plain_loops(client).work)
    check(client, broadcast, labels=(STEPS,))
    with contextlib.closing(GraphDevice(client)) as device:
        for label in (-1, CLASSES):
            examples = clients.serialize(
                x=np.ones((2, STEPS), int), y=np.array([[0, 1, label, 1], [0] * STEPS])
            )
            with pytest.raises(tf.errors.InvalidArgumentError):
                device.run(broadcast, examples, None)


def client_by_hand(logits_of):
    """`logits_of` takes the ids and their rows of a table. Its ops keep their names, with no layer's scope."""
    table = np.random.default_rng(0).normal(size=(ROWS, CLASSES)).astype(np.float32)

    def predict(weights, x, training=True):
        return logits_of(x, tf.gather(weights[0][0], x))

    def loss(output, label, sample_weight=None):
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(label, output))

    model = tff.learning.models.FunctionalModel(
        initial_weights=((table,), ()),
        predict_on_batch_fn=tf.function(predict, autograph=False),
        loss_fn=tf.function(loss, autograph=False),
        input_spec=(tf.TensorSpec([None, STEPS], tf.int64), tf.TensorSpec([None], tf.int64)),
    )
    return training.training_client(training.load(model))


@pytest.mark.parametrize("name", ["batch_size", "loop_batch_size"])
def test_a_model_may_name_its_ops_as_the_loop_does(name):
    def logits_of(_, rows):
        return tf.reduce_mean(rows, 1) * tf.cast(tf.constant(2, tf.int64, name=name), tf.float32)

    check(*client_by_hand(logits_of))


def test_masks_of_an_unknown_number_of_steps_are_left_alone():
    def logits_of(ids, rows):
        masks = tf.boolean_mask(tf.transpose(ids > 0)[:, :, None], tf.reduce_all(ids >= 0, 0))
        state = rows[:, 0]
        for mask, row in zip(tf.unstack(masks, STEPS), tf.unstack(rows, axis=1), strict=True):
            state = tf.where(tf.tile(mask, [1, CLASSES]), tf.tanh(state + row), state)
        return state

    check(*client_by_hand(logits_of))


class CountedClients:
    def __init__(self):
        x = np.random.default_rng(0).normal(size=(2, 4, 16))
        self.held, self.reads = [clients.serialize(x=each, y=np.arange(4) % CLASSES) for each in x], 0

    def examples(self, index):
        self.reads += 1
        return self.held[index]


@pytest.mark.parametrize(("room", "reads"), [(10**6, 2), (1500, 4), (0, 6)])
def test_clients_are_read_once_while_there_is_room_and_never_overwritten(monkeypatch, room, reads):
    monkeypatch.setattr(devices, "_MOST_PARSED_BYTES", room)
    # Such a first op may write its result over its input.
    model = chain(tf.keras.Input([16]), layers.Activation("tanh"), layers.Dense(CLASSES))
    client, broadcast = training.training_client(
        training.load(model, "sparse_categorical_crossentropy", True), training.recipe()
    )
    data = CountedClients()
    with contextlib.closing(GraphDevice(client)) as device:
        for index in (0, 1) * 3:
            expected = device.run(broadcast, data.held[index], None)
            np.testing.assert_equal(device.run_client(broadcast, data, index, None), expected)
    assert data.reads == reads


def test_a_small_learning_rate_survives_float16():
    class Narrow(layers.Layer):
        def call(self, x):
            return tf.cast(tf.cast(x, tf.float16), tf.float32)

    dense = layers.Dense(CLASSES, kernel_initializer="zeros")
    model = training.load(
        chain(tf.keras.Input([2]), dense, Narrow()), "sparse_categorical_crossentropy", True
    )
    recipe = training.recipe()
    slow = dataclasses.replace(recipe.client_optimizer, learning_rate=1e-9)
    client, broadcast = training.training_client(model, dataclasses.replace(recipe, client_optimizer=slow))
    examples = clients.serialize(x=np.ones((1, 2)), y=np.array([0]))
    update = clients.run_in_tensorflow(client, broadcast, examples)["update"]
    np.testing.assert_allclose(update, 1e-9 * np.tile([-2 / 3, 1 / 3, 1 / 3], 3), rtol=1e-3)
