"""`build_task rehearse` on a real NVFlare, against `simulate`."""

import json
import os
import pathlib
import sys

import numpy as np
import pytest
import tensorflow as tf

import task_builder
from task_builder.support.toolchain.browser import browser_files
from tests import builds
from tests.local import runs
from tests.namespace import run_isolated
from tests.secure.parties import SECURE

pytestmark = pytest.mark.slow
ROOT = pathlib.Path(__file__).parents[3]
HOSTILE = "<b>a</b>"  # Sorts first, so the tab plays it.


def model_and_columns(rows):
    """Beside its numbers, it reads text with a recurrent layer, and ids that a JSON number would round."""
    layers, big = tf.keras.layers, 2**60
    x, text = layers.Input([builds.FEATURES], name="x"), layers.Input([], dtype="string", name="text")
    item = layers.Input([1], dtype="int64", name="item")
    ids = layers.TextVectorization(vocabulary=["zürich", "😀"], output_sequence_length=3)(text)
    words = layers.GRU(2)(layers.Embedding(4, 2, mask_zero=True)(ids))
    items = layers.IntegerLookup(vocabulary=[big, big + 1], output_mode="one_hot")(item)
    output = layers.Dense(builds.CLASSES)(layers.Concatenate()([x, words, items]))
    columns = {"text": np.resize(["Zürich! 😀", "", "</script> 😀"], rows), "item": big + np.arange(rows) % 3}
    return tf.keras.Model([x, text, item], output), columns


def compare(scene, target, folder, rounds, process="", privacy=""):
    """Every round has all three clients, so both commands have the same cohorts."""
    model, columns = model_and_columns(30)
    more = f"label_name: 'y' policies {{ model_release_policy {{ num_max_training_rounds: {rounds} }} }}"
    more += " model { adapted_to_public_data: true }"
    bundle = builds.build(
        folder / "bundle",
        builds.make_spec(process=process, privacy=privacy, more=more),
        model,
        targets=[target],
    )
    x, y = (np.concatenate(part) for part in zip(*builds.make_clients(), strict=True))
    data, held_out = folder / "data.npz", folder / "held_out.npz"
    np.savez(data, x=x, y=y, client=np.repeat([HOSTILE, "b", "c"], [3, 10, 17]), **columns)
    if privacy:  # A noised metric is a mean over devices, so both commands must split the examples alike.
        columns["client"] = np.resize([HOSTILE, "b", "c"], 30)
    np.savez(held_out, x=-x[:20], y=y[:20], **{name: values[:20] for name, values in columns.items()})

    flags = [bundle.path, "--data", data, "--eval_data", held_out, "--run_dir", "run"]
    command = [sys.executable, "-m", "tests.local.rehearse.scenes", scene, *flags]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    status = run_isolated(command, folder / "output.txt", 600, cwd=folder, env=environment)
    assert status == 0, (folder / "output.txt").read_text()[-4000:]
    files = {path.relative_to(bundle.path).as_posix() for path in bundle.path.rglob("*") if path.is_file()}
    assert files == {"manifest.json", *bundle.manifest.files}
    outcome = json.loads((folder / "outcome.json").read_text())

    options = task_builder.SimulationOptions(eval_data=held_out, run_dir=folder / "simulation")
    simulation = task_builder.simulate(bundle, data, options)
    checkpoint = folder / outcome["checkpoint"]
    np.testing.assert_allclose(
        runs.weights(checkpoint), runs.weights(simulation.checkpoint), atol=1e-5, rtol=0
    )
    count = "participants" if privacy else "num_examples"  # Noised metrics have no count of examples.
    for name in ("train/loss", f"train/{count}", "eval/loss", f"eval/{count}"):
        assert outcome["metrics"][name][-1] == pytest.approx(simulation.metrics[name][-1], abs=1e-5)
    task_builder.export(bundle, checkpoint, folder / "trained.npz")
    assert "This is a rehearsal" in (folder / outcome["report"]).read_text()
    assert len((folder / "run/metrics.csv").read_text().splitlines()) == 1 + rounds
    return outcome


def test_devices_and_a_chromium_tab_give_the_simulations_weights(tmp_path):
    browser_files()  # The namespace has no network to fetch them over.
    page = compare("with_a_tab", "edge", tmp_path, rounds=3)["page"]
    assert f"the 3 examples of the client “{HOSTILE}”" in page
    for text in ("3 of 3 rounds done", "eval/loss", *(f"Round {n}: trained, sent" for n in (1, 2, 3))):
        assert text in page


def test_secure_aggregation_gives_the_simulations_weights_across_an_interruption(tmp_path):
    compare("interrupted_and_resumed", "edge", tmp_path, rounds=3, privacy=f"metrics_share: 0.1 {SECURE}")


def test_secure_aggregation_with_a_chromium_tab_gives_the_simulations_weights(tmp_path):
    browser_files()  # The namespace has no network to fetch them over.
    page = compare("with_a_tab", "edge", tmp_path, rounds=2, privacy=f"metrics_share: 0.1 {SECURE}")["page"]
    assert all(f"Round {n}: trained, sent" in page for n in (1, 2))


def test_sites_give_the_simulations_weights_across_an_interruption(tmp_path):
    outcome = compare("interrupted_and_resumed", "nvflare", tmp_path, rounds=12)
    assert outcome["kept"].splitlines()[1].startswith("1,")
