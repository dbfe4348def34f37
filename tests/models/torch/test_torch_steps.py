"""Training a .pt2 file, against PyTorch's and Opacus's own figures. tools/torch_models made the files."""

import json
import os
import pathlib
import sys

import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

import task_builder
from task_builder.bundle.contents import initial_weights, read_round
from task_builder.compiler.litert.export import checked_tflite
from task_builder.models.export import export_model
from task_builder.models.loading import load_model
from task_builder.models.saving import read_weights
from task_builder.models.torch.ops import OPS
from task_builder.runtime.data import encode_examples
from task_builder.runtime.round.runner import Runner
from task_builder.spec.task import ModelSettings
from task_builder.support.toolchain.browser import browser_files
from tests.namespace import run_isolated
from tests.outside import SHARED, needs_shared
from tests.records import tasks
from tools.torch_models import compare

pytestmark = pytest.mark.slow
HERE = pathlib.Path(__file__).parent
NEWER = HERE / "saved_by_2_13"
CASES = SHARED / "cases" / "torch"
SETTINGS = ModelSettings(None, "sparse_categorical_crossentropy", None, "y")
REFUSALS = {
    "custom_backward": "calls a custom autograd.Function",
    "training_batch_norm": "BatchNorm is in training mode",
    "fixed_batch": "with no dynamic batch size",
}


def figures(name, part):
    return compare.group(dict(np.load(NEWER / f"{name}.npz")), part)


@pytest.mark.parametrize(
    "path",
    sorted(path for path in HERE.glob("*/*.npz") if path.stem != "dropout"),
    ids=lambda path: f"{path.parent.name}/{path.stem}",
)
def test_a_round_is_pytorchs_step_on_both_runtimes(path, tmp_path):
    found = dict(np.load(path))
    for after in compare.stepped(path.with_suffix(".pt2"), compare.group(found, "data"), tmp_path).values():
        assert compare.distance(after, compare.group(found, "after")) < 2e-6


@needs_shared
@pytest.mark.parametrize("name", sorted(path.name for path in CASES.glob("*/")))
def test_the_cases_beside_the_checkout(name, tmp_path):
    if name in REFUSALS:
        with pytest.raises(task_builder.InputError, match=REFUSALS[name]):
            compare.built(CASES / name / "model.pt2", tmp_path)
        return
    theirs = {
        key: value
        for key, value in np.load(CASES / name / "torch.npz").items()
        if key not in ("loss", "logits")
    }
    for after in compare.stepped(
        CASES / name / "model.pt2", dict(np.load(CASES / name / "data.npz")), tmp_path
    ).values():
        assert compare.distance(after, theirs) < 2e-6


@pytest.mark.parametrize("name", ["mlp", "cnn", "bert_with_lora"])
def test_a_private_step_has_the_clipped_sum_of_opacus(name, tmp_path):
    clip = 0.5 / (1 - 2**-15)  # A task clips a little short, for rounding.
    more = f'label_name: "y" differential_privacy {{ clip_norm: {clip} }}'
    bundle = tasks.build(tmp_path, tasks.NOISE_OFF, tasks.ONE_STEP, more, model=NEWER / f"{name}.pt2")
    runner, data, theirs = (
        Runner(read_round(bundle, "training")),
        figures(name, "data"),
        figures(name, "clipped"),
    )
    examples = encode_examples(load_model(NEWER / f"{name}.pt2", SETTINGS).schema, data)
    update = runner.client(runner.broadcast(initial_weights(bundle)), examples)["upload/model_update/0"]
    expected = np.concatenate([each.ravel() for each in theirs.values()])
    assert np.abs(expected).max() > 0.05
    np.testing.assert_allclose(update * 8 / tasks.RATE, expected, atol=2e-6)
    assert task_builder.audit(bundle, seed=0).passed


def test_a_sigmoid_is_seen_behind_a_squeeze():
    model = load_model(
        NEWER / "sigmoid_then_squeeze.pt2", ModelSettings(None, "binary_crossentropy", None, "y")
    )
    assert [(each.last_op, each.logits) for each in model.outputs] == [("Sigmoid", False)]


def test_a_sigmoid_after_a_convolution_stays_the_last_op():
    with tf.Graph().as_default():
        convolved = OPS["conv1d"](tf.zeros([4, 2, 5]), tf.ones([1, 2, 3]))
        assert OPS["sigmoid"](convolved).op.type == "Sigmoid"


def test_dropout_acts_in_training_alone_and_keeps_the_mean():
    model = load_model(NEWER / "dropout.pt2", SETTINGS)
    x, expected = figures("dropout", "data")["x"][:1].repeat(4000, 0), figures("dropout", "output")["y"][0]
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        plain, dropped = session.run(
            [
                model.forward(model.trainable, (), tf.constant(x), training).outputs[0]
                for training in (False, True)
            ]
        )
    np.testing.assert_allclose(plain[0], expected, atol=1e-6)
    assert (dropped.std(0) > 0.05).all()
    assert (np.abs(dropped.mean(0) - expected) < 6 * dropped.std(0) / 4000**0.5).all()


@pytest.mark.parametrize(
    "name", ["cnn", "llama", "two_outputs", *sorted(path.stem for path in NEWER.glob("ops_*.npz"))]
)
def test_a_tflite_export_gives_pytorchs_outputs(name, tmp_path):
    bundle, data = compare.built(NEWER / f"{name}.pt2", tmp_path), figures(name, "data")
    weights = read_weights(bundle.path / "model" / "weights.npz")
    export_model(bundle.path / "model", *weights, tmp_path / "m.tflite", convert=checked_tflite)
    predict = Interpreter(str(tmp_path / "m.tflite")).get_signature_runner()
    found = predict(
        **{key: data[key].astype(each["dtype"]) for key, each in predict.get_input_details().items()}
    )
    for key, expected in figures(name, "output").items():
        np.testing.assert_allclose(found[key if len(found) > 1 else "output_0"], expected, atol=1e-5)


def test_a_chromium_tab_takes_pytorchs_step_in_a_rehearsal(tmp_path):
    browser_files()  # The namespace has no network to fetch them over.
    bundle, batch = compare.built(NEWER / "bert_with_lora.pt2", tmp_path), figures("bert_with_lora", "data")
    flags = [
        bundle.path,
        "--target=edge",
        "--data",
        compare.two_clients_with(batch, tmp_path),
        "--run_dir",
        "run",
    ]
    command = [sys.executable, "-m", "tests.local.rehearse.scenes", "with_a_tab", *flags]
    environment = {**os.environ, "PYTHONPATH": str(HERE.parents[2])}
    status = run_isolated(command, tmp_path / "output.txt", 600, cwd=tmp_path, env=environment)
    assert status == 0, (tmp_path / "output.txt").read_text()[-4000:]
    outcome = json.loads((tmp_path / "outcome.json").read_text())
    assert "Round 1: trained, sent" in outcome["page"]
    task_builder.export(
        bundle, max((tmp_path / "run").rglob("*.ckp")), after := tmp_path / "after.safetensors"
    )
    assert compare.distance(compare.read_safetensors(after), figures("bert_with_lora", "after")) < 2e-6
