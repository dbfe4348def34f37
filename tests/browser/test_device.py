"""Device as an app uses it: examples, consent, conditions, and a network that fails."""

import json
import math
import pathlib
import subprocess
import threading
import tomllib

import numpy as np
import pytest

from task_builder import DeviceClient
from task_builder.support.toolchain.browser import PACKAGES
from tests import builds
from tests.browser.mock_gateway import WAIT
from tests.chromium import client_page
from tests.runtime.edge.tree import Tree, bundle, token, until

pytestmark = pytest.mark.slow
ROOT = pathlib.Path(__file__).parents[2]
X, Y = builds.make_clients()[0]  # One batch, so their order does not matter.


def test_devices_train_a_real_task_under_the_default_limits(browser, tmp_path):
    task = bundle(more="mode: TRAINING_ONLY", privacy="noise_multiplier: 3 release_only_noised_values: true")
    script = """async ([url, tokens, example]) => {
      const { Device } = await import("task_builder"), later = setTimeout;
      window.setTimeout = (then) => later(then, 50);
      return Promise.all(tokens.map(async (token) => {
        const [done, newest] = [Promise.withResolvers(), Promise.withResolvers()];
        const onEvent = ({ type, round, reason }) => {
          if (["failed", "refused", "declined", "problem"].includes(type)) done.reject(new Error(reason));
          if (type === "done") done.resolve();
          if (type === "model" && round === 3) newest.resolve();
        };
        later(() => [done, newest].forEach((each) => each.reject(new Error("it never ended"))), 120_000);
        const device = new Device({ url, populationName: "test", token, storageName: token, onEvent });
        await device.addExample(example);
        await device.setConsent(true);
        await Promise.all([done.promise, newest.promise]);
        return [await device.spending(), [...(await device.predict(example)).values]];
      }));
    }"""
    with client_page(browser) as page, Tree(task, tmp_path, origins=(page.url.rstrip("/"),)) as tree:
        found = page.evaluate(script, [tree.urls[0], list(map(token, "abc")), {"x": X[0].tolist(), "y": 1}])
    kernel, bias = np.split(tree.weights(3), [builds.FEATURES * builds.CLASSES])
    for spent, values in found:
        assert [each["roundsJoined"] for each in spent["tasks"]] == [3] and 0 < spent["epsilon"] < 10
        np.testing.assert_allclose(values, X[0] @ kernel.reshape(builds.FEATURES, -1) + bias, atol=1e-5)


def test_it_leaves_out_what_does_not_fit_and_trains_in_a_worker(gateway, new_tab, program):
    gateway.offer(program)
    tab = (
        new_tab().start().agree([{"x": [1], "y": 0}, {"x": [math.nan] * 5, "y": 0}, {"x": [0] * 5, "y": "z"}])
    )
    gateway.invite(1)
    tab.until("result")
    for row, (label,) in zip(X.tolist(), Y, strict=True):
        tab.run("([x, y]) => device.addExample({ x: Float32Array.from(x), y })", [row, "abc"[label]])
    gateway.invite(2)
    tab.until("result", 2)
    counts = [(each["misfits"], each["usable"], each["sendsZeros"]) for each in tab.events("problem")]
    assert counts == [(3, 0, True), (3, 0, True), (3, 3, False)] and not gateway.uploads()[0].any()
    expected = DeviceClient(program).run(gateway.first_broadcast, {"x": X, "y": Y})
    np.testing.assert_allclose(gateway.uploads()[1], expected, atol=1e-5)
    assert len(tab.page.workers) == 1 and not tab.run("'ModuleFactory' in window")


def test_it_shuffles_and_goes_on_to_the_next_task(gateway, new_tab, program):
    gateway.offer(program)
    x, y = builds.make_clients()[2]
    tab = (
        new_tab()
        .start()
        .agree([{"x": row, "y": label} for row, label in zip(x.tolist(), y.tolist(), strict=True)])
    )
    for number in (1, 2):
        gateway.offer(program, task_id=str(number))
        gateway.invite(1)
        tab.until("result", number)
        gateway.is_done = True
        assert len(tab.until("done", number)) == number and tab.stored("uploads") == 0
    assert not np.allclose(*gateway.uploads(), atol=1e-6, rtol=0)


