"""The keyholder's two routes. TLS lets in only the holder of the operator's certificate, before anything is read."""

import base64
import contextlib
import http.server
import json
import pathlib
import socketserver
import ssl
import threading
from collections.abc import Callable, Iterator
from typing import Any

from task_builder.keyholder.ledger import TLS, Keyholder, NotApproved, Refusal
from task_builder.support.diagnostics import InputError, TaskBuilderError

_LARGEST_REQUEST = 1 << 27  # A million seeds.
_HANDSHAKE_SECONDS, _SILENCE_SECONDS = 5, 60


def _answer(
    keyholder: Keyholder, route: str, body: bytes, notify: Callable[[str], None]
) -> tuple[int, bytes]:
    try:
        fields = json.loads(body)
        digest = str(fields["digest"])
        if route != "/signature":
            phase, number = str(fields["phase"]), fields["round"]
            sealed = [base64.b64decode(each, validate=True) for each in fields["seeds"]]
            if route != "/unmask" or type(number) is not int:
                raise ValueError
    except (ValueError, KeyError, TypeError, RecursionError):
        return 400, b"the request is not in the protocol"
    try:
        if route == "/signature":
            return 200, keyholder.signature(digest)
        answer = keyholder.answer(digest, phase, number, sealed)
    except NotApproved:
        return 404, b"these terms are not approved"
    except Refusal as refusal:
        notify(f"Refused a request for task {digest[:16]}: {refusal}")
        return 409, str(refusal).encode()
    notify(f"Answered {phase} round {number} of task {digest[:16]}")
    return 200, answer


@contextlib.contextmanager
def serving(
    keyholder: Keyholder, operator: pathlib.Path, host: str, port: int, notify: Callable[[str], None]
) -> Iterator[int]:
    """Serves on threads of its own. Yields the port."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.minimum_version, tls.verify_mode = ssl.TLSVersion.TLSv1_3, ssl.CERT_REQUIRED
    tls.load_cert_chain(keyholder.folder / TLS)
    try:
        tls.load_verify_locations(operator)
    except OSError as failure:
        help = "ask the operator for the operator.crt that `build_task deploy --keyholder` wrote"
        raise InputError.of(
            f"cannot read the operator's certificate: {failure.strerror}", help, at=operator
        ) from None

    class Handler(http.server.BaseHTTPRequestHandler):
        timeout = _SILENCE_SECONDS

        def do_POST(self) -> None:
            size = self.headers.get("Content-Length", "")
            status, body = 413, b"the request is too large"
            try:
                if size.isdecimal() and int(size) <= _LARGEST_REQUEST:
                    status, body = _answer(keyholder, self.path, self.rfile.read(int(size)), notify)
            except (TaskBuilderError, OSError, ValueError) as failure:
                notify(str(failure))
                status, body = 500, b"a fault of its own"
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_: Any) -> None:
            pass

    class Server(http.server.ThreadingHTTPServer):
        def finish_request(self, request: Any, client_address: Any) -> None:
            """On the connection's own thread, so that a stranger who says nothing keeps nobody waiting."""
            request.settimeout(_HANDSHAKE_SECONDS)
            with contextlib.suppress(OSError), tls.wrap_socket(request, server_side=True) as secured:
                super().finish_request(secured, client_address)

        def server_bind(self) -> None:
            """HTTPServer's own looks its name up, which can take long."""
            socketserver.TCPServer.server_bind(self)

    try:
        server = Server((host, port), Handler)
    except (OSError, OverflowError) as failure:
        raise InputError.of(
            f"cannot listen on {host}, port {port}: {failure}", "correct --host or --port"
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server.socket.getsockname()[1]
        finally:
            server.shutdown()
