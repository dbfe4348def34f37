"""Built tasks with padding, weights and several outputs, against Keras and NumPy."""

import numpy as np
import pytest
import scipy.special
import tensorflow as tf

import task_builder
from task_builder import SimulationOptions
from task_builder.api.check import Options, run_front_end
from task_builder.bundle.contents import initial_weights, read_round
from task_builder.runtime.data import encode_examples
from task_builder.runtime.round.checkpoints import encode_checkpoint
from task_builder.runtime.round.runner import Runner
from task_builder.targets.nvflare.rules import identity
from tests import builds, padded

pytestmark = pytest.mark.slow


def upload(bundle, examples):
    with Runner(read_round(bundle, "training")) as runner:
        broadcast = runner.broadcast(runner.initialize(initial_weights(bundle)))
        return runner.client(broadcast, encode_examples(runner.round.schema, examples))


def update_of(uploads):
    return np.concatenate([value for name, value in uploads.items() if "model_update" in name])


def test_batches_and_devices_of_padding_add_nothing_even_with_adam_and_a_regularizer():
    bundle, real = padded.bundle("adam"), padded.examples(2 * builds.BATCH)
    blank = {name: value[: builds.BATCH] for name, value in real.items()}
    blank["x"] = blank["x"] * [[0], [0], [1], [1]]
    blank["y"] = np.where([[False], [False], [True], [True]], padded.IGNORED, blank["y"])
    mixed = {name: np.insert(value, builds.BATCH, blank[name], axis=0) for name, value in real.items()}
    expected = upload(bundle, real)
    assert np.abs(update_of(expected)).max() > 0.1
    for name, value in upload(bundle, mixed).items():
        np.testing.assert_array_equal(value, expected[name], name)
    assert not any(value.any() for value in upload(bundle, blank).values())
    assert not [each.message for each in bundle.report.diagnostics if each.field == "model"]


def test_fed_sgd_sends_the_gradient_over_all_of_a_device_s_real_positions():
    model, examples = padded.keras_model("fed_sgd"), padded.examples(11)
    with tf.GradientTape() as tape:
        loss = model.compute_loss(None, tf.constant(examples["y"]), model(examples["x"]))
    expected = np.concatenate([np.ravel(tf.convert_to_tensor(g)) for g in tape.gradient(loss, model.weights)])
    np.testing.assert_allclose(update_of(upload(padded.bundle("fed_sgd"), examples)), expected, atol=1e-6)


def scores(model, examples, class_weights):
    """Each output's loss, and the metrics, by hand."""
    logits, lengths = (each.numpy() for each in model(examples["x"]))
    real = (examples["x"] > 0) & (examples["next"] != padded.IGNORED)
    labels, weights = examples["next"][real], (examples["w"][:, None] * real)[real]
    entropies = -scipy.special.log_softmax(logits[real], -1)[np.arange(len(labels)), labels]
    errors = (lengths - examples["Length"])[:, 0]
    found = {
        "next_loss": np.mean(entropies * weights * np.array(class_weights)[labels]),
        "length_loss": np.mean(examples["w"] * errors**2),
        "next_sparse_categorical_accuracy": np.mean(logits[real].argmax(-1) == labels),
        "next_perplexity": np.exp(entropies.mean()),
        "length_mean_absolute_error": np.abs(errors).mean(),
    }
    return found | {"loss": found["next_loss"] + 0.25 * found["length_loss"] + float(sum(model.losses))}


