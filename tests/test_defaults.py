"""A spec that says nothing gets an ε that is true, and whatever weakens it shows in the verdict."""

import itertools
import math

import numpy as np
import pytest
import scipy.linalg
from dp_accounting.pld import privacy_loss_distribution as pld
from google.protobuf import text_format
from hypothesis import HealthCheck, assume, event, given, settings
from hypothesis import strategies as st

import task_builder
from task_builder import InputError, Options
from task_builder.proto.privacy_report_pb2 import PrivacyReport

SMALLEST = """
population_name: "p"
policies { model_release_policy { num_max_training_rounds: 500 } }
federated_learning { learning_process { runtime_config { report_goal: 1000 } } }
differential_privacy { clip_norm: 1 }
"""
EVAL_ONLY = """
population_name: "p"  mode: EVAL_ONLY
policies { model_release_policy { num_max_training_rounds: 500  dp_target_epsilon: 2 } }
federated_learning {
  evaluation { report_goal: 1000  evaluation_traffic: 0.2  checkpoint_selector: "every_50_round" }
}
"""
SEPARATED = (
    "policies { min_separation_policy { minimum_separation: 100 } } differential_privacy { type: BLT }"
)


def check(more="", base=SMALLEST, **options):
    spec = text_format.Merge(more, text_format.Parse(base, task_builder.TaskConfig()))
    return task_builder.check(spec, Options(**options))


def privacy_with(fields, **options):
    return check(f"differential_privacy {{ {fields} }}", **options).privacy


def gaussian(mu):
    return pld.from_gaussian_mechanism(1 / mu, value_discretization_interval=1e-3 * max(1, mu * mu))


def test_the_smallest_spec_is_guaranteed_with_no_sampling_and_nothing_left_uncovered():
    report = check(strict=True)
    privacy = report.privacy
    assert (privacy.verdict, privacy.participation.sampling) == (PrivacyReport.GUARANTEED, "NONE")
    assert list(report.task.targets) == ["tff", "litert", "edge"]
    assert privacy.epsilon_without_sampling <= 10 and not privacy.not_covered and privacy.metrics.share == 0.1
    mu = math.sqrt(500) * math.hypot(
        1 / privacy.noise_multiplier, 1 / privacy.metrics.training_noise_multiplier
    )
    assert gaussian(mu).get_epsilon_for_delta(1 / 3e6) == pytest.approx(10, rel=1e-3)


@pytest.mark.parametrize("fields", ["sampling: POISSON", "type: BANDED"])
def test_sampling_needs_a_population(fields):
    with pytest.raises(InputError, match=r"population_size is missing, but .*sampling"):
        privacy_with(fields, targets=["tff"])
    assert privacy_with(f"{fields} population_size: 50000").participation.sampling == "POISSON"


def test_exact_metrics_are_stated_and_show_in_the_verdict():
    privacy = privacy_with("exact_metrics: true")
    assert privacy.verdict == PrivacyReport.CONDITIONAL and privacy.not_covered
    assert [each.field for each in privacy.conditions] == ["differential_privacy.exact_metrics"]
    with pytest.raises(InputError, match="The metrics are exact"):
        privacy_with("exact_metrics: true", strict=True)
    with pytest.raises(InputError, match="exact_metrics is true, but metrics_share"):
        privacy_with("exact_metrics: true metrics_share: 0.2")


def test_a_task_that_sends_no_metrics_pays_for_none_and_an_evaluation_is_still_noised():
    silent = "differential_privacy { release_only_noised_values: true }"
    assert not check(silent).privacy.HasField("metrics")
    evaluation = (
        "mode: TRAINING_AND_EVAL federated_learning { evaluation { report_goal: 9 evaluation_traffic: 0.2 } }"
    )
    privacy = check(f"{silent} {evaluation}").privacy
    assert privacy.metrics.evaluation_noise_multiplier and not privacy.not_covered


