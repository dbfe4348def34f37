"""Serves a developer's web app beside a rehearsal, and makes each browser that opens it one more device."""

import contextlib
import math
import pathlib
import secrets
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping

import flask

from task_builder.local.rehearse.cluster import LOOPBACK
from task_builder.local.rehearse.device_page import local_server
from task_builder.runtime.edge.gateway import Gateway, GatewaySettings, open_gateway
from task_builder.runtime.edge.tokens import Verifier
from task_builder.runtime.files import scratch
from task_builder.targets.nvflare.deployment.sign_in import SignIn

HEAD_START_SECONDS = 3  # Longer than a browser's wait between two polls.
_SETTINGS, _COOKIE = "rehearsal.json", "rehearsal_device"
_SECONDS_BETWEEN_LOOKS = 0.05


class AppHost:
    """The app's files, its sign-in, and the leaves' gateways. They outlast the job, so the last model is served.

    Only an address with a secret in it gives a token, against other users and other sites. Each start has a new
    port, and so a new origin: a browser's record of an earlier trial would keep it out of this one's rounds.
    """

    def __init__(
        self,
        files: pathlib.Path,
        population: str,
        facts: Mapping[str, object],
        rounds_done: Callable[[], int],
        notify: Callable[[str], None],
    ) -> None:
        """`facts` are for the app to show."""
        self._files, self._population, self._facts = files.absolute(), population, facts
        self._rounds_done, self._notify = rounds_done, notify
        self.sign_in = SignIn(population)
        self.ports: list[int] = []
        self.gateways: list[Gateway] = []
        self._is_opened, self._lock = threading.Event(), threading.Lock()
        self._round, self._round_began, self._looked = -1, 0.0, -math.inf
        self.address = ""

    @contextlib.contextmanager
    def serving(self, leaves: int, polls_a_second: int) -> Iterator["AppHost"]:
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(scratch(pathlib.Path(tempfile.gettempdir()), "task_builder-app-"))
            secret = secrets.token_urlsafe(16)
            server = local_server(self._app(secret))
            stack.callback(server.shutdown)
            origin = f"http://{LOOPBACK}:{server.port}"
            (key := folder / "sign_in.pem").write_bytes(self.sign_in.public_key)
            for number in range(leaves):
                (own := folder / str(number)).mkdir()
                settings = GatewaySettings(
                    own, verifier=Verifier(key), origins=(origin,), polls_a_second=polls_a_second
                )
                listening = socket.create_server((LOOPBACK, 0))
                self.ports.append(listening.getsockname()[1])
                self.gateways.append(stack.enter_context(open_gateway(settings, listening)))
            self.address = f"{origin}/{secret}/"
            self._notify(f"Open the app in a browser on this machine: {self.address}")
            yield self

    @property
    def is_served(self) -> bool:
        """Whether the job has reached every gateway."""
        return all(any(task.is_served for task in gateway.tasks) for gateway in self.gateways)

    def wait_until_opened(self) -> None:
        if not self._is_opened.is_set():
            self._notify(f"The rounds begin once the app at {self.address} has asked for {_SETTINGS}.")
        self._is_opened.wait()

    def head_start_left(self) -> float:
        """How long simulated devices must still wait, in seconds. They would fill a round before a browser asks."""
        with self._lock:
            if (now := time.monotonic()) >= self._looked + _SECONDS_BETWEEN_LOOKS:
                self._looked = now
                if (done := self._rounds_done()) != self._round:
                    self._round, self._round_began = done, now
            return max(self._round_began + HEAD_START_SECONDS - now, 0)

    def stay(self) -> None:
        """Returns at an interruption, which loses nothing now."""
        with contextlib.suppress(KeyboardInterrupt):
            self._notify(
                f"The rounds are over. The app and the last model stay at {self.address} until Ctrl-C."
            )
            threading.Event().wait()

    def _app(self, secret: str) -> flask.Flask:
        app = flask.Flask(__name__, static_folder=None)

        @app.before_request
        def require_own_name() -> None:
            """Another site could point a name of its own here."""
            if flask.request.host.partition(":")[0] != LOOPBACK:
                flask.abort(404)

        @app.get(f"/{secret}/{_SETTINGS}")
        def settings() -> flask.Response:
            """A browser's tabs share their storage, so by the cookie they are one device."""
            name = flask.request.cookies.get(_COOKIE, "")[:32] or secrets.token_hex(8)
            response = flask.jsonify(
                url=f"http://{LOOPBACK}:{self.ports[0]}",
                populationName=self._population,
                token=self.sign_in.token(f"browser-{name}"),
                roundsDone=self._rounds_done(),
                **self._facts,
            )
            response.set_cookie(
                _COOKIE, name, 30 * 86400, path=f"/{secret}/", httponly=True, samesite="Strict"
            )
            response.cache_control.no_store = True
            self._is_opened.set()
            return response

        @app.get(f"/{secret}/")
        @app.get(f"/{secret}/<path:name>")
        @app.get("/<path:name>")  # Bundlers name their files from the root, by default.
        def file(name: str = "index.html") -> flask.Response:
            if any(part.startswith(".") for part in name.split("/")):
                flask.abort(404)
            response = flask.send_from_directory(self._files, name)
            response.headers["Referrer-Policy"] = "no-referrer"
            return response

        return app
