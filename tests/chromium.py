"""Real Chromium for tests, driven by Playwright."""

import contextlib
import shutil
import threading
from collections.abc import Iterator

import flask
from playwright.sync_api import Browser, Page, sync_playwright
from werkzeug.serving import make_server

from task_builder.support.toolchain.browser import IMPORT_MAP, browser_files


@contextlib.contextmanager
def chromium() -> Iterator[Browser]:
    """Playwright allows one such block at a time in a thread."""
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert program, "there is no chromium on PATH"
    with (
        sync_playwright() as playwright,
        contextlib.closing(
            playwright.chromium.launch(executable_path=program, args=["--disable-quic"])
        ) as browser,
    ):
        yield browser


@contextlib.contextmanager
def client_page(browser: Browser, files: dict[str, bytes] | None = None) -> Iterator[Page]:
    """Yields a tab that can `import("task_builder")`.

    `files` maps more URL paths to bytes. The caller may change it, and the page may PUT into it.
    """
    app, modules = flask.Flask(__name__), browser_files()
    files = {} if files is None else files

    @app.get("/")
    def page() -> str:
        return f'<!doctype html><script type="importmap">{IMPORT_MAP}</script><body></body>'

    @app.get("/<path:_>")
    def file(_: str) -> flask.typing.ResponseReturnValue:
        path = flask.request.path
        return flask.send_file(modules[path]) if path in modules else files.get(path, ("", 404))

    @app.put("/<path:_>")
    def keep(_: str) -> str:
        files[flask.request.path] = flask.request.data
        return ""

    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    try:
        with browser.new_page() as tab:
            tab.goto(f"http://127.0.0.1:{server.port}/")
            yield tab
    finally:
        server.shutdown()
