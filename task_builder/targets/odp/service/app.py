"""The routes."""

import hashlib
import hmac
import time
import urllib.parse
from collections.abc import Callable

import flask
from werkzeug.exceptions import HTTPException

from task_builder.proto.service_pb2 import BuildTaskResponse, ErrorInfo
from task_builder.support.diagnostics import printable
from task_builder.support.storage.credentials import is_loopback
from task_builder.targets.odp.service.jobs import Route, failed
from task_builder.targets.odp.service.pool import BusyError, Pool
from task_builder.targets.odp.upload.task_server import PROTOBUF

_RETRY_AFTER_SECONDS = "10"


def create_app(pool: Pool, token: str | None, log: Callable[[str], None]) -> flask.Flask:
    app = flask.Flask(__name__, static_folder=None)

    @app.get("/healthz")
    def healthz() -> flask.Response:
        return flask.Response("ok\n", mimetype="text/plain")

    @app.get("/ready")
    def ready() -> flask.Response:
        text, status = ("ready\n", 200) if pool.is_ready() else ("not ready\n", 503)
        return flask.Response(text, status, mimetype="text/plain")

    def build(route: Route) -> flask.Response:
        started, request = time.monotonic(), flask.request
        try:
            status, response = _refusal(request, token) or pool.run(
                route, request.stream, request.environ["waitress.client_disconnected"]
            )
        except BusyError:
            status, response = 503, failed(ErrorInfo.ARTIFACT_BUILDING_ERROR, "the server is busy; try again")
        log(f"{route} {status} in {time.monotonic() - started:.1f} s: {_outcome(route, response)}")
        return _reply(status, response)

    for route in Route:
        app.add_url_rule(
            f"/taskbuilder/v1:{route}", route, build, methods=["POST"], defaults={"route": route}
        )

    @app.errorhandler(Exception)
    def failure(cause: Exception) -> flask.Response:
        if isinstance(cause, HTTPException):
            return _reply(cause.code or 400, failed(ErrorInfo.INVALID_REQUEST, cause.name))
        log(printable(f"unexpected {type(cause).__name__}: {cause}"))
        return _reply(500, failed(ErrorInfo.ARTIFACT_BUILDING_ERROR, "the server failed; its log says why"))

    return app


def _refusal(request: flask.Request, token: str | None) -> tuple[int, BuildTaskResponse] | None:
    if token and not _carries(request, token):
        return 401, failed(
            ErrorInfo.INVALID_REQUEST, "send the server's token, as a bearer token or as ?key="
        )
    # These two keep a web page in the operator's browser from using a server that has no token.
    if not token and not is_loopback(urllib.parse.urlsplit(f"//{request.host}").hostname or ""):
        return 403, failed(
            ErrorInfo.INVALID_REQUEST, "a server with no token answers only at a loopback name"
        )
    if request.mimetype != PROTOBUF:
        return 415, failed(ErrorInfo.INVALID_REQUEST, f"send a BuildTaskRequest as {PROTOBUF}")
    return None


def _carries(request: flask.Request, token: str) -> bool:
    def digest(text: str) -> bytes:  # Of one length, so the time taken does not show the token's.
        return hashlib.sha256(text.encode(errors="replace")).digest()

    scheme, _, bearer = request.headers.get("Authorization", "").partition(" ")
    # A token has no spaces, so one in the query was a "+" that the client did not escape.
    offered = (
        bearer.strip() if scheme.lower() == "bearer" else "",
        request.args.get("key", "").replace(" ", "+"),
    )
    return any(hmac.compare_digest(digest(each), digest(token)) for each in offered)


def _outcome(route: Route, response: BuildTaskResponse) -> str:
    if response.HasField("error_info"):
        first, *rest = response.error_info.error_message.splitlines() or [""]
        words = " … ".join(line[:400] for line in (first, *rest[-1:]))  # The last line says what exists.
        return printable(f"{ErrorInfo.Type.Name(response.error_info.error_type)}: {words}")
    tasks = [task for _, task in response.task_group.ListFields()]
    made = ", ".join(f"task {task.task_id}" for task in tasks) if route is Route.TASK_GROUP else "artifacts"
    return f"{made} for {response.task_report.task.population_name}"


def _reply(status: int, response: BuildTaskResponse) -> flask.Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": _RETRY_AFTER_SECONDS}}.get(status)
    return flask.Response(response.SerializeToString(), status, headers, mimetype=PROTOBUF)
