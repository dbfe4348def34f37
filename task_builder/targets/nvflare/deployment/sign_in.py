"""A sign-in service, for where the operator has none of their own."""

import time

import jwt

from task_builder.runtime.secure.keys import public_pem
from task_builder.support.certificates import loaded_key, new_key

TOKEN_DAYS = 30


class SignIn:
    def __init__(self, audience: str, key: bytes | None = None) -> None:
        self._audience, self._key = audience, loaded_key(key or new_key())

    @property
    def public_key(self) -> bytes:
        return public_pem(self._key.public_key())

    def token(self, subject: str) -> str:
        claims = {"sub": subject, "aud": self._audience, "exp": int(time.time()) + TOKEN_DAYS * 86400}
        return jwt.encode(claims, self._key, "ES256")
