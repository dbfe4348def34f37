"""A leaf's public HTTP server, for all the tasks on its machine.

It speaks the three routes of NVFlare's edge protocol, and serves files by their hashes. It verifies tokens and sheds
load, and leaves all that a guarantee rests on to the jobs, so one release of it serves any build.
"""

import asyncio
import collections
import contextlib
import dataclasses
import ipaddress
import logging
import math
import os
import pathlib
import random
import socket
import ssl
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

import aiohttp
from aiohttp import web

from ..server.errors import JobError
from .announcements import BLOBS, Announcement, read_announcements, socket_address
from .serving import BACKLOG, SMALL_BODY, Handler, Refusal, answer, parsed, refusals, serving
from .tokens import Identity, Unauthorized, UnknownKey, Verifier, checked_identity

SOON = 1.0  # The shortest wait, in seconds.
_LONGEST_WAIT = 600.0
_HEADROOM = 2  # Devices that join, or have just answered, ask outside their turns.
_SPREAD_SECONDS = 10
_DEVICE_HEADER = "X-Flare-Device-ID"
_SMALL_BODY_SECONDS, _TRANSFER_SECONDS, _JOB_SECONDS = 10, 600, 30
_SECONDS_BETWEEN_LOOKS = 0.25
_BYTES_IN_FLIGHT = 128 << 20  # Of results, which are held whole.
_MOST_AT_ONCE = 512  # Of polls, of results and of downloads, each.
_CHUNK = 1 << 16

_log = logging.getLogger(__name__)


class Pacer:
    """It remembers no device. Only the gateway's own thread calls it."""

    def __init__(self, polls_a_second: float) -> None:
        self._rate = polls_a_second
        self._last_turn = self._busy_until = 0.0
        self._last_return = 0.0  # By when those who were shed could all be back, at the rate.

    def admits(self) -> bool:
        """Whether a poll that arrives now is served. Up to a second's worth may come at once."""
        now = time.monotonic()
        if self._busy_until > now + 1:
            self._last_return = min(max(self._last_return, now) + 1 / self._rate, now + _LONGEST_WAIT)
            return False
        self._busy_until = max(self._busy_until, now) + 1 / (_HEADROOM * self._rate)
        return True

    def give_back(self) -> None:
        """For an admitted poll that had no valid token, or strangers could crowd out every device."""
        self._busy_until -= 1 / (_HEADROOM * self._rate)

    def next_turn(self) -> float:
        """The wait for a device that has nothing to do. Each gets the next free moment."""
        now = time.monotonic()
        self._last_turn = min(max(self._last_turn + 1 / self._rate, now + SOON), now + _LONGEST_WAIT)
        return self._last_turn - now

    def when_shed(self) -> float:
        """It takes no turn, or a flood would put everyone's far off. The larger the crowd, the wider it is spread."""
        last = max(self._last_turn, self._last_return)
        return random.uniform(SOON, max(last - time.monotonic(), _SPREAD_SECONDS))


@dataclasses.dataclass(frozen=True)
class GatewaySettings:
    folder: pathlib.Path  # Of the jobs' announcements.
    host: str = "127.0.0.1"
    port: int = 8340
    verifier: Verifier | None = None  # Without one, a device names itself.
    audience: str | None = None  # Without one, a token is for the populations that it names.
    origins: tuple[str, ...] = ()
    polls_a_second: int = 200
    tls: ssl.SSLContext | None = None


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
    return socket.create_server(address[:2], family=family, backlog=BACKLOG)


@contextlib.contextmanager
def open_gateway(settings: GatewaySettings, listening: socket.socket) -> Iterator["Gateway"]:
    gateway = Gateway(settings)
    with serving(gateway.application(), listening, settings.tls):
        yield gateway


class _Busy(Exception):
    pass


class _Away(Exception):
    """This leaf cannot take a result now, and another may."""


