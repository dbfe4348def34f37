"""A site with an app on it, and a gateway that does whatever a test says, under a strict Content Security Policy."""

import base64
import collections
import contextlib
import hashlib
import json
import pathlib
import threading
from collections.abc import Callable, Mapping
from typing import Any

import flask
import numpy as np
from werkzeug.serving import WSGIRequestHandler, make_server

POLICY = "default-src 'none'; script-src 'self' 'wasm-unsafe-eval'; worker-src 'self'; connect-src 'self'"
WAIT = {"status": "RETRY", "retry_wait": 1}


class _Unlogged(WSGIRequestHandler):
    def log_request(self, *_: object) -> None:
        pass


class MockGateway(contextlib.ExitStack):
    """It is at /gateway. `files` maps the site's other paths to files, or to text.

    Attributes:
        invitations: Each answers one poll.
        answers: By route: functions that answer the next requests in its place.
    """

    def __init__(self, files: Mapping[str, pathlib.Path | str]) -> None:
        super().__init__()
        self.files, self.is_done = dict(files), False
        self.blobs: dict[str, bytes] = {}
        self.job: dict[str, Any] = {}
        self.model: dict[str, Any] = {}
        self.invitations = collections.deque[dict[str, Any]]()
        self.answers = collections.defaultdict[str, collections.deque[Callable[[], Any]]](collections.deque)
        self.requests: list[str] = []
        self.results: list[dict[str, Any]] = []
        app = flask.Flask(__name__, static_folder=None)
        app.add_url_rule("/gateway/<path:route>", view_func=self._answer, methods=["GET", "POST"])
        app.add_url_rule("/<path:name>", view_func=self._file)
        app.after_request(self._restrict)
        server = make_server("127.0.0.1", 0, app, threaded=True, request_handler=_Unlogged)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        self.callback(server.shutdown)
        self.origin = f"http://127.0.0.1:{server.port}"

    def blob(self, data: bytes) -> str:
        address = f"blobs/{hashlib.sha256(data).hexdigest()}"
        self.blobs[address] = data
        return address

    def _program(self, folder: pathlib.Path) -> dict[str, str]:
        names = {"manifest": "program.json", "program": "program.tflite"}
        return {key: self.blob((folder / name).read_bytes()) for key, name in names.items()}

    def offer(
        self,
        folder: pathlib.Path,
        *,
        norm: float = 1e6,
        separation: int = 1,
        most: int = 1000,
        guarantee: bool = True,
        **figures: Any,
    ) -> None:
        """A new job, with the training program in `folder`, and terms that bound its whole upload."""
        files, size = (
            self._program(folder),
            json.loads((folder / "program.json").read_text())["upload"]["size"],
        )
        phase = {"manifest_sha256": files["manifest"].removeprefix("blobs/"), "separation": separation}
        phase |= {"max_participations": most, "bounds": [{"offset": 0, "size": size, "norm": norm}]}
        terms = {"format_version": 1, "task_id": "task", "population_name": "test", "rounds": 1000}
        terms |= {"epsilon": 4.9, "delta": 1e-6, "mu": 1.0, "phases": {"training": phase}, **figures}
        if guarantee:
            files["terms"] = self.blob(json.dumps(terms).encode())
        self.first_broadcast = np.fromfile(folder / "first_broadcast.bin", "<f4")
        self.job, self.is_done = (
            {"job_id": f"job {len(self.requests)}", "job_data": {"training": files}},
            False,
        )

    def invite(self, *rounds: int, shift: float = 0.0) -> None:
        """`shift` makes another broadcast."""
        address = self.blob((self.first_broadcast + np.float32(shift)).tobytes())
        for number in rounds:
            work = {"task_id": str(number), "task_name": "training", "cookie": {}}
            self.invitations.append(work | {"task_data": {"round": number, "broadcast": address}})

    def release(self, folder: pathlib.Path, number: int, weights: bytes) -> None:
        self.model = {
            "job_id": "job",
            "round": number,
            "weights": self.blob(weights),
            **self._program(folder),
        }

    def rounds(self) -> list[int]:
        return [int(each["task_id"]) for each in self.results]

    def uploads(self) -> list[np.ndarray]:
        return [np.frombuffer(base64.b64decode(each["result"]["upload"]), "<f4") for each in self.results]

    def _restrict(self, response: flask.Response) -> flask.Response:
        response.headers["Content-Security-Policy"] = POLICY
        return response

    def _file(self, name: str) -> flask.Response:
        found = self.files.get(f"/{name}") or flask.abort(404)
        if isinstance(found, str):
            return flask.Response(found, mimetype="text/javascript" if name.endswith(".js") else "text/html")
        return flask.send_file(found)

    def _answer(self, route: str) -> Any:
        kind, body = route.partition("/")[0], flask.request.get_json(silent=True) or {}
        self.requests.append(kind)
        if self.answers[kind] and (answer := self.answers[kind].popleft()()):
            return answer
        if kind == "blobs":
            return self.blobs.get(route) or flask.abort(404)
        if kind == "result":
            self.results.append(body)
            return {"status": "OK"}
        if kind != "model" and self.is_done:
            return {"status": "DONE"}
        if kind == "task" and self.job and body["job_id"] == self.job["job_id"]:
            return {"status": "OK", **self.invitations.popleft()} if self.invitations else WAIT
        found = {"job": self.job, "model": self.model}.get(kind)
        return {"status": "OK", **found} if found else WAIT | {"status": "NO_JOB"}
