"""The example plans build as they are, with no warning, and learn."""

import pathlib
import runpy
import shutil

import pytest

import task_builder
from task_builder.simulation.options import SimulationOptions
from task_builder.simulation.simulate import simulate

PLANS = pathlib.Path(__file__).parents[2] / "plans"


@pytest.mark.parametrize("name", ["digits", "mnist_cnn"])
def test_it_reaches_ninety_percent_on_held_out_data_with_its_real_noise(name, tmp_path):
    runpy.run_path(str(PLANS / name / "make_inputs.py"))["make_inputs"](tmp_path)
    spec = shutil.copy(PLANS / name / "spec.textproto", tmp_path)
    bundle = task_builder.build(spec, task_builder.Options(strict=True), output_dir=tmp_path / "bundle")
    privacy = bundle.report.privacy
    assert privacy.mechanism.type == "BLT"
    assert privacy.epsilon == privacy.epsilon_without_sampling <= 4

    data = tmp_path / "data"
    options = SimulationOptions(cohort=10, seed=1, eval_data=data / "held_out.npz", run_dir=tmp_path / "run")
    metrics, accuracy = simulate(bundle, data, options).metrics, "eval/sparse_categorical_accuracy"
    if name == "digits":
        assert not privacy.not_covered
        curves = (metrics[accuracy + ending] for ending in ("", "_exact", "_standard_error"))
        for (_, noised), (_, exact), (_, error) in zip(*curves, strict=True):
            assert 0 < abs(noised - exact) < 3 * error < 0.08
        accuracy += "_exact"
    assert metrics[accuracy][-1][1] >= 0.9
