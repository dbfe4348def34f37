"""The simulator's rewritten client graph, against the graph as it was built."""

import contextlib
import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from task_builder.local.simulate.devices import GraphDevice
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
    "convolution": (lambda: chain(table(), layers.Conv1D(4, 2), layers.MaxPool1D(), layers.Flatten()), True),
    "dropouts": (
        lambda: chain(
            table(), layers.Dropout(0.3), layers.GRU(4, recurrent_dropout=0.3), layers.Dropout(0.3)
        ),
        True,
    ),
}


def client_of(name, recipe):
    tf.keras.utils.set_random_seed(0)
    ids = tf.keras.Input([STEPS], dtype="int32")
    model = tf.keras.Model(ids, layers.Dense(CLASSES)(BODIES[name][0]()(ids)))
    return training.training_client(training.load(model, "sparse_categorical_crossentropy", True), recipe)


def ops_of(client):
    return [node.op for node in all_nodes(tf.compat.v1.GraphDef.FromString(client.graph_def))]


def check(client, broadcast):
    generator, untouched = np.random.default_rng(0), {name: v.copy() for name, v in broadcast.items()}
    with contextlib.closing(GraphDevice(client)) as device, contextlib.closing(Program(client)) as built:
        for count in (0, 1, 7):
            x, y = generator.integers(0, ROWS, (count, STEPS)), generator.integers(0, CLASSES, count)
            x[::2, 2:] = 0  # Padding, and an id that comes twice.
            examples = clients.serialize(x=x, y=y) if count else []
            found = device.run(broadcast, examples, [1])
            expected = built.run(untouched | {EXAMPLES: np.array(examples, object)}, [1])
            assert np.any(expected["update"]) == bool(count)
            for name, value in expected.items():
                np.testing.assert_allclose(found[name], value, rtol=1e-6, atol=1e-6)
    np.testing.assert_equal(broadcast, untouched)


def aligned(array):
    """TensorFlow reads such an array where it is, and copies any other."""
    room = np.empty(array.nbytes + 64, np.uint8)
    view = room[-room.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


@pytest.mark.parametrize("name", BODIES)
def test_it_gives_the_same_update_and_leaves_the_broadcast_alone(name):
    client, broadcast = client_of(name, training.recipe(epochs=2))
    ops = ops_of(with_plain_loops(client))
    assert "ReduceDataset" not in ops
    assert ("InplaceSub" in ops) == BODIES[name][1]
    check(client, {port: aligned(value) for port, value in broadcast.items()})


@pytest.mark.parametrize("settings", [{"momentum": 0.9}, {"proximal": 0.1}])
def test_an_optimizer_that_moves_every_row_keeps_doing_so(settings):
    client, broadcast = client_of("embedding", training.recipe(**settings))
    assert "InplaceSub" not in ops_of(with_plain_loops(client))
    check(client, broadcast)


def test_an_unrolled_layer_has_one_product_for_each_kernels_gradient():
    client, _ = client_of("masked GRU", training.recipe())
    before, after = ops_of(client), ops_of(with_plain_loops(client))
    assert before.count("MatMul") - after.count("MatMul") == 2 * (STEPS - 1)
    assert after.count("Select") >= STEPS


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
