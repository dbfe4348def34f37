import numpy as np
import pytest
import tensorflow as tf

from task_builder.targets.odp import flatbuffer
from tests.litert import clients

INPUTS = {"x": np.arange(1, 7, dtype=np.float32).reshape(2, 3), "flat": np.arange(1, 7, dtype=np.float32)}
VIEWS = {
    "reshape": lambda t: tf.reshape(t, [6]),
    "two views": lambda t: tf.expand_dims(tf.reshape(t, [6]), 0),
}


def run(view, folder):
    def work(_, fed):
        t = tf.abs(fed["x"]) * fed["x"] + fed["x"]
        return {"t": t + tf.reduce_sum(view(t) / fed["flat"])}

    program = flatbuffer.build_flatbuffer(clients.client_graph(work, INPUTS), b"")
    return clients.run_on_device(program, INPUTS, [], folder)["t"]


@pytest.mark.parametrize("view", VIEWS)
def test_a_tensor_outlives_arithmetic_on_its_reshape(view, tmp_path, monkeypatch):
    x = INPUTS["x"]
    expected = x * x + x + np.sum(x + 1)
    np.testing.assert_array_equal(run(VIEWS[view], tmp_path), expected)

    # When this fails, this TFLite is mended. Phones with an older one are not.
    monkeypatch.setattr(flatbuffer, "protect_shared_buffers", lambda model: None)
    assert not np.array_equal(run(VIEWS[view], tmp_path), expected)
