"""Stands in for an operator's sign-in service, with a key that exists only in this process."""

import time

import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

_TOKEN_SECONDS = 30 * 24 * 3600  # No rehearsal takes longer, and the key ends with it.


class SignIn:
    def __init__(self, audience: str) -> None:
        self._audience, self._key = audience, ec.generate_private_key(ec.SECP256R1())

    @property
    def public_key(self) -> bytes:
        return self._key.public_key().public_bytes(
            serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
        )

    def token(self, subject: str) -> str:
        claims = {"sub": subject, "aud": self._audience, "exp": int(time.time()) + _TOKEN_SECONDS}
        return jwt.encode(claims, self._key, "ES256")
