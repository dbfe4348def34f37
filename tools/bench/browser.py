"""The packed npm package: in new apps outside the checkout, and over 100 rounds.

Run as a module, it measures the apps that `rows` has built. That needs a network namespace, and npm needs none.
"""

import dataclasses
import gzip
import json
import pathlib
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from tools.bench import inputs
from tools.bench.timing import Row, command
from tools.isolation import run_isolated

_PACKAGE = pathlib.Path(__file__).resolve().parents[2] / "task_builder/browser"
_TOOLS = {"Vite": ["vite@8.4.6"], "webpack": ["webpack@5.114.5", "webpack-cli@8.0.0"]}
_TYPESCRIPT = {"strict": True, "target": "es2022", "module": "esnext", "moduleResolution": "bundler"}
_PAGE = '<!doctype html><script type="module" src="{}"></script>'
_BATCH, _ROUNDS, _WARM_UP, _LONGEST_MS, _FLAT_MIB = 20, 100, 10, 50, 1

# It says nothing of WebAssembly.
_APP = """
import { Device, joinTask, type DeviceEvent, type Prediction } from "task_builder";

const events: DeviceEvent[] = [];
const access = { url: "/gateway", populationName: "bench", token: async () => "a.b.c" };
const device = new Device({ ...access, limits: { totalEpsilon: 8 }, onEvent: (event) => events.push(event) });
const predict = async (x: number[]): Promise<number[]> => {
  const prediction: Prediction = await device.predict({ x });
  return [...prediction.values];
};
const join = (x: number[][], y: number[]) => joinTask({ ...access, storageName: "other", examples: { x, y } });
Object.assign(window, { device, events, predict, join });

// @ts-expect-error The declarations are not `any`.
export const wrong = () => device.setConsent("yes");
"""
_SCRIPT_TAG = """
import { Device, joinTask } from "/node_modules/task_builder/index.js";
const access = { url: "/gateway", populationName: "bench", token: "a.b.c" };
window.events = [];
window.device = new Device({ ...access, onEvent: (event) => events.splice(0, 1, event) });
window.predict = async (x) => [...(await device.predict({ x })).values];
window.join = (x, y) => joinTask({ ...access, storageName: "other", examples: { x, y } });
"""
_ADD = "async ([x, y]) => { for (const n of x.keys()) await device.addExample({ x: x[n], y: y[n] }); }"
_HURRY = (
    "{ const later = setTimeout; window.setTimeout = (then, time) => later(then, time < 2000 ? 20 : time); }"
)
_WASM_MEMORY = """async () =>
  (await (await import("/node_modules/task_builder/litert.js")).startLiteRt()).wasm.HEAPU8.length"""


def rows(folder: pathlib.Path, _repeats: int) -> Iterator[Row]:
    build_apps(folder)
    if run_isolated([sys.executable, "-m", "tools.bench.browser", folder], folder / "log", 1800):
        sys.exit((folder / "log").read_text()[-3000:])
    yield from (Row(**fields) for fields in json.loads((folder / "rows.json").read_text()))


def build_apps(folder: pathlib.Path) -> None:
    def run(place: pathlib.Path, *arguments: Any) -> None:
        command("env", "-C", place, *arguments)()

    run(_PACKAGE, "npm", "pack", "--pack-destination", folder)
    (archive,) = folder.glob("task_builder-*.tgz")
    for name, tools in _TOOLS.items():
        (app := folder / name).mkdir()
        (app / "package.json").write_text('{"private": true, "type": "module"}')
        (app / "tsconfig.json").write_text(json.dumps({"compilerOptions": _TYPESCRIPT, "files": ["main.ts"]}))
        (app / "main.ts").write_text(_APP)
        (app / "index.html").write_text(_PAGE.format("/main.js"))
        run(app, "npm", "install", "--no-audit", "--no-fund", archive, "typescript@7.1.2", *tools)
        run(app, "npx", "--no", "tsc")
    run(folder / "Vite", "npx", "--no", "vite", "build")
    run(folder / "webpack", "npx", "--no", "--", "webpack", "--mode=production", "./main.js")
    (folder / "webpack/dist/index.html").write_text(_PAGE.format("/main.js"))


