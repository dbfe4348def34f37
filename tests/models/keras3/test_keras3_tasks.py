"""Tasks built from Keras 3 files, on both runtimes."""

import dataclasses

import numpy as np
import pytest

import task_builder
from task_builder.api.starter.spec import starter_spec
from task_builder.bundle.contents import initial_weights, read_round
from task_builder.models.loading import load_model
from task_builder.runtime.data import encode_examples
from task_builder.runtime.round.runner import Runner
from task_builder.spec.task import ModelSettings
from task_builder.support.diagnostics import TaskBuilderError
from tests.models.builders import layers, load, predict, sequential
from tests.models.keras3.test_keras3_files import entries_of, members_of
from tests.models.keras3.test_keras3_steps import STEPS

pytestmark = pytest.mark.slow
SPEC = """
population_name: "keras3"
mode: TRAINING_ONLY
targets: ["tff", "litert"]
model { %s }
policies { model_release_policy { num_max_training_rounds: 3 } dataset_policy { batch_size: 3 } }
federated_learning { learning_process { client_learning_rate: 0.1 runtime_config { report_goal: 2 } } }
differential_privacy { noise_multiplier: 1e-14 clip_norm: 1e6 sampling: NONE }
"""


def built(folder, fixture, model=""):
    """Returns the bundle, and what Keras 3 found. Two devices each hold the batch that it trained on."""
    (spec := folder / "spec.textproto").write_text(SPEC % model)
    options = task_builder.Options(skip_dp_check=True)
    bundle = task_builder.build(spec, options, model=STEPS / f"{fixture}.keras", output_dir=folder / "bundle")
    found = np.load(STEPS / f"{fixture}.npz")
    x, y = (np.concatenate([found[name]] * 2) for name in ("x/x", "y/head"))
    np.savez(folder / "data.npz", x=x, y=y, client=np.repeat([0, 1], 3))
    return bundle, found


def trained(folder, bundle, runtime, rounds):
    options = task_builder.SimulationOptions(rounds=rounds, run_dir=folder / runtime, device_runtime=runtime)
    return task_builder.simulate(bundle, folder / "data.npz", options)


@pytest.mark.parametrize("fixture", ["transformer-3.16", "attention-3.16", "merges-3.16"])
def test_a_round_on_devices_gives_the_weights_of_keras_3s_step(fixture, tmp_path):
    bundle, found = built(tmp_path, fixture)
    for runtime in ("tensorflow", "litert"):
        run = trained(tmp_path, bundle, runtime, 1)
        task_builder.export(bundle, run.checkpoint, tmp_path / "out.keras")
        exported = entries_of(tmp_path / "out.keras")
        for name in (name for name in found if name.startswith("after/")):
            np.testing.assert_allclose(
                exported[name.removeprefix("after/")], found[name], atol=1e-5, err_msg=name
            )


def test_a_target_that_cannot_resample_images_names_that_layer_alone(tmp_path):
    members = (
        layers.RandomFlip(),
        layers.RandomRotation(0.1, name="turn"),
        layers.Conv2D(1, 2),
        layers.Flatten(),
    )
    (spec := tmp_path / "spec.textproto").write_text(SPEC % "")
    model = sequential(*members, shape=(3, 3, 1), loss="mse")
    with pytest.raises(TaskBuilderError) as raised:
        task_builder.build(
            spec, task_builder.Options(skip_dp_check=True), model=model, output_dir=tmp_path / "out"
        )
    (found,) = [each for each in raised.value.diagnostics if each.severity == "error"]
    assert "LiteRT" in found.message and "'turn" in found.message


def test_labels_that_mark_padding_answer_the_warning_of_a_lost_mask():
    path = STEPS / "transformer-3.16.keras"
    assert [found.field for found in load(path).warnings] == ["model.ignore_class"]
    assert load(path, ignore_class=0).warnings == ()


def test_lora_sends_and_trains_the_adapters_and_exports_their_sum(tmp_path):
    original = STEPS / "lora-3.16.keras"
    bundle, found = built(tmp_path, "lora-3.16", "initialize_adapters: true")
    with Runner(read_round(bundle, "training")) as runner:
        examples = encode_examples(runner.round.schema, {"x": found["x/x"], "y": found["y/head"][:, None]})
        uploads = runner.client(runner.broadcast(runner.initialize(initial_weights(bundle))), examples)
    adapters = sum(found[name].size for name in found if name.startswith("adapter/"))
    biases, head = 2 + 2, 2 * 3 + 3
    assert (
        sum(value.size for name, value in uploads.items() if "model_update" in name)
        == adapters + biases + head
    )

    run = trained(tmp_path, bundle, "litert", 3)
    for name in ("out.keras", "out.npz"):
        task_builder.export(bundle, run.checkpoint, tmp_path / name)
    assert members_of(tmp_path / "out.keras")["config.json"] == members_of(original)["config.json"]
    before, after = (
        entries_of(path)["layers/conv1d/vars/0"].reshape(4, 2) for path in (original, tmp_path / "out.keras")
    )
    assert np.linalg.matrix_rank(after - before, 1e-6) == 1
    model, arrays = load(original), np.load(tmp_path / "out.npz")
    model = dataclasses.replace(
        model, trainable=[arrays[f"trainable/{i}"] for i in range(len(model.trainable))]
    )
    np.testing.assert_allclose(
        predict(load(tmp_path / "out.keras"), found["x/x"]), predict(model, found["x/x"]), atol=1e-5
    )


def test_adapters_at_zero_are_warned_of_and_a_starter_spec_initializes_them(tmp_path):
    path, settings = STEPS / "lora-3.16.keras", ModelSettings(None, None, None, "", initialize_adapters=True)
    assert ["no gradient reaches them" in found.message for found in load(path).warnings] == [True]
    assert "initialize_adapters: true" in starter_spec(path, spec_folder=tmp_path, population_name="p")
    first, again = (load_model(path, settings) for _ in range(2))
    assert first.warnings == ()
    np.testing.assert_equal(first.trainable, again.trainable)
    found = np.load(path.with_suffix(".npz"))
    np.testing.assert_array_equal(predict(first, found["x/x"]), predict(load(path), found["x/x"]))
    (unused,) = load_model(STEPS / "unfrozen-3.16.keras", settings).warnings
    assert "no trainable LoRA layer" in unused.message
