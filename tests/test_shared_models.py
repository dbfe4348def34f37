"""Small saved models from beside the checkout, against what Keras's own training gave."""

import numpy as np
import pytest

import task_builder
from tests.outside import SHARED, needs_shared

pytestmark = pytest.mark.slow
CASES = SHARED / "cases" / "models"
NAMES = sorted(path.name for path in CASES.glob("*/"))
SETTINGS = {"soft_labels": 'label_dtype: "float32"'}
WARNINGS = {"keras2_mixed_precision": "float32", "groupnorm_size_one": "groups of one value each"}


def simulated(folder, name, model="", more=""):
    text = (CASES / name / "spec.textproto").read_text().replace('"model.keras"', f'"model.keras" {model}')
    if name == "random_flip":  # Its training is random, so the model is evaluated as it was.
        text = text.replace("client_learning_rate: 0.1", "client_learning_rate: 1e-12")
    text = text.replace("sampling: NONE", "exact_metrics: true")
    text = text.replace('"model.keras"', '"model.keras" adapted_to_public_data: true')
    (spec := folder / "spec.textproto").write_text(text + more)
    options = task_builder.Options(skip_dp_check=True, targets=["litert"])
    bundle = task_builder.build(
        spec, options, model=CASES / name / "model.keras", output_dir=folder / "bundle"
    )
    if name in WARNINGS:
        assert any(WARNINGS[name] in each.message for each in bundle.report.diagnostics)
    for runtime in ("tensorflow", "litert"):
        options = task_builder.SimulationOptions(rounds=1, run_dir=folder / runtime, device_runtime=runtime)
        yield task_builder.simulate(bundle, CASES / name / "data.npz", options)


@needs_shared
@pytest.mark.parametrize("name", NAMES)
def test_one_round_gives_what_keras_gave(tmp_path, name):
    with np.load(CASES / name / "keras.npz") as figures:
        expected = {
            key.replace("before_", "train/").replace("after_", "eval/"): float(figures[key])
            for key in figures
            if key.startswith(("before_", "after_"))
        }
    if name == "random_flip":
        expected = {"eval/loss": expected["train/loss"]}
    for run in simulated(tmp_path, name, SETTINGS.get(name, "")):
        found = {key: run.metrics[key][0][1] for key in expected if key in run.metrics or "loss" in key}
        assert found == pytest.approx({key: expected[key] for key in found}, abs=1e-4)
        assert run.metrics["train/non_finite_devices"][0][1] == 0
        assert any("weight_column" in each.message for each in run.warnings) == (name == "sample_weight")


@needs_shared
def test_the_examples_weights_are_used_once_the_spec_names_them(tmp_path):
    for run in simulated(tmp_path, "sample_weight", more='data { weight_column: "sample_weight" }'):
        assert run.metrics["train/loss"][0][1] == pytest.approx(3.19309, abs=1e-4)
