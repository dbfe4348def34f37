"""Writes a model and data/ beside the spec, from scikit-learn's 1,797 handwritten digits of 8×8 pixels."""

import pathlib

import numpy as np
import tensorflow as tf
from scipy import ndimage
from sklearn.datasets import load_digits

CLIENTS, HELD_OUT, COPIES = 200, 197, 6


def distorted(image: np.ndarray, chance: np.random.Generator) -> np.ndarray:
    """A digit that is drawn with a mouse or a finger leans and spreads more than one from a paper form."""
    lean, width = chance.uniform(-0.3, 0.3), chance.uniform(0.85, 1.2)
    matrix, middle = np.array([[1, chance.uniform(-0.1, 0.1)], [lean, 1 / width]]), np.full(2, 3.5)
    offset = middle - matrix @ middle + chance.uniform(-0.3, 0.3, 2)
    return ndimage.affine_transform(image, matrix, offset, order=3, mode="nearest").clip(0, 1)


def make_inputs(folder: pathlib.Path) -> None:
    digits, chance = load_digits(), np.random.default_rng(0)
    images, labels = digits.images.astype(np.float32) / 16, digits.target
    held_out, training = np.split(chance.permutation(len(labels)), [HELD_OUT])
    # A device holds its own digits, and distorted copies of them.
    copies = [distorted(images[row], chance) for _ in range(COPIES - 1) for row in training]
    (folder / "data").mkdir(exist_ok=True)
    np.savez(
        folder / "data" / "devices.npz",
        x=np.concatenate([images[training], copies]).reshape(-1, 64),
        y=np.tile(labels[training], COPIES),
        client=np.tile(np.arange(len(training)) % CLIENTS, COPIES),
    )
    np.savez(folder / "data" / "held_out.npz", x=images[held_out].reshape(-1, 64), y=labels[held_out])

    # Few devices mean much noise, which few weights and centred inputs bear best.
    layers = tf.keras.layers
    centred, scores = layers.Rescaling(1.0, offset=-0.3), layers.Dense(10, kernel_initializer="zeros")
    tf.keras.Sequential([tf.keras.Input([64]), centred, scores]).save(folder / "model.keras")


if __name__ == "__main__":
    make_inputs(pathlib.Path(__file__).parent)
