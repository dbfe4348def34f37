"""A leaf's end of the socket to its gateway, which has verified the device that each request names."""

import asyncio
import base64
import concurrent.futures
import contextlib
import socket
from collections.abc import Iterator
from typing import TypeVar

from aiohttp import web

from ..server.errors import BadReply
from .announcements import BLOBS, socket_address
from .nodes import SILENCE_SECONDS, Leaf
from .serving import SMALL_BODY, Refusal, answer, parsed, refusals, serving

T = TypeVar("T")


@contextlib.contextmanager
def open_leaf(leaf: Leaf) -> Iterator[None]:
    listening = socket.socket(socket.AF_UNIX)
    with socket_address(leaf.announcer.folder) as address:
        listening.bind(address)
    with contextlib.closing(leaf.announcer), concurrent.futures.ThreadPoolExecutor(1) as screening:
        routes = _Routes(leaf, screening)
        # The gateway has the limits.
        application = web.Application(middlewares=[refusals], client_max_size=0)
        application.add_routes(
            web.post(f"/{route.__name__}", route)
            for route in (routes.state, routes.task, routes.invited, routes.result)
        )
        with serving(application, listening):
            yield


class _Routes:
    """The status AWAY means that the root has not answered."""

    def __init__(self, leaf: Leaf, screening: concurrent.futures.Executor) -> None:
        self._leaf, self._screening = leaf, screening

    async def state(self, request: web.Request) -> web.Response:
        self._leaf.hear_gateway()
        return answer("OK" if self._leaf.is_serving else "AWAY")

    async def task(self, request: web.Request) -> web.Response:
        """The poll waits for the root's decision, since the device's next one may go to another leaf."""
        leaf, device = self._leaf, request.query["device"]
        phases = parsed(await request.read()).get("phases", list(leaf.phases))
        if not isinstance(phases, list):
            raise Refusal(400, "phases must be a list")
        if leaf.offer(device, phases) and not await _soon(leaf.next_answer()):
            return answer("AWAY")
        if not (work := leaf.work_for(device)):
            return answer("NO_TASK")
        return answer(
            "OK",
            job_id=leaf.announcer.announcement.job_id,
            task_id=work.ticket,
            task_name=work.phase,
            task_data={"round": work.round, "broadcast": f"{BLOBS}/{work.broadcast}"},
            cookie={},
        )

    async def invited(self, request: web.Request) -> web.Response:
        """Gives the most bytes that the device's result may have. Another leaf may have heard of it sooner."""
        leaf, device = self._leaf, request.query["device"]
        if device not in leaf.notice.invitations and not await _soon(leaf.next_answer()):
            return answer("AWAY")
        if not (work := leaf.work_for(device)):
            return answer("NO_TASK")
        # Base64 takes 16/3 bytes for a float. The rest is room for encoders that escape its slashes.
        return answer("OK", limit=6 * leaf.phases[work.phase].manifest.upload.size + SMALL_BODY)

    async def result(self, request: web.Request) -> web.Response:
        work = self._screening.submit(self._accept, request.query["device"], await request.read())
        if not await _soon(outcome := await asyncio.wrap_future(work)):
            return answer("AWAY")
        return answer("OK" if outcome.result() else "NO_TASK")

    def _accept(self, device: str, body: bytes) -> concurrent.futures.Future[bool]:
        fields = parsed(body)
        try:
            upload, seed = fields["result"]["upload"], fields["result"].get("seed", "")
            parts = (base64.b64decode(each, validate=True) for each in (upload, seed))
            return self._leaf.accept(device, fields["task_id"], *parts)
        except (KeyError, TypeError, ValueError):
            raise Refusal(400, "a result needs task_id, and result.upload in base64") from None
        except BadReply as fault:
            raise Refusal(400, str(fault)) from None


async def _soon(future: concurrent.futures.Future[T]) -> bool:
    """Whether it is done before the root counts as away. It is never cancelled."""
    if not future.done():
        await asyncio.wait([asyncio.wrap_future(future)], timeout=SILENCE_SECONDS)
    return future.done()
