"""Serves the page on which a browser's tab plays one device."""

import dataclasses
import math
import pathlib
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence

import flask
import numpy as np
from werkzeug.serving import BaseWSGIServer, WSGIRequestHandler, make_server

from task_builder.local.rehearse.cluster import LOOPBACK
from task_builder.local.rehearse.participants import Progress
from task_builder.local.rehearse.simulated_clients import Device
from task_builder.local.runs.metric_names import is_score
from task_builder.support.toolchain.browser import IMPORT_MAP, browser_files

_FILES = pathlib.Path(__file__).with_name("page")


@dataclasses.dataclass(frozen=True)
class SimulatedDevice:
    """All that it takes to play a device."""

    device: Device
    url: str  # Of its leaf.
    token: str = dataclasses.field(repr=False)
    examples: Mapping[str, np.ndarray] = dataclasses.field(repr=False)
    keyholder_keys: str | None = None


def _as_json(values: np.ndarray) -> object:
    """Text is stored as bytes. What is not UTF-8 keeps lone surrogates, which the tab's client refuses."""
    if values.dtype != object:
        return values.tolist()
    decoded = np.frompyfunc(lambda v: v.decode(errors="surrogateescape") if isinstance(v, bytes) else v, 1, 1)
    return decoded(values).tolist()


class _Unlogged(WSGIRequestHandler):
    def log_request(self, *_: object) -> None:
        pass


def local_server(app: flask.Flask) -> BaseWSGIServer:
    """It serves on a free port until `shutdown`."""
    server = make_server(LOOPBACK, 0, app, threaded=True, request_handler=_Unlogged)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


class DevicePage:
    """It gives out examples and tokens, so its address has a secret in it, against other users and other sites."""

    def __init__(
        self, population: str, players: Sequence[SimulatedDevice], notify: Callable[[str], None]
    ) -> None:
        self._population, self._players, self._notify = population, players, notify
        self._taken: set[int] = set()
        self._changed = threading.Condition()
        self._progress: Progress | None = None  # Until the leaves listen.
        secret = secrets.token_urlsafe(16)
        self._server = local_server(self._app(secret))
        self.origin = f"http://{LOOPBACK}:{self._server.port}"
        self.address = f"{self.origin}/{secret}/"

    def wait_for_tabs(self) -> None:
        tabs = "a tab" if len(self._players) == 1 else f"{len(self._players):,} tabs"
        self._notify(f"Waiting for {tabs} of a browser on this machine. Open {self.address}")
        with self._changed:
            self._changed.wait_for(lambda: len(self._taken) == len(self._players))

    def show(self, progress: Progress) -> None:
        self._progress = progress

    def close(self) -> None:
        self._server.shutdown()

    def _app(self, secret: str) -> flask.Flask:
        app = flask.Flask(__name__, template_folder=_FILES, static_folder=None)
        files = browser_files() | {f"/{name}": _FILES / name for name in ("device.js", "device.css")}

        @app.get(f"/{secret}/")
        def free_place() -> flask.typing.ResponseReturnValue:
            """Each device has an address of its own, so a tab that is reloaded stays the same device."""
            with self._changed:
                free = [index for index in range(len(self._players)) if index not in self._taken]
            return flask.redirect(f"{(free or [0])[0] + 1}/")

        @app.get(f"/{secret}/<int:number>/")
        def page(number: int) -> str:
            self._player(number)
            return flask.render_template("device.html", population=self._population, import_map=IMPORT_MAP)

        @app.post(f"/{secret}/<int:number>/take")
        def take(number: int) -> dict[str, object]:
            simulated = self._player(number)
            with self._changed:
                self._taken.add(number - 1)
                self._changed.notify()
            return {
                "client": simulated.device.client,
                "url": simulated.url,
                "populationName": self._population,
                "token": simulated.token,
                "phases": simulated.device.phases,
                "examples": {name: _as_json(values) for name, values in simulated.examples.items()},
                **({"keyholderKeys": simulated.keyholder_keys} if simulated.keyholder_keys else {}),
            }

        @app.get(f"/{secret}/progress")
        def progress() -> flask.Response:
            if (latest := self._progress) is None:
                return flask.jsonify(None)
            scores = [
                [n, value] for n, value in latest.metrics.items() if is_score(n) and math.isfinite(value)
            ]
            return flask.jsonify(roundsDone=latest.rounds_done, rounds=latest.rounds, scores=scores)

        @app.get("/<path:name>")
        def file(name: str) -> flask.Response:
            return flask.send_file(files.get(f"/{name}") or flask.abort(404))

        return app

    def _player(self, number: int) -> SimulatedDevice:
        return self._players[number - 1] if 1 <= number <= len(self._players) else flask.abort(404)
