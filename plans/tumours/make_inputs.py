"""Writes model.keras, and deals scikit-learn's Wisconsin breast cancer data to six sites under data/."""

import pathlib

import numpy as np
import tensorflow as tf
from sklearn.datasets import load_breast_cancer

SITES = 6
HELD_OUT = 0.25


def write_inputs(folder: pathlib.Path) -> None:
    features, labels = load_breast_cancer(return_X_y=True)
    # Pooled statistics are fine for public data. Real sites would agree on fixed scales beforehand.
    features = (features - features.mean(axis=0)) / features.std(axis=0)
    rows = np.random.default_rng(0).permutation(np.column_stack([features, labels]))
    header = ",".join([*(f"x{index}" for index in range(features.shape[1])), "y"])
    for number, own in enumerate(np.array_split(rows, SITES), start=1):
        site = folder / "data" / f"site-{number}"
        site.mkdir(parents=True, exist_ok=True)
        held_out, kept = np.split(own, [round(HELD_OUT * len(own))])
        for phase, part in (("training", kept), ("evaluation", held_out)):
            np.savetxt(site / f"{phase}.csv", part, fmt="%.6g", delimiter=",", header=header, comments="")

    logit = tf.keras.layers.Dense(1, kernel_initializer="zeros")
    tf.keras.Sequential([tf.keras.Input([features.shape[1]]), logit]).save(folder / "model.keras")


if __name__ == "__main__":
    write_inputs(pathlib.Path(__file__).parent)
