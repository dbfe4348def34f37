"""A device's identity: the subject of a token that the operator's sign-in service has signed."""

import dataclasses
import functools
import pathlib
from typing import Any

import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from ..server.errors import JobError

LONGEST_IDENTITY = 255
_CLOCK_SKEW_SECONDS = 10
# Only signatures by a private key, so that a leaf cannot make tokens.
_ALGORITHMS = (
    (rsa.RSAPublicKey, ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512"]),
    (ec.EllipticCurvePublicKey, ["ES256", "ES384", "ES512"]),
    (ed25519.Ed25519PublicKey, ["EdDSA"]),
)


class Unauthorized(Exception):
    """Its message is for the device."""


@dataclasses.dataclass(frozen=True)
class Verifier:
    key_file: pathlib.Path  # A PEM public key, or a JSON Web Key Set. It may be replaced while the job runs.
    audience: str
    issuer: str | None = None

    def __post_init__(self) -> None:
        self._keys()

    def _keys(self) -> dict[str | None, tuple[Any, list[str]]]:
        try:
            return _read_keys(self.key_file, self.key_file.stat().st_mtime_ns)
        except (OSError, ValueError, AttributeError, jwt.PyJWTError, StopIteration) as cause:
            raise JobError(
                f"cannot read {self.key_file} as the public RSA, EC or Ed25519 key of your sign-in service; "
                "give a PEM file, or a JSON Web Key Set whose name ends in .json"
            ) from cause

    def identity(self, token: str) -> str:
        keys = self._keys()
        try:
            if not (found := keys.get(jwt.get_unverified_header(token).get("kid")) or keys.get(None)):
                raise Unauthorized("the token is signed with a key that the server does not know")
            claims = jwt.decode(
                token,
                *found,
                options={"require": ["sub", "exp"]},
                audience=self.audience,
                issuer=self.issuer,
                leeway=_CLOCK_SKEW_SECONDS,
            )
        except (jwt.PyJWTError, UnicodeError) as cause:
            raise Unauthorized(f"the token is not valid: {cause}") from cause
        return checked_identity(claims["sub"])


def checked_identity(name: object) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= LONGEST_IDENTITY and name.isprintable()):
        raise Unauthorized(f"a device's identity must be 1 to {LONGEST_IDENTITY} printable characters")
    return name


@functools.lru_cache(maxsize=2)
def _read_keys(path: pathlib.Path, modified: int) -> dict[str | None, tuple[Any, list[str]]]:
    keys: dict[str | None, Any]
    if path.suffix == ".json":
        keys = {
            each.key_id: each.key for each in jwt.PyJWKSet.from_json(path.read_text(encoding="utf-8")).keys
        }
    else:
        keys = {None: serialization.load_pem_public_key(path.read_bytes())}
    return {
        name: (key, next(names for kind, names in _ALGORITHMS if isinstance(key, kind)))
        for name, key in keys.items()
    }
