"""A keyholder's public keys, as keyholder.pub has them, and its signature on a task's terms."""

import contextlib
import re
from collections.abc import Iterable
from typing import Any

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PublicKey

_PUBLIC_KEY = re.compile(rb"-----BEGIN PUBLIC KEY-----.*?-----END PUBLIC KEY-----", re.DOTALL)


def public_pem(key: Any) -> bytes:
    return key.public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


def _keys(pem: bytes) -> list[Any]:
    keys = []
    for block in _PUBLIC_KEY.findall(pem):
        with contextlib.suppress(ValueError, UnsupportedAlgorithm):
            keys.append(serialization.load_pem_public_key(block))
    return keys


def sealing_key(pem: bytes) -> X25519PublicKey | None:
    keys = [key for key in _keys(pem) if isinstance(key, X25519PublicKey)]
    return keys[0] if len(keys) == 1 else None


def signing_keys(pem: bytes) -> list[Ed25519PublicKey]:
    return [key for key in _keys(pem) if isinstance(key, Ed25519PublicKey)]


def signed_message(digest: str) -> bytes:
    return f"task_builder/terms/1/{digest}".encode()


def is_signed(digest: str, signature: object, keys: Iterable[Ed25519PublicKey]) -> bool:
    """`signature` is in hexadecimal, if it is one."""
    for key in keys:
        with contextlib.suppress(InvalidSignature, ValueError):
            key.verify(bytes.fromhex(str(signature)), signed_message(digest))
            return True
    return False
