"""Checks the operator's settings, and runs the server until it is interrupted."""

import contextlib
import dataclasses
import os
import socket
from collections.abc import Callable, Collection

import waitress
from waitress import wasyncore
from waitress.channel import HTTPChannel

from task_builder.support import toolchain
from task_builder.support.diagnostics import InputError, error, printable
from task_builder.support.storage import gcs
from task_builder.support.storage.credentials import SERVE_TOKEN, is_loopback, token_from
from task_builder.support.storage.places import BucketPath, parse_place
from task_builder.targets.odp.service.app import create_app
from task_builder.targets.odp.service.jobs import Settings
from task_builder.targets.odp.service.pool import Pool
from task_builder.targets.odp.upload.task_server import TaskServer

_RANGES = {
    "port": (0, 65535),
    "workers": (1, 64),
    "queue_size": (0, 128),
    "max_seconds": (1, 86_400),
    "max_memory_mib": (1, 1 << 24),
    "max_request_mib": (1, 2047),  # A protobuf message ends at 2 GiB.
}
_SPARE_THREADS = 4  # To answer health checks and refusals while the queue is full.
_SPARE_CONNECTIONS = 100


def serve(settings: Settings, log: Callable[[str], None]) -> None:
    token = token_from(SERVE_TOKEN)
    settings = _checked(settings, token)
    with _listener(settings) as listener:
        toolchain.ensure_tff(log)
        log("Loading TensorFlow …")
        with contextlib.closing(Pool(settings)) as pool:
            pool.wait_until_warm()
            admitted = settings.workers + settings.queue_size
            most_clients = admitted + _SPARE_CONNECTIONS
            channels: dict[int, object] = {}
            server = waitress.create_server(
                create_app(pool, token, log),
                map=channels,
                sockets=[listener],
                threads=admitted + _SPARE_THREADS,
                connection_limit=2 * most_clients,  # Never reached: there, waitress would accept nobody.
                channel_request_lookahead=1,  # It then keeps reading, and so sees a client go.
                max_request_body_size=(settings.max_request_mib << 20) + 1,  # It refuses this size itself.
                ident="task_builder",
            )
            host, port = listener.getsockname()[:2]
            with contextlib.suppress(KeyboardInterrupt):
                log(f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}")
                # Not server.run(), which on a signal waits for builds that only closing the pool will end.
                while True:
                    wasyncore.loop(timeout=1, map=channels, use_poll=True, count=1)
                    _make_room(server.active_channels.values(), most_clients)
        server.task_dispatcher.shutdown()
        wasyncore.loop(timeout=0, map=channels, use_poll=True, count=1)  # Sends the last answers.
    log("Stopped")


def _make_room(clients: Collection[HTTPChannel], most: int) -> None:
    """Closes the connection that has been silent longest, so that half-sent requests keep nobody out."""
    if len(clients) > most and (unserved := [client for client in clients if not client.requests]):
        min(unserved, key=lambda client: client.last_activity).handle_close()


def _checked(settings: Settings, token: str | None) -> Settings:
    """Returns the settings with each prefix in its final form."""
    problems = [
        error(f"--{name} is {getattr(settings, name)}", f"give a number from {least} to {most}")
        for name, (least, most) in _RANGES.items()
        if not least <= getattr(settings, name) <= most
    ]
    if not token and not is_loopback(settings.host):
        message = f'--host "{printable(settings.host)}" would let other machines in, and no token is set'
        problems.append(error(message, f"set {SERVE_TOKEN} to a long random secret"))
    models, artifacts = (
        list(map(parse_place, each)) for each in (settings.model_prefixes, settings.artifact_prefixes)
    )
    problems += [
        error(f"--model_prefixes names {place}, which does not exist")
        for place in models
        if not isinstance(place, BucketPath) and not os.path.exists(place)
    ]
    if not settings.task_management_server and not artifacts:
        help = "give --task_management_server, --artifact_prefixes or both"
        problems.append(error("the server would have nowhere to put what it builds", help))
    if problems:
        raise InputError(*problems)
    if settings.task_management_server:
        TaskServer(settings.task_management_server)
    if any(isinstance(place, BucketPath) for place in (*models, *artifacts)):
        gcs.require_library()
    return dataclasses.replace(
        settings, model_prefixes=list(map(str, models)), artifact_prefixes=list(map(str, artifacts))
    )


def _listener(settings: Settings) -> socket.socket:
    host = "127.0.0.1" if settings.host.lower() == "localhost" else settings.host
    try:
        return socket.create_server(
            (host, settings.port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, TypeError) as failure:
        message = printable(f"cannot listen on {settings.host}, port {settings.port}: {failure}")
        raise InputError.of(message, "choose another --host or --port") from None