@pytest.mark.parametrize("runtime", ["tensorflow", "litert", "tflite"])
def test_two_weighted_outputs_train_and_score_as_in_keras(tmp_path, runtime):
    bundle, examples = padded.bundle("two outputs"), padded.examples(9)
    owners = np.repeat([0, 1, 2], [2, 3, 4])
    np.savez(tmp_path / "data.npz", client=owners, **{k: v for k, v in examples.items() if k != "y"})
    options = SimulationOptions(rounds=1, run_dir=tmp_path / "run", device_runtime=runtime)
    run = task_builder.simulate(bundle, tmp_path / "data.npz", options)
    task_builder.export(bundle, run.checkpoint, tmp_path / "trained.keras")
    trained = tf.keras.models.load_model(tmp_path / "trained.keras")

    model = padded.keras_model("two outputs")
    start, changes = model.get_weights(), []
    model.compile(tf.keras.optimizers.legacy.SGD(builds.CLIENT_RATE), model.loss, loss_weights=[1, 0.25])
    for owner in range(3):
        own = {name: value[owners == owner] for name, value in examples.items()}
        by_position = own["w"][:, None] * np.float32(padded.CLASS_WEIGHTS)[np.maximum(own["next"], 0)]
        model.train_on_batch(own["x"], [own["next"], own["Length"]], [by_position, own["w"]])
        changes.append([new - old for new, old in zip(model.get_weights(), start, strict=True)])
        model.set_weights(start)
    for found, old, *each in zip(trained.get_weights(), start, *changes, strict=True):
        np.testing.assert_allclose(found, old + builds.SERVER_RATE * np.mean(each, 0), atol=1e-5)

    for phase, expected in (
        ("train", scores(model, examples, padded.CLASS_WEIGHTS)),
        ("eval", scores(trained, examples, [1] * padded.SYMBOLS)),
    ):
        assert {name: run.metrics[f"{phase}/{name}"][0][1] for name in expected} == pytest.approx(
            expected, rel=1e-5
        )
    assert not run.warnings and not [
        each.message for each in bundle.report.diagnostics if each.field == "model"
    ]


def test_several_outputs_are_named_in_the_report_and_in_a_tflite_export(tmp_path):
    bundle = padded.bundle("two outputs")
    roles = [(each.name, each.is_label, each.is_weight) for each in bundle.report.example_schema]
    assert roles == [("x", False, False), ("Length", True, False), ("next", True, False), ("w", False, True)]
    assert bundle.report.model.loss.startswith("0.25 × mean_squared_error of Length + 1 × sparse")
    (tmp_path / "first.ckp").write_bytes(encode_checkpoint(initial_weights(bundle)))
    task_builder.export(bundle, tmp_path / "first.ckp", tmp_path / "model.tflite")
    x = np.int32([[3, 1, 2, 0]])
    found = tf.lite.Interpreter(str(tmp_path / "model.tflite")).get_signature_runner()(x=x)
    for name, expected in zip(("next", "Length"), padded.keras_model("two outputs")(x), strict=True):
        np.testing.assert_allclose(found[name], expected, atol=1e-6)


def test_noised_metrics_cover_each_output_s_loss_and_the_perplexity(tmp_path):
    spec = padded.spec("two outputs", privacy="clip_norm: 1000 metrics_share: 0.5")
    bundle = builds.build(tmp_path / "bundle", spec, padded.keras_model("two outputs"), targets=["tff"])
    assert bundle.report.privacy.metrics.bound == pytest.approx(np.sqrt(2 + 5))
    examples = padded.examples(3)
    np.savez(tmp_path / "data.npz", client=np.arange(3), **{k: v for k, v in examples.items() if k != "y"})
    run = task_builder.simulate(
        bundle, tmp_path / "data.npz", SimulationOptions(rounds=1, run_dir=tmp_path / "run")
    )
    model = padded.keras_model("two outputs")
    each = [scores(model, {k: v[[i]] for k, v in examples.items()}, padded.CLASS_WEIGHTS) for i in range(3)]
    cap = bundle.report.privacy.metrics.cap
    expected = {name: np.mean([min(one[name], cap) for one in each]) for name in each[0]}
    expected["next_perplexity"] = np.exp(np.mean([np.log(one["next_perplexity"]) for one in each]))
    assert {name: run.metrics[f"train/{name}"][0][1] for name in expected} == pytest.approx(
        expected, abs=2e-3
    )


def test_what_changes_training_changes_the_ledger_s_identity():
    def of(more):
        return identity(
            run_front_end(builds.make_spec(more=more), Options(skip_dp_check=True), None).resolution.task,
            {},
            "",
        )

    changes = [
        "",
        "model { ignore_class: 0 }",
        "model { class_weights: [1, 2] }",
        'data { weight_column: "w" }',
    ]
    assert len(set(map(of, changes))) == 4
    assert of('model { label_dtype: "int32" }') == of("")
