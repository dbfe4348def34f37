"""A leaf's HTTP server. It speaks the three routes of NVFlare's edge protocol, and serves files by their hashes."""

import asyncio
import base64
import collections
import concurrent.futures
import contextlib
import dataclasses
import ipaddress
import json
import logging
import random
import socket
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from aiohttp import web

from ..server.errors import BadReply, JobError
from .nodes import Leaf
from .tokens import Unauthorized, Verifier, checked_identity

SOON = 1.0  # The shortest wait, in seconds.
_LONGEST_WAIT = 600.0
_HEADROOM = 2  # Invited devices ask again soon, outside their turns.
_SPREAD_SECONDS = 10
_DEVICE_HEADER = "X-Flare-Device-ID"
_SMALL_BODY = 4096
_SMALL_BODY_SECONDS, _TRANSFER_SECONDS, _IDLE_CONNECTION_SECONDS = 10, 600, 15
_BYTES_IN_FLIGHT = 128 << 20  # Of results, which are held whole.
_MOST_AT_ONCE = 512  # Of polls, of results and of downloads, each.
_CHUNK = 1 << 16

_log = logging.getLogger(__name__)

_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Pacer:
    """It remembers no device. Only the gateway's own thread calls it."""

    def __init__(self, polls_a_second: float) -> None:
        self._rate = polls_a_second
        self._last_turn = self._busy_until = 0.0

    def admits(self) -> bool:
        """Whether a poll that arrives now is served. Up to a second's worth may come at once."""
        now = time.monotonic()
        if self._busy_until > now + 1:
            return False
        self._busy_until = max(self._busy_until, now) + 1 / (_HEADROOM * self._rate)
        return True

    def next_turn(self) -> float:
        """The wait for a device that has nothing to do. Each gets the next free moment."""
        now = time.monotonic()
        self._last_turn = min(max(self._last_turn + 1 / self._rate, now + SOON), now + _LONGEST_WAIT)
        return self._last_turn - now

    def when_shed(self) -> float:
        """It takes no turn, or a flood would put everyone's far off."""
        return random.uniform(SOON, max(self._last_turn - time.monotonic(), _SPREAD_SECONDS))


@dataclasses.dataclass(frozen=True)
class GatewaySettings:
    job_name: str
    job_id: str
    host: str = "127.0.0.1"
    port: int = 8340
    verifier: Verifier | None = None  # Without one, a device names itself.
    origins: tuple[str, ...] = ()
    polls_a_second: int = 200


class _Busy(Exception):
    pass


class _Refusal(Exception):
    def __init__(self, http_status: int, message: str) -> None:
        super().__init__(message)
        self.http_status = http_status


def _answer(status: str, http_status: int = 200, **fields: Any) -> web.Response:
    return web.json_response(
        {"status": status, **fields}, status=http_status, headers={"Cache-Control": "no-store"}
    )


def _retry(seconds: float) -> web.Response:
    return _answer("RETRY", retry_wait=round(seconds, 2))


def listening_socket(settings: GatewaySettings) -> socket.socket:
    """Raises JobError for settings that would let anyone be any device, and OSError if the port is taken."""
    family, *_, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
    if settings.verifier is None:
        if not ipaddress.ip_address(address[0]).is_loopback:
            raise JobError(
                f"the leaf would listen on {settings.host} with no key, so anyone could pose as any device"
            )
        _log.warning(
            "the leaf has no key, so it believes the name that a device gives. Put nothing in front of it"
        )
    return socket.create_server(address[:2], family=family, backlog=1024)


@contextlib.contextmanager
def open_gateway(leaf: Leaf, settings: GatewaySettings, listening: socket.socket) -> Iterator[None]:
    """Serves on a thread of its own."""
    loop = asyncio.new_event_loop()
    with listening, contextlib.closing(loop), concurrent.futures.ThreadPoolExecutor(1) as screening:
        runner = web.AppRunner(
            _Gateway(leaf, settings, screening).application(),
            access_log=None,  # A log of who fetched and sent what would show a secret sample.
            keepalive_timeout=_IDLE_CONNECTION_SECONDS,
            shutdown_timeout=1,
            auto_decompress=False,
        )
        thread = threading.Thread(target=loop.run_forever, name="gateway", daemon=True)
        thread.start()

        async def start() -> None:
            await runner.setup()
            await web.SockSite(runner, listening, backlog=1024).start()

        try:
            asyncio.run_coroutine_threadsafe(start(), loop).result()
            yield
        finally:
            asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()


