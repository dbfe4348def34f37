"""What the browser client does beyond test_programs.py: loading, JavaScript's kinds of arrays, and its memory."""

import shutil

import numpy as np
import pytest

from task_builder import DeviceError
from tests import builds
from tests.chromium import client_page
from tests.targets.litert.in_chromium import ChromiumRuntime
from tests.targets.litert.programs import Case

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    spec = builds.make_spec(more="mode: TRAINING_ONLY")
    return Case(builds.build(tmp_path_factory.mktemp("bundle"), spec, targets=["litert"]))


@pytest.fixture
def with_client(chromium_runtime, case):
    """Runs a function body that has `client`, `broadcast`, and seven examples as `x` and `y`."""

    def run(body):
        chromium_runtime.serve(case.folder)
        script = """async ({x, y}) => {
          const client = await (await import("task_builder")).DeviceClient.load("/program/");
          const broadcast = new Float32Array(await (await fetch("/program/first_broadcast.bin")).arrayBuffer());
          try { BODY } catch (failure) { return String(failure); } finally { client.delete(); }
        }"""
        examples = {name: rows.tolist() for name, rows in case.examples(7).items()}
        return chromium_runtime.page.evaluate(script.replace("BODY", body), examples)

    return run


@pytest.mark.parametrize(
    "examples",
    [
        "{x: new Float32Array(x.flat()), y: new Uint8Array(y.flat())}",
        "{x: x.map((row) => new Float64Array(row)), y: BigInt64Array.from(y.flat(), BigInt)}",
        "{x: x.map((row) => [row]), y: y.flat().map(Boolean), unused: 'text'}",
    ],
)
def test_each_kind_of_array_gives_the_same_upload(with_client, case, examples):
    upload = with_client(f"return [...await client.run(broadcast, {examples})];")
    np.testing.assert_allclose(upload, case.expected(case.examples(7)), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ("{x: new Float32Array(34), y}", "'x' has shape [34], but each example must have shape [5]"),
        ("{x: new Float32Array(30), y}", "one row for each example, but 'x' has 6, 'y' has 7"),
        ("{x: x.flat(), y}", "'x' has shape [35]"),
        ("{x: x.with(3, [1]), y}", "'x' has rows of different lengths"),
        ("{x: x.with(3, 1), y}", "'x' has rows of different lengths"),
        ("{x, y: y.flat().map(String)}", "'y' holds string values, not numbers"),
        ("{x, y: y.flat().with(2, null)}", "'y' holds null values"),
        ("{x, y: new Array(7)}", "'y' holds undefined values"),
        ("{x, y: 1}", "'y' has shape []"),
        ("undefined", "lack the feature 'x'; they have nothing"),
    ],
)
def test_what_javascript_would_turn_into_numbers_is_an_error(with_client, examples, message):
    failure = with_client(f"await client.run(broadcast, {examples});")
    assert failure.startswith("DeviceError: ") and message in failure


def test_runs_that_overlap_do_not_mix(with_client, case):
    uploads = with_client("""
      const runs = [7, 5].map((count) => client.run(broadcast, {x: x.slice(0, count), y: y.slice(0, count)}));
      return (await Promise.all(runs)).map((upload) => [...upload]);""")
    for upload, count in zip(uploads, (7, 5), strict=True):
        expected = case.expected({name: rows[:count] for name, rows in case.examples(7).items()})
        np.testing.assert_allclose(upload, expected, rtol=1e-5, atol=1e-5)


def test_a_signal_stops_a_run(with_client):
    failure = with_client("""
      const stop = new AbortController(), run = client.run(broadcast, {x, y}, {signal: stop.signal});
      stop.abort();
      await run;""")
    assert failure.startswith("AbortError")


def test_every_tensor_is_deleted(with_client):
    deleted = with_client("""
      const { wasm } = await (await import("/task_builder/litert_on_page.js")).liteRtOnPage();
      const Tensor = wasm.LiteRtTensorBuffer, original = Tensor.prototype.delete, seen = new Set();
      Tensor.prototype.delete = function () { seen.add(this); original.call(this); };
      await client.run(broadcast, {x, y}).finally(() => { Tensor.prototype.delete = original; });
      return seen.size;""")
    begin, step, finish = 2 + 2, 5 + 2, 3 + 2  # Inputs and outputs.
    assert deleted == begin + 2 * step + finish


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("program.tflite", lambda data: data[:-1], "is not the program that program.json describes"),
        ("program.json", lambda data: data[:100], "program.json is damaged"),
        ("program.json", lambda data: b"[]", "program.json is damaged"),
        ("program.json", lambda data: data.replace(b'"epochs"', b'"other"'), "program.json is damaged"),
        ("program.json", lambda data: data.replace(b'_version": 2', b'_version": 4'), "upgrade it"),
        (
            "program.json",
            lambda data: data.replace(b"FLOAT32", b"MASKED"),
            "an encoding that this client lacks",
        ),
        ("program.json", None, "cannot read /program/program.json: HTTP 404"),
    ],
)
def test_a_damaged_program_is_named(chromium_runtime, case, tmp_path, name, change, message):
    path = shutil.copytree(case.folder, tmp_path / "copy") / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(DeviceError, match=message):
        chromium_runtime.run(path.parent, case.broadcast, case.examples(1))


def test_missing_webassembly_is_named_and_may_be_tried_again(chromium_runtime, case):
    files = {}
    with client_page(chromium_runtime.page.context.browser, files) as page:
        page.route("**/wasm/*", lambda route: route.fulfill(status=404), times=1)
        with pytest.raises(DeviceError, match="serve the wasm folder"):
            case.assert_agrees(ChromiumRuntime(page, files), 1)
        case.assert_agrees(ChromiumRuntime(page, files), 1)
