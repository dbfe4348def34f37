"""Schedules, labels, the run folder and refusals."""

import csv
import json
import pathlib
import shutil
import stat

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

import task_builder
from task_builder import InputError
from task_builder.api.simulate import simulate
from task_builder.bundle.manifest import FileHash, Manifest
from task_builder.local.runs.options import SimulationOptions
from task_builder.local.runs.run_folder import identity_of
from task_builder.runtime.round.checkpoints import decode_checkpoint
from tests import builds, numpy_rounds
from tests.local import runs

pytestmark = pytest.mark.slow
SIZES = (2, 3, 4, 5, 6, 7, 8, 9)
SEED = 918273645546372819


@pytest.fixture
def data(tmp_path):
    return runs.write_clients(tmp_path / "data.npz", builds.make_clients(SIZES))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_keeps_the_specs_policies_and_schedule(data, folder):
    two = runs.run("noisy", data, folder, rounds=2)
    joined = decode_checkpoint(two.checkpoint.read_bytes())["simulation/joined"]
    assert (joined.max(), joined.sum()) == (1, 6)
    assert (
        sum(runs.values(two, "train/num_examples")) == joined[1:] @ SIZES[1:]
    )  # The first client has too few.
    assert any("first evaluation is due after round 3" in caveat for caveat in two.caveats)
    seven = runs.run("noisy", data, folder, rounds=7)
    assert seven.metrics["eval/clients"] == [(3, builds.GOAL), (6, builds.GOAL)]


def test_the_caveats_count_the_evaluation_after_the_last_round(tmp_path):
    def built(period):
        more = f"""federated_learning {{
            evaluation {{ checkpoint_selector: "every_{period}_round" max_participations: 1 }}
        }}"""
        spec = builds.make_spec(privacy="metrics_share: 0.1", more=more)
        return builds.build(tmp_path / f"every_{period}", spec, targets=["tff"])

    def evaluations_and_caveats(bundle, rounds):
        run = simulate(
            bundle, data, SimulationOptions(rounds=rounds, run_dir=bundle.path.with_suffix(".run"))
        )
        return [number for number, _ in run.metrics["eval/clients"]], " ".join(run.caveats)

    data, seldom = runs.write_clients(tmp_path / "data.npz", builds.make_clients()), built(20)
    evaluations, caveats = evaluations_and_caveats(seldom, 7)
    assert not evaluations and "the first evaluation is due after round 8." in caveats
    evaluations, caveats = evaluations_and_caveats(seldom, 8)
    assert evaluations == [8] and "Nothing is evaluated" not in caveats and "flatters the model" in caveats
    assert "too few clients to keep" not in caveats
    evaluations, caveats = evaluations_and_caveats(built(5), 8)
    assert evaluations == [5, 8] and "too few clients to keep the evaluation's max_participations" in caveats


def test_stated_sampling_and_hours_are_followed_and_labelled(data, folder):
    simulation = runs.run("sampled", data, folder, cohort=2, seed=1)
    assert len(set(runs.values(simulation, "train/clients"))) > 1
    assert [number for number, _ in simulation.metrics["eval/loss"]] == [2, 4, 6, 8]
    assert "train/loss" not in simulation.metrics  # The task releases only noised values.
    for label in ("with probability 0.25", "a round counts as one hour", "uses the training clients"):
        assert label in " ".join(simulation.caveats)


def test_an_evaluation_bundle_reads_every_pooled_example_with_its_initial_model(data, folder, tmp_path):
    x, y = builds.make_clients([130])[0]  # A client would be cut off after 20, and the goal is 3 clients.
    np.savez(tmp_path / "held_out.npz", x=x, y=y)
    simulation = runs.run("evaluation", data, folder, eval_data=tmp_path / "held_out.npz")
    expected = numpy_rounds.evaluate(numpy_rounds.flat(builds.linear_model().get_weights()), [(x, y)])
    for name, value in expected.items():
        assert runs.values(simulation, f"eval/{name}") == pytest.approx([value], abs=1e-5)


@pytest.mark.parametrize("runtime", ["tensorflow", "tflite"])
def test_a_seeded_run_is_the_same_in_two_parts_as_in_one(runtime, data, tmp_path):
    options = {"seed": SEED, "device_runtime": runtime, "split": 7, "label_skew": 0.5}
    whole = runs.run("noisy", data, tmp_path / "whole", rounds=4, **options)
    runs.run("noisy", data, tmp_path / "parts", rounds=2, **options)
    parts = runs.run("noisy", data, tmp_path / "parts", rounds=4, **options)
    np.testing.assert_array_equal(runs.weights(parts.checkpoint), runs.weights(whole.checkpoint))
    assert (parts.path / "metrics.csv").read_text() == (whole.path / "metrics.csv").read_text()