def test_the_store_has_a_cap_and_an_expiry(new_tab):
    tab = new_tab().start(maxExamples=3, maxAgeDays=2)
    add = "(day) => { Date.now = () => day * 86_400_000; return device.addExample({ x: day }); }"
    counts = [tab.run(add, day) or tab.call("countExamples") for day in (1, 1.1, 1.2, 1.3, 3.25, 9)]
    assert counts == [1, 2, 3, 3, 2, 1] and tab.stored("examples") == 1
    for bad in ("[1]", "null", "{ x: {} }", "{ x: () => 1 }"):
        assert tab.run(f"device.addExample({bad}).catch(String)").startswith("DeviceError")
    tab.start(populationName="another").call("addExample", {"x": 1})
    tab.call("eraseExamples")
    assert (tab.call("countExamples"), tab.start().call("countExamples")) == (0, 1)


def test_nothing_is_polled_without_consent_and_the_apps_conditions(gateway, new_tab, program):
    gateway.offer(program)
    tab = new_tab()
    tab.run("start({ modelSeconds: 1, conditions: async () => window.isCharging })")
    until(lambda: len(gateway.requests) > 3)
    assert not tab.call("hasConsent") and not tab.events("waiting")
    assert "conditions" in tab.agree().until("waiting", 3)[0]["reason"] and set(gateway.requests) == {"model"}
    tab.run("window.isCharging = true")
    tab.until("joined")


@pytest.mark.parametrize("hears", [True, False])
def test_withdrawing_consent_stops_another_tabs_round(hears, gateway, new_tab, program):
    gateway.offer(program)
    tab, withdrawn = new_tab().start().agree(), threading.Event()
    tab.until("joined")
    gateway.answers["blobs"].append(lambda: withdrawn.wait(60) and None)
    gateway.invite(1)
    tab.until("working")
    other = new_tab()
    if not hears:
        other.run("() => { BroadcastChannel.prototype.postMessage = () => {}; }")
    other.start().call("setConsent", False)
    withdrawn.set()
    until(lambda: not tab.run("navigator.locks.query().then(({ held }) => held.length)"))
    assert not gateway.results and tab.stored("uploads") == tab.stored("tasks") == 0


def test_join_task_asks_for_examples_anew_and_outlasts_its_listener(gateway, new_tab, program):
    gateway.offer(program)
    gateway.invite(1, 2)
    gateway.answers["task"].extend([lambda: None, lambda: None, lambda: {"status": "DONE"}])
    new_tab().run(
        """([x, y]) => {
          const given = [{}, { x: [], y: [] }, { x: Float32Array.of(...x.flat(), NaN, 0, 0, 0, 0), y: [...y, 0] }];
          const onEvent = () => { throw new Error("the app's"); };
          return joinTask({ ...defaults, wasmUrl: "/litertjs/core/wasm/", examples: () => given.shift(), onEvent });
        }""",
        [X.tolist(), Y.ravel().tolist()],
    )
    expected = DeviceClient(program).run(gateway.first_broadcast, {"x": X, "y": Y})
    np.testing.assert_allclose(gateway.uploads(), [0 * expected, expected], atol=1e-5)


def test_it_heeds_proxies_and_doubts_the_token_function(gateway, new_tab, program):
    gateway.offer(program)
    tab = new_tab()
    gateway.answers["job"].extend([lambda: ("Busy", 503, {"Retry-After": "100"}), lambda: None])
    gateway.answers["blobs"].append(lambda: ({"status": "RETRY"}, 503, {"Retry-After": "200"}))
    gateway.answers["job"].extend([lambda: ("Forbidden", 403)] * 5)
    ending = tab.run("""() => {
      const tokens = ["<html>502 Bad Gateway</html>"];
      return joinTask({ ...defaults, token: () => tokens.shift() ?? "a.b.c", examples: {} }).catch(String);
    }""")
    assert "HTTP 403; check the address" in ending and "not a token" in tab.events("retrying")[0]["reason"]
    first, second = (each["seconds"] for each in tab.events("waiting"))
    assert 100 <= first <= 120 and 200 <= second <= 240
    hanging = "{ ...defaults, token: () => new Promise(() => {}), signal: AbortSignal.timeout(50) }"
    assert tab.run(f"joinTask({hanging}).catch(String)").startswith("TimeoutError")


