"""Banded noise with cyclic sampling, and correlations that are fitted to the final model."""

import itertools
import json

import dp_accounting
import numpy as np
import pytest
import scipy.linalg
from google.protobuf import text_format
from hypothesis import given, settings
from hypothesis import strategies as st

import task_builder
from task_builder import InputError, Options
from task_builder.api.check import run_front_end
from task_builder.privacy import noise
from task_builder.privacy.accountant import Accountant
from task_builder.privacy.mechanisms import Mechanism, banded
from task_builder.privacy.plan import Sampling
from task_builder.privacy.server_steps import Decay, Schedule, ServerSteps, round_weights
from task_builder.proto.privacy_report_pb2 import PrivacyReport
from tests.compiler.processes.test_noise import implied_covariance
from tests.outside import SHARED

REFERENCE = SHARED / "privacy-reference-2.json"
quick = settings(max_examples=40, derandomize=True, deadline=None)


def spec(privacy="", more="", population=10_000, cohort=200, rounds=300, delta=1e-6, kind="BANDED"):
    text = f"""population_name: "t"  targets: "edge"
        policies {{
          model_release_policy {{ num_max_training_rounds: {rounds} dp_delta: {delta} dp_target_epsilon: 3 }}
        }}
        federated_learning {{
          learning_process {{ runtime_config {{ report_goal: {cohort} over_selection_rate: 1e-9 }} }}
        }}
        differential_privacy {{
          type: {kind}  clip_norm: {cohort}  population_size: {population}  release_only_noised_values: true {privacy}
        }}"""
    return text_format.Merge(more, text_format.Parse(text, task_builder.TaskConfig()))


def resolved(config, **options):
    return run_front_end(config, Options(**options), None).resolution


def separated(gap):
    return f"policies {{ min_separation_policy {{ minimum_separation: {gap} }} }}"


@pytest.mark.skipif(not REFERENCE.exists(), reason="the reference values are not beside the checkout")
@pytest.mark.parametrize("index", range(4))
def test_the_reference_values(index):
    case = json.loads(REFERENCE.read_text())["banded"][index]
    given = case["inputs"]
    sizes = given["population"], given["expected_cohort"], given["rounds"], given["delta"]
    config = spec(f"bands: {given['bands']} noise_multiplier: {given['noise_multiplier']}", "", *sizes)
    privacy = task_builder.check(config, Options(skip_dp_check=True)).privacy
    assert privacy.epsilon == pytest.approx(case["epsilon"], rel=1e-3)
    assert privacy.participation.sampling_probability == pytest.approx(case["sampling_probability"])
    assert privacy.noise.largest_prefix_sum_stddev == pytest.approx(case["largest_prefix_stddev"], rel=5e-3)


def test_with_noised_metrics_it_is_a_sampled_gaussian_for_each_of_a_group_s_rounds():
    privacy = task_builder.check(spec("bands: 7 metrics_share: 0.2")).privacy
    both = (privacy.noise_multiplier**-2 + privacy.metrics.training_noise_multiplier**-2) ** -0.5
    event = dp_accounting.PoissonSampledDpEvent(0.14, dp_accounting.GaussianDpEvent(both))
    expected = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3).compose(event, 43)
    assert privacy.epsilon == pytest.approx(expected.get_epsilon(1e-6), rel=2e-3)
    assert (privacy.verdict, privacy.participation.groups) == (PrivacyReport.GUARANTEED, 7)
    assert privacy.metrics.training_noise_multiplier == pytest.approx(2 * privacy.noise_multiplier)
    assert any("one of 7 groups" in each for each in privacy.enforced)


@quick
@given(st.lists(st.floats(0.01, 1), min_size=1, max_size=5), st.integers(1, 5), st.integers(1, 3))
def test_no_pattern_that_keeps_the_separation_exceeds_the_sensitivity(values, gap, participations):
    column = np.sort(values)[::-1] / np.linalg.norm(values)
    strategy = np.tril(scipy.linalg.toeplitz(np.pad(column, (0, 16 - len(column)))))
    patterns = (p for p in itertools.combinations(range(16), participations) if all(np.diff(p) >= gap))
    worst = max(np.sum(strategy[:, pattern].sum(1) ** 2) for pattern in patterns)
    assert banded.Banded(column).sensitivity_squared(16, gap, participations) == pytest.approx(worst)


