"""Rules reach into nested calls and conditions, and fixed shapes hold for every batch size."""

import numpy as np
import pytest
import tensorflow as tf

from task_builder.targets.odp.android import check_android
from task_builder.targets.odp.flatbuffer import build_flatbuffer
from tests.litert import clients

GENERATOR = np.random.default_rng(0)
INPUTS = {"w": GENERATOR.normal(size=(2, 2, 1, 3)).astype(np.float32)}
IMAGES = GENERATOR.normal(size=(9, 4, 4, 1)).astype(np.float32)


def traced(function):
    return tf.function(function, autograph=False)


@traced
def features(x, w):
    return tf.nn.max_pool2d(traced(tf.nn.elu)(tf.nn.conv2d(x, w, 1, "SAME")), 2, 2, "VALID")


def nested_calls(x, w):
    return traced(lambda x, w: features(x, w) * features(-x, w))(x, w)


def condition(x, w):
    return features(tf.cond(tf.shape(x)[0] > 1, lambda: tf.nn.softsign(x), lambda: tf.math.erf(x)), w)


def batch_by_batch(x, w):
    """Has two dimensions that vary, and broadcasts along each."""
    y = tf.reduce_mean(features(x, w), [1, 2, 3])  # With a sum, training diverges and magnifies rounding.
    return tf.reshape(y[:, None] * y[None, :], [tf.shape(y)[0], -1]) - tf.reduce_mean(y, keepdims=True)


def part_of_the_batch(x, w):
    y = features(x, w)
    return tf.reshape(y[:2], [tf.minimum(tf.shape(y)[0], 2), -1]) * tf.reshape(y[:1], [1, -1])


def one_batch_size(x, w):
    return tf.reshape(features(x, w), [4, tf.size(w)]) * tf.reduce_sum(x, [1, 2])


@pytest.mark.parametrize(
    ("forward", "count"),
    [(nested_calls, 9), (condition, 9), (batch_by_batch, 9), (part_of_the_batch, 9), (one_batch_size, 8)],
)
def test_trains_as_in_tensorflow(forward, count, tmp_path):
    @tf.autograph.experimental.do_not_convert
    def step(w, serialized):
        x = tf.io.parse_example(serialized, {"x": tf.io.FixedLenFeature([4, 4, 1], tf.float32)})["x"]
        with tf.GradientTape() as tape:
            tape.watch(w)
            loss = tf.reduce_mean(tf.square(forward(x, w)))
        return w - 1e-4 * tape.gradient(loss, w)

    client = clients.client_graph(lambda data, fed: {"w": data.batch(4).reduce(fed["w"], step)}, INPUTS)
    program = build_flatbuffer(client, b"")
    assert check_android(program).unsupported == ()
    examples = clients.serialize(x=IMAGES[:count])
    expected = clients.run_in_tensorflow(client, INPUTS, examples)["w"]
    assert np.abs(expected - INPUTS["w"]).max() > 1e-5
    np.testing.assert_allclose(
        clients.run_on_device(program, INPUTS, examples, tmp_path)["w"], expected, rtol=1e-6
    )
