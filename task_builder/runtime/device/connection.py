"""A device's requests to a gateway, and which of their failures are worth another try."""

import concurrent.futures
import contextlib
import hashlib
import http.client
import json
import re
import ssl
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .manifest import DeviceError

Token = str | Callable[[], str] | None

_BLOB = re.compile(r"blobs/([0-9a-f]{64})")
_JWT = re.compile(r"[\w-]+\.[\w-]+\.[\w-]*", re.ASCII)
_LONGEST_TOKEN = 16_000
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_SILENCE_SECONDS = 60
_USUAL_WAIT, _SHORTEST_WAIT, _LONGEST_WAIT = 60.0, 0.5, 3600.0
_TRIES_WITH_A_NEW_TOKEN = 3
# What something in front of the gateway says of a request that it will never pass on, and how often it may.
_REFUSALS, _MOST_REFUSALS = (400, 401, 403, 404, 405, 414, 431), 5


class Interrupted(Exception):
    """The server could not be reached, or asks for patience."""

    def __init__(self, reason: str, seconds: float | None = None, status: str = "") -> None:
        super().__init__(reason)
        self.seconds, self.status = seconds, status


class _Reply(NamedTuple):
    code: int
    data: bytes
    retry_after: str | None = None


class Connection:
    def __init__(
        self, url: str, token: Token, device_id: str | None, stop: threading.Event | None = None
    ) -> None:
        place = urllib.parse.urlsplit(url)
        if place.scheme != "https" and (place.scheme != "http" or place.hostname not in _LOOPBACK):
            raise DeviceError(f"the address {url!r} must start with https://, unless it is this machine's")
        if (token is None) == (device_id is None):
            raise DeviceError("give either a token, or a device_id for a leaf that has no key")
        self._url, self._token, self.device_id = url.rstrip("/"), token, device_id
        self._stop, self._refused_tokens, self._refusals = stop or threading.Event(), 0, 0
        self.last_token: str | None = None

    def post(self, route: str, fields: Mapping[str, Any]) -> dict[str, Any]:
        """Returns an answer whose status is OK or DONE or, for a result, NO_TASK."""
        request = urllib.request.Request(
            f"{self._url}/{route}", json.dumps(fields).encode(), {"Content-Type": "application/json"}
        )
        if self._token is None:
            request.add_header("X-Flare-Device-ID", str(self.device_id))
        else:
            self.last_token = self._current_token()
            request.add_unredirected_header("Authorization", f"Bearer {self.last_token}")
        reply = _request(request)
        try:
            answer = json.loads(reply.data)
            status = answer["status"]
        except (ValueError, KeyError, TypeError, RecursionError):
            raise self._from_a_proxy(reply) from None
        self._refusals, self._refused_tokens = 0, self._refused_tokens + 1 if reply.code == 401 else 0
        message = str(answer.get("message", "the server asks the device to come back later"))
        if status == "ERROR":
            if reply.code == 408 or (
                callable(self._token) and 0 < self._refused_tokens < _TRIES_WITH_A_NEW_TOKEN
            ):
                raise Interrupted(message)
            raise DeviceError(f"the server refuses the request: {message!r}")
        if status not in ("OK", "DONE") and (status, route) != ("NO_TASK", "result"):
            raise Interrupted(
                message, _seconds(answer.get("retry_wait", reply.retry_after)) or _USUAL_WAIT, status
            )
        return answer

    def _from_a_proxy(self, reply: _Reply) -> Exception:
        if reply.code == 413:
            return DeviceError("something in front of the server refuses the upload as too large")
        self._refusals = self._refusals + 1 if reply.code in _REFUSALS else 0
        reason = f"something in front of the server answers with HTTP {reply.code}"
        if self._refusals >= _MOST_REFUSALS:
            return DeviceError(f"{reason}; check the address, and that proxy's rules")
        return Interrupted(reason, _seconds(reply.retry_after))

    def fetch(self, address: str) -> bytes:
        if not (match := _BLOB.fullmatch(str(address))):
            raise DeviceError(f"the server names a file by {str(address)[:100]!r}, which is not a hash")
        reply = _request(urllib.request.Request(f"{self._url}/{address}"))
        if reply.code == 200 and hashlib.sha256(reply.data).hexdigest() == match[1]:
            return reply.data
        if reply.code in (200, 404):
            raise Interrupted("a file was cut short, or has gone with its round")
        raise self._from_a_proxy(reply)

    def _current_token(self) -> str:
        token = self._token if isinstance(self._token, str) else self._ask_for_token()
        if not (isinstance(token, str) and _JWT.fullmatch(token := token.strip())):
            if callable(self._token):  # Such as the sign-in service's page of errors.
                raise Interrupted("the token function gave something that is not a token")
            raise DeviceError("the token is not a JWT")
        if len(token) > _LONGEST_TOKEN:
            raise DeviceError(f"the token is over the limit of {_LONGEST_TOKEN:,} characters")
        return token

    def _ask_for_token(self) -> object:
        """On a thread of its own, so that a function that hangs does not keep `stop` from ending the call."""
        given, deadline = concurrent.futures.Future[object](), time.monotonic() + _SILENCE_SECONDS

        def ask() -> None:
            try:
                given.set_result(self._token() if callable(self._token) else None)
            except BaseException as failure:
                given.set_exception(failure)

        threading.Thread(target=ask, daemon=True).start()
        while not concurrent.futures.wait([given], 0.1).done:
            if self._stop.is_set() or time.monotonic() > deadline:
                raise Interrupted("the token function does not return")
        try:
            return given.result()
        except OSError as failure:  # The sign-in service is behind the same connection.
            raise Interrupted(f"cannot get a token: {failure}") from failure


def _seconds(stated: Any) -> float | None:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if (seconds := float(stated)) >= 0:
            return min(max(seconds, _SHORTEST_WAIT), _LONGEST_WAIT)
    return None


def _request(request: urllib.request.Request) -> _Reply:
    try:
        try:
            response = urllib.request.urlopen(request, timeout=_SILENCE_SECONDS)
        except urllib.error.HTTPError as refusal:
            response = refusal
        with response:
            return _Reply(response.status, response.read(), response.headers.get("Retry-After"))
    except (OSError, http.client.HTTPException) as failure:
        if isinstance(cause := getattr(failure, "reason", None), ssl.SSLCertVerificationError):
            raise DeviceError(
                f"the server's certificate cannot be trusted: {cause.verify_message}"
            ) from failure
        raise Interrupted(f"the server cannot be reached: {failure}") from failure
