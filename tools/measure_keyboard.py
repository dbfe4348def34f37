"""Prints the keyboard table of plans/README.md: python -m tools.measure_keyboard PLAY.txt"""

import pathlib
import runpy
import sys
import tempfile
import time

import numpy as np
import scipy.special
import tensorflow as tf
from google.protobuf import text_format

import task_builder
from task_builder.runtime.round.kernels import set_tensorflow_defaults
from task_builder.spec.text.reading import read_spec
from tools.measure_accuracy import COHORT, NO_NOISE, PLANS, print_header, print_row

PLAN = PLANS / "keyboard"
MODELS = {"GRU": "model.keras", "Transformer": "transformer.keras"}
EXACT = " differential_privacy { exact_metrics: true }"
CENTRAL_EPOCHS, CENTRAL_BATCH, CENTRAL_RATE = 3, 32, 0.005


def scores_in_keras(model: tf.keras.Model, held_out: pathlib.Path) -> tuple[float, float]:
    """The accuracy and the perplexity over the real positions, from Keras's predictions."""
    with np.load(held_out) as data:
        real = data["y"] > 0
        logits, labels = model.predict(data["x"], verbose=0)[real], data["y"][real]
    logs = scipy.special.log_softmax(logits.astype(np.float64), -1)[np.arange(len(labels)), labels]
    return float(np.mean(logits.argmax(-1) == labels)), float(np.exp(-logs.mean()))


def federated(model: pathlib.Path, changes: str = "") -> tuple[float, float]:
    """What the exported model scores in Keras. With exact metrics, fails unless `simulate` reported the same."""
    data, folder = model.parent / "data", pathlib.Path(tempfile.mkdtemp(dir=model.parent))
    spec = text_format.Merge(changes, read_spec(PLAN / "spec.textproto").config)
    options = task_builder.Options(targets=["tff"], skip_dp_check=NO_NOISE in changes, strict=not changes)
    bundle = task_builder.build(spec, options, model=model, output_dir=folder / "bundle")
    settings = task_builder.SimulationOptions(
        seed=1, cohort=COHORT, eval_data=data / "held_out.npz", run_dir=folder / "run"
    )
    run = task_builder.simulate(bundle, data / "training.npz", settings)
    task_builder.export(bundle, run.checkpoint, folder / "trained.keras")
    scores = scores_in_keras(tf.keras.models.load_model(folder / "trained.keras"), data / "held_out.npz")
    if spec.differential_privacy.exact_metrics:
        reported = [run.metrics[f"eval/{name}"][-1][1] for name in ("accuracy", "perplexity")]
        np.testing.assert_allclose(reported, scores, rtol=1e-4)
    return scores


def central(path: pathlib.Path) -> tuple[float, float]:
    tf.keras.utils.set_random_seed(1)
    model, data = tf.keras.models.load_model(path), path.parent / "data"
    with np.load(data / "training.npz") as examples:
        x, y = examples["x"], examples["y"]
    rate = tf.keras.optimizers.schedules.CosineDecay(CENTRAL_RATE, CENTRAL_EPOCHS * len(x) // CENTRAL_BATCH)
    model.compile(tf.keras.optimizers.Adam(rate), tf.keras.losses.SparseCategoricalCrossentropy(True, 0))
    model.fit(x, y, CENTRAL_BATCH, CENTRAL_EPOCHS, verbose=0)
    tf.random.set_seed(None)
    return scores_in_keras(model, data / "held_out.npz")


def main(play: pathlib.Path) -> None:
    set_tensorflow_defaults()
    with tempfile.TemporaryDirectory() as scratch:
        folder = pathlib.Path(scratch)
        runpy.run_path(str(PLAN / "make_inputs.py"))["make_inputs"](
            folder, play.read_text(encoding="utf-8-sig")
        )
        print_header("Model", "Centrally, in Keras", "Without noise", "As specified")
        for name, file in MODELS.items():
            found = (
                central(folder / file),
                federated(folder / file, NO_NOISE + EXACT),
                federated(folder / file),
            )
            print_row(name, *(f"{accuracy:.1%}, {perplexity:.2f}" for accuracy, perplexity in found))
    print(f"\n{time.process_time():.0f} CPU seconds")


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
