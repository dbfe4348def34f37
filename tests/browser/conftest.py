"""Tabs of one origin, which load the package from a script tag with no import map."""

import pytest

from task_builder.support.toolchain.browser import browser_files
from tests import builds
from tests.browser.mock_gateway import MockGateway
from tests.chromium import chromium
from tests.runtime.edge.tree import until

# Every wait is cut to 50 ms. The events still say how long it would have been.
_APP = """
import * as sdk from "/task_builder/index.js";
const later = setTimeout;
Object.assign(window, sdk, { events: [], setTimeout: (then, time) => later(then, Math.min(time, 50)) });
window.defaults = { url: "/gateway", populationName: "test", token: "a.b.c", onEvent: (each) => events.push(each) };
window.start = (options) => {
  window.device = new Device({ ...defaults, wasmUrl: "/litertjs/core/wasm", modelSeconds: null, ...options });
};
"""


class Tab:
    def __init__(self, page, origin):
        self.page, self.run = page, page.evaluate
        page.goto(f"{origin}/index.html")

    def start(self, **options):
        self.run("(options) => start(options)", options)
        return self

    def call(self, method, *arguments):
        return self.run("([method, given]) => device[method](...given)", [method, list(arguments)])

    def break_worker(self, call):
        """From now on, that call to the worker fails."""
        script = """(call) => {
          const post = Worker.prototype.postMessage;
          Worker.prototype.postMessage = function (message) {
            if (message.name === call) throw new Error("the worker has gone");
            post.call(this, message);
          };
        }"""
        self.run(script, call)

    def agree(self, examples=None):
        x, y = builds.make_clients()[0]
        for each in examples or [
            {"x": row, "y": label} for row, (label,) in zip(x.tolist(), y.tolist(), strict=True)
        ]:
            self.call("addExample", each)
        self.call("setConsent", True)
        return self

    def events(self, kind):
        return self.run("(kind) => events.filter((event) => event.type === kind)", kind)

    def until(self, kind, count=1):
        until(lambda: len(self.events(kind)) >= count, 60)
        return self.events(kind)

    def stored(self, name):
        """How many entries one of the database's stores has."""
        return self.run(
            """async (name) => {
              const { Database, resultOfRequest } = await import("/task_builder/database.js");
              return new Database().transaction([name], "readonly", (store) => resultOfRequest(store.count()));
            }""",
            name,
        )


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="session")
def program(tmp_path_factory):
    """It does not clip."""
    names = " ".join(f'class_names: "{name}"' for name in "abc")
    spec = builds.make_spec(privacy="clip_norm: 1e6", more=f"mode: TRAINING_ONLY model {{ {names} }}")
    return (
        builds.build(tmp_path_factory.mktemp("browser") / "bundle", spec, targets=["litert"]).path
        / "litert/training"
    )


@pytest.fixture
def gateway():
    site = {"/index.html": '<!doctype html><script type="module" src="/app.js"></script>', "/app.js": _APP}
    with MockGateway(browser_files() | site) as gateway:
        yield gateway


@pytest.fixture
def new_tab(browser, gateway):
    with browser.new_context() as context:
        yield lambda: Tab(context.new_page(), gateway.origin)