@pytest.mark.parametrize(("target", "evaluations"), [("edge", 1), ("nvflare", 1), ("odp", 10), ("tff", 10)])
def test_eval_only_spends_its_whole_budget_on_its_evaluations(target, evaluations):
    source = "federated_learning { evaluation { source_training_task_id: 1 } }"
    privacy = check(source, EVAL_ONLY, targets=[target]).privacy
    assert privacy.verdict == PrivacyReport.GUARANTEED and not privacy.not_covered
    assert privacy.metrics.evaluations == evaluations
    mu = math.sqrt(evaluations) / privacy.metrics.evaluation_noise_multiplier
    assert gaussian(mu).get_epsilon_for_delta(privacy.delta) == pytest.approx(2, rel=1e-3)


def test_on_odp_the_separation_is_a_condition():
    assert check(SEPARATED, strict=True).privacy.verdict == PrivacyReport.GUARANTEED
    privacy = check(SEPARATED, targets=["odp"]).privacy
    assert privacy.verdict == PrivacyReport.CONDITIONAL and privacy.unconditional_epsilon > 1000
    # A cap that the separation made idle is no more kept there than the separation.
    capped = check(SEPARATED + " differential_privacy { max_participations: 5 }", targets=["odp"]).privacy
    assert capped.unconditional_epsilon == privacy.unconditional_epsilon


@pytest.mark.parametrize(("population", "delta"), [(1000, 1 / 3e6), (10**8, 1e-8)])
def test_delta_is_small_however_small_the_population(population, delta):
    assert privacy_with(f"population_size: {population}", targets=["nvflare"]).delta == delta


def test_a_multiplier_that_the_old_defaults_allowed_is_refused_with_the_cause_and_the_step():
    with pytest.raises(
        InputError, match=r"not sampled and 10% of the budget(?s:.*)help: remove it and the noise"
    ):
        privacy_with("noise_multiplier: 0.35")


def test_odps_flag_for_artifacts_builds_for_odp():
    urls = 'artifact_building { plan_url: "a" client_plan_url: "b" checkpoint_url: "c" }'
    report = check(f"federated_learning {{ learning_process {{ {urls} }} }}", build_artifact_only=True)
    assert list(report.task.targets) == ["tff", "odp"]


# Whether a target's server samples, and keeps the separation and both caps.
KEEPS_LIMITS = {"edge": True, "nvflare": True, "odp": False}
KINDS = ("FIXED_GAUSSIAN", "ADAPTIVE_GAUSSIAN", "TREE_AGGREGATION", "ADAPTIVE_TREE", "BLT", "BANDED", "AUTO")


@st.composite
def specs(draw):
    def maybe(*values):
        return draw(st.sampled_from([None, *values]))

    kind, mode = maybe(*KINDS), maybe("TRAINING_AND_EVAL", "TRAINING_AND_EVAL", "EVAL_ONLY")
    spec = task_builder.TaskConfig(population_name="p", mode=mode)
    spec.policies.MergeFrom(
        type(spec.policies)(
            min_separation_policy={"minimum_separation": maybe(1, 1, 2, 3, 20)},
            model_release_policy={
                "num_max_training_rounds": draw(st.integers(1, 9)),
                "dp_target_epsilon": maybe(0.5, 3),
                "dp_delta": maybe(1e-8, 1e-5),
            },
        )
    )
    spec.federated_learning.learning_process.runtime_config.report_goal = 500
    if mode:
        spec.federated_learning.evaluation.MergeFrom(
            type(spec.federated_learning.evaluation)(
                report_goal=100,
                source_training_task_id=1,
                checkpoint_selector=maybe("every_3_round", "every_2_hour"),
                max_participations=maybe(None, 1, 2),
            )
        )
    spec.differential_privacy.MergeFrom(
        type(spec.differential_privacy)(
            type=kind,
            clip_norm=1,
            sampling=maybe("POISSON", "NONE"),
            population_size=maybe(20_000, 20_000, 90_000),
            max_participations=maybe(None, 1, 3),
            noise_multiplier=maybe(None, None, 6),
            metrics_share=maybe(None, 0.4),
            exact_metrics=maybe(None, None, None, True),
            release_only_noised_values=maybe(None, None, True),
        )
    )
    return spec


