"""The total over several tasks, against dp-accounting."""

import functools
import json

import pytest
from dp_accounting.pld import privacy_loss_distribution as pld
from google.protobuf import text_format
from hypothesis import given, settings
from hypothesis import strategies as st

import task_builder
from task_builder.proto.privacy_report_pb2 import PrivacyReport
from task_builder.report.render.terminal import render_summary
from task_builder.report.statement.assembling import to_json
from task_builder.runtime.accounting import poisson
from task_builder.runtime.accounting.cost import Cost, Sampled

DELTA = 5e-6
_SPEC = f"""
population_name: "stage"
policies {{
  min_separation_policy {{ minimum_separation: 10 }}
  model_release_policy {{ num_max_training_rounds: 50  dp_target_epsilon: 3  dp_delta: {DELTA} }}
}}
federated_learning {{ learning_process {{ runtime_config {{ report_goal: 100  over_selection_rate: 1e-9 }} }} }}
differential_privacy {{ clip_norm: 1  release_only_noised_values: true }}
"""
UNSAMPLED = "sampling: NONE"
SAMPLED = "sampling: POISSON population_size: 2000"
RARELY_SAMPLED = "sampling: POISSON population_size: 10000"


def check(privacy, earlier=(), budget=None, name="stage", targets=("tff",), **options):
    budget = ("dp_total_epsilon: 10" if earlier else "") if budget is None else budget
    spec = text_format.Parse(_SPEC, task_builder.TaskConfig())
    text_format.Merge(privacy, spec.differential_privacy)
    text_format.Merge(budget, spec.policies.model_release_policy)
    spec.differential_privacy.earlier_tasks.extend(map(str, earlier))
    spec.population_name = name
    return task_builder.check(spec, task_builder.Options(targets=targets, **options))


def saved(report, folder):
    path = folder / f"{report.privacy.tasks[-1].id}.json"
    path.write_text(to_json(report))
    return path


def oracle(*reports):
    """From the figures that each report states, and not from its record."""
    losses = []
    for privacy in (report.privacy for report in reports):
        if probability := privacy.participation.sampling_probability:
            step = pld.from_gaussian_mechanism(
                privacy.noise_multiplier, sampling_prob=probability, value_discretization_interval=1e-3
            )
            losses.append(step.self_compose(privacy.participation.rounds))
        else:
            stddev = privacy.noise_multiplier / privacy.sensitivity_squared**0.5
            losses.append(pld.from_gaussian_mechanism(stddev, value_discretization_interval=1e-3))
    return functools.reduce(lambda a, b: a.compose(b), losses).get_epsilon_for_delta(DELTA)


@pytest.mark.parametrize(
    "kinds",
    [
        (UNSAMPLED, "type: BLT"),
        (SAMPLED, SAMPLED),
        (SAMPLED, RARELY_SAMPLED),
        (SAMPLED, "type: TREE_AGGREGATION"),
        (UNSAMPLED, RARELY_SAMPLED, SAMPLED),
    ],
)
def test_totals_match_dp_accounting(kinds, tmp_path):
    reports = []
    for kind in kinds:  # Each lists only the one before it, which brings the rest.
        reports.append(check(kind, [saved(report, tmp_path) for report in reports[-1:]]))
    privacy = reports[-1].privacy
    assert privacy.total_epsilon == pytest.approx(oracle(*reports), rel=1e-3)
    assert [task.epsilon for task in privacy.tasks] == [report.privacy.epsilon for report in reports]
    assert privacy.verdict == PrivacyReport.GUARANTEED


def test_two_tasks_at_3_spend_4_45_and_a_task_alone_spends_its_own(tmp_path):
    first = check(UNSAMPLED)
    assert first.privacy.total_epsilon == first.privacy.epsilon
    second = check(UNSAMPLED, [saved(first, tmp_path)])
    assert second.privacy.total_epsilon == pytest.approx(4.45, abs=0.005)
    assert "4.45" in render_summary(second).splitlines()[0]


@pytest.mark.parametrize("kind", [UNSAMPLED, SAMPLED, "type: AUTO", f"{SAMPLED} metrics_share: 0.1"])
def test_calibration_fits_the_task_into_what_is_left(kind, tmp_path):
    earlier = [saved(check(RARELY_SAMPLED), tmp_path)]
    privacy = check(kind, earlier, "dp_total_epsilon: 3.5").privacy
    assert 3.495 < privacy.total_epsilon <= 3.5 and privacy.epsilon < 2.9
    # Its own budget still binds where that is the tighter one.
    assert 2.995 < check(kind, earlier, "dp_total_epsilon: 8").privacy.epsilon <= 3


def test_a_total_that_is_overspent_is_refused_or_marked(tmp_path):
    first = check(UNSAMPLED)
    earlier, noise = (
        [saved(first, tmp_path)],
        f"{UNSAMPLED} noise_multiplier: {first.privacy.noise_multiplier}",
    )
    with pytest.raises(task_builder.InputError, match=r"total over all tasks to ε = 4\.45"):
        check(noise, earlier, "dp_total_epsilon: 4")
    with pytest.raises(task_builder.InputError, match="already spent ε = 3"):
        check(UNSAMPLED, earlier, "dp_total_epsilon: 2")
    report = check(noise, earlier, "dp_total_epsilon: 4", skip_dp_check=True)
    assert report.privacy.verdict == PrivacyReport.OVER_BUDGET
    assert render_summary(report).startswith("[FAIL] Over budget: ε = 4.45")


def test_a_task_counts_once_however_it_is_found(tmp_path):
    first = saved(check(UNSAMPLED), tmp_path)
    second = saved(check(UNSAMPLED, [first]), tmp_path)  # The same spec again is another task.
    assert len(check(UNSAMPLED, [first, second]).privacy.tasks) == 3
    report = check(UNSAMPLED, [first, first])
    assert len(report.privacy.tasks) == 2 and "count as one task" in str(report.diagnostics)