@pytest.mark.parametrize(("refusals", "expected"), [(3, ["result"] * 4), (4, ["result"] * 4 + ["task"])])
def test_a_result_that_is_told_to_come_back_does_so_with_no_poll(
    refusals, expected, gateway, new_tab, program
):
    gateway.offer(program)
    gateway.invite(1, 1)
    gateway.answers["result"].extend([lambda: WAIT] * refusals)
    tab = new_tab().start().agree()
    assert tab.until("result")[0]["taken"] and len(tab.events("working")) == 1
    assert gateway.requests[gateway.requests.index("result") :][: len(expected)] == expected
    assert all(1 <= each["seconds"] <= 1.2 for each in tab.events("waiting")[:refusals])


def test_a_result_does_not_come_back_once_consent_is_withdrawn(gateway, new_tab, program):
    gateway.offer(program)
    tab, other, withdrawn = new_tab().start().agree(), new_tab(), threading.Event()
    gateway.answers["result"].append(lambda: withdrawn.wait(60) and WAIT)
    gateway.invite(1)
    until(lambda: not gateway.answers["result"])
    other.run("() => { BroadcastChannel.prototype.postMessage = () => {}; }")
    other.start().call("setConsent", False)
    withdrawn.set()
    until(lambda: any("not agreed" in each["reason"] for each in tab.events("waiting")))
    assert gateway.requests.count("result") == 1


def test_a_worker_that_fails_on_the_examples_at_joining_is_kept_from_the_server(gateway, new_tab, program):
    gateway.offer(program)
    tab = new_tab()
    tab.break_worker("check")
    tab.start().agree().until("waiting")
    assert gateway.requests.count("job") == 1 and not tab.events("failed")
    assert "the worker has gone" in tab.events("problem")[0]["reason"]


def test_it_recovers_when_the_webassembly_arrives_late(gateway, new_tab, program):
    gateway.offer(program)
    path = "/litertjs/core/wasm/litert_wasm_internal.js"
    script = gateway.files.pop(path)
    tab = new_tab().start().agree()
    assert "serve the wasm folder" in tab.until("failed")[0]["reason"] and "task" not in gateway.requests
    gateway.files[path] = script
    tab.until("joined")


def test_a_client_uses_the_litert_that_its_app_has_loaded(browser, program):
    files = {f"/program/{path.name}": path.read_bytes() for path in program.iterdir()}
    script = """async (examples) => {
      await (await import("@litertjs/core")).loadLiteRt("/litertjs/core/wasm/");
      const client = await (await import("task_builder")).DeviceClient.load("/program");
      const broadcast = new Float32Array(await (await fetch("/program/first_broadcast.bin")).arrayBuffer());
      return [[...(await client.run(broadcast, examples))], document.querySelectorAll("script[src]").length];
    }"""
    with client_page(browser, files) as page:
        upload, scripts = page.evaluate(script, {"x": X.tolist(), "y": Y.tolist()})
    expected = DeviceClient(program).run(
        np.fromfile(program / "first_broadcast.bin", "<f4"), {"x": X, "y": Y}
    )
    np.testing.assert_allclose(upload, expected, atol=1e-5)
    assert scripts == 1


def test_a_large_result_is_sent_whole(gateway, new_tab):
    new_tab().run("""async () => {
      const { Connection } = await import("/task_builder/connection.js");
      const { resultOf } = await import("/task_builder/uploads.js");
      const result = await resultOf(new Float32Array(100_000).map((_, place) => place));
      await new Connection(defaults).post("result", { task_id: "7", result }, new AbortController().signal);
    }""")
    assert gateway.rounds() == [7] and (gateway.uploads()[0] == np.arange(100_000)).all()


def test_the_package_imports_under_node_and_has_the_projects_versions():
    folder = ROOT / "task_builder/browser"
    script = """
      const before = Reflect.ownKeys(globalThis).length, sdk = await import("task_builder");
      console.log(Object.keys(sdk).join(), Reflect.ownKeys(globalThis).length - before);
      try { new sdk.Device({}); } catch (failure) { console.log(failure.message); }
    """
    printed = subprocess.check_output(["node", "--input-type=module", "-e", script], cwd=folder, text=True)
    assert printed.startswith("Device,DeviceClient,DeviceError,joinTask,prepare 0\na Device needs a browser")
    package = json.loads((folder / "package.json").read_text())
    assert package["version"] == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    served = {each.name: each.version for each in PACKAGES if each.name != "@litertjs/wasm-utils"}
    assert package["dependencies"] == served
