"""The random numbers of one attempt at a round: who is sampled, and the noise."""

import hashlib
import json
import math
import secrets

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms

from ..normals import standard_normals
from .seeding import Seed

_ZEROS = memoryview(bytes(1 << 16))


class NoiseStream:
    """ChaCha20, under a key that is never stored."""

    def __init__(self, seed: Seed = None) -> None:
        key = secrets.token_bytes(32)
        if seed is not None:
            key = hashlib.sha256(json.dumps([int(number) for number in seed]).encode()).digest()
        self._cipher = Cipher(algorithms.ChaCha20(key, nonce=bytes(16)), mode=None).encryptor()
        self._buffer = memoryview(bytearray())

    def sample(self, count: int, odds: tuple[int, int]) -> np.ndarray:
        """The indices that are drawn, each independently and with a chance of at most the first in the second."""
        chosen, out_of = odds
        return np.flatnonzero(self._words(count) <= np.uint64((chosen << 64) // out_of - 1))

    def some(self, rows: np.ndarray, most: int) -> np.ndarray:
        """At most so many of them, drawn evenly."""
        return rows if len(rows) <= most else rows[np.argsort(self._words(len(rows)))[:most]]

    def draw(self, shape: tuple[int, ...]) -> np.ndarray:
        return standard_normals(math.prod(shape), self._bytes).reshape(shape)

    def _words(self, count: int) -> np.ndarray:
        return np.frombuffer(self._bytes(8 * count), "<u8")

    def _bytes(self, count: int) -> memoryview:
        """Good until the next call. New memory for each would take longer than the cipher does."""
        if len(self._buffer) < count:
            self._buffer = memoryview(bytearray(count))
        for start in range(0, count, len(_ZEROS)):
            self._cipher.update_into(_ZEROS[: count - start], self._buffer[start:])
        return self._buffer[:count]
