"""Keras compiles a grouped convolution with XLA, which is the reference here."""

import pytest
import tensorflow as tf

from tests.models.builders import assert_trains_like_keras, floats, layers, load, sequential

pytestmark = pytest.mark.slow
CASES = {
    "two groups": (lambda: layers.Conv1D(6, 3, groups=2, dilation_rate=2, padding="causal"), (7, 4)),
    "a group for each channel": (lambda: layers.Conv1D(8, 3, 2, groups=4, padding="causal"), (7, 4)),
    "images": (lambda: layers.Conv2D(8, (2, 3), 2, groups=4, padding="same"), (5, 6, 4)),
    "unequal strides": (lambda: layers.Conv2D(4, 2, (1, 2), groups=4), (5, 6, 4)),
    "volumes": (lambda: layers.Conv3D(4, 2, groups=2), (3, 3, 3, 2)),
}


@pytest.mark.parametrize("name", CASES)
def test_it_trains_as_in_keras_without_a_grouped_op(name):
    make, shape = CASES[name]
    keras_model = sequential(layers.Dense(shape[-1]), make(), layers.Flatten(), shape=shape, loss="mse")
    model = load(keras_model)
    assert_trains_like_keras(model, keras_model, floats(2, *shape), floats(2, keras_model.output_shape[1]))
    with tf.Graph().as_default() as graph:
        model.forward(model.trainable, model.non_trainable, floats(2, *shape), True)
    convolutions = [op for op in graph.get_operations() if op.type in ("Conv2D", "Conv3D")]
    assert all(op.inputs[0].shape[-1] == op.inputs[1].shape[-2] for op in convolutions)
    assert keras_model.layers[1].groups > 1
