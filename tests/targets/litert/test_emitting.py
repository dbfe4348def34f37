"""The litert target as a build, a spec, the report and the simulator see it."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import task_builder
import task_builder.cli
from task_builder import DeviceClient, DeviceError, InputError, SimulationOptions
from task_builder.compiler.litert import rewrite
from task_builder.report.render.terminal import render_summary
from task_builder.runtime.device.manifest import Layout, Manifest
from task_builder.spec.text.reading import read_spec
from tests import builds
from tests.litert.test_models import hashed_features, layers, stack
from tests.local import runs
from tests.targets.litert.programs import Case

pytestmark = pytest.mark.slow


def with_dropout():
    builds.seed_weights()
    return stack([builds.FEATURES], layers.Dense(400, trainable=False), layers.Dropout(0.5))


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    spec = builds.make_spec(more='targets: ["LiteRT", "tff"]')
    return builds.build(tmp_path_factory.mktemp("bundle"), spec, with_dropout())


def test_a_spec_names_its_targets_and_the_flag_overrides_them(bundle, tmp_path, capfd):
    assert list(bundle.report.task.targets) == ["tff", "litert"] and not bundle.has("odp")
    spec = bundle.path / "spec.textproto"
    assert read_spec(spec).config.targets == ["tff", "litert"]
    for flags, expected in (([], ["tff", "litert"]), (["--targets=tff,odp"], ["tff", "odp"])):
        assert (
            task_builder.cli.run(["check", f"--config={spec}", "--skip_dp_check", "--format=json", *flags])
            == 0
        )
        assert json.loads(capfd.readouterr().out)["task"]["targets"] == expected
    (tmp_path / "spec.textproto").write_text(spec.read_text().replace('"litert"', '"litret"'))
    with pytest.raises(InputError, match=r"(?s)spec.textproto:\d+:.*no target .litret..*litert"):
        task_builder.check(tmp_path / "spec.textproto")


def test_frozen_weights_are_in_the_program_and_not_in_the_round(bundle, tmp_path):
    frozen, trainable = 4 * 6 * 400, 4 * 401 * 3
    program = bundle.report.device_programs[0]
    assert program.bytes_down == bundle.report.training_traffic.bytes_down == trainable + 4
    assert program.bytes_once == (bundle.path / "litert/training/program.tflite").stat().st_size > frozen
    assert "LiteRT training" in render_summary(bundle.report)
    both = builds.build(tmp_path, builds.make_spec(), with_dropout(), targets=["litert", "odp"])
    assert both.report.training_traffic.bytes_down == frozen + trainable + 4
    for name, record in bundle.manifest.files.items():
        assert not name.startswith("litert/") or both.manifest.files[name] == record


def test_the_client_runs_a_round_without_tensorflow(bundle):
    script = """
