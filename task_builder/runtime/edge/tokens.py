"""A device's identity: the subject of a token that the operator's sign-in service has signed."""

import contextlib
import dataclasses
import json
import logging
import math
import pathlib
import re
import threading
import time
from collections.abc import Iterator
from typing import Any

import jwt
from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from ..server.errors import JobError

LONGEST_IDENTITY, LONGEST_TOKEN = 255, 16_000
_CLOCK_SKEW_SECONDS = 30
_FETCH_SECONDS = 10
# How old the keys may get; and how old they must be before a token with an unknown key has them read again.
_FILE_AGES, _URL_AGES = (1, 0.1), (300, 5)
# Only signatures by a private key, so that a leaf cannot make tokens.
_ALGORITHMS = (
    (rsa.RSAPublicKey, ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512"]),
    (ec.EllipticCurvePublicKey, ["ES256", "ES384", "ES512"]),
    (ed25519.Ed25519PublicKey, ["EdDSA"]),
)
_PEM = re.compile(rb"-----BEGIN (CERTIFICATE|(?:RSA )?PUBLIC KEY)-----.*?-----END \1-----", re.DOTALL)
# The service's clock may be ahead of ours, and some services give a number as the subject.
_OPTIONS: Any = {"require": ["sub", "exp"], "verify_aud": False, "verify_iat": False, "verify_sub": False}
_UNKNOWN = "the token is signed with a key that the server does not know"

_log = logging.getLogger(__name__)


class Unauthorized(Exception):
    """Its message is for the device."""


class UnknownKey(Unauthorized):
    """As for a moment during a rotation, so the device should try again."""


@dataclasses.dataclass(frozen=True)
class Identity:
    device: str
    audiences: tuple[object, ...] | None = None  # None if the leaf has no key.

    def is_for(self, audience: str) -> bool:
        return self.audiences is None or audience in self.audiences


@dataclasses.dataclass(frozen=True)
class _Key:
    name: str | None
    public: Any
    algorithms: list[str]


class Verifier:
    """Its keys come from a file or a URL. While those cannot be read, the last ones stay in use."""

    def __init__(self, source: pathlib.Path | str, issuer: str | None = None) -> None:
        """Raises JobError for a file that has no key. A URL is not fetched yet."""
        self._source, self._issuer, self._lock = source, issuer, threading.Lock()
        self._ages = _URL_AGES if isinstance(source, str) else _FILE_AGES
        self._keys = [] if isinstance(source, str) else self._read()
        self._tried, self.failure = -math.inf, ""

    def refresh(self, *, for_unknown_key: bool = False) -> None:
        """Reads the keys again, if that is due. It may take seconds."""
        with self._lock:
            if time.monotonic() < self._tried + self._ages[for_unknown_key or not self._keys]:
                return
            try:
                self._keys, self.failure = self._read(), ""
            except JobError as failure:
                if self.failure != str(failure):
                    _log.error(str(failure))
                self.failure = str(failure)
            self._tried = time.monotonic()

    def _read(self) -> list[_Key]:
        try:
            if isinstance(self._source, str):
                client = jwt.PyJWKClient(self._source, cache_jwk_set=False, timeout=_FETCH_SECONDS)
                listed = list(_in_json(client.fetch_data()))
            elif b"{" not in (data := self._source.read_bytes()):
                listed = [(None, key) for key in _in_pem(data)]
            else:
                listed = list(_in_json(json.loads(data)))
        except (OSError, jwt.PyJWKClientError) as cause:
            raise JobError(f"cannot read the sign-in service's keys at {self._source}: {cause}") from cause
        except (ValueError, TypeError, AttributeError, RecursionError):
            listed = []
        keys = [
            _Key(name, key, names)
            for name, key in listed
            for kind, names in _ALGORITHMS
            if isinstance(key, kind)
        ]
        if not keys:
            raise JobError(
                f"cannot read {self._source} as the public RSA, EC or Ed25519 key of your sign-in service; give "
                "keys or certificates in PEM, a JSON Web Key Set, or a JSON map of certificates"
            )
        return keys

    def identity(self, token: str) -> Identity:
        if len(token) > LONGEST_TOKEN:
            raise Unauthorized(f"the token is over the limit of {LONGEST_TOKEN:,} characters")
        try:
            claims = self._claims(token)
        except (jwt.PyJWTError, UnicodeError) as cause:
            raise Unauthorized(f"the token is not valid: {cause}") from cause
        audience = claims.get("aud", claims.get("client_id"))  # Cognito's access tokens have only the second.
        subject = str(claims["sub"]) if type(claims["sub"]) is int else claims["sub"]
        return Identity(
            checked_identity(subject), tuple(audience) if isinstance(audience, list) else (audience,)
        )

    def _claims(self, token: str) -> dict[str, Any]:
        name = jwt.get_unverified_header(token).get("kid")
        if not (keys := [key for key in self._keys if None in (name, key.name) or name == key.name]):
            raise UnknownKey(_UNKNOWN)

        def decoded(key: _Key) -> dict[str, Any]:
            return jwt.decode(
                token, key.public, key.algorithms, _OPTIONS, issuer=self._issuer, leeway=_CLOCK_SKEW_SECONDS
            )

        for key in keys[:-1]:
            with contextlib.suppress(
                jwt.InvalidSignatureError, jwt.InvalidAlgorithmError, jwt.InvalidKeyError
            ):
                return decoded(key)
        try:
            return decoded(keys[-1])
        except (jwt.InvalidSignatureError, jwt.InvalidAlgorithmError, jwt.InvalidKeyError):
            # With no name to go by, a new key looks like this until the next fetch, which may be minutes away.
            if isinstance(self._source, str) and all(None in (name, key.name) for key in keys):
                raise UnknownKey(_UNKNOWN) from None
            raise


def checked_identity(name: object) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= LONGEST_IDENTITY and name.isprintable()):
        raise Unauthorized(f"a device's identity must be 1 to {LONGEST_IDENTITY} printable characters")
    return name


def _in_pem(data: bytes) -> Iterator[Any]:
    """Of a chain of certificates only the first counts: the others are authorities, and sign no token."""
    issuer = None
    for block in _PEM.finditer(data):
        if block[1] != b"CERTIFICATE":
            with contextlib.suppress(UnsupportedAlgorithm):
                yield serialization.load_pem_public_key(block[0])
            continue
        certificate = x509.load_pem_x509_certificate(block[0])
        if certificate.subject != issuer:
            with contextlib.suppress(UnsupportedAlgorithm):
                yield certificate.public_key()
        issuer = certificate.issuer if certificate.issuer != certificate.subject else None


def _in_json(content: Any) -> Iterator[tuple[str | None, Any]]:
    if "keys" not in content and "kty" not in content:  # Firebase's form.
        yield from ((name, key) for name, text in content.items() for key in _in_pem(text.encode()))
        return
    for each in content.get("keys", [content]):
        if each.get("use", "sig") == "sig" and "verify" in each.get("key_ops", ["verify"]):
            # A set may hold kinds of key that are for others.
            with contextlib.suppress(jwt.PyJWTError, UnsupportedAlgorithm):
                yield each.get("kid"), jwt.PyJWK(each).key