def sites(folder: pathlib.Path) -> dict[str, dict[str, Any]]:
    def under(root: pathlib.Path, pattern: str = "**/*") -> dict[str, Any]:
        return {f"/{path.relative_to(root)}": path for path in root.glob(pattern) if path.is_file()}

    plain = {"/index.html": _PAGE.format("/main.js"), "/main.js": _SCRIPT_TAG}
    for package in ("task_builder", "@litertjs/core"):
        plain |= under(folder / "Vite", f"node_modules/{package}/**/*")
    return {**{name: under(folder / name / "dist") for name in _TOOLS}, "a script tag": plain}


class _Task:
    """A model, its programs, and examples for it."""

    def __init__(self, folder: pathlib.Path, name: str) -> None:
        import tensorflow as tf

        import task_builder

        spec = inputs.write_spec(folder / "browser.textproto", batch_size=_BATCH)
        options = task_builder.Options(skip_dp_check=True, targets=("litert",))
        self.model = tf.keras.models.load_model(folder / f"{name}.keras")
        bundle = task_builder.build(spec, options, model=self.model, output_dir=folder / f"browser_{name}")
        self.training, self.prediction = (
            bundle.path / "litert" / each for each in ("training", "prediction")
        )
        self.client = task_builder.DeviceClient(self.training)
        chance = np.random.default_rng(0)
        self.x = chance.random((10 * _BATCH, self.model.input_shape[1])).round(3)
        self.y = chance.integers(0, 10, len(self.x))

    def offer(self, gateway: Any) -> None:
        gateway.offer(self.training)
        weights = b"".join(each.tobytes() for each in self.model.get_weights())
        gateway.release(self.prediction, 1, weights)

    def examples(self, count: int | None = None) -> list[Any]:
        return [self.x[:count].tolist(), self.y[:count].tolist()]


def _until(page: Any, condition: Callable[[], Any]) -> None:
    deadline = time.monotonic() + 240
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(page.evaluate("events.slice(-3)"))
        page.wait_for_timeout(50)


def _trains(name: str, page: Any, gateway: Any, task: _Task) -> Row:
    """With one batch, so that shuffling changes nothing."""
    values = page.evaluate("(x) => predict(x)", task.x[0].tolist())
    page.evaluate(_ADD, task.examples(_BATCH))
    gateway.invite(1)
    page.evaluate("device.setConsent(true)")
    _until(page, lambda: gateway.results)
    page.evaluate("device.close()")
    gateway.invite(1)
    page.evaluate("([x, y]) => void join(x, y)", task.examples(_BATCH))
    _until(page, lambda: len(gateway.results) == 2)
    upload = task.client.run(gateway.first_broadcast, {"x": task.x[:_BATCH], "y": task.y[:_BATCH]})
    apart = max(np.abs(gateway.uploads() - upload).max(), np.abs(values - task.model(task.x[:1])).max())
    result = f"uploads and a prediction {apart:.1g} from Python's"
    return Row(f"The package with {name}", "", "", result, "≤ 1e-05", bool(upload.any() and apart <= 1e-5), 0)


def _in_vite_server(browser: Any, app: pathlib.Path, gateway: Any, task: _Task) -> Row:
    settings = {"server": {"host": "127.0.0.1", "port": 5173, "proxy": {"/gateway": gateway.origin}}}
    (app / "serving.js").write_text(f"export default {json.dumps(settings)};")
    with subprocess.Popen(["node_modules/.bin/vite", "--config=serving.js"], cwd=app) as server:
        try:
            with browser.new_page() as page:
                _until(page, lambda: _listens(5173))
                page.goto("http://127.0.0.1:5173/")
                return _trains("Vite's development server", page, gateway, task)
        finally:
            server.terminate()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def _download(files: dict[str, pathlib.Path]) -> Iterator[Row]:
    """A browser fetches only one of LiteRT's two builds."""
    fetched = {name: path.read_bytes() for name, path in files.items() if "compat" not in name}
    for title, is_litert in (("our JavaScript", False), ("LiteRT.js", True)):
        parts = [data for name, data in fetched.items() if ("litert_wasm" in name) == is_litert]
        plain, packed = sum(map(len, parts)), sum(len(gzip.compress(each)) for each in parts)
        result = f"{plain / 1e3:,.0f} kB, or {packed / 1e3:,.0f} kB with gzip"
        yield Row(f"Download, built by Vite: {title}", "", "", result, "", True, 0)


