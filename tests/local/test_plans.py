"""The example plans build as they are, with no warning, and learn."""

import pathlib
import runpy
import shutil

import numpy as np
import pytest

import task_builder
from task_builder import cli
from task_builder.api.simulate import simulate
from task_builder.local.runs.options import SimulationOptions
from task_builder.report.sections.model_noise import too_much_noise
from tests import builds
from tools import measure_keyboard

pytestmark = pytest.mark.slow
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
    assert not privacy.not_covered
    curves = (metrics[accuracy + ending] for ending in ("", "_exact", "_standard_error"))
    for (_, noised), (_, exact), (_, error) in zip(*curves, strict=True):
        assert 0 < abs(noised - exact) < 3 * error < 0.08
    assert metrics[accuracy + "_exact"][-1][1] >= 0.9


@pytest.mark.parametrize(
    "spec",
    sorted(spec for spec in PLANS.glob("*/*.textproto") if "columns {" not in spec.read_text()),
    ids=lambda path: str(path.relative_to(PLANS)),
)
def test_it_is_guaranteed_and_its_noise_does_not_swamp_it(spec, tmp_path):
    privacy = task_builder.check(spec, task_builder.Options(strict=True)).privacy
    assert privacy.verdict == privacy.GUARANTEED
    if spec.parent.name == "reviews":  # Its model takes torch to make.
        return
    script = runpy.run_path(str(spec.with_name("make_inputs.py")))
    text = ["".join(f"Speaker {n}:\nA horse!\n\n" * 9 for n in range(9))] * (spec.parent.name == "keyboard")
    script.get("make_inputs", script.get("write_inputs"))(tmp_path, *text)
    options = task_builder.Options(targets=["nvflare" if spec.parent.name == "tumours" else "tff"])
    bundle = task_builder.build(spec, options, model=tmp_path / "model.keras", output_dir=tmp_path / "bundle")
    assert not too_much_noise(bundle.report).blocks


def test_a_model_that_the_noise_swamps_gets_a_note_with_the_ways_out(tmp_path, capfd):
    spec = builds.make_spec("BLT", privacy="noise_multiplier: 3 population_size: 3")
    (tmp_path / "spec").write_text(str(spec))
    builds.linear_model(64, 10).save(tmp_path / "model.keras")
    flags = [
        f"--config={tmp_path}/spec",
        f"--saved_model={tmp_path}/model.keras",
        f"--output_dir={tmp_path}/out",
    ]
    assert cli.run([*flags, "--targets=tff"]) == 0
    for text in (capfd.readouterr().out, (tmp_path / "out/report.html").read_text()):
        assert "the noise will swamp this model" in text and "unit: RECORD" in " ".join(text.split())


@pytest.mark.parametrize("model", measure_keyboard.MODELS.values())
def test_the_keyboard_learns_and_reports_what_its_export_scores_in_keras(model, tmp_path):
    random, words = np.random.default_rng(0), ["king", "queen", "horse", "kingdom", "café"]
    speeches = (f"Speaker {n % 97}:\r\n{' '.join(random.choice(words, 1 + n % 10))}\r\n" for n in range(1000))
    play = "\r\n".join(["[Enter a horse]\r\n", *speeches])
    runpy.run_path(str(PLANS / "keyboard" / "make_inputs.py"))["make_inputs"](tmp_path, play)
    short = """policies { model_release_policy { num_max_training_rounds: 8 } }
        federated_learning { evaluation { checkpoint_selector: "every_8_round" } }"""
    accuracy, perplexity = measure_keyboard.federated(tmp_path / model, short + measure_keyboard.EXACT)
    assert accuracy > 0.5 and perplexity < 5
