import dataclasses
import math

import pytest
from google.protobuf import json_format

from task_builder.privacy.mechanisms import Mechanism
from task_builder.privacy.plan import Sampling
from task_builder.proto.privacy_report_pb2 import PrivacyReport
from task_builder.report.statement.privacy import privacy_report
from task_builder.spec import task as tasks
from task_builder.targets import targets_named
from tests.privacy.requests import planned


def only(cls, **values):
    """An instance with None in each field that the statement has no reason to read."""
    return cls(**{field.name: values.get(field.name) for field in dataclasses.fields(cls)})


def statement(plan, mode=tasks.Mode.TRAINING_ONLY, targets=("tff", "odp"), unnoised=()):
    evaluation = None if mode is tasks.Mode.TRAINING_ONLY else only(tasks.Evaluation)
    training = only(tasks.Training, privacy=plan, server_optimizer=tasks.Optimizer("SGD", 1, {}))
    task = only(tasks.Task, mode=mode, training=training, evaluation=evaluation, data=tasks.DataSettings())
    return privacy_report(task, targets=targets_named(targets), unnoised=unnoised)


def published_tree(**changes):
    limits = {"rounds": 2000, "minimum_separation": 314, "max_participations": 6, "delta": 1e-10}
    return planned(**{"mechanism": Mechanism.TREE_AGGREGATION, "noise_multiplier": 7.0, **limits, **changes})


def test_odp_sample_gives_both_epsilons():
    report = statement(planned())
    assert report.verdict == PrivacyReport.CONDITIONAL
    assert report.epsilon == pytest.approx(10, rel=1e-4)
    assert report.epsilon_without_sampling == pytest.approx(10852, rel=1e-4)
    assert "without sampling, ε = 10,852" in report.summary
    assert report.participation.sampling_probability == 2 / 3e6
    assert report.adjacency.startswith("Add or remove")
    assert "does not sample" in report.assumptions[0]
    assert report.unconditional_epsilon == report.epsilon_without_sampling


def test_the_published_tree():
    report = statement(published_tree(report_goal=6500, max_aggregation_size=8450))
    assert report.sensitivity_squared == 79
    assert report.rho == pytest.approx(0.806122)
    assert report.epsilon == pytest.approx(8.526093)
    # ODP cannot keep a device to six rounds, or keep those apart.
    assert (
        report.epsilon_without_sampling
        == published_tree(max_participations=None, minimum_separation=1).epsilon
    )
    assert "ε = 8.527 " in report.summary
    assert report.max_loss == pytest.approx(21.410882)
    assert list(report.mechanism.tree_rounds) == [2000]
    assert not report.participation.HasField("sampling_probability")
    draw = 7 * 0.1 / 6500
    assert report.noise.mean_update_stddev == report.noise.first_round_stddev == pytest.approx(draw)
    assert report.noise.largest_prefix_sum_stddev == pytest.approx(draw * 21.410882 / math.sqrt(79))
    assert report.noise.over_selection_scale == 1.3
    for words in ("x + 314", "7 days", "at most 6 ", "ODP cannot enforce", "applied once", "secret"):
        assert any(words in line for line in report.assumptions), words


def test_a_cap_that_the_separation_implies_is_not_an_assumption():
    assert not any(
        "max_participations" in line for line in statement(published_tree(rounds=1000)).assumptions
    )


@pytest.mark.parametrize("mechanism", Mechanism)
def test_epsilon_by_round_rises_to_the_whole(mechanism):
    plan = planned(
        mechanism=mechanism, rounds=200, minimum_separation=30, report_goal=500, max_aggregation_size=650
    )
    report = statement(plan)
    epsilons = [spend.epsilon for spend in report.epsilon_by_round]
    assert [spend.rounds for spend in report.epsilon_by_round] == [1, *range(20, 201, 20)]
    assert epsilons == sorted(epsilons)
    assert 0 < epsilons[0] < epsilons[-1] == report.epsilon
    (chosen,) = (candidate for candidate in report.comparison if candidate.chosen)
    assert (chosen.type, chosen.noise_multiplier) == (mechanism.name, plan.noise_multiplier)


def test_epsilon_by_round_is_that_of_a_shorter_task():
    halfway = statement(published_tree()).epsilon_by_round[5]
    assert (halfway.rounds, halfway.epsilon) == (1000, published_tree(rounds=1000).epsilon)