import sys
sys.modules.update(tensorflow=None, scipy=None)
import numpy, task_builder
broadcast = numpy.fromfile(sys.argv[1] + "/first_broadcast.bin", "<f4")
upload = task_builder.DeviceClient(sys.argv[1]).run(broadcast, {"x": numpy.ones((6, 5)), "y": [0] * 6}, seed=1)
print(upload.tolist())
"""
    case = Case(bundle)
    found = json.loads(subprocess.check_output([sys.executable, "-c", script, case.folder]))
    assert (
        found
        == DeviceClient(case.folder)
        .run(case.broadcast, {"x": np.ones((6, 5)), "y": [0] * 6}, seed=1)
        .tolist()
    )
    assert np.linalg.norm(case.update(np.array(found))) == pytest.approx(builds.CLIPPED, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("program.tflite", lambda data: data[:-1], "is not the program that program.json describes"),
        ("program.json", lambda data: data[:100], "program.json is damaged"),
        ("program.json", lambda data: b"[]", "program.json is damaged"),
        (
            "program.json",
            lambda data: data.replace(b'"format_version": 2', b'"format_version": 4'),
            "upgrade it",
        ),
        ("program.json", None, "cannot read .*program.json"),
    ],
)
def test_a_damaged_program_is_named(bundle, tmp_path, name, change, message):
    path = shutil.copytree(bundle.path / "litert/training", tmp_path / "copy") / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(DeviceError, match=message):
        DeviceClient(path.parent)


def test_a_manifest_reads_back_and_may_gain_fields(bundle):
    data = (bundle.path / "litert/training/program.json").read_bytes()
    assert Manifest.from_json(data).to_json().encode() == data
    assert Manifest.from_json(data.replace(b"{", b'{"later": 1,')) == Manifest.from_json(data)


@settings(derandomize=True, deadline=None, max_examples=30)
@given(st.lists(st.lists(st.integers(1, 3), max_size=3).map(tuple), min_size=1, max_size=5))
def test_a_layout_unpacks_what_it_packed(shapes):
    layout = Layout.of((str(index), shape) for index, shape in enumerate(shapes))
    vector = np.arange(layout.size, dtype=np.float32)
    assert [value.shape for value in layout.unpack(vector).values()] == shapes
    np.testing.assert_array_equal(layout.pack(layout.unpack(vector)), vector)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (hashed_features, ("'city' as text", "in the app")),
        (
            lambda: stack([2], layers.Hashing(7, name="buckets"), layers.Embedding(7, 2), dtype="int64"),
            ("layer 'buckets'", "hash in the app"),
        ),
        (
            lambda: stack([4, 4, 4, 1], layers.Dense(2), layers.MaxPool3D(name="shrink")),
            ("layer 'shrink'", "TimeDistributed"),
        ),
    ],
)
def test_a_model_that_cannot_be_converted_names_the_layer_and_a_way_out(model, words, tmp_path):
    source = model()
    spec = builds.make_spec(more='label_name: "label"' * isinstance(source.input, dict))
    with pytest.raises(InputError) as refusal:
        builds.build(tmp_path / "bundle", spec, source, targets=["litert"])
    assert all(word in str(refusal.value) for word in (*words, "leave litert and edge out"))


def test_the_trial_run_notices_wrong_numbers(tmp_path, monkeypatch):
    monkeypatch.setitem(rewrite.RULES, "BiasAddGrad", lambda op: [-tf.reduce_sum(op.inputs[0], 0)])
    report = builds.build(tmp_path, builds.make_spec(more="mode: TRAINING_ONLY"), targets=["litert"]).report
    assert any("away from TensorFlow's" in each.message for each in report.diagnostics)


def simulated(bundle, folder, **options):
    data = runs.write_clients(folder.parent / "data.npz", builds.make_clients())
    return task_builder.simulate(bundle, data, SimulationOptions(rounds=3, run_dir=folder, **options))


def test_a_simulation_on_litert_repeats_with_its_seed(bundle, tmp_path):
    one, same, other = (
        runs.weights(simulated(bundle, tmp_path / str(index), device_runtime="litert", seed=seed).checkpoint)
        for index, seed in enumerate((1, 1, 2))
    )
    np.testing.assert_array_equal(one, same)
    assert np.abs(one - other).max() > 1e-3  # Dropout's doing: the noise is off.


def test_without_dropout_it_is_the_simulation_in_tensorflow(tmp_path):
    bundle = builds.build(tmp_path / "bundle", builds.make_spec("ADAPTIVE_GAUSSIAN"), targets=["litert"])
    one, other = (
        simulated(bundle, tmp_path / name, device_runtime=name, seed=1) for name in ("litert", "tensorflow")
    )
    np.testing.assert_allclose(runs.weights(one.checkpoint), runs.weights(other.checkpoint), atol=1e-5)
    assert runs.values(one, "eval/loss") == pytest.approx(runs.values(other, "eval/loss"), abs=1e-5)
    clients = [(x, y + 1) for x, y in builds.make_clients()]
    options = SimulationOptions(device_runtime="litert", run_dir=tmp_path / "bad")
    with pytest.raises(
        InputError, match=r"cannot train on the examples of client .* has 3 in the feature 'y'"
    ):
        task_builder.simulate(bundle, runs.write_clients(tmp_path / "bad.npz", clients), options)
