"""The mask on an upload, and its seed, which only the keyholder can open."""

import secrets
from collections.abc import Iterable

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from . import SEED_BYTES

WORD = np.dtype("<u4")  # Its arithmetic is modulo 2³².
_SUITE = hpke.Suite(hpke.KEM.X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_128_GCM)


def seed_info(digest: str, phase: str, round_number: int) -> bytes:
    """A seed opens only for the task, the phase and the round that its device meant."""
    return f"task_builder/seed/1/{digest}/{phase}/{round_number}".encode()


def sum_of_streams(seeds: Iterable[bytes], size: int) -> np.ndarray:
    """A seed keys one stream, ever, so the counter may start at zero."""
    total, stream, zeros = np.zeros(size, WORD), np.empty(size + 4, WORD), bytes(WORD.itemsize * size)
    for seed in seeds:
        Cipher(algorithms.AES256(seed), modes.CTR(bytes(16))).encryptor().update_into(
            zeros, stream.data.cast("B")
        )
        total += stream[:size]
    return total


def masked(steps: np.ndarray, keyholder_key: str, info: bytes) -> tuple[bytes, bytes]:
    """Returns the int32 vector under the mask of a fresh seed, and that seed, sealed."""
    seed, key = (
        secrets.token_bytes(SEED_BYTES),
        X25519PublicKey.from_public_bytes(bytes.fromhex(keyholder_key)),
    )
    return (steps.astype(WORD) + sum_of_streams([seed], steps.size)).tobytes(), _SUITE.encrypt(
        seed, key, info
    )


def opened(sealed: Iterable[bytes], key: X25519PrivateKey, info: bytes) -> set[bytes]:
    """Each seed once, however often or in whatever form it was sent: twice would be twice the device's update."""
    seeds = set()
    for each in sealed:
        try:
            seeds.add(_SUITE.decrypt(each, key, info))
        except (InvalidTag, ValueError):
            continue
    return {seed for seed in seeds if len(seed) == SEED_BYTES}