def test_auto_shows_its_comparison():
    report = statement(published_tree(mechanism=None, noise_multiplier=None))
    assert report.mechanism.chosen_automatically
    assert len(report.mechanism.blt_decays) == len(report.mechanism.blt_scales) == 4
    assert [(row.type, row.chosen, round(row.max_loss, 1)) for row in report.comparison] == [
        ("BLT", True, 10.8),
        ("TREE_AGGREGATION", False, 21.4),
        ("FIXED_GAUSSIAN", False, 109.5),
    ]


def test_overspending_is_marked():
    report = statement(planned(noise_multiplier=1e-9))
    assert report.verdict == PrivacyReport.OVER_BUDGET
    assert report.summary.startswith("Over the budget of ε = 10:")
    assert report.epsilon > 1e17


def test_a_bound_on_the_sensitivity_is_called_one():
    assert "upper bound" not in statement(published_tree()).accountant
    assert (
        "upper bound"
        in statement(
            published_tree(mechanism=Mechanism.ADAPTIVE_TREE, rounds=20_000, report_goal=500)
        ).accountant
    )


@pytest.mark.parametrize(
    ("private", "mode"), [(False, tasks.Mode.TRAINING_ONLY), (True, tasks.Mode.EVAL_ONLY)]
)
def test_no_guarantee_gives_no_number(private, mode):
    report = statement(planned() if private else None, mode, unnoised=["The model update."])
    assert report.verdict == PrivacyReport.NO_GUARANTEE
    assert json_format.MessageToDict(report).keys() == {"verdict", "summary", "notCovered"}
    assert ("The model update." in report.not_covered) is not private


def test_not_covered():
    assert not statement(planned()).not_covered
    training, evaluation = statement(
        planned(), tasks.Mode.TRAINING_AND_EVAL, unnoised=["The loss."]
    ).not_covered
    assert training == "The loss."
    assert evaluation.startswith("Evaluation metrics")


def test_nvflare_enforces_what_odp_assumes():
    plan = planned(sampling=Sampling.POISSON, population_size=40, minimum_separation=5, max_participations=3)
    alone, both = statement(plan, targets=["nvflare"]), statement(plan, targets=["odp", "nvflare"])
    for words in ("Poisson", "x + 5", "at most 3 ", "after round 1,000"):
        assert any(words in line for line in alone.enforced), words
        assert not any(words in line for line in alone.assumptions), words
        assert any(words in line for line in both.enforced), words
        assert any(words in line for line in both.assumptions), words
    for report in (alone, both):
        assert "unit of privacy is a site" in report.unit
        assert "each update" in report.trust


def test_a_server_that_really_samples_promises_no_largest_round():
    plan = planned(sampling=Sampling.POISSON, population_size=40, report_goal=10, max_aggregation_size=13)
    assert "up to 1.3" in statement(plan).noise.explanation
    sampled = statement(plan, targets=["nvflare"]).noise.explanation
    assert "13 on average" in sampled and "up to 1.3" not in sampled


def test_the_statement_owns_up_to_its_limits():
    report = statement(planned())
    assert "sees each update before any noise" in report.trust
    assert "without sampling are for zero-out" in report.adjacency
    assert any("ideal Gaussian" in line and "no proof" in line for line in report.assumptions)
    tails = [" ".join(statement(planned(target_epsilon=epsilon)).assumptions) for epsilon in (20, 40)]
    assert ["does not pay for draws" in text for text in tails] == [False, True]


@pytest.mark.parametrize(
    ("targets", "present"),
    [
        (["nvflare"], {"NVFlare"}),
        (["odp"], {"ODP", "not cryptographic", "checkpoints stay secret"}),
        (["tff"], {"TFF", "not cryptographic", "32 bits", "checkpoints stay secret"}),
    ],
)
def test_only_the_assumptions_of_the_targets_built_are_listed(targets, present):
    text = " ".join(
        statement(planned(sampling=Sampling.NONE, minimum_separation=5), targets=targets).assumptions
    )
    words = {"NVFlare", "ODP", "TFF", "not cryptographic", "32 bits", "checkpoints stay secret"}
    assert {each for each in words if each in text} == present
