"""What ODP's server and phones accept at first, and fail on later."""

import contextlib

import pytest
import tensorflow as tf

import task_builder
from task_builder.bundle.contents import read_round
from task_builder.report.render.terminal import render_summary
from task_builder.targets.odp import limits
from tests import builds, odp_server
from tests.odp_server import OdpTask

pytestmark = pytest.mark.slow
LONG = "sparse_categorical_crossentropy_from_logits"


@pytest.mark.parametrize("use_daf", ["false", "true"])
def test_a_long_metric_name_is_shortened_and_no_metric_is_lost(tmp_path, use_daf):
    spec = builds.make_spec(process=f'metrics {{ name: "{LONG}" }}', more=f"use_daf: {use_daf}")
    bundle = builds.build(tmp_path / "bundle", spec, targets=["odp"])
    task = OdpTask(bundle.path / "odp/training", tmp_path)
    schema = read_round(bundle, "training").schema
    _, metrics = task.run_round(
        task.checkpoint, [builds.to_examples(schema, c) for c in builds.make_clients()]
    )
    assert "server/client_work/train/sparse_categorical_accuracy" in metrics

    short = {each.name: each.odp_name for each in bundle.report.metric_results.shortened}
    assert all(len(name) > 64 for name in short)
    name = short[f"server/client_work/train/{LONG}"]
    assert metrics[name] == pytest.approx(metrics["server/client_work/train/loss"], rel=1e-6)
    assert name in (bundle.path / "report.html").read_text() and name in render_summary(bundle.report)


def test_names_that_fit_are_kept_and_the_rest_stay_apart():
    assert limits.stored_metric_name("m" * 64) == "m" * 64
    start = "server/client_work/train/"
    names = [
        f"{start}{LONG}",
        *(f"{start}recall_threshold_0.3_class_id_{n}_top_k_2_more" for n in range(999)),
    ]
    names += [f"{name}_standard_error" for name in names]
    stored = dict(zip(map(limits.stored_metric_name, names), names, strict=True))
    assert len(stored) == len(names) and max(map(len, stored)) == 64
    assert all(new.endswith("_standard_error") == old.endswith("_error") for new, old in stored.items())
    # Dashboards are built on it, so it must be the same in every release.
    assert next(iter(stored)) == "server/client_work/train/sparse_categori_4c88381f_py_from_logits"


def test_a_model_that_phones_drop_draws_a_warning(tmp_path, monkeypatch):
    def build(most_bytes):
        monkeypatch.setattr(limits, "MOST_CHECKPOINT_BYTES", most_bytes)
        monkeypatch.setattr(odp_server, "MOST_CHECKPOINT_BYTES", most_bytes)
        frozen, head = tf.keras.layers.Dense(50, trainable=False), tf.keras.layers.Dense(builds.CLASSES)
        model = tf.keras.Sequential([tf.keras.Input([builds.FEATURES]), frozen, head])
        bundle = builds.build(tmp_path / "bundle", builds.make_spec(), model, targets=["odp"])
        task = OdpTask(bundle.path / "odp/training", tmp_path)
        return task, [each.message for each in bundle.report.diagnostics if each.field == "model"]

    assert limits.MOST_CHECKPOINT_BYTES == odp_server.MOST_CHECKPOINT_BYTES
    task, (message,) = build(1000)
    size = len(task.broadcast(task.checkpoint))
    assert f"{size:,} bytes" in message
    with pytest.raises(odp_server.DroppedError):
        task.run_round(task.checkpoint, [[]])
    assert build(size)[1] == []


@pytest.mark.parametrize(
    ("length", "rounds", "outcome"),
    [(55, 9999, None), (56, 8, "stall"), (55, 10_000, "stall"), (64, 8, "stall"), (65, 8, "refuses")],
)
def test_a_long_population_name_draws_a_warning_for_odp_alone(length, rounds, outcome):
    more = f"policies {{ model_release_policy {{ num_max_training_rounds: {rounds} }} }}"
    spec = builds.make_spec(privacy="noise_multiplier: 500", more=more)

    def warnings(target):
        options = task_builder.Options(targets=[target], population_name="p" * length)
        return [
            each.message
            for each in task_builder.check(spec, options).diagnostics
            if "exact_metrics" not in each.field
        ]

    assert [f"{length} characters" in each and outcome in each for each in warnings("odp")] == [True] * bool(
        outcome
    )
    assert not warnings("tff")


@pytest.mark.parametrize(
    ("rows", "use_daf", "is_refused"), [(1, False, True), (2, False, False), (1, True, False)]
)
def test_bands_that_outgrow_a_tensor_are_refused(rows, use_daf, is_refused, tmp_path, monkeypatch):
    """Three bands keep two rows."""
    monkeypatch.setattr(limits, "_MOST_TENSOR_BYTES", rows * 8 * builds.linear_model().count_params())
    spec = builds.make_spec(
        "BANDED", privacy="noise_multiplier: 1", more=f"mode: TRAINING_ONLY use_daf: {str(use_daf).lower()}"
    )
    refusal = pytest.raises(task_builder.InputError, match="set bands to 2 or fewer")
    with refusal if is_refused else contextlib.nullcontext():
        assert builds.build(tmp_path / "bundle", spec, targets=["odp"]).has("odp")


@pytest.mark.parametrize(("target", "warns"), [("odp", True), ("edge", False)])
def test_an_evaluation_with_no_traffic_draws_a_warning_only_on_odp(target, warns):
    spec = builds.make_spec(privacy="noise_multiplier: 0")
    spec.federated_learning.evaluation.ClearField("evaluation_traffic")
    found = task_builder.check(spec, task_builder.Options(targets=[target])).diagnostics
    assert any("no device would run" in each.message for each in found) == warns
