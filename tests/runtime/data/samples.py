"""A small data set, and TensorFlow's own parser as the judge of what was read."""

import numpy as np
import tensorflow as tf

from task_builder.runtime.schema import ExampleSchema, Feature

SCHEMA = ExampleSchema((Feature("x", "float32", (2,)),), Feature("y", "int32", ()))
X = np.array([[0.5, -1.25], [1.234, 2000], [3, 4e-3]], np.float32)
Y = np.array([1, 0, 2])
CLIENT = ["zoë", "al", "zoë"]
EXPECTED = {"al": {"x": X[1:2].tolist(), "y": [0]}, "zoë": {"x": X[::2].tolist(), "y": [1, 2]}}
_STORED = {"float_list": tf.float32, "int64_list": tf.int64, "bytes_list": tf.string}


def parsed(examples, schema=SCHEMA):
    spec = {f.name: tf.io.FixedLenFeature(f.shape, _STORED[f.stored_as]) for f in schema.features}
    tensors = tf.io.parse_example(tf.constant(examples, tf.string), spec)
    return {name: tensor.numpy().tolist() for name, tensor in tensors.items()}


def contents(clients, schema=SCHEMA):
    assert list(clients.ids) == sorted(clients.ids)
    assert all(clients.count(i) == len(clients.examples(i)) for i in range(len(clients.ids)))
    return {name: parsed(clients.examples(i), schema) for i, name in enumerate(clients.ids)}