def test_noise_and_dropout_differ_by_seed_and_without_one(tmp_path):
    data = runs.write_clients(tmp_path / "data.npz", builds.make_clients())  # Every run has the same cohort.
    found = [
        runs.run("noisy", data, tmp_path / str(i), rounds=1, seed=s) for i, s in enumerate((0, 1, None, None))
    ]
    assert len({runs.values(each, "train/loss")[0] for each in found}) == 4
    states = [decode_checkpoint(each.checkpoint.read_bytes()) for each in found]
    assert len({state[name].tobytes() for state in states for name in state if "/memory/" in name}) == 4
    assert not any(name.endswith("/secret") for state in states for name in state)


def test_the_folder_of_a_seeded_run(data, folder, tmp_path):
    for rounds in range(1, 7):
        simulation = runs.run("noisy", data, folder, rounds=rounds, seed=SEED)
    checkpoints = sorted((folder / "checkpoints").iterdir())
    assert [path.name for path in checkpoints] == [f"round_000000{n}.ckp" for n in (4, 5, 6)]
    assert {stat.S_IMODE(path.stat().st_mode) for path in checkpoints} == {0o600}
    assert not any(str(SEED).encode() in content for content in contents(folder).values())
    for name in ("run.json", "NOT_PRIVATE.txt", "report.html"):
        assert "seeded, so it is not private" in (folder / name).read_text()

    with (folder / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    (events,) = (folder / "tensorboard").iterdir()
    logged = [(e.step, v) for e in LegacyEventFileLoader(str(events)).Load() for v in e.summary.value]
    for name in ("train/loss", "eval/loss"):
        assert [(int(r["round"]), np.float32(r[name])) for r in rows if r[name]] == simulation.metrics[name]
        assert [(step, v.simple_value) for step, v in logged if v.tag == name] == simulation.metrics[name]

    task_builder.export(runs.bundle("noisy").path, simulation.checkpoint, tmp_path / "model.npz")
    with np.load(tmp_path / "model.npz") as exported:
        np.testing.assert_array_equal(
            numpy_rounds.flat(exported.values()), runs.weights(simulation.checkpoint)
        )


def test_an_interruption_keeps_every_finished_round_and_frees_the_folder(data, folder):
    def second_run_then_interrupt(number, *_):
        if number == 3:
            with pytest.raises(InputError, match="another simulation is running"):
                runs.run("noisy", data, folder)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        simulate(
            runs.bundle("noisy"), data, SimulationOptions(run_dir=folder), on_round=second_run_then_interrupt
        )
    assert runs.run("noisy", data, folder, rounds=2).rounds == 3


def test_a_damaged_checkpoint_is_named_and_the_one_before_serves(data, folder):
    whole = runs.run("noisy", data, folder, rounds=2, seed=1)
    expected = runs.weights(whole.checkpoint)
    whole.checkpoint.write_bytes(whole.checkpoint.read_bytes()[:200])
    with pytest.raises(InputError, match=r"round_0000002.ckp: error: the checkpoint is damaged"):
        runs.run("noisy", data, folder, rounds=2, seed=1)
    whole.checkpoint.unlink()
    np.testing.assert_array_equal(
        runs.weights(runs.run("noisy", data, folder, rounds=2, seed=1).checkpoint), expected
    )


def test_another_run_is_refused_and_changes_nothing(data, folder, tmp_path):
    runs.run("noisy", data, folder, rounds=1, seed=0)
    before, other = (
        contents(folder),
        runs.write_clients(tmp_path / "other.npz", builds.make_clients(SIZES[::-1])),
    )
    for name, source, options, message in [
        ("BLT", data, {"seed": 0}, "another bundle"),
        ("noisy", other, {"seed": 0}, "other --data"),
        ("noisy", data, {"seed": 1}, "another --seed"),
        ("noisy", data, {}, "with --seed"),
        ("noisy", data, {"seed": 0, "cohort": 2}, "no --cohort"),
        ("noisy", data, {"seed": 0, "eval_data": other}, "no --eval_data"),
        ("noisy", data, {"seed": 0, "device_runtime": "tflite"}, "--device_runtime=tensorflow"),
    ]:
        with pytest.raises(InputError, match=message):
            runs.run(name, source, folder, **options)
    assert contents(folder) == before


def test_the_default_folder_is_found_again_by_the_same_run_alone(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    moved = shutil.copytree(runs.bundle("BLT").path, tmp_path / "moved")
    first, longer, other = (
        simulate(bundle, data, SimulationOptions(rounds=rounds, seed=seed)).path
        for bundle, rounds, seed in ((runs.bundle("BLT"), 1, 0), (moved, 2, 0), (moved, 1, 1))
    )
    assert first == longer != other
    assert first.parent == pathlib.Path("runs")
    monkeypatch.chdir(moved)
    with pytest.raises(InputError, match="inside the bundle"):
        simulate(".", data)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metrics.csv", "mine", "is not a run folder"),
        ("run.json", "[]", "is not a simulation's"),
        ("run.json", json.dumps({"format_version": 2}), "format version 2"),
    ],
)
def test_a_folder_that_is_not_this_versions_run_is_left_alone(name, content, message, data, folder):
    folder.mkdir()
    (folder / name).write_text(content)
    with pytest.raises(InputError, match=message):
        runs.run("BLT", data, folder)
    assert contents(folder) == {folder / name: content.encode()}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("BLT", {"rounds": 9}, "has 8 rounds and its privacy accounting covers no more"),
        ("BLT", {"rounds": 0}, "--rounds is 0"),
        ("BLT", {"seed": -1}, "--seed is -1"),
        ("BLT", {"cohort": 4}, "above the report goal of 3"),
        ("BLT", {"label_skew": float("nan"), "split": 3}, "--label_skew is nan"),
        ("BLT", {"label_skew": 1}, "needs --split"),
        ("BLT", {"device_runtime": "tflite"}, "odp among --targets"),
        ("BLT", {"client_column": "user"}, "'user'"),
        ("BLT", {"split": 1000}, "too few for 1000 clients"),
        ("BLT", {"eval_data": "nowhere"}, "nothing at 'nowhere'"),
        ("recurrent", {"eval_data": "."}, "needs an evaluation task"),
        ("sampled", {}, "need 12 clients, and the data has 8\n.*--cohort 8"),
    ],
)
def test_a_bad_option_is_refused_before_a_folder_is_made(name, options, message, data, folder):
    with pytest.raises(InputError, match=message):
        runs.run(name, data, folder, **options)
    assert not folder.exists()


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        (
            "rounds/training/client.pb",
            lambda path: path.write_bytes(path.read_bytes()[::-1]),
            "client.pb has changed",
        ),
        ("model/weights.npz", lambda path: path.write_bytes(b"PK"), "weights.npz is cut short"),
        ("report.html", lambda path: path.unlink(), "report.html is missing"),
        ("manifest.json", lambda path: path.write_text('{"format_version": 99}'), "format version 99"),
    ],
)
def test_a_damaged_bundle_is_refused(file, damage, message, data, folder, tmp_path):
    opened = task_builder.load_bundle(shutil.copytree(runs.bundle("BLT").path, tmp_path / "copy"))
    damage(opened.path / file)
    with pytest.raises(InputError, match=message):
        simulate(opened, data, SimulationOptions(run_dir=folder))