class Task:
    """One population's newest task, and the way to its job."""

    def __init__(self, folder: pathlib.Path, announcement: Announcement) -> None:
        self.folder, self.announcement, self.is_served = folder, announcement, False
        self._stack = contextlib.ExitStack()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(self._stack.enter_context(socket_address(folder)), limit=0),
            timeout=aiohttp.ClientTimeout(_JOB_SECONDS),
        )

    async def ask(self, route: str, device: str = "", body: bytes | bytearray = b"") -> dict[str, Any]:
        """What leaf_server.py answers. The status is AWAY if the job or its root is."""
        try:
            async with self._session.post(
                f"http://job/{route}", params={"device": device}, data=body
            ) as reply:
                fields = await reply.json()
        except (
            aiohttp.ClientError,
            OSError,
            RuntimeError,
        ):  # The last if a newer job has closed the session.
            return {"status": "AWAY"}
        if fields["status"] == "ERROR":
            raise Refusal(reply.status, fields["message"])
        return fields if reply.ok else {"status": "AWAY"}

    async def check(self) -> None:
        try:
            async with asyncio.timeout(_SMALL_BODY_SECONDS):
                is_served = not self.announcement.is_done and (await self.ask("state"))["status"] == "OK"
        except TimeoutError:
            is_served = False
        if is_served != self.is_served:
            news = (
                "is served" if is_served else "is done" if self.announcement.is_done else "waits for its job"
            )
            _log.info(f"the task of {self.announcement.population} {news}")
        self.is_served = is_served

    async def close(self) -> None:
        await self._session.close()
        self._stack.close()


