"""Standard normal draws, in float64.

TensorFlow's own come from too few bits: its float32 draws lie on a lattice that survives into the weights, and
shows whether a participant took part.
"""

import hashlib
import json
import math
import secrets

import numpy as np
import tensorflow as tf
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms

from .seeding import Seed

WORDS = 3  # Of 64 random bits, for each draw.
_LOW_BITS = (1 << 63) - 1
_BLOCK = 1 << 18  # Draws at a time. A whole model at once takes twice as long, in allocating its temporaries.


def standard_normals(words: tf.Tensor) -> tf.Tensor:
    """Turns random int64 words of shape [WORDS, ...] into a draw for each column.

    189 bits make u in (0, 1), another gives the sign, and the size is −Φ⁻¹(u/2). So a draw has all of float64's
    precision unless u is below 2⁻¹³⁶, which is 13.5 standard deviations out.
    """
    high, middle, low = tf.unstack(tf.cast(tf.bitwise.bitwise_and(words, _LOW_BITS), tf.float64))
    uniform = (high + (middle + (low + 0.5) * 2.0**-63) * 2.0**-63) * 2.0**-63
    negative = tf.math.ndtri(uniform / 2)
    return tf.where(words[0] < 0, negative, -negative)


class NoiseStream:
    """The draws for one attempt at a round: ChaCha20, under a key that is never stored."""

    def __init__(self, seed: Seed = None) -> None:
        key = secrets.token_bytes(32)
        if seed is not None:
            key = hashlib.sha256(json.dumps([int(number) for number in seed]).encode()).digest()
        self._cipher = Cipher(algorithms.ChaCha20(key, nonce=bytes(16)), mode=None).encryptor()

    def sample(self, count: int, odds: tuple[int, int]) -> np.ndarray:
        """The indices that are drawn, each independently and with a chance of at most the first in the second."""
        chosen, out_of = odds
        return np.flatnonzero(self._words(count) <= np.uint64((chosen << 64) // out_of - 1))

    def some(self, rows: np.ndarray, most: int) -> np.ndarray:
        """At most so many of them, drawn evenly."""
        return rows if len(rows) <= most else rows[np.argsort(self._words(len(rows)))[:most]]

    def _words(self, count: int) -> np.ndarray:
        return np.frombuffer(self._cipher.update(bytes(8 * count)), "<u8")

    def draw(self, shape: tuple[int, ...]) -> np.ndarray:
        draws = np.empty(math.prod(shape))
        for start in range(0, draws.size, _BLOCK):
            block = draws[start : start + _BLOCK]
            words = np.frombuffer(self._cipher.update(bytes(8 * WORDS * block.size)), "<i8")
            with tf.device("/CPU:0"):
                block[:] = standard_normals(tf.constant(words.reshape(WORDS, -1))).numpy()
        return draws.reshape(shape)