def test_format_version_1_is_frozen(folder, tmp_path):
    """Run folders in the field hold these values. If one must change, read the old form as well."""
    x, y = np.arange(60).reshape(12, builds.FEATURES) / 64, np.arange(12) % builds.CLASSES
    np.savez(tmp_path / "data.npz", x=x, y=y)
    simulation = runs.run("BLT", tmp_path / "data.npz", folder, rounds=2, seed=5, split=6, cohort=2)
    description = json.loads((folder / "run.json").read_text())
    identity = {
        name: value[:8] if isinstance(value, str) else value
        for name, value in description["identity"].items()
    }
    records = decode_checkpoint(simulation.checkpoint.read_bytes())
    del identity["bundle"]
    assert description["format_version"] == 1
    assert identity == {
        "--seed": "ef2d127d",
        "--cohort": 2,
        "--client_column": "client",
        "--split": 6,
        "--label_skew": None,
        "--device_runtime": "tensorfl",
        "--data": "93565505",
        "--eval_data": None,
    }
    assert records["simulation/joined"].tolist() == [1, 0, 1, 1, 0, 1]
    assert records["simulation/last_round"].tolist() == [1, 0, 2, 2, 0, 1]
    assert records["simulation/metrics"].shape == (2, len(records["simulation/metric_names"]))

    (tmp_path / "spec.textproto").write_text('mode: EVAL_ONLY\nmodel {\n  path: "/anywhere"\n}\n')
    files = {name: FileHash(0, name) for name in ("rounds/a", "model/weights.npz", "odp/b")}
    stub = task_builder.Bundle(tmp_path, Manifest(1, {}, {}, files), task_builder.TaskReport())
    assert identity_of(stub, SimulationOptions())["bundle"][:8] == "7c55c63d"
