"""What the gateway's and the leaf's HTTP servers share."""

import asyncio
import contextlib
import json
import logging
import socket
import ssl
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from aiohttp import web

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]

SMALL_BODY = 4096
BACKLOG = 1024
_IDLE_CONNECTION_SECONDS = 620  # Longer than a load balancer keeps one, or its request would meet our close.
_LONGEST_HEADER = 1 << 16

_log = logging.getLogger(__name__)


class Refusal(Exception):
    """Its message is for the device."""

    def __init__(self, http_status: int, message: str) -> None:
        super().__init__(message)
        self.http_status = http_status


def answer(status: str, http_status: int = 200, **fields: Any) -> web.Response:
    return web.json_response(
        {"status": status, **fields}, status=http_status, headers={"Cache-Control": "no-store"}
    )


def parsed(body: bytes | bytearray) -> dict[str, Any]:
    try:
        fields = json.loads(body)
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise Refusal(400, "the request's body is not a JSON object")
    return fields


@web.middleware
async def refusals(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refusal as fault:
        return answer("ERROR", fault.http_status, message=str(fault))
    except web.HTTPException:
        raise
    except Exception as fault:  # Its message may quote the request.
        _log.error(f"{type(fault).__name__} in\n{''.join(traceback.format_tb(fault.__traceback__))}")
        return answer("RETRY", 500, retry_wait=10)


@contextlib.contextmanager
def serving(
    application: web.Application, listening: socket.socket, tls: ssl.SSLContext | None = None
) -> Iterator[None]:
    """Serves on a thread of its own. No request is logged: that would show tokens, addresses and a secret sample."""
    (silent := logging.Logger(__name__)).disabled = True
    with listening, contextlib.closing(loop := asyncio.new_event_loop()):
        runner = web.AppRunner(
            application,
            access_log=None,
            logger=silent,
            keepalive_timeout=_IDLE_CONNECTION_SECONDS,
            max_field_size=_LONGEST_HEADER,
            shutdown_timeout=2,
            auto_decompress=False,
        )
        loop.set_exception_handler(lambda _, found: _log.error(f"asyncio: {type(found.get('exception'))}"))
        thread = threading.Thread(target=loop.run_forever, daemon=True)
        thread.start()

        async def start() -> None:
            await runner.setup()
            await web.SockSite(runner, listening, backlog=BACKLOG, ssl_context=tls).start()

        try:
            asyncio.run_coroutine_threadsafe(start(), loop).result()
            yield
        finally:
            asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