def strategy_matrix(mechanism, rounds):
    """A row for each sum that gets a draw of its own, and a column for each round."""
    if mechanism.tree_rounds:
        spans = [(start, 2**h) for h in range(4) for start in range(0, rounds - 2**h + 1, 2**h)]
        return np.array([[start <= t < start + size for t in range(rounds)] for start, size in spans], float)
    buffers = list(zip(mechanism.blt_decays, mechanism.blt_scales, strict=True))
    column = list(mechanism.band_coefficients) or [
        sum(scale * decay ** (t - 1) for decay, scale in buffers) if t else 1 for t in range(rounds)
    ]
    return np.tril(scipy.linalg.toeplitz(np.pad(column, (0, rounds))[:rounds]))


def epsilon_on(target, spec, report):
    """From the report's noise, by brute force over the rounds that this target lets one participant join."""
    privacy, keeps, rounds = report.privacy, KEEPS_LIMITS[target], report.task.rounds
    stated, evaluation, metrics = (
        spec.differential_privacy,
        spec.federated_learning.evaluation,
        privacy.metrics,
    )
    trains, evaluations = spec.mode != 3, 0  # The third mode is EVAL_ONLY.
    if spec.mode >= 2:
        evaluations = -(-rounds // (3 if evaluation.checkpoint_selector == "every_3_round" else 1))
        if keeps:
            evaluations = min(evaluations if trains else 1, evaluation.max_participations or evaluations)
    # An exact metric has a multiplier of 0, and fails here.
    mu_squared = evaluations and evaluations / metrics.evaluation_noise_multiplier**2
    if not trains:
        return gaussian(mu_squared**0.5).get_epsilon_for_delta(privacy.delta)

    is_silent = stated.release_only_noised_values and not privacy.HasField("metrics")
    for_metrics = 0 if is_silent else 1 / metrics.training_noise_multiplier**2
    if keeps and privacy.participation.sampling == "POISSON":
        assert stated.sampling == 100 or privacy.mechanism.type == "BANDED"  # POISSON.
        groups = len(privacy.mechanism.band_coefficients) or 1
        assert np.linalg.norm(privacy.mechanism.band_coefficients) <= 1 + 1e-9
        loss = pld.from_gaussian_mechanism(
            (privacy.noise_multiplier**-2 + for_metrics) ** -0.5,
            sampling_prob=min(1, groups * 650 / stated.population_size),
            value_discretization_interval=1e-3,
        ).self_compose(-(-rounds // groups))
        if mu_squared:
            loss = loss.compose(
                pld.from_gaussian_mechanism(mu_squared**-0.5, value_discretization_interval=1e-3)
            )
        return loss.get_epsilon_for_delta(privacy.delta)

    gap = keeps * spec.policies.min_separation_policy.minimum_separation
    most, matrix = keeps * stated.max_participations or rounds, strategy_matrix(privacy.mechanism, rounds)
    mu_squared += max(
        np.sum(matrix[:, list(joined)].sum(1) ** 2) / privacy.noise_multiplier**2 + count * for_metrics
        for count in range(1, min(most, rounds) + 1)
        for joined in itertools.combinations(range(rounds), count)
        if all(np.diff(joined) >= gap)
    )
    return gaussian(mu_squared**0.5).get_epsilon_for_delta(privacy.delta)


@pytest.mark.parametrize("targets", [None, "odp", "tff,nvflare", "edge,odp"])
@settings(
    max_examples=50, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.filter_too_much]
)
@given(spec=specs())
def test_a_guaranteed_epsilon_holds_on_what_each_target_enforces(targets, spec):
    try:
        report = task_builder.check(spec, Options(targets=targets))
    except InputError:
        assume(False)
    privacy = report.privacy
    is_guaranteed = privacy.verdict == PrivacyReport.GUARANTEED
    assume(is_guaranteed or not privacy.not_covered)
    budget = spec.policies.model_release_policy.dp_target_epsilon or 10
    event(f"{PrivacyReport.Verdict.Name(privacy.verdict)} {privacy.mechanism.type}")
    for target in KEEPS_LIMITS.keys() & set(report.task.targets):
        # dp-accounting's grid rounds up.
        assert epsilon_on(target, spec, report) <= 1.002 * (
            budget if is_guaranteed else privacy.unconditional_epsilon
        )
