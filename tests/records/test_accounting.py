"""What `unit: RECORD` accounts for, says and refuses. None of it needs a model."""

import json
import pathlib

import pytest
from dp_accounting.pld import privacy_loss_distribution as pld
from google.protobuf import text_format
from hypothesis import given, settings
from hypothesis import strategies as st

import task_builder
from task_builder.api.check import run_front_end
from task_builder.proto.privacy_report_pb2 import PrivacyReport
from task_builder.report.render.terminal import render_report
from task_builder.report.statement.assembling import to_json
from tests.records.tasks import METRICS, spec

REFERENCE = pathlib.Path(__file__).parents[3] / "shared" / "privacy-reference-2.json"
UNCHECKED = task_builder.Options(skip_dp_check=True)


def sized(records, batch, steps, rounds, noise=0, more=""):
    return spec(
        f"policies {{ dataset_policy {{ batch_size: {batch} max_training_batches_per_client: {steps} }}",
        f"model_release_policy {{ num_max_training_rounds: {rounds} }} }}",
        f"differential_privacy {{ records_per_site: {records} noise_multiplier: {noise} }}",
        more,
    )


def sampled(noise, probability, steps):
    step = pld.from_gaussian_mechanism(noise, sampling_prob=probability, value_discretization_interval=1e-3)
    return step.self_compose(steps)


@pytest.mark.skipif(not REFERENCE.exists(), reason="the reference values are not beside the checkout")
def test_the_reference_cases():
    shapes = [(71, 16, 5, 10), (5000, 64, 50, 20), (40, 40, 3, 10)]
    for case, (records, batch, steps, rounds) in zip(
        json.loads(REFERENCE.read_text())["record_level"], shapes, strict=True
    ):
        inputs = case["inputs"]
        assert (batch / records, steps * rounds) == (inputs["sampling_probability"], inputs["steps"])
        privacy = task_builder.check(
            sized(records, batch, steps, rounds, inputs["noise_multiplier"]), UNCHECKED
        ).privacy
        assert privacy.epsilon == pytest.approx(case["epsilon"], rel=1e-3)


@pytest.mark.parametrize(
    ("limit", "rounds"),
    [
        ("", 10),
        ("differential_privacy { max_participations: 3 }", 3),
        ("policies { min_separation_policy { minimum_separation: 3 } }", 4),
    ],
)
def test_epsilon_is_for_all_the_steps_that_a_site_can_take(limit, rounds):
    report = task_builder.check(sized(71, 16, 5, 10, more=limit))
    privacy = report.privacy
    assert privacy.verdict == PrivacyReport.GUARANTEED and not report.diagnostics
    assert 1.999 < privacy.epsilon <= 2 and privacy.participation.max_participations == rounds
    expected = sampled(privacy.noise_multiplier, 16 / 71, 5 * rounds).get_epsilon_for_delta(1e-5)
    assert privacy.epsilon == pytest.approx(expected, rel=1e-3)


def test_noised_metrics_and_an_earlier_task_are_counted(tmp_path):
    first = task_builder.check(sized(500, 50, 4, 5, more=METRICS))
    metrics, noise = first.privacy.metrics, first.privacy.noise_multiplier
    losses = sampled((noise**-2 + metrics.training_noise_multiplier**-2) ** -0.5, 0.1, 20)
    losses = losses.compose(sampled(metrics.evaluation_noise_multiplier, 1, 5))
    assert first.privacy.epsilon == pytest.approx(losses.get_epsilon_for_delta(1e-5), rel=1e-3)
    (tmp_path / "first.json").write_text(to_json(first))
    earlier = f'differential_privacy {{ earlier_tasks: "{tmp_path}/first.json" }}'
    earlier += " policies { model_release_policy { dp_total_epsilon: 10 } }"
    total = task_builder.check(sized(71, 16, 5, 10, 6, earlier)).privacy.total_epsilon
    assert total == pytest.approx(
        losses.compose(sampled(6, 16 / 71, 50)).get_epsilon_for_delta(1e-5), rel=1e-3
    )
    with pytest.raises(task_builder.InputError, match="protects a record, and this one a site"):
        task_builder.check(spec(earlier, "differential_privacy { unit: PARTICIPANT sampling: NONE }"))


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(1, 200), st.integers(1, 50), st.integers(1, 20), st.integers(1, 20))
def test_only_the_number_of_steps_counts_and_the_resolved_spec_is_the_same_task(batch, factor, steps, rounds):
    resolution = run_front_end(sized(batch * factor, batch, steps, rounds), UNCHECKED, None).resolution
    plan = resolution.task.privacy
    assert run_front_end(resolution.config, UNCHECKED, None).resolution.task == resolution.task
    swapped = task_builder.check(sized(batch * factor, batch, rounds, steps, plan.noise_multiplier))
    assert swapped.privacy.epsilon == plan.epsilon <= 2


def test_the_report_says_who_is_protected_from_whom():
    text = " ".join(render_report(task_builder.check(spec()), spec()).split())
    assert "Each record is protected from the server" in text and "how long it takes" in text
    assert "The server is trusted" not in text and "device" not in text.replace("on devices", "")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ('targets: ["odp", "edge", "tff"]', "cannot be built for tff, litert, odp, edge"),
        ("differential_privacy { exact_metrics: true }", "exact metrics would give records away"),
        (METRICS + "mode: EVAL_ONLY", "EVAL_ONLY, which protects whole participants"),
        ("policies { data_availability_policy { min_example_count: 1 } }", "would depend on its data"),
        (
            "policies { dataset_policy { max_training_batches_per_client: -1 } }",
            "must not depend on the data",
        ),
        (
            "policies { dataset_policy { max_training_batches_per_client: 0 } }",
            "is missing, but unit: RECORD",
        ),
        ("policies { dataset_policy { batch_size: 9 } }", "records_per_site is only 8"),
        ("policies { model_release_policy { dp_delta: 0.2 } }", "one over records_per_site"),
        ("differential_privacy { records_per_site: 0 }", "records_per_site is missing"),
        ("differential_privacy { type: BLT }", "independent noise"),
        ("federated_learning { learning_process { type: FED_SGD } }", "steps of its own"),
        ("federated_learning { learning_process { client_epochs: 2 } }", "makes no passes"),
    ],
)
def test_what_would_void_it_is_refused(change, message):
    with pytest.raises(task_builder.InputError, match=message):
        task_builder.check(text_format.Merge(change, spec()))


def test_metrics_that_it_asks_for_are_noised_by_default():
    asked = 'federated_learning { learning_process { metrics { name: "accuracy" } } }'
    assert (
        task_builder.check(
            text_format.Merge(asked, spec()), task_builder.Options(skip_dp_check=True)
        ).privacy.metrics.share
        == 0.1
    )
