"""Writes two models and data/ beside the specs, from scikit-learn's 1,797 handwritten digits of 8×8 pixels."""

import pathlib

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits

from task_builder.runtime.data import encode_examples, write_records
from task_builder.runtime.schema import ExampleSchema, Feature

CLIENTS, HELD_OUT = 200, 360
SCHEMA = ExampleSchema(inputs=(Feature("x", "float32", (64,)),), label=Feature("y", "int64", ()))


def make_inputs(folder: pathlib.Path) -> None:
    digits = load_digits()
    x, y = digits.data.astype(np.float32) / 16, digits.target
    held_out, training = np.split(np.random.default_rng(0).permutation(len(y)), [HELD_OUT])
    for client, rows in enumerate(np.array_split(training, CLIENTS)):
        examples = encode_examples(SCHEMA, {"x": x[rows], "y": y[rows]})
        write_records(folder / "data" / f"client_{client:03}.tfrecord", examples)
    np.savez(folder / "data" / "held_out.npz", x=x[held_out], y=y[held_out])

    tf.keras.utils.set_random_seed(0)
    layers = tf.keras.layers
    model = tf.keras.Sequential([tf.keras.Input([64]), layers.Dense(32, activation="relu"), layers.Dense(10)])
    model.save(folder / "model.keras")

    # For rehearsal.textproto. Few devices mean much noise, which few weights and centred inputs bear best.
    centred = layers.Rescaling(1.0, offset=-0.3)
    linear = tf.keras.Sequential(
        [tf.keras.Input([64]), centred, layers.Dense(10, kernel_initializer="zeros")]
    )
    linear.save(folder / "linear.keras")


if __name__ == "__main__":
    make_inputs(pathlib.Path(__file__).parent)