class Gateway:
    def __init__(self, settings: GatewaySettings) -> None:
        self.settings, self._pacer = settings, Pacer(settings.polls_a_second)
        self.tasks: list[Task] = []
        self.counts = dict.fromkeys(("admitted", "shed", "unauthorized"), 0)  # Of polls.
        self._under_way: collections.Counter[str] = collections.Counter()
        self._faults: list[str] = []

    def application(self) -> web.Application:
        application = web.Application(middlewares=[refusals, self._retries])
        application.on_response_prepare.append(self._allow_origin)
        application.cleanup_ctx.append(self._keeping_up)
        application.add_routes(
            [
                web.post("/job", self._job),
                web.post("/task", self._task),
                web.post("/result", self._result),
                web.post("/model", self._model),
                web.get(f"/{BLOBS}/{{digest:[0-9a-f]{{64}}}}", self._blob, allow_head=False),
                web.get("/healthz", self._health),
                web.options("/{path:.*}", self._preflight),
                web.route("*", "/{path:.*}", self._nothing),
            ]
        )
        return application

    async def _keeping_up(self, application: web.Application) -> AsyncIterator[None]:
        async def follow_jobs() -> None:
            while True:
                await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
                await self._look()

        async def follow_keys() -> None:
            while verifier := self.settings.verifier:
                await asyncio.to_thread(verifier.refresh)
                await asyncio.sleep(1)

        await self._look()  # Before the first request.
        loops = [asyncio.create_task(follow_jobs()), asyncio.create_task(follow_keys())]
        yield
        for loop in loops:
            loop.cancel()
        for task in self.tasks:
            await task.close()

    async def _look(self) -> None:
        known, tasks = {task.folder: task for task in self.tasks}, []
        announced, faults = read_announcements(self.settings.folder)
        for folder, announcement in announced.items():
            with contextlib.suppress(OSError):  # A newer job has removed the folder.
                tasks.append(task := known.pop(folder, None) or Task(folder, announcement))
                task.announcement = announcement
        for fault in set(faults) - set(self._faults):
            _log.error(fault)
        await asyncio.gather(*(task.check() for task in tasks))
        self.tasks, self._faults = tasks, faults
        for task in known.values():
            await task.close()

    def _count(self, outcome: str) -> None:
        """A device that was drawn polls at other times, so the counts stand still beside a sampled task."""
        if not any(task.announcement.is_sampled and not task.announcement.is_done for task in self.tasks):
            self.counts[outcome] += 1

    @web.middleware
    async def _retries(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except _Busy:
            # Its round does not wait for a later turn.
            if request.method == "GET" or request.path == "/result":
                return _retry(
                    random.uniform(SOON, _SPREAD_SECONDS / 2), 503 if request.method == "GET" else 200
                )
            return _retry(self._pacer.when_shed())
        except _Away:  # At this status a load balancer may try another leaf.
            return _retry(SOON, 503)
        except UnknownKey as fault:
            return _retry(self._pacer.when_shed(), 401, message=str(fault))
        except Unauthorized as fault:
            return answer("ERROR", 401, message=str(fault))

    async def _allow_origin(self, request: web.Request, response: web.StreamResponse) -> None:
        """A file is for any origin, since a cache that ignores Vary would keep one origin's header for all."""
        response.headers["Access-Control-Expose-Headers"] = "Retry-After"
        if request.method == "GET":
            response.headers["Access-Control-Allow-Origin"] = "*"
            return
        response.headers["Vary"] = "Origin"
        if (origin := request.headers.get("Origin")) in self.settings.origins:
            response.headers["Access-Control-Allow-Origin"] = origin

    async def _preflight(self, request: web.Request) -> web.Response:
        allowed = {"Methods": "GET, POST", "Headers": f"Authorization, Content-Type, {_DEVICE_HEADER}"}
        headers = {f"Access-Control-Allow-{name}": value for name, value in allowed.items()}
        return web.Response(status=204, headers=headers | {"Access-Control-Max-Age": "7200"})

    async def _nothing(self, request: web.Request) -> web.Response:
        raise Refusal(404, "there is no such route; give the gateway's address, with no path")

    async def _health(self, request: web.Request) -> web.Response:
        """A gateway that has no task left to serve is healthy, so that devices hear so from it."""
        served = [task.is_served for task in self.tasks if not task.announcement.is_done]
        if served and not any(served):
            return answer("ERROR", 503, message="no job here is in touch with its root")
        return answer("OK")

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

    async def _identity(self, request: web.Request) -> Identity:
        """With a key, nothing but the token names the device."""
        if not (verifier := self.settings.verifier):
            return Identity(checked_identity(request.headers.get(_DEVICE_HEADER)))
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthorized("the request has no token; send it as Authorization: Bearer")
        try:
            identity = verifier.identity(token.strip())
        except UnknownKey:
            with self._one_of("reading keys", 1):
                await asyncio.to_thread(verifier.refresh, for_unknown_key=True)
            identity = verifier.identity(token.strip())
        if self.settings.audience:
            self._require_audience(identity, self.settings.audience)
        return identity

    def _require_audience(self, identity: Identity, population: str) -> None:
        if not identity.is_for(audience := self.settings.audience or population):
            raise Unauthorized(f"the token is not valid: its audience is not {audience!r}")

    async def _poll(self, request: web.Request, field: str, key: str) -> tuple[str, bytearray, Task | None]:
        """Gives the device, the body, and the task whose announcement has the body's `field` as its `key`."""
        if not self._pacer.admits():
            self._count("shed")
            raise _Busy
        try:
            identity = await self._identity(request)
        except (Unauthorized, _Busy):  # The second for an unknown key, while the keys are being read.
            self._pacer.give_back()
            self._count("unauthorized")
            raise
        self._count("admitted")
        with self._one_of("poll"):
            body = await _body(request, SMALL_BODY, _SMALL_BODY_SECONDS)
        wanted = parsed(body).get(field)
        task = next((task for task in self.tasks if getattr(task.announcement, key) == wanted), None)
        if task:
            self._require_audience(identity, task.announcement.population)
        return identity.device, body, task

    async def _job(self, request: web.Request) -> web.Response:
        *_, task = await self._poll(request, "job_name", "population")
        if not task:
            return answer("NO_JOB", retry_wait=round(self._pacer.next_turn(), 2))
        if (found := task.announcement).is_done:
            return answer("DONE")
        return answer("OK", job_id=found.job_id, job_name=found.population, job_data=found.programs)

    async def _model(self, request: web.Request) -> web.Response:
        *_, task = await self._poll(request, "job_name", "population")
        if not (task and (model := task.announcement.model)):
            return answer("NO_JOB", retry_wait=round(self._pacer.when_shed(), 2))
        found = task.announcement
        return answer("OK", 200, job_id=found.job_id, round=found.model_round, is_done=found.is_done, **model)

    async def _task(self, request: web.Request) -> web.Response:
        device, body, task = await self._poll(request, "job_id", "job_id")
        if not task:
            return answer("NO_JOB", retry_wait=SOON)
        if task.announcement.is_done:
            return answer("DONE")
        if not task.is_served:
            return _retry(self._pacer.next_turn())
        with self._one_of("poll"):
            found = await task.ask("task", device, body)
        if found["status"] == "OK":
            return answer(**found)
        # The job may have invited the device without our hearing of it.
        return _retry(SOON if found["status"] == "AWAY" else self._pacer.next_turn())

    async def _result(self, request: web.Request) -> web.Response:
        """Only an invited device's body is read. It names its task by its ticket alone."""
        identity = await self._identity(request)
        tasks = [
            task
            for task in self.tasks
            if identity.is_for(self.settings.audience or task.announcement.population)
        ]
        if self.tasks and not tasks:
            self._require_audience(identity, self.tasks[0].announcement.population)
        running, device = [task for task in tasks if not task.announcement.is_done], identity.device
        served = [task for task in running if task.is_served]
        with self._one_of("invitation"):
            found = await asyncio.gather(*(task.ask("invited", device) for task in served))
        limits = {
            task: each["limit"] for task, each in zip(served, found, strict=True) if each["status"] == "OK"
        }
        if limits:
            limit = max(limits.values())
            most = min(max(_BYTES_IN_FLIGHT // limit, 2), _MOST_AT_ONCE)
            with self._one_of("result", most), self._one_of(f"result of {device}", len(served)):
                body = await _body(request, limit, _TRANSFER_SECONDS)
                for task in limits:
                    found.append(await task.ask("result", device, body))
                    if found[-1]["status"] == "OK":
                        return answer("OK")
        if not tasks or served != running or any(each["status"] == "AWAY" for each in found):
            raise _Away
        return answer("NO_TASK", message="this result is late, repeated or not invited, and does not count")

    async def _blob(self, request: web.Request) -> web.StreamResponse:
        """It needs no token, so that a cache can serve it. Only a device with a token learns a hash."""
        for task in self.tasks:
            try:
                file = (task.folder / BLOBS / request.match_info["digest"]).open("rb")
            except FileNotFoundError:
                continue
            with file, self._one_of("download"):
                headers = {
                    "Cache-Control": "public, max-age=31536000, immutable",
                    "Content-Type": "application/octet-stream",
                }
                response = web.StreamResponse(headers=headers)
                response.content_length = os.fstat(file.fileno()).st_size
                try:
                    await response.prepare(request)
                    async with asyncio.timeout(_TRANSFER_SECONDS):
                        while chunk := file.read(_CHUNK):
                            await response.write(chunk)
                except (TimeoutError, ConnectionError):
                    response.force_close()
                return response
        raise Refusal(404, "there is no such file; if it was a broadcast, its round has closed")


def _retry(seconds: float, http_status: int = 200, **fields: str) -> web.Response:
    response = answer("RETRY", http_status, retry_wait=round(seconds, 2), **fields)
    response.headers["Retry-After"] = str(math.ceil(seconds))
    return response


async def _body(request: web.Request, limit: int, seconds: float) -> bytearray:
    too_large = Refusal(413, f"the request's body is over the limit of {limit:,} bytes")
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
        raise Refusal(408, "the request's body did not arrive") from None
    return body
