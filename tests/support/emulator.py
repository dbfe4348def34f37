"""Cloud Storage on loopback, behind a proxy that can fail on purpose."""

import contextlib
import http.client
import http.server
import json
import re
import threading
import urllib.parse

import portpicker
import pytest
import requests
from gcp_storage_emulator.server import create_server

from task_builder.support.storage import credentials, retrying

BUCKET = "tasks"


class FaultyServer:
    """Answers with `respond`, except where `fault(method, path)` names something to go wrong."""

    def __init__(self):
        self.fault = lambda method, path: None
        self.seen = []
        self.port = 0
        self._over = threading.Event()
        self.listen()
        self.url = f"http://127.0.0.1:{self.port}"

    def respond(self, method, path, headers, body):
        raise NotImplementedError

    def listen(self):
        outer = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def handle_any(self):
                with contextlib.suppress(ConnectionError):
                    outer._handle(self)

            do_GET = do_POST = do_PUT = do_DELETE = handle_any

            def log_message(self, *_):
                pass

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()

    def refuse_connections(self):
        self._server.shutdown()
        self._server.server_close()

    def close(self):
        self._over.set()
        self.refuse_connections()

    def _read_body(self, handler):
        size = int(handler.headers.get("Content-Length", 0))
        return handler.rfile.read(size)

    def _handle(self, handler):
        method, path = handler.command, handler.path
        body = self._read_body(handler)
        self.seen.append((method, path, handler.headers))
        fault = self.fault(method, path)
        if fault == "time-out":
            self._over.wait(2)
        if fault in ("time-out", "dropped"):
            return
        if fault == "damaged request":
            body = body.replace(b"payload", b"pAyload")
        if fault == "500":
            fault = (500, {}, b"")
        status, headers, reply = (
            fault if isinstance(fault, tuple) else self.respond(method, path, handler.headers, body)
        )
        if callable(fault):  # Runs between the deed and the reply, which is then lost.
            fault()
        if fault == "lost reply" or callable(fault):
            return
        if fault == "500 after acting":
            status, headers, reply = 500, {}, b""
        if fault == "damaged reply":
            reply = reply.replace(b"payload", b"pAyload")
        handler.send_response(status)
        for name, value in {**headers, "Content-Length": len(reply)}.items():
            handler.send_header(name, value)
        handler.end_headers()
        handler.wfile.write(reply)


def _query(url):
    return dict(urllib.parse.parse_qsl(urllib.parse.urlsplit(url).query))


def _condition_in(path, body):
    """The path of the object that the request is about, and the generation that it must have."""
    if not (wanted := _query(path).get("ifGenerationMatch")):
        return None
    if path.startswith("/upload/"):
        name = json.loads(re.search(rb'"name": ("[^"]*")', body)[1])
        path = f"/storage/v1/b/{BUCKET}/o/{urllib.parse.quote(name, safe='')}"
    return path, wanted


class Storage(FaultyServer):
    def __init__(self):
        self._port = portpicker.pick_unused_port()
        self._emulator = create_server("127.0.0.1", self._port, in_memory=True, default_bucket=BUCKET)
        self._emulator.start()
        self._direct = requests.Session()
        self._direct.trust_env = False
        self._one_at_a_time = threading.Lock()
        self._conditions = {}
        super().__init__()

    def respond(self, method, path, headers, body):
        with self._one_at_a_time:
            # The emulator ignores ifGenerationMatch. On a resumable upload it holds until the last request.
            condition = self._conditions.get(_query(path).get("upload_id")) or _condition_in(path, body)
            if condition and self._generation(condition[0]) != condition[1]:
                return 412, {}, b"{}"
            status, headers, reply = self._forward(method, path, headers, body)
            if "Location" in headers:
                self._conditions[_query(headers["Location"])["upload_id"]] = condition
            return status, headers, reply

    def _generation(self, path):
        status, _, found = self._forward("GET", path, {}, None)
        return json.loads(found)["generation"] if status == 200 else "0"

    def _forward(self, method, path, headers, body):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request(method, path, body, dict(headers))
            reply = connection.getresponse()
            kept = {name: value for name, value in reply.getheaders() if name != "Content-Length"}
            return reply.status, kept, reply.read()

    def _ask(self, method, path, **arguments):
        return self._direct.request(method, f"http://127.0.0.1:{self._port}{path}", **arguments)

    def put(self, name, data, **metadata):
        start = self._ask(
            "POST", f"/upload/storage/v1/b/{BUCKET}/o?uploadType=resumable", json={"name": name, **metadata}
        )
        self._direct.put(start.headers["Location"], data=data).raise_for_status()
        return f"gs://{BUCKET}/{name}"

    def get(self, url):
        reply = self._ask("GET", url.removeprefix("gs:/"))
        return reply.content if reply.ok else None

    def urls(self):
        items = self._ask("GET", f"/storage/v1/b/{BUCKET}/o").json()["items"]
        return {f"gs://{BUCKET}/{item['name']}" for item in items}

    def reset(self):
        self._ask("GET", "/wipe?keep-buckets=true")
        self.fault, self.seen = lambda method, path: None, []

    def close(self):
        super().close()
        self._emulator.stop()


@pytest.fixture(scope="module")
def emulator():
    with contextlib.closing(Storage()) as running:
        yield running


@pytest.fixture
def storage(emulator, monkeypatch, tmp_path):
    """An empty bucket. The test fails if anything looks for Google's credentials."""
    emulator.reset()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", emulator.url)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    for variable in (credentials.STORAGE_TOKEN, credentials.UPLOAD_TOKEN, credentials.SERVE_TOKEN):
        monkeypatch.delenv(variable, raising=False)
    for lookup in ("google.auth.default", "google.oauth2.id_token.fetch_id_token"):
        monkeypatch.setattr(lookup, lambda *_, **__: pytest.fail("looked for default credentials"))
    monkeypatch.setattr(retrying, "ATTEMPTS", 3)
    monkeypatch.setattr(retrying, "FIRST_PAUSE", 0)
    return emulator