def test_an_earlier_condition_is_inherited(tmp_path):
    first = check(SAMPLED, targets=["odp"])
    report = check(UNSAMPLED, [saved(first, tmp_path)], targets=["edge"])
    privacy = report.privacy
    assert privacy.verdict == PrivacyReport.CONDITIONAL and privacy.unconditional_epsilon == privacy.epsilon
    assert privacy.total_epsilon == pytest.approx(oracle(first, report), rel=1e-3)
    first.privacy.participation.ClearField("sampling_probability")
    first.privacy.sensitivity_squared = 50  # ODP keeps no separation either.
    assert privacy.unconditional_total_epsilon == pytest.approx(oracle(first, report), rel=1e-3)
    assert "the total is conditional" in str(report.diagnostics)


def unprotected(folder):
    spec = UNSAMPLED + " release_only_noised_values: false"
    return saved(check(spec, name="trial", skip_dp_aggregator=True), folder)


def test_an_earlier_task_with_a_guarantee_needs_a_total_budget(tmp_path):
    for earlier in (
        [saved(check(UNSAMPLED), tmp_path)],
        [saved(check(UNSAMPLED), tmp_path), unprotected(tmp_path)],
    ):
        with pytest.raises(
            task_builder.InputError, match=r'dp_total_epsilon is missing.*"stage" has spent ε = 3'
        ):
            check(UNSAMPLED, earlier, "")
        # Those that can be counted keep to it, even where no total can be given.
        assert check(UNSAMPLED, earlier, "dp_total_epsilon: 3.5").privacy.epsilon < 2


def test_an_earlier_task_with_no_guarantee_is_a_condition(tmp_path):
    earlier = [unprotected(tmp_path)]
    report = check(UNSAMPLED, earlier, "")
    assert report.privacy.verdict == PrivacyReport.CONDITIONAL
    assert not report.privacy.HasField("total_epsilon") and "adds no noise" in report.privacy.why_no_total
    assert render_summary(report).startswith("[CAUTION] CONDITIONAL")
    assert 'public_data_tasks: ["trial"]' in report.diagnostics[-1].help
    assert check(UNSAMPLED, [saved(report, tmp_path)]).privacy.verdict == PrivacyReport.CONDITIONAL
    with pytest.raises(task_builder.InputError, match="dp_total_epsilon cannot be kept"):
        check(UNSAMPLED, earlier, "dp_total_epsilon: 5")


def test_a_task_that_is_declared_public_spends_nothing_then_or_later(tmp_path):
    report = check('public_data_tasks: "trial"', [unprotected(tmp_path)], "")
    privacy = report.privacy
    assert (privacy.verdict, privacy.total_epsilon) == (PrivacyReport.GUARANTEED, privacy.epsilon)
    assert any('"trial"' in line and "public data" in line for line in privacy.assumptions)
    # A task with a guarantee cannot be declared away.
    later = check('public_data_tasks: "stage"', [saved(report, tmp_path)])
    assert later.privacy.verdict == PrivacyReport.GUARANTEED
    assert later.privacy.total_epsilon == pytest.approx(4.45, abs=0.005)


def test_an_earlier_tasks_exact_metrics_are_a_condition(tmp_path):
    first = check("release_only_noised_values: false exact_metrics: true")
    privacy = check(UNSAMPLED, [saved(first, tmp_path)]).privacy
    assert privacy.verdict == PrivacyReport.CONDITIONAL and "exact" in privacy.conditions[0].description
    assert privacy.total_epsilon == pytest.approx(4.45, abs=0.005)


def test_different_units_are_not_added(tmp_path):
    earlier = [saved(check(UNSAMPLED, targets=["odp"]), tmp_path)]
    with pytest.raises(task_builder.InputError, match="protects a device, and this one a site"):
        check(UNSAMPLED, earlier, targets=["nvflare"])


def test_a_bad_entry_is_named(tmp_path):
    fields = json.loads(to_json(check(UNSAMPLED)))
    fields["privacy"]["tasks"][0]["cost"]["mu"] = "NaN"
    for name, content in {
        "nan": json.dumps(fields),
        "text": "hello",
        "other": "{}",
        "list": "[1]",
        "null": "null",
    }.items():
        (tmp_path / name).write_text(content)
    for entry, fault in {
        tmp_path / "nan": "figures are damaged",
        tmp_path / "text": "not a task's report",
        tmp_path / "other": "not a task's report",
        tmp_path / "list": "not a task's report",
        tmp_path / "null": "not a task's report",
        tmp_path / "absent": "no such file",
        tmp_path: "not a bundle",
        "gs://bucket/report.json": "not on this machine",
        "": "empty entry",
    }.items():
        with pytest.raises(task_builder.InputError, match=fault):
            check(UNSAMPLED, [entry])


_PARTS = st.builds(Sampled, st.floats(0.7, 20), st.floats(1e-4, 1), st.integers(1, 300))


@settings(max_examples=15, deadline=None, derandomize=True)
@given(_PARTS, _PARTS, st.floats(0, 2))
def test_a_total_lies_between_its_largest_part_and_the_sum_of_its_parts(first, second, mu):
    parts = [Cost(mu, (first,)), Cost(0, (second,))]
    total = poisson.composed_epsilon(parts[0] + parts[1], 1e-6)
    assert total >= 0.998 * max(poisson.composed_epsilon(part, 1e-6) for part in parts)
    assert total <= 1.002 * sum(poisson.composed_epsilon(part, 5e-7) for part in parts)