def _heaps(page: Any) -> list[float]:
    """In MiB, after a collection: the page's, the worker's and WebAssembly's."""
    session, answers = page.context.new_cdp_session(page), []
    session.on("Target.receivedMessageFromTarget", lambda event: answers.append(json.loads(event["message"])))
    (worker,) = (
        each for each in session.send("Target.getTargets")["targetInfos"] if each["type"] == "worker"
    )
    attached = session.send("Target.attachToTarget", {"targetId": worker["targetId"]})
    for number, method in enumerate(("HeapProfiler.collectGarbage", "Runtime.getHeapUsage"), 1):
        own = session.send(method)
        message = json.dumps({"id": number, "method": method})
        session.send("Target.sendMessageToTarget", {**attached, "message": message})
        while len(answers) < number:
            page.wait_for_timeout(20)
    session.detach()
    sizes = [each["usedSize"] + each.get("backingStorageSize", 0) for each in (own, answers[-1]["result"])]
    return [size / 2**20 for size in (*sizes, page.workers[0].evaluate(_WASM_MEMORY))]


def _longest_task(trace: bytes) -> tuple[float, float]:
    """On a page's thread, in ms: by the wall's clock, and by the thread's, which other programs do not move."""
    events = json.loads(trace)["traceEvents"]
    pages = {(e["pid"], e["tid"]) for e in events if e.get("args", {}).get("name") == "CrRendererMain"}
    tasks = [e for e in events if (e["pid"], e.get("tid")) in pages and "dur" in e]
    return max(e["dur"] for e in tasks) / 1000, max(e.get("tdur", 0) for e in tasks) / 1000


def _many_rounds(browser: Any, gateway: Any, task: _Task, rounds: int) -> Iterator[Row]:
    def play(numbers: range) -> None:
        gateway.results.clear()
        gateway.invite(*numbers)
        _until(page, lambda: len(gateway.results) == len(numbers))
        page.wait_for_timeout(500)

    with browser.new_page() as page:
        page.add_init_script(_HURRY)
        page.goto(f"{gateway.origin}/index.html")
        page.evaluate(_ADD, task.examples())
        page.evaluate("device.setConsent(true)")
        play(range(1, _WARM_UP + 1))
        before = _heaps(page)
        browser.start_tracing(page=page, categories=["toplevel"])
        play(range(_WARM_UP + 1, _WARM_UP + rounds + 1))
        wall, own = _longest_task(browser.stop_tracing())
        after = _heaps(page)
    title, has_trained = (
        f"{rounds} rounds of {task.model.count_params():,} weights",
        gateway.uploads()[-1].any(),
    )
    is_met = bool(has_trained and wall <= _LONGEST_MS)
    result = f"{wall:.0f} ms, and {own:.0f} ms of CPU"
    yield Row(f"The page's longest task in {title}", "", "", result, f"≤ {_LONGEST_MS} ms", is_met, 0)
    for name, old, new in zip(("page", "worker", "WebAssembly"), before, after, strict=True):
        result, goal = f"{old:.2f} to {new:.2f} MiB", f"≤ {_FLAT_MIB} MiB more"
        yield Row(f"The heap over {title}: {name}", "", "", result, goal, new - old <= _FLAT_MIB, new)


def _measure(folder: pathlib.Path) -> Iterator[Row]:
    from tests.browser.mock_gateway import MockGateway
    from tests.chromium import chromium

    task, served = _Task(folder, "mlp"), sites(folder)
    yield from _download(served["Vite"])
    with chromium() as browser:
        for name, files in served.items():
            with MockGateway(files) as gateway, browser.new_page() as page:
                task.offer(gateway)
                page.goto(f"{gateway.origin}/index.html")
                yield _trains(name, page, gateway, task)
        with MockGateway({}) as gateway:
            task.offer(gateway)
            yield _in_vite_server(browser, folder / "Vite", gateway, task)
        for each, rounds in ((task, _ROUNDS), (_Task(folder, "2.5M"), 5)):
            with MockGateway(served["a script tag"]) as gateway:
                each.offer(gateway)
                yield from _many_rounds(browser, gateway, each, rounds)


if __name__ == "__main__":
    _folder = pathlib.Path(sys.argv[1])
    (_folder / "rows.json").write_text(json.dumps([dataclasses.asdict(row) for row in _measure(_folder)]))