@pytest.mark.parametrize("gap", [0, 10])
def test_where_nobody_samples_or_keeps_the_separation_the_bands_overlap(gap):
    config = spec("bands: 10", separated(gap))
    on_edge, on_odp = (
        task_builder.check(config, Options(targets=[name])).privacy for name in ("edge", "odp")
    )
    assert (on_odp.verdict, on_odp.epsilon) == (PrivacyReport.CONDITIONAL, on_edge.epsilon)
    apart = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-2)
    apart.compose(dp_accounting.GaussianDpEvent(on_edge.noise_multiplier / 30**0.5))
    assert on_edge.epsilon_without_sampling == pytest.approx(apart.get_epsilon(1e-6), rel=1e-3)
    assert on_odp.unconditional_epsilon == on_odp.epsilon_without_sampling
    ratio = on_odp.unconditional_epsilon / on_edge.epsilon_without_sampling
    assert ratio > 20


def test_the_chosen_bands_are_as_good_as_any():
    plan = resolved(spec(rounds=60, population=4000)).task.training.privacy
    asked = dict(vars(plan.request), noise_multiplier=None, parameters=())

    def noise_left(bands):
        request = type(plan.request)(**asked | {"bands": bands})
        accountant = Accountant.for_request(request, Mechanism.BANDED, Sampling.POISSON)
        return noise.prefix_stddevs(accountant.plan(accountant.calibrated_noise())).max()

    assert noise.prefix_stddevs(plan).max() < 1.01 * min(map(noise_left, range(1, 21)))


@pytest.mark.parametrize(
    ("privacy", "more", "targets", "is_compared", "is_chosen"),
    [
        ("sampling: POISSON", "", ["tff", "edge"], True, True),
        ("sampling: POISSON", separated(20), ["nvflare"], True, True),
        ("sampling: POISSON noise_multiplier: 9", "", ["edge"], True, True),
        (
            "sampling: POISSON",
            separated(65) + " differential_privacy { population_size: 20000 }",
            ["edge"],
            False,
            False,
        ),
        ("sampling: POISSON", "", ["edge", "odp"], False, False),
        ("sampling: POISSON", "", ["tff"], False, False),
        ("", separated(20), ["edge"], False, False),
    ],
)
def test_auto_counts_on_it_only_where_every_server_samples(privacy, more, targets, is_compared, is_chosen):
    config, options = spec(privacy, more, kind="AUTO"), {"targets": targets}
    report = task_builder.check(config, Options(**options)).privacy
    assert ("BANDED" in [each.type for each in report.comparison]) == is_compared
    assert (report.mechanism.type == "BANDED") == is_chosen
    first = resolved(config, **options)
    assert resolved(first.config, **options).task == first.task


@pytest.mark.parametrize(
    ("privacy", "message"),
    [
        ("bands: 51", "make only 50 that can each fill a round of 200"),
        ("bands: 2 band_coefficients: 0.5", "has 1 entries, and bands is 2"),
        ("band_coefficients: [0.8, 0.7]", "a norm above 1"),
        ("band_coefficients: [0.5, 0.6]", "never rise"),
        ("sampling: NONE", "needs a limit on how often"),
    ],
)
def test_refusals(privacy, message):
    with pytest.raises(InputError, match=message):
        task_builder.check(spec(privacy))


def test_a_separation_above_the_bands_is_warned_of():
    (found,) = task_builder.check(spec("bands: 10", separated(30))).diagnostics
    assert "shrink to about 71%" in found.message


@quick
@given(st.floats(0, 0.99), st.integers(0, 5), st.sampled_from(Decay), st.integers(6, 40))
def test_a_round_s_weight_is_what_sgd_with_momentum_makes_of_it(momentum, warmup, decay, rounds):
    import tensorflow as tf

    from task_builder.compiler.processes.optimizers import schedule_factor

    schedule = Schedule(warmup, decay, rounds - warmup, 0.1)
    velocity, model = np.zeros(rounds), np.zeros(rounds)
    for index, impulse in enumerate(np.eye(rounds)):
        velocity = momentum * velocity + impulse
        model += float(schedule_factor(schedule, tf.constant(index))) * velocity
    np.testing.assert_allclose(round_weights(ServerSteps(momentum, schedule), rounds), model, rtol=1e-5)


@pytest.mark.parametrize("kind", [each.name for each in Mechanism])
def test_the_noise_in_the_final_model_follows_from_the_rounds_covariance(kind):
    steps = "server_momentum: 0.8 server_learning_rate_schedule { decay: COSINE warmup_rounds: 9 }"
    more = f"{separated(10)} federated_learning {{ learning_process {{ {steps} }} }}"
    config = spec("init_clip_norm: 1000 sampling: NONE", more, cohort=1000, rounds=141, kind=kind)
    plan, privacy = resolved(config).task.training.privacy, task_builder.check(config).privacy
    weights = round_weights(plan.request.server, 141)
    assert noise.final_model_stddev(plan) ** 2 == pytest.approx(
        weights @ implied_covariance(privacy) @ weights
    )