class _Gateway:
    def __init__(self, leaf: Leaf, settings: GatewaySettings, screening: concurrent.futures.Executor) -> None:
        self._leaf, self._settings, self._screening = leaf, settings, screening
        self._pacer = Pacer(settings.polls_a_second)
        self._under_way: collections.Counter[str] = collections.Counter()

    def application(self) -> web.Application:
        application = web.Application(middlewares=[self._refusals])
        application.on_response_prepare.append(self._allow_origin)
        application.add_routes(
            [
                web.post("/job", self._job),
                web.post("/task", self._task),
                web.post("/result", self._result),
                web.get("/blobs/{digest}", self._blob, allow_head=False),
                web.get("/healthz", self._health),
                web.options("/{path:.*}", self._preflight),
            ]
        )
        return application

    @web.middleware
    async def _refusals(self, request: web.Request, handler: _Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except _Busy:
            wait = self._pacer.when_shed()
            response = _answer("RETRY", 503 if request.method == "GET" else 200, retry_wait=round(wait, 2))
            response.headers["Retry-After"] = str(round(wait))
            return response
        except Unauthorized as fault:
            return _answer("ERROR", 401, message=str(fault))
        except _Refusal as fault:
            return _answer("ERROR", fault.http_status, message=str(fault))
        except JobError as fault:  # The key file is being replaced, or is broken.
            _log.error(str(fault))
            return _retry(self._pacer.when_shed())

    async def _allow_origin(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers["Vary"] = "Origin"
        if (origin := request.headers.get("Origin")) in self._settings.origins:
            response.headers["Access-Control-Allow-Origin"] = origin

    async def _preflight(self, request: web.Request) -> web.Response:
        allowed = {"Methods": "GET, POST", "Headers": f"Authorization, Content-Type, {_DEVICE_HEADER}"}
        headers = {f"Access-Control-Allow-{name}": value for name, value in allowed.items()}
        return web.Response(status=204, headers=headers | {"Access-Control-Max-Age": "7200"})

    async def _health(self, request: web.Request) -> web.Response:
        return _answer("OK")

    @contextlib.contextmanager
    def _one_of(self, kind: str, most: int = _MOST_AT_ONCE) -> Iterator[None]:
        if self._under_way[kind] >= most:
            raise _Busy
        self._under_way[kind] += 1
        try:
            yield
        finally:
            self._under_way[kind] -= 1
            if not self._under_way[kind]:
                del self._under_way[kind]

    def _device(self, request: web.Request) -> str:
        """With a key, nothing but the token names the device."""
        if not (verifier := self._settings.verifier):
            return checked_identity(request.headers.get(_DEVICE_HEADER))
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthorized("the request has no token; send it as Authorization: Bearer")
        return verifier.identity(token.strip())

    async def _poll(self, request: web.Request) -> tuple[str, dict[str, Any]]:
        if not self._pacer.admits():
            raise _Busy
        device = self._device(request)
        with self._one_of("poll"):
            return device, _parsed(await _body(request, _SMALL_BODY, _SMALL_BODY_SECONDS))

    async def _job(self, request: web.Request) -> web.Response:
        _, fields = await self._poll(request)
        if fields.get("job_name") != self._settings.job_name:
            return _answer("NO_JOB", retry_wait=self._pacer.next_turn())
        programs = {
            phase: {kind: f"blobs/{digest}" for kind, digest in files.items()}
            for phase, files in self._leaf.programs.items()
        }
        return _answer(
            "OK", job_id=self._settings.job_id, job_name=self._settings.job_name, job_data=programs
        )

    async def _task(self, request: web.Request) -> web.Response:
        device, fields = await self._poll(request)
        if fields.get("job_id") != self._settings.job_id:
            return _answer("NO_JOB", retry_wait=SOON)
        if self._leaf.notice.is_done:
            return _answer("DONE")
        if work := self._leaf.work_for(device):
            data = {"round": work.round, "broadcast": f"blobs/{work.broadcast}"}
            return _answer(
                "OK",
                job_id=self._settings.job_id,
                task_id=work.ticket,
                task_name=work.phase,
                task_data=data,
                cookie={},
            )
        if not isinstance(phases := fields.get("phases", list(self._leaf.phases)), list):
            raise _Refusal(400, "phases must be a list")
        return _retry(SOON if self._leaf.offer(device, phases) else self._pacer.next_turn())

    async def _result(self, request: web.Request) -> web.Response:
        """Only an invited device's body is read."""
        device, counted = self._device(request), False
        if work := self._leaf.work_for(device):
            # Base64 takes 16/3 bytes for a float. The rest is room for encoders that escape its slashes.
            limit = 6 * self._leaf.phases[work.phase].manifest.upload.size + _SMALL_BODY
            most = min(max(_BYTES_IN_FLIGHT // limit, 2), _MOST_AT_ONCE)
            with self._one_of("result", most), self._one_of(f"result of {device}", 1):
                body = await _body(request, limit, _TRANSFER_SECONDS)
                counted = await asyncio.wrap_future(self._screening.submit(self._accept, device, body))
        if counted:
            return _answer("OK")
        return _answer("NO_TASK", message="this result is late, repeated or not invited, and does not count")

    def _accept(self, device: str, body: bytearray) -> bool:
        fields = _parsed(body)
        try:
            return self._leaf.accept(
                device, fields["task_id"], base64.b64decode(fields["result"]["upload"], validate=True)
            )
        except (KeyError, TypeError, ValueError):
            raise _Refusal(400, "a result needs task_id, and result.upload in base64") from None
        except BadReply as fault:
            raise _Refusal(400, str(fault)) from None

    async def _blob(self, request: web.Request) -> web.StreamResponse:
        """It needs no token, so that a cache can serve it. Only a device with a token learns a hash."""
        if not (data := self._leaf.blob(request.match_info["digest"])):
            raise _Refusal(404, "there is no such file; if it was a broadcast, its round has closed")
        with self._one_of("download"):
            headers = {
                "Cache-Control": "public, max-age=31536000, immutable",
                "Content-Type": "application/octet-stream",
            }
            response = web.StreamResponse(headers=headers)
            response.content_length = len(data)
            try:
                await response.prepare(request)
                async with asyncio.timeout(_TRANSFER_SECONDS):
                    for start in range(0, len(data), _CHUNK):
                        await response.write(memoryview(data)[start : start + _CHUNK])
            except (TimeoutError, ConnectionError):
                response.force_close()
            return response


async def _body(request: web.Request, limit: int, seconds: float) -> bytearray:
    too_large = _Refusal(413, f"the request's body is over the limit of {limit:,} bytes")
    if (request.content_length or 0) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(seconds):
            async for chunk in request.content.iter_any():
                body += chunk
                if len(body) > limit:
                    raise too_large
    except (TimeoutError, ConnectionError):
        raise _Refusal(408, "the request's body did not arrive") from None
    return body


def _parsed(body: bytearray) -> dict[str, Any]:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise _Refusal(400, "the request's body is not a JSON object")
    return fields
